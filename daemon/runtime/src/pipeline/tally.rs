//! What each step has done for one request, since its last part was sent.

use pillion_protocol::{BatchReason, Stats};

use super::graph::{Graph, StepId};
use crate::request::StepTally;

pub struct Tally {
    steps: Vec<StepTally>,
    /// Its rows' part of its batches' time.
    own_compute_us: f64,
}

impl Tally {
    pub fn new(graph: &Graph) -> Self {
        let steps = graph.steps.iter().map(|step| step.name.clone());
        let steps = steps.map(|name| StepTally { name, runs: 0, stats: Stats::default() });
        Self { steps: steps.collect(), own_compute_us: 0.0 }
    }

    pub fn add(&mut self, step: StepId, stats: &Stats, own_compute_us: f64) {
        let step = &mut self.steps[step];
        add(&mut step.stats, stats);
        step.runs = step.runs.saturating_add(1);
        self.own_compute_us += own_compute_us;
    }

    /// The sums over all steps, and each step. It then starts again.
    pub fn take(&mut self) -> (Stats, f64, Vec<StepTally>) {
        let (steps, mut all) = (self.steps.clone(), Stats::default());
        steps.iter().filter(|step| step.runs > 0).for_each(|step| add(&mut all, &step.stats));
        self.steps.iter_mut().for_each(|step| (step.runs, step.stats) = Default::default());
        (all, std::mem::take(&mut self.own_compute_us), steps)
    }
}

/// The batch and its reason are those of the largest.
fn add(sum: &mut Stats, one: &Stats) {
    if one.batch_size > sum.batch_size
        || (sum.batch_size == 0 && one.batch_reason == BatchReason::Cached)
    {
        (sum.batch_size, sum.batch_reason) = (one.batch_size, one.batch_reason);
    }
    sum.bytes_copied += one.bytes_copied;
    sum.queue_us += one.queue_us;
    sum.compute_us += one.compute_us;
    sum.fallback = sum.fallback.max(one.fallback);
    sum.replay = sum.replay.max(one.replay);
    sum.device = one.device.or(sum.device);
}
