//! Streams, whose work runs only once something demands it. So a missing wait goes wrong every time.

use std::collections::VecDeque;
use std::ffi::c_int;

use parking_lot::MutexGuard;
use stand_in_machine::Event;

use crate::access::Access;
use crate::clock::Clock;
use crate::hardware_queue::HardwareQueue;
use crate::worker::{Job, Work};
use crate::{Api, Error, Gpu, Out, Result, State, is_set, put};

const NON_BLOCKING: u32 = 1;

/// Asking once or twice is not waiting.
const QUERIES_THAT_DEMAND: usize = 3;

pub struct Stream {
    pub device: usize,
    kind: Kind,
    priority: c_int,
    pub hardware_queue: Option<HardwareQueue>,
    /// Work stays here while it runs.
    pub queue: VecDeque<Work>,
    pub finished: usize,
    pub demanded: usize,
    /// What its next work must wait for.
    pub clock: Clock,
    pub is_destroyed: bool,
    queries: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Null,
    /// Takes turns with its device's null stream.
    Blocking,
    NonBlocking,
}

impl State {
    pub fn stream(&mut self, name: usize) -> &mut Stream {
        self.streams.get_mut(&name).unwrap()
    }

    /// The end of a stream's work so far, with what the null stream's rules add.
    pub fn tail(&self, name: usize) -> Clock {
        let mut tail = self.streams[&name].clock.clone();
        self.taking_turns_with(name).for_each(|other| tail.join(&self.streams[&other].clock));
        tail
    }

    pub fn taking_turns_with(&self, name: usize) -> impl Iterator<Item = usize> {
        let stream = &self.streams[&name];
        self.streams.iter().filter_map(|(&other_name, other)| {
            let kinds = (stream.kind, other.kind);
            let are_tied =
                matches!(kinds, (Kind::Null, Kind::Blocking) | (Kind::Blocking, Kind::Null));
            (are_tied && other.device == stream.device).then_some(other_name)
        })
    }

    /// The start of a log entry about a stream.
    pub fn event_on(&self, name: usize, point: &str) -> Event {
        let Stream { device, priority, .. } = self.streams[&name];
        Event { stream: Some(name), priority, ..Event::new(point).device(device) }
    }
}

impl Gpu {
    /// Either result may be left out.
    pub fn priority_range(&self, least: Out<c_int>, greatest: Out<c_int>) -> Result {
        let _ = (put(least, self.priorities().0), put(greatest, self.priorities().1));
        Ok(())
    }

    /// The least and the greatest, which is the lower number.
    fn priorities(&self) -> (c_int, c_int) {
        if self.api == Api::Hip { (1, -1) } else { (0, -5) }
    }

    /// The priority only chooses its hardware queue: each stream has a thread.
    pub fn create_stream(&'static self, flags: u32, priority: c_int) -> Result<usize> {
        let kind = match flags {
            0 => Kind::Blocking,
            NON_BLOCKING => Kind::NonBlocking,
            _ => return Err(Error::InvalidValue),
        };
        let (device, (least, greatest)) = (self.current()?, self.priorities());
        let priority = priority.clamp(greatest, least);
        let mut state = self.state.lock();
        let stream = self.add_stream(&mut state, device, kind, priority);
        let queue = state.stream(stream).hardware_queue.map(|queue| format!("{queue:?}"));
        let event = state.event_on(stream, "stream_create").detail(queue.unwrap_or_default());
        drop(state);
        self.pass(event, Error::OutOfMemory).inspect_err(|_| _ = self.destroy_stream(stream))?;
        Ok(stream)
    }

    /// Its work still runs. HIP waits for that, and CUDA does not.
    pub fn destroy_stream(&'static self, stream: usize) -> Result {
        if stream == 0 {
            return Err(Error::InvalidHandle);
        }
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        state.leave_capture(name);
        state.stream(name).is_destroyed = true;
        let end = state.stream(name).clock.clone();
        self.demand(&mut state, &end);
        if self.api == Api::Hip { self.wait(&mut state, &end) } else { Ok(()) }
    }

    pub fn wait_for_stream(&'static self, stream: usize) -> Result {
        let mut state = self.state.lock();
        let name = self.find_stream_for_host(&mut state, stream, "stream_wait")?;
        let (tail, event) = (state.tail(name), state.event_on(name, "stream_wait"));
        self.log_spin(&state, state.streams[&name].device, "stream_wait");
        self.wait(&mut state, &tail)?;
        drop(state);
        self.pass(event, Error::InvalidValue)
    }

    pub fn query_stream(&'static self, stream: usize) -> Result {
        self.pass_on(stream, Error::InvalidValue, |state, name| {
            state.event_on(name, "stream_query")
        })?;
        let mut state = self.state.lock();
        let name = self.find_stream_for_host(&mut state, stream, "stream_query")?;
        let tail = state.tail(name);
        self.query(&mut state, &tail, |state| &mut state.stream(name).queries)
    }

    /// For a call by which the host learns of a stream's progress.
    fn find_stream_for_host(
        &'static self,
        state: &mut State,
        stream: usize,
        call: &str,
    ) -> Result<usize> {
        let name = self.find_stream_for_work(state, stream)?;
        state.forbid_in_capture(name, call, Error::CaptureUnsupported)?;
        state.forbid_unsafe_call(call).map(|()| name)
    }

    /// `callback` is told whether the GPU has faulted.
    pub fn add_callback(
        &'static self,
        stream: usize,
        callback: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        state.forbid_in_capture(name, "a callback", Error::CaptureUnsupported)?;
        let job = Job::Callback(Box::new(callback));
        let end = self.enqueue(&mut state, name, "a callback".to_owned(), vec![], job);
        self.demand(&mut state, &end);
        Ok(())
    }

    pub fn wait_for_current_device(&self, call: &str) -> Result {
        self.forbid_device_wait(call, Error::CaptureUnsupported)?;
        self.wait_for_device(self.current()?, call)
    }

    pub(crate) fn wait_for_device(&self, device: usize, call: &str) -> Result {
        self.pass(Event::new("device_sync").device(device).detail(call), Error::LaunchFailure)?;
        let mut state = self.state.lock();
        self.log_spin(&state, device, call);
        let mut end = Clock::default();
        for stream in state.streams.values().filter(|stream| stream.device == device) {
            end.join(&stream.clock);
        }
        self.wait(&mut state, &end)
    }

    /// The name behind a caller's handle. 0 is the current device's null stream, and so are 1 and 2,
    /// the handles of the legacy and the per-thread default streams.
    pub(crate) fn find_stream(&'static self, state: &mut State, stream: usize) -> Result<usize> {
        if stream <= 2 {
            let device = self.current()?;
            let mut streams = state.streams.iter();
            let null =
                streams.find(|(_, stream)| stream.kind == Kind::Null && stream.device == device);
            let null = null.map(|(&name, _)| name);
            return Ok(null.unwrap_or_else(|| self.add_stream(state, device, Kind::Null, 0)));
        }
        if state.streams.get(&stream).is_none_or(|stream| stream.is_destroyed) {
            self.machine.violation(format!("stream {stream:#x} was destroyed, or never made"));
        }
        Ok(stream)
    }

    /// The null stream would have to wait for a blocking stream that is capturing.
    pub(crate) fn find_stream_for_work(
        &'static self,
        state: &mut State,
        stream: usize,
    ) -> Result<usize> {
        let name = self.find_stream(state, stream)?;
        if stream <= 2 {
            for other in state.taking_turns_with(name).collect::<Vec<_>>() {
                state.forbid_in_capture(
                    other,
                    "a use of the null stream",
                    Error::CaptureImplicit,
                )?;
            }
        }
        Ok(name)
    }

    /// Logs a call about a stream, which a test may hold up or fail.
    pub(crate) fn pass_on(
        &'static self,
        stream: usize,
        if_failed: Error,
        event: impl FnOnce(&State, usize) -> Event,
    ) -> Result {
        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let event = event(&state, stream);
        drop(state);
        self.pass(event, if_failed)
    }

    /// Returns the point at which the work is done.
    pub(crate) fn enqueue(
        &self,
        state: &mut State,
        stream: usize,
        name: String,
        accesses: Vec<Access>,
        job: Job,
    ) -> Clock {
        let mut after = state.tail(stream);
        self.check_ordered(state, &name, &accesses, &after);
        let shared =
            state.stream(stream).hardware_queue.filter(|_| is_set("STAND_IN_SHARE_QUEUES"));
        if let Some(earlier) = shared.and_then(|queue| state.hardware_queues.get(&queue)) {
            after.join(earlier);
        }
        let mut end = after.clone();
        end.advance(stream, after.count(stream) + 1);
        state.hardware_queues.extend(shared.map(|queue| (queue, end.clone())));
        state.stream(stream).queue.push_back(Work { name, accesses, after, job: Some(job) });
        state.stream(stream).clock = end.clone();
        end
    }

    pub(crate) fn demand(&self, state: &mut State, point: &Clock) {
        for (&name, stream) in &mut state.streams {
            stream.demanded = stream.demanded.max(point.count(name));
        }
        self.progress.notify_all();
    }

    pub(crate) fn wait(&self, state: &mut MutexGuard<State>, point: &Clock) -> Result {
        self.demand(state, point);
        self.progress.wait_while(state, |state| !state.has_reached(point));
        self.health()
    }

    pub(crate) fn query(
        &self,
        state: &mut State,
        point: &Clock,
        queries: impl FnOnce(&mut State) -> &mut usize,
    ) -> Result {
        if state.has_reached(point) {
            *queries(state) = 0;
            return self.health();
        }
        let queries = queries(state);
        *queries = (*queries + 1) % QUERIES_THAT_DEMAND;
        if *queries == 0 {
            self.demand(state, point);
        }
        Err(Error::NotReady)
    }

    fn add_stream(
        &'static self,
        state: &mut State,
        device: usize,
        kind: Kind,
        priority: c_int,
    ) -> usize {
        let name = state.new_name();
        let stream = Stream {
            device,
            kind,
            priority,
            hardware_queue: self.choose_queue(state, device, priority),
            queue: VecDeque::new(),
            finished: 0,
            demanded: 0,
            clock: Clock::default(),
            is_destroyed: false,
            queries: 0,
        };
        state.streams.insert(name, stream);
        self.start_worker(name, device);
        name
    }
}
