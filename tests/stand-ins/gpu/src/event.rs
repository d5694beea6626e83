//! Events, which order one stream after another.

use crate::clock::Clock;
use crate::{Gpu, Result, State};

/// An event, by a name that keeps it apart from those in the machine's log.
pub struct Marker {
    device: usize,
    /// Before it is recorded, this is the start of time.
    point: Clock,
    queries: usize,
}

impl Gpu {
    pub fn create_event(&self) -> Result<usize> {
        let marker = Marker { device: self.current()?, point: Clock::default(), queries: 0 };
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
        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let (device, point) = (state.stream(stream).device, state.tail(stream));
        state.stream(stream).clock = point.clone();
        let marker = self.marker(&mut state, event);
        if marker.device != device {
            self.machine.violation("an event was recorded on another device's stream");
        }
        marker.point = point;
        Ok(())
    }

    pub fn order_after_event(&'static self, stream: usize, event: usize) -> Result {
        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let point = self.marker(&mut state, event).point.clone();
        state.stream(stream).clock.join(&point);
        Ok(())
    }

    pub fn wait_for_event(&self, event: usize) -> Result {
        let mut state = self.state.lock();
        let point = self.marker(&mut state, event).point.clone();
        self.wait(&mut state, &point)
    }

    pub fn query_event(&self, event: usize) -> Result {
        let mut state = self.state.lock();
        let point = self.marker(&mut state, event).point.clone();
        self.query(&mut state, &point, |state| &mut self.marker(state, event).queries)
    }

    fn marker<'a>(&self, state: &'a mut State, event: usize) -> &'a mut Marker {
        state.events.get_mut(&event).unwrap_or_else(|| {
            self.machine.violation(format!("event {event:#x} was destroyed, or never made"))
        })
    }
}
