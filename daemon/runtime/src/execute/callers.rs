//! Who waits for each running batch, so that a run that nobody waits for can be stopped.

use std::sync::Arc;

use pillion_engine::Interrupt;
use pillion_protocol::{Error, error};
use pillion_scheduler::RunId;

use crate::request::RequestKey;

/// Those of one thread's engines.
pub type Interrupts = Arc<[Arc<dyn Interrupt>]>;

#[derive(Default)]
pub struct Callers {
    waiting: Vec<Caller>,
    /// The runs that an engine has, and whether each has been stopped.
    engines: Vec<(RunId, Interrupts, bool)>,
}

struct Caller {
    run: RunId,
    connection: u64,
    key: RequestKey,
}

impl Callers {
    /// `key` stands for one request, or for all that the run will take.
    pub fn add(&mut self, run: RunId, connection: u64, key: RequestKey) {
        self.waiting.push(Caller { run, connection, key });
    }

    /// Until [`Callers::detach`], these stop the run.
    pub fn attach(&mut self, run: RunId, interrupts: Option<&Interrupts>) {
        self.engines.extend(interrupts.map(|it| (run, it.clone(), false)));
        self.stop_if_abandoned(run);
    }

    pub fn detach(&mut self, run: RunId) {
        let own = self.engines.extract_if(.., |(other, ..)| *other == run);
        let stopped = own.filter(|(.., is_stopped)| *is_stopped);
        stopped.for_each(|(_, interrupts, _)| interrupts.iter().for_each(|it| it.set(None)));
    }

    pub fn finish(&mut self, run: RunId) {
        self.detach(run);
        self.waiting.retain(|caller| caller.run != run);
    }

    pub fn leave(&mut self, key: RequestKey) {
        let left = self.waiting.extract_if(.., |caller| key.covers(caller.key));
        for run in Vec::from_iter(left.map(|caller| caller.run)) {
            self.stop_if_abandoned(run);
        }
    }

    pub fn stop(&mut self, run: RunId, reason: &Error) {
        for (_, interrupts, is_stopped) in self.engines.iter_mut().filter(|it| it.0 == run) {
            *is_stopped = true;
            interrupts.iter().for_each(|it| it.set(Some(reason.clone())));
        }
    }

    pub fn connections(&self, run: RunId) -> impl Iterator<Item = u64> {
        self.waiting.iter().filter(move |it| it.run == run).map(|it| it.connection)
    }

    fn stop_if_abandoned(&mut self, run: RunId) {
        if self.connections(run).next().is_none() {
            self.stop(run, &error!(Cancelled, "the request was cancelled"));
        }
    }
}
