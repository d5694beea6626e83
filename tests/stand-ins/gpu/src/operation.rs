//! What a stream is asked to do on its device, which it either queues or records in a capture.

use std::sync::Arc;

use stand_in_machine::Event;

use crate::access::{Access, Place, Rows};
use crate::worker::Job;
use crate::{Error, Gpu, Result, State};

pub type Run = Arc<dyn Fn(&[Access]) + Send + Sync>;

#[derive(Clone)]
pub enum Action {
    Kernel(Run),
    /// Its uses are the destination, then the source.
    Copy,
    Fill(u8),
    Signal(u32),
}

/// It holds addresses as the caller gave them, and finds what is behind them each time it is queued.
#[derive(Clone)]
pub struct Operation {
    pub action: Action,
    /// Where it reaches, and whether it writes there.
    pub uses: Vec<(Rows, bool)>,
    pub detail: String,
}

impl Operation {
    /// The points at which it is logged: when it is asked for, and when it runs.
    pub fn points(&self) -> [&'static str; 2] {
        match self.action {
            Action::Kernel(_) => ["launch", "kernel"],
            Action::Copy => ["copy", "copy_runs"],
            Action::Fill(_) => ["fill", "fill_runs"],
            Action::Signal(_) => ["signal", "signal_runs"],
        }
    }

    pub fn name(&self) -> String {
        let kind = match self.action {
            Action::Kernel(_) | Action::Fill(_) => "kernel",
            Action::Copy => "copy",
            Action::Signal(_) => "signal",
        };
        format!("{kind} {}", self.detail)
    }

    pub fn event(&self, state: &State, stream: usize, point: &str) -> Event {
        let mut sizes = self.uses.iter().map(|(rows, _)| rows.width.saturating_mul(rows.height));
        let bytes = match self.action {
            Action::Copy => sizes.next().unwrap(),
            _ => sizes.fold(0, usize::saturating_add),
        };
        let pointers = self.uses.iter().map(|(rows, _)| rows.start);
        let places = pointers.clone().map(|pointer| state.place_at(pointer));
        let event = state.event_on(stream, point).bytes(bytes).detail(&self.detail);
        event.pointers(pointers).places(places)
    }
}

impl Gpu {
    /// Logs the call, which a test may hold up, and so the state must not be locked.
    pub(crate) fn submit(
        &'static self,
        stream: usize,
        operation: Operation,
        if_failed: Error,
    ) -> Result {
        self.pass_on(stream, if_failed, |state, stream| {
            operation.event(state, stream, operation.points()[0])
        })?;
        let mut state = self.state.lock();
        let stream = self.find_stream_for_work(&mut state, stream)?;
        let accesses = self.accesses(&state, stream, &operation);
        if state.capture_of(stream).is_some() {
            return self.record_node(&mut state, stream, operation, accesses);
        }
        self.queue_operation(&mut state, stream, operation, accesses, false);
        Ok(())
    }

    pub(crate) fn queue_operation(
        &self,
        state: &mut State,
        stream: usize,
        operation: Operation,
        accesses: Vec<Access>,
        is_replayed: bool,
    ) {
        let announcement = Box::new(operation.event(state, stream, operation.points()[1]));
        let (name, action) = (operation.name(), operation.action);
        let is_signal = matches!(action, Action::Signal(_));
        let job = Job::OnDevice { announcement, action, is_replayed };
        let end = self.enqueue(state, stream, name, accesses, job);
        // The host polls the word with no call, so nothing else would demand it.
        if is_signal {
            self.demand(state, &end);
        }
    }

    /// One for each use that is not empty.
    pub(crate) fn accesses(
        &self,
        state: &State,
        stream: usize,
        operation: &Operation,
    ) -> Vec<Access> {
        let device = state.streams[&stream].device;
        let used = operation.uses.iter().filter(|(rows, _)| rows.width > 0);
        let reach = |&(rows, is_written): &(Rows, bool)| {
            let access = self.resolve(state, device, rows, is_written);
            let what = match (&operation.action, &access.place) {
                (Action::Copy, _) | (Action::Signal(_), Place::Pinned { .. }) => return access,
                (_, Place::Device { is_reachable: false, .. }) => "another device's memory",
                (_, Place::Pinned { is_reachable: false }) => {
                    "pinned memory, but not by this device's address for it"
                }
                (_, Place::Pageable) => "host memory that is not pinned",
                _ => return access,
            };
            let name = operation.name();
            self.machine.violation(format!("{name} is given {:#x}, which is {what}", rows.start))
        };
        used.map(reach).collect()
    }
}
