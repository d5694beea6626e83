//! One model's engine on virtual time, where the test says what each batch takes.

use super::*;
use crate::deadline::Refusal;

pub struct LoneEngine {
    pub scheduler: Scheduler<usize>,
    pub queue: QueueId,
    pub now: Instant,
    /// Requests are numbered from 0, refused ones too.
    sent: usize,
}

pub enum Outcome {
    /// In milliseconds.
    Took(f64),
    FailedAfter(f64),
}

impl LoneEngine {
    pub fn new(max_batch: usize) -> Self {
        Self::with(Policy::new(max_batch))
    }

    pub fn with(policy: Policy) -> Self {
        let mut scheduler = Scheduler::new(SLICE, 1, false);
        let queue = scheduler.add_queue(policy, true);
        Self { scheduler, queue, now: Instant::now(), sent: 0 }
    }

    pub fn offer(
        &mut self,
        client: u64,
        work: Work,
        timeout: Option<Duration>,
    ) -> Result<(), Refusal> {
        let (owner, arrived) = (owner([1, 1, client, client]), self.now);
        let deadline = timeout.map(|timeout| arrived + timeout);
        let urgency = Urgency { owner, priority: 0, arrived, deadline, stream: None };
        self.sent += 1;
        let pushed = self.scheduler.push(self.queue, self.sent - 1, work, &urgency, arrived);
        pushed.map_err(|(_, refusal)| refusal)
    }

    /// `count` requests of `rows_each`, from the clients in turn.
    pub fn send(&mut self, clients: u64, count: u64, rows_each: usize) {
        (0..count).for_each(|at| self.offer(1 + at % clients, rows(rows_each, 0), None).unwrap());
    }

    /// Runs the next batch, and gives its rows. `run` gets those and the requests' numbers.
    pub fn step(&mut self, run: impl FnOnce(usize, &[usize]) -> Outcome) -> Option<usize> {
        let mut parts = Vec::new();
        let id = loop {
            match self.scheduler.next(self.queue, self.now, &mut parts) {
                Step::Run(id, _) => break id,
                Step::Wait(until) => self.now = until?,
                Step::Expired(_) => {}
                Step::Stop => return None,
            }
        };
        let rows = parts.iter().map(|part| part.rows.as_ref().map_or(1, Range::len)).sum();
        let requests: Vec<_> = parts.iter().map(|part| part.request).collect();
        let outcome = run(rows, &requests);
        if let Outcome::FailedAfter(_) = outcome {
            self.scheduler.note_failure(id);
        }
        let (Outcome::Took(time) | Outcome::FailedAfter(time)) = outcome;
        self.now += MS.mul_f64(time);
        self.scheduler.finish(id, self.now);
        Some(rows)
    }

    /// Runs all that is queued, and gives each batch's rows. `time` gives milliseconds by rows.
    pub fn drain(&mut self, mut time: impl FnMut(usize) -> f64) -> Vec<usize> {
        std::iter::from_fn(|| self.step(|rows, _| Outcome::Took(time(rows)))).collect()
    }

    /// `count` calls of one row, each after the last one's answer.
    pub fn call(&mut self, count: usize, time: f64) {
        for _ in 0..count {
            self.send(1, 1, 1);
            self.drain(|_| time);
        }
    }
}
