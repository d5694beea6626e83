//! Streams, whose work runs only once something demands it. So a missing wait goes wrong every time.

use std::collections::VecDeque;

use parking_lot::MutexGuard;
use stand_in_machine::Event;

use crate::access::Access;
use crate::clock::Clock;
use crate::worker::{Job, Work};
use crate::{Api, Error, Gpu, Result, State};

const NON_BLOCKING: u32 = 1;

/// Asking once or twice is not waiting.
const QUERIES_THAT_DEMAND: usize = 3;

pub struct Stream {
    pub device: usize,
    kind: Kind,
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
        let stream = &self.streams[&name];
        let mut tail = stream.clock.clone();
        for other in self.streams.values().filter(|other| other.device == stream.device) {
            if let (Kind::Null, Kind::Blocking) | (Kind::Blocking, Kind::Null) =
                (stream.kind, other.kind)
            {
                tail.join(&other.clock);
            }
        }
        tail
    }
}

impl Gpu {
    pub fn create_stream(&'static self, flags: u32) -> Result<usize> {
        let kind = match flags {
            0 => Kind::Blocking,
            NON_BLOCKING => Kind::NonBlocking,
            _ => return Err(Error::InvalidValue),
        };
        Ok(self.add_stream(&mut self.state.lock(), self.current()?, kind))
    }

    /// Its work still runs. HIP waits for that, and CUDA does not.
    pub fn destroy_stream(&'static self, stream: usize) -> Result {
        if stream == 0 {
            return Err(Error::InvalidHandle);
        }
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        state.stream(name).is_destroyed = true;
        let end = state.stream(name).clock.clone();
        self.demand(&mut state, &end);
        if self.api == Api::Hip { self.wait(&mut state, &end) } else { Ok(()) }
    }

    pub fn wait_for_stream(&'static self, stream: usize) -> Result {
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        let tail = state.tail(name);
        self.wait(&mut state, &tail)?;
        drop(state);
        self.pass(Event::new("stream_wait"), Error::InvalidValue)
    }

    pub fn query_stream(&'static self, stream: usize) -> Result {
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        let tail = state.tail(name);
        self.query(&mut state, &tail, |state| &mut state.stream(name).queries)
    }

    /// `callback` is told whether the GPU has faulted.
    pub fn add_callback(
        &'static self,
        stream: usize,
        callback: impl FnOnce(Result) + Send + 'static,
    ) -> Result {
        let mut state = self.state.lock();
        let name = self.find_stream(&mut state, stream)?;
        let job = Job::Callback(Box::new(callback));
        let end = self.enqueue(&mut state, name, "a callback".to_owned(), vec![], job);
        self.demand(&mut state, &end);
        Ok(())
    }

    pub fn wait_for_current_device(&self, call: &str) -> Result {
        self.wait_for_device(self.current()?, call)
    }

    pub(crate) fn wait_for_device(&self, device: usize, call: &str) -> Result {
        self.pass(Event::new("device_sync").device(device).detail(call), Error::LaunchFailure)?;
        let mut state = self.state.lock();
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
            return Ok(null.unwrap_or_else(|| self.add_stream(state, device, Kind::Null)));
        }
        if state.streams.get(&stream).is_none_or(|stream| stream.is_destroyed) {
            self.machine.violation(format!("stream {stream:#x} was destroyed, or never made"));
        }
        Ok(stream)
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
        let after = state.tail(stream);
        self.check_ordered(state, &name, &accesses, &after);
        let mut end = after.clone();
        end.advance(stream, after.count(stream) + 1);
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

    fn add_stream(&'static self, state: &mut State, device: usize, kind: Kind) -> usize {
        let name = state.new_name();
        let stream = Stream {
            device,
            kind,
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
