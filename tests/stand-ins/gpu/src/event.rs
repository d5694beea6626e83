//! Events, which order one stream after another.

use stand_in_machine::Event;

use crate::capture::CapturedPoint;
use crate::clock::Clock;
use crate::{Api, Error, Gpu, Result, State};

/// An event, by a name that keeps it apart from those in the machine's log.
#[derive(Default)]
pub struct Marker {
    device: usize,
    /// Before it is recorded, this is the start of time.
    point: Clock,
    /// Where it was last recorded.
    stream: Option<usize>,
    /// If that was in a capture.
    captured: Option<CapturedPoint>,
    queries: usize,
}

impl Gpu {
    pub fn create_event(&self) -> Result<usize> {
        let marker = Marker { device: self.current()?, ..Marker::default() };
        let mut state = self.state.lock();
        let name = state.new_name();
        state.events.insert(name, marker);
        Ok(name)
    }

    pub fn destroy_event(&self, event: usize) -> Result {
        let mut state = self.state.lock();
        self.marker(&mut state, event);
        state.events.remove(&event);
        Ok(())
    }

    pub fn record_event(&'static self, event: usize, stream: usize) -> Result {
        self.pass_on(stream, Error::InvalidValue, |state, stream| {
            state.event_on(stream, "event_record").pointers([event])
        })?;
        let mut state = self.state.lock();
        let stream = self.find_stream_for_work(&mut state, stream)?;
        let (device, point) = (state.stream(stream).device, state.tail(stream));
        let captured = state.captured_point(stream)?;
        state.stream(stream).clock = point.clone();
        let marker = self.marker(&mut state, event);
        if marker.device != device {
            self.machine.violation("an event was recorded on another device's stream");
        }
        if captured.is_none() {
            marker.point = point;
        }
        (marker.stream, marker.captured) = (Some(stream), captured);
        Ok(())
    }

    pub fn order_after_event(&'static self, stream: usize, event: usize) -> Result {
        self.pass_on(stream, Error::InvalidValue, |state, stream| {
            state.event_on(stream, "stream_wait_event").pointers([event])
        })?;
        let mut state = self.state.lock();
        let stream = self.find_stream_for_work(&mut state, stream)?;
        if let Some(point) = self.captured_point_of(&mut state, event)? {
            return state.join_capture(stream, &point);
        }
        let marker = self.marker(&mut state, event);
        let (point, Some(recorder)) = (marker.point.clone(), marker.stream) else { return Ok(()) };
        let call = "a wait for an event from outside the capture";
        state.forbid_in_capture(stream, call, Error::CaptureIsolation)?;
        // HIP looks at the event's stream, even if the event is older than the capture.
        if self.api == Api::Hip && state.capture_of(recorder).is_some() {
            return Err(Error::CaptureIsolation);
        }
        state.stream(stream).clock.join(&point);
        Ok(())
    }

    pub fn wait_for_event(&self, event: usize) -> Result {
        let mut state = self.state.lock();
        let (point, logged) = self.point_for_host(&mut state, event, "event_wait")?;
        let device = self.marker(&mut state, event).device;
        self.log_spin(&state, device, "event_wait");
        self.wait(&mut state, &point)?;
        drop(state);
        self.pass(logged, Error::InvalidValue)
    }

    pub fn query_event(&self, event: usize) -> Result {
        let (point, logged) = self.point_for_host(&mut self.state.lock(), event, "event_query")?;
        self.pass(logged, Error::InvalidValue)?;
        self.query(&mut self.state.lock(), &point, |state| &mut self.marker(state, event).queries)
    }

    /// The point that the host asks about, and the log's entry for that call.
    fn point_for_host(
        &self,
        state: &mut State,
        event: usize,
        call: &str,
    ) -> Result<(Clock, Event)> {
        if let Some(point) = self.captured_point_of(state, event)? {
            state.invalidate_capture(point.capture, call);
            return Err(Error::CapturedEvent);
        }
        // HIP looks at the event's stream, even if the event is older than the capture.
        if let (Api::Hip, Some(recorder)) = (self.api, self.marker(state, event).stream) {
            state.forbid_in_capture(recorder, call, Error::CapturedEvent)?;
        }
        state.forbid_unsafe_call(call)?;
        let marker = self.marker(state, event);
        Ok((marker.point.clone(), Event::new(call).device(marker.device).pointers([event])))
    }

    /// Once its capture has ended, CUDA refuses the event, and HIP goes back to its older point.
    fn captured_point_of(&self, state: &mut State, event: usize) -> Result<Option<CapturedPoint>> {
        match self.marker(state, event).captured.clone() {
            Some(point) if state.captures.contains_key(&point.capture) => Ok(Some(point)),
            Some(_) if self.api == Api::Cuda => Err(Error::InvalidValue),
            _ => Ok(None),
        }
    }

    fn marker<'a>(&self, state: &'a mut State, event: usize) -> &'a mut Marker {
        state.events.get_mut(&event).unwrap_or_else(|| {
            self.machine.violation(format!("event {event:#x} was destroyed, or never made"))
        })
    }
}
