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

pub struct CompileQueue {
    /// The planned ones come first, in the plan's order.
    list: Vec<Wish>,
    has_tried: bool,
}

pub struct Wish {
    pub inputs: Vec<Layout>,
    pub state: State,
    pub is_planned: bool,
    pub asks: u32,
    last_asked: Option<Instant>,
}

pub enum State {
    /// It may be in the cache.
    New,
    NotCached,
    /// For want of memory.
    PutOff(Error, Instant),
    Refused(Error),
}

pub struct Errand {
    pub inputs: Vec<Layout>,
    pub may_compile: bool,
    pub is_planned: bool,
    pub is_asked_for: bool,
}

impl CompileQueue {
    pub fn new(planned: Vec<Vec<Layout>>) -> Self {
        let wish = |inputs| Wish {
            inputs,
            state: State::New,
            is_planned: true,
            asks: 0,
            last_asked: None,
        };
        Self { has_tried: !planned.is_empty(), list: planned.into_iter().map(wish).collect() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Wish> {
        self.list.iter()
    }

    /// Notes that a batch had these shapes. Gives the wish, and whether it is due.
    pub fn ask(&mut self, inputs: &[Layout], now: Instant) -> (&Wish, bool) {
        let at = self.list.iter().position(|wish| wish.inputs == inputs).unwrap_or_else(|| {
            let unplanned = self.list.iter().enumerate().filter(|(_, wish)| !wish.is_planned);
            if unplanned.clone().count() >= REMEMBERED {
                let stalest = unplanned.min_by_key(|(_, wish)| wish.last_asked).map(|(at, _)| at);
                stalest.map(|at| self.list.remove(at));
            }
            self.list.push(Wish {
                inputs: inputs.to_vec(),
                state: State::New,
                is_planned: false,
                asks: 0,
                last_asked: None,
            });
            self.list.len() - 1
        });
        let wish = &mut self.list[at];
        (wish.asks, wish.last_asked) = (wish.asks.saturating_add(1), Some(now));
        // The first ask entitles it to the place of a program that nobody uses.
        if matches!(wish.state, State::PutOff(_, since) if wish.asks == 1 || now >= since + RETRY) {
            wish.state = State::New;
        }
        (&self.list[at], self.is_due(&self.list[at]))
    }

    /// Whatever is cached comes before any compile, and what batches lack before the rest.
    pub fn next(&self) -> Option<Errand> {
        let open =
            self.list.iter().filter(|wish| matches!(wish.state, State::New) || self.is_due(wish));
        let wish =
            open.min_by_key(|wish| (matches!(wish.state, State::NotCached), Reverse(wish.asks)))?;
        Some(Errand {
            inputs: wish.inputs.clone(),
            may_compile: matches!(wish.state, State::NotCached),
            is_planned: wish.is_planned,
            is_asked_for: wish.asks > 0,
        })
    }

    /// With no state, the wish has come true.
    pub fn settle(&mut self, inputs: &[Layout], state: Option<State>) {
        self.has_tried |= !matches!(state, Some(State::NotCached));
        let Some(at) = self.list.iter().position(|wish| wish.inputs == inputs) else { return };
        match state {
            Some(state) => self.list[at].state = state,
            None => _ = self.list.remove(at),
        }
    }

    /// Whether it will be compiled with no further ask. A model with no plan starts on the first
    /// shape that it sees, since many only ever see one.
    pub fn is_due(&self, wish: &Wish) -> bool {
        matches!(wish.state, State::New | State::NotCached)
            && (wish.is_planned || wish.asks >= RECURS || !self.has_tried)
    }
}

impl Wish {
    pub fn obstacle(&self) -> Option<&Error> {
        match &self.state {
            State::PutOff(error, _) | State::Refused(error) => Some(error),
            State::New | State::NotCached => None,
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
    fn work_off(wishes: &mut CompileQueue) -> Vec<usize> {
        let mut compiled = Vec::new();
        while let Some(Errand { inputs, may_compile, .. }) = wishes.next() {
            compiled.extend(may_compile.then(|| inputs[0].shape[0]));
            wishes.settle(&inputs, (!may_compile).then_some(State::NotCached));
        }
        compiled
    }

    #[test]
    fn what_batches_lack_most_comes_before_the_plans_order() {
        let (mut wishes, now) = (CompileQueue::new([1, 2, 3, 4].map(shape).into()), Instant::now());
        [4, 3, 4, 9].iter().for_each(|&length| _ = wishes.ask(&shape(length), now));
        assert_eq!(work_off(&mut wishes), [4, 3, 1, 2]);
    }

    #[test]
    fn a_program_that_was_put_off_is_tried_again_only_when_asked_for_later() {
        let (mut wishes, now) = (CompileQueue::new(vec![shape(1)]), Instant::now());
        wishes.ask(&shape(1), now);
        wishes.settle(&shape(1), Some(State::PutOff(error!(Overloaded, "full"), now)));
        wishes.ask(&shape(1), now + RETRY / 2);
        assert!(wishes.next().is_none());
        wishes.ask(&shape(1), now + RETRY);
        assert_eq!(work_off(&mut wishes), [1]);
    }

    #[test]
    fn endless_new_shapes_take_bounded_room_and_one_compile() {
        let (mut wishes, now) = (CompileQueue::new(Vec::new()), Instant::now());
        let compiles = (1..2 * REMEMBERED).flat_map(|length| {
            wishes.ask(&shape(length), now);
            work_off(&mut wishes)
        });
        assert_eq!(compiles.collect::<Vec<_>>(), [1]);
        assert_eq!(wishes.list.len(), REMEMBERED);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn exactly_the_planned_and_the_recurring_are_compiled(asked in prop::collection::vec(0..12_usize, 0..40)) {
            let (mut wishes, now) = (CompileQueue::new(vec![shape(0)]), Instant::now());
            asked.iter().for_each(|&length| _ = wishes.ask(&shape(length), now));
            let mut compiled = work_off(&mut wishes);
            compiled.sort_unstable();
            let recurs = |length: &usize| asked.iter().filter(|&other| other == length).count() >= RECURS as usize;
            prop_assert_eq!(compiled, (0..12).filter(|length| *length == 0 || recurs(length)).collect::<Vec<_>>());
        }
    }
}
