//! The programs that one model lacks, and which to get next. It does no I/O and reads no clock.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use pillion_protocol::Error;
use pillion_tensor::Layout;

/// A shape outside the plan is compiled once this many batches have had it.
pub const RECURS: u32 = 3;
/// Of shapes outside the plan. The one that was last seen longest ago is forgotten.
const REMEMBERED: usize = 1024;
/// After this long, a program that was put off is tried again if a batch asks for it.
const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct CompileQueue {
    /// The planned ones come first, in the plan's order.
    list: Vec<Job>,
    has_tried: bool,
}

#[derive(Clone)]
pub struct Job {
    pub inputs: Vec<Layout>,
    stage: Stage,
    pub is_planned: bool,
    /// How many batches have lacked it.
    pub asks: u32,
    last_asked: Option<Instant>,
}

#[derive(Clone)]
pub enum Stage {
    /// It may be in the cache.
    New,
    NotCached,
    /// For want of memory.
    PutOff(Error, Instant),
    Refused(Error),
}

impl CompileQueue {
    pub fn new(planned: Vec<Vec<Layout>>) -> Self {
        let list: Vec<_> = planned.into_iter().map(|inputs| Job::new(inputs, true)).collect();
        Self { has_tried: !list.is_empty(), list }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.list.iter()
    }

    /// Notes that a batch had these shapes. Gives the job, and whether it is due.
    pub fn ask(&mut self, inputs: &[Layout], now: Instant) -> (&Job, bool) {
        let at = self.list.iter().position(|job| job.inputs == inputs).unwrap_or_else(|| {
            let unplanned = self.list.iter().enumerate().filter(|(_, job)| !job.is_planned);
            if unplanned.clone().count() >= REMEMBERED {
                let stalest = unplanned.min_by_key(|(_, job)| job.last_asked).map(|(at, _)| at);
                stalest.map(|at| self.list.remove(at));
            }
            self.list.push(Job::new(inputs.to_vec(), false));
            self.list.len() - 1
        });
        let job = &mut self.list[at];
        (job.asks, job.last_asked) = (job.asks.saturating_add(1), Some(now));
        // The first ask entitles it to the place of a program that nobody uses.
        if matches!(job.stage, Stage::PutOff(_, since) if job.asks == 1 || now >= since + RETRY) {
            job.stage = Stage::New;
        }
        (&self.list[at], self.is_due(&self.list[at]))
    }

    /// Whatever is cached comes before any compile, and what batches lack before the rest.
    pub fn next(&self) -> Option<&Job> {
        let open = self.iter().filter(|job| matches!(job.stage, Stage::New) || self.is_due(job));
        open.min_by_key(|job| (job.may_compile(), Reverse(job.asks)))
    }

    /// With no stage, the program is installed.
    pub fn settle(&mut self, inputs: &[Layout], stage: Option<Stage>) {
        self.has_tried |= !matches!(stage, Some(Stage::NotCached));
        let Some(at) = self.list.iter().position(|job| job.inputs == inputs) else { return };
        match stage {
            Some(stage) => self.list[at].stage = stage,
            None => _ = self.list.remove(at),
        }
    }

    /// Whether it will be compiled with no further ask. A model with no plan starts on the first
    /// shape that it sees, since many only ever see one.
    pub fn is_due(&self, job: &Job) -> bool {
        matches!(job.stage, Stage::New | Stage::NotCached)
            && (job.is_planned || job.asks >= RECURS || !self.has_tried)
    }
}

impl Job {
    fn new(inputs: Vec<Layout>, is_planned: bool) -> Self {
        Self { inputs, stage: Stage::New, is_planned, asks: 0, last_asked: None }
    }

    /// Otherwise it is only looked for in the cache.
    pub fn may_compile(&self) -> bool {
        matches!(self.stage, Stage::NotCached)
    }

    pub fn obstacle(&self) -> Option<&Error> {
        match &self.stage {
            Stage::PutOff(error, _) | Stage::Refused(error) => Some(error),
            Stage::New | Stage::NotCached => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use pillion_protocol::{DType, error};
    use proptest::prelude::*;

    use super::*;

    fn shape(length: usize) -> Vec<Layout> {
        vec![Layout::new(DType::Float32, &[length])]
    }

    /// With an empty cache. Gives the lengths in the order compiled.
    fn work_off(queue: &mut CompileQueue) -> Vec<usize> {
        let mut compiled = Vec::new();
        while let Some(job) = queue.next().cloned() {
            compiled.extend(job.may_compile().then(|| job.inputs[0].shape[0]));
            queue.settle(&job.inputs, (!job.may_compile()).then_some(Stage::NotCached));
        }
        compiled
    }

    #[test]
    fn what_batches_lack_most_comes_before_the_plans_order() {
        let (mut queue, now) = (CompileQueue::new([1, 2, 3, 4].map(shape).into()), Instant::now());
        [4, 3, 4, 9].iter().for_each(|&length| _ = queue.ask(&shape(length), now));
        assert_eq!(work_off(&mut queue), [4, 3, 1, 2]);
    }

    #[test]
    fn a_program_that_was_put_off_is_tried_again_only_when_asked_for_later() {
        let (mut queue, now) = (CompileQueue::new(vec![shape(1)]), Instant::now());
        queue.ask(&shape(1), now);
        queue.settle(&shape(1), Some(Stage::PutOff(error!(Overloaded, "full"), now)));
        queue.ask(&shape(1), now + RETRY / 2);
        assert!(queue.next().is_none());
        queue.ask(&shape(1), now + RETRY);
        assert_eq!(work_off(&mut queue), [1]);
    }

    #[test]
    fn endless_new_shapes_take_bounded_room_and_one_compile() {
        let (mut queue, now) = (CompileQueue::new(Vec::new()), Instant::now());
        let compiles = (1..2 * REMEMBERED).flat_map(|length| {
            queue.ask(&shape(length), now);
            work_off(&mut queue)
        });
        assert_eq!(compiles.collect::<Vec<_>>(), [1]);
        assert_eq!(queue.list.len(), REMEMBERED);
    }

    proptest! {
        #[test]
        fn exactly_the_planned_and_the_recurring_are_compiled(asked in prop::collection::vec(0..12_usize, 0..40)) {
            let (mut queue, now) = (CompileQueue::new(vec![shape(0)]), Instant::now());
            asked.iter().for_each(|&length| _ = queue.ask(&shape(length), now));
            let mut compiled = work_off(&mut queue);
            compiled.sort_unstable();
            let recurs = |length: &usize| asked.iter().filter(|&other| other == length).count() >= RECURS as usize;
            prop_assert_eq!(compiled, (0..12).filter(|length| *length == 0 || recurs(length)).collect::<Vec<_>>());
        }
    }
}
