//! Stream capture: work is recorded and not run, and a forbidden call invalidates the recording.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use crate::access::Access;
use crate::clock::Clock;
use crate::graph::Node;
use crate::operation::Operation;
use crate::{Api, Error, Gpu, Result, State};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    origin: usize,
    device: usize,
    mode: Mode,
    thread: ThreadId,
    /// The streams in it, and which of the recorded work each one's next must follow.
    members: BTreeMap<usize, Clock>,
    recorded: Vec<Recorded>,
    /// The first call that invalidated it.
    invalidated_by: Option<String>,
    /// Its end has failed, and HIP has left its streams as they were.
    is_stuck: bool,
}

struct Recorded {
    operation: Operation,
    accesses: Vec<Access>,
    stream: usize,
    /// Counts that stream's recorded work, up to this.
    number: usize,
}

/// Where an event was recorded in a capture.
#[derive(Clone)]
pub struct CapturedPoint {
    pub capture: usize,
    clock: Clock,
}

impl Capture {
    fn invalidate(&mut self, call: &str) {
        self.invalidated_by.get_or_insert_with(|| call.to_owned());
    }

    fn check_valid(&self) -> Result {
        if self.invalidated_by.is_some() { Err(Error::CaptureInvalidated) } else { Ok(()) }
    }

    fn unordered_with(&self, clock: &Clock) -> impl Iterator<Item = &Recorded> {
        self.recorded.iter().filter(|work| clock.count(work.stream) < work.number)
    }
}

impl State {
    pub fn capture_of(&self, stream: usize) -> Option<usize> {
        let mut captures = self.captures.iter();
        captures.find(|(_, capture)| capture.members.contains_key(&stream)).map(|(&name, _)| name)
    }

    /// Fails with `error` if `call` is forbidden by any capture, and invalidates those.
    fn forbid(&mut self, call: &str, error: Error, by: impl Fn(&Capture) -> bool) -> Result {
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| by(capture)) {
            capture.invalidate(call);
            outcome = Err(error);
        }
        outcome
    }

    pub fn forbid_in_capture(&mut self, stream: usize, call: &str, error: Error) -> Result {
        self.forbid(call, error, |capture| capture.members.contains_key(&stream))
    }

    /// For what the docs call potentially unsafe: allocating, freeing, pinning and waiting.
    pub fn forbid_unsafe_call(&mut self, call: &str) -> Result {
        let this_thread = thread::current().id();
        self.forbid(call, Error::CaptureUnsupported, |capture| match capture.mode {
            _ if capture.is_stuck => false,
            Mode::Global => true,
            Mode::ThreadLocal => capture.thread == this_thread,
            Mode::Relaxed => false,
        })
    }

    /// `None` if the stream is not capturing.
    pub fn captured_point(&self, stream: usize) -> Result<Option<CapturedPoint>> {
        let Some(name) = self.capture_of(stream) else { return Ok(None) };
        let capture = &self.captures[&name];
        capture.check_valid()?;
        Ok(Some(CapturedPoint { capture: name, clock: capture.members[&stream].clone() }))
    }

    /// The stream joins the point's capture, which must be under way.
    pub fn join_capture(&mut self, stream: usize, point: &CapturedPoint) -> Result {
        if self.capture_of(stream).is_some_and(|own| own != point.capture) {
            self.invalidate_capture(point.capture, "a merge of two captures");
            return self.forbid_in_capture(stream, "a merge of two captures", Error::CaptureMerge);
        }
        let capture = self.captures.get_mut(&point.capture).unwrap();
        capture.check_valid()?;
        capture.members.entry(stream).or_default().join(&point.clock);
        Ok(())
    }

    pub fn invalidate_capture(&mut self, capture: usize, call: &str) {
        self.captures.get_mut(&capture).unwrap().invalidate(call);
    }

    /// Destroying the stream that began a capture ends it, and lets the others go.
    pub fn leave_capture(&mut self, stream: usize) {
        self.captures.retain(|_, capture| capture.origin != stream);
        for capture in self.captures.values_mut() {
            if capture.members.remove(&stream).is_some() {
                capture.invalidate("destroying a capturing stream");
            }
        }
    }
}

impl Gpu {
    pub fn begin_capture(&'static self, stream: usize, mode: u32) -> Result {
        let modes = [
            (Mode::Global, "global"),
            (Mode::ThreadLocal, "thread_local"),
            (Mode::Relaxed, "relaxed"),
        ];
        let &(mode, detail) = modes.get(mode as usize).ok_or(Error::InvalidValue)?;
        if stream <= 2 {
            return Err(Error::CaptureUnsupported);
        }
        self.pass_on(stream, Error::InvalidValue, |state, stream| {
            state.event_on(stream, "begin_capture").detail(detail)
        })?;
        let mut state = self.state.lock();
        let origin = self.find_stream(&mut state, stream)?;
        // HIP refuses only an active capture, so this is the way out of one that is stuck.
        state.captures.retain(|_, old| {
            !(old.origin == origin && old.is_stuck && old.invalidated_by.is_some())
        });
        if state.capture_of(origin).is_some() {
            return Err(Error::IllegalState);
        }
        let capture = Capture {
            origin,
            device: state.stream(origin).device,
            mode,
            thread: thread::current().id(),
            members: BTreeMap::from([(origin, Clock::default())]),
            recorded: vec![],
            invalidated_by: None,
            is_stuck: false,
        };
        let name = state.new_name();
        state.captures.insert(name, capture);
        Ok(())
    }

    /// Returns the graph. A test that fails this call gets an invalidated capture. Up to ROCm 7.2,
    /// a capture that fails here keeps its streams.
    pub fn end_capture(&'static self, stream: usize) -> Result<usize> {
        let verdict = |state: &State, stream| -> std::result::Result<usize, (Error, String)> {
            let fail = |error, why: &str| Err((error, why.to_owned()));
            let name = state.capture_of(stream).filter(|name| !state.captures[name].is_stuck);
            let Some(name) = name else { return fail(Error::IllegalState, "not capturing") };
            let capture = &state.captures[&name];
            if capture.origin != stream {
                fail(Error::CaptureUnmatched, "begun on another stream")
            } else if capture.mode != Mode::Relaxed && capture.thread != thread::current().id() {
                fail(Error::CaptureWrongThread, "begun on another thread")
            } else if let Some(call) = &capture.invalidated_by {
                fail(Error::CaptureInvalidated, &format!("invalidated by {call}"))
            } else if capture.unordered_with(&capture.members[&stream]).next().is_some() {
                fail(Error::CaptureUnjoined, "unjoined")
            } else {
                Ok(name)
            }
        };
        let injected = self.pass_on(stream, Error::CaptureInvalidated, |state, stream| {
            let detail = verdict(state, stream).map_or_else(|(_, why)| why, |_| "ok".to_owned());
            state.event_on(stream, "end_capture").detail(detail)
        });

        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let outcome = verdict(&state, stream).map_err(|(error, _)| error);
        match outcome.and_then(|name| injected.map(|()| name)) {
            Ok(name) => {
                let Capture { device, recorded, .. } = state.captures.remove(&name).unwrap();
                let node = |work: Recorded| Node::new(work.operation, &work.accesses);
                Ok(state.add_graph(device, recorded.into_iter().map(node).collect()))
            }
            Err(error @ (Error::CaptureInvalidated | Error::CaptureUnjoined)) => {
                let name = state.capture_of(stream).unwrap();
                let mut capture = state.captures.remove(&name).unwrap();
                if self.is_hip_before(7, 3) {
                    if error == Error::CaptureInvalidated {
                        capture.invalidate("its end");
                    }
                    state.captures.insert(name, Capture { is_stuck: true, ..capture });
                }
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    /// 0 for none, 1 for an active capture and 2 for an invalidated one.
    pub fn capture_status(&'static self, stream: usize) -> Result<u32> {
        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        Ok(state.captured_point(stream).map_or(2, |point| point.is_some().into()))
    }

    /// In any mode and from any thread. HIP does not ask which device a capture is on.
    pub fn forbid_device_wait(&self, call: &str, error: Error) -> Result {
        let device = self.current()?;
        self.state.lock().forbid(call, error, |capture| {
            !capture.is_stuck && (capture.device == device || self.api == Api::Hip)
        })
    }

    pub(crate) fn record_node(
        &self,
        state: &mut State,
        stream: usize,
        operation: Operation,
        accesses: Vec<Access>,
    ) -> Result {
        let capture = state.captures.get_mut(&state.capture_of(stream).unwrap()).unwrap();
        capture.check_valid()?;
        for other in capture.unordered_with(&capture.members[&stream]) {
            self.check_no_race(
                &operation.name(),
                &accesses,
                &other.operation.name(),
                &other.accesses,
            );
        }
        let clock = capture.members.get_mut(&stream).unwrap();
        let number = clock.count(stream) + 1;
        clock.advance(stream, number);
        capture.recorded.push(Recorded { operation, accesses, stream, number });
        Ok(())
    }
}
