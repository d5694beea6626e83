//! One request's way through a graph. It does no I/O: it is told what has happened, and says what
//! to do. A `V` is a tensor, which it holds only until its last use.

use std::collections::VecDeque;
use std::sync::Arc;

use pillion_protocol::{Result, fail};
use pillion_tensor::Few;

use super::graph::in_step;
use super::graph::{Graph, Scope, Step, StepId, ValueId, Work};

/// How many parts of a stream that the caller does not read may be on their way at once.
pub const FAN_OUT: usize = 64;
/// The most parts of a stream that is collected.
pub const COLLECTED: u64 = 1 << 16;

/// One run of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub step: StepId,
    /// Of its scope's stream, or 0.
    pub part: u64,
}

#[derive(Debug)]
pub enum Action<V> {
    /// [`Flow::done`] must follow, or for a step that streams [`Flow::part`] and [`Flow::ended`].
    Run(Place, Few<V>),
    /// For each of a step's outputs, the tensors to join. [`Flow::done`] must follow.
    Join(Place, Vec<Vec<V>>),
    /// A stream's part has been used up, and will never reach the caller.
    Credit(StepId),
    /// The outputs of the caller's next part, with `None` for those that were skipped.
    Emit(Few<Option<V>>),
    /// Likewise for its answer. `None` ends its stream.
    Finish(Option<Few<Option<V>>>),
}

/// Reads a condition.
pub type Test<V> = fn(&V) -> Result<bool>;

pub struct Flow<V> {
    graph: Arc<Graph>,
    test: Test<V>,
    root: Frame<V>,
    /// One for each stream that has started and is not used up.
    fans: Vec<Fan<V>>,
    /// By step, and then by its output.
    collected: Vec<(StepId, Vec<Vec<V>>)>,
    /// In the order in which they must be done.
    pub actions: VecDeque<Action<V>>,
}

/// The tensors and steps of one scope, once.
struct Frame<V> {
    /// Each with the uses that it has left.
    values: Vec<(Slot<V>, usize)>,
    steps: Vec<Progress>,
    /// No earlier step is waiting.
    first_waiting: StepId,
    unfinished: usize,
}

enum Slot<V> {
    Pending,
    Skipped,
    Ready(V),
    Freed,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Waiting,
    Running,
    /// Or it belongs to another scope.
    Done,
}

struct Fan<V> {
    source: StepId,
    /// The oldest first. They leave in that order.
    frames: VecDeque<Frame<V>>,
    retired: u64,
    has_ended: bool,
}

impl<V: Clone> Flow<V> {
    pub fn new(graph: &Arc<Graph>, test: Test<V>) -> Self {
        let (graph, root) = (graph.clone(), Frame::new(graph, None));
        let (fans, collected, actions) = Default::default();
        Self { graph, test, root, fans, collected, actions }
    }

    /// After an error from this or any other event, nothing more may be told.
    pub fn start(&mut self, inputs: impl Iterator<Item = V>) -> Result<()> {
        inputs.enumerate().for_each(|(value, input)| self.root.set(value, Slot::Ready(input)));
        self.advance_root()
    }

    /// `outputs` are in the order of the step's.
    pub fn done(
        &mut self,
        Place { step, part }: Place,
        outputs: impl Iterator<Item = V>,
    ) -> Result<()> {
        let Self { graph, root, fans, .. } = self;
        let fan = fans.iter().position(|fan| Some(fan.source) == graph.steps[step].scope);
        let frame = fan.map(|fan| (fan, (part - fans[fan].retired) as usize));
        let own = frame.map_or(root, |(fan, frame)| &mut fans[fan].frames[frame]);
        own.set_outputs(&graph.steps[step], outputs);
        own.finish(step);
        frame.map_or(Ok(()), |(fan, frame)| self.advance_part(fan, frame))?;
        self.advance(frame.is_none())
    }

    pub fn part(&mut self, source: StepId, outputs: impl Iterator<Item = V>) -> Result<()> {
        let Some(at) = self.fans.iter().position(|fan| fan.source == source) else { return Ok(()) };
        let (fan, mut frame) = (&mut self.fans[at], Frame::new(&self.graph, Some(source)));
        let is_collected = |step: &Step| step.work == Work::Collect { from: Some(source) };
        if fan.retired + fan.frames.len() as u64 >= COLLECTED
            && self.graph.steps.iter().any(is_collected)
        {
            let name = &self.graph.steps[source].name;
            fail!(
                Overloaded,
                "step {name:?}: a stream that is collected has at most {COLLECTED} parts"
            );
        }
        frame.set_outputs(&self.graph.steps[source], outputs);
        fan.frames.push_back(frame);
        let newest = fan.frames.len() - 1;
        self.advance_part(at, newest)?;
        self.advance(false)
    }

    pub fn ended(&mut self, source: StepId) -> Result<()> {
        self.fans.iter_mut().for_each(|fan| fan.has_ended |= fan.source == source);
        self.advance(false)
    }

    /// Lets go of every tensor.
    pub fn abandon(&mut self) {
        self.root.values.clear();
        self.fans.clear();
        self.collected.clear();
        self.actions.clear();
    }

    fn advance(&mut self, has_root_changed: bool) -> Result<()> {
        if has_root_changed || self.retire() { self.advance_root() } else { Ok(()) }
    }

    fn advance_root(&mut self) -> Result<()> {
        loop {
            let Self { graph, test, root, fans, collected, actions } = self;
            for (id, step) in graph.steps.iter().enumerate().skip(root.first_waiting) {
                let place = Place { step: id, part: 0 };
                match step.work {
                    _ if root.steps[id] != Progress::Waiting => {}
                    Work::Collect { from }
                        if from.is_some_and(|it| root.steps[it] != Progress::Done) => {}
                    Work::Collect { .. } => {
                        let at = collected.iter().position(|&(step, _)| step == id);
                        let none = || vec![Vec::new(); step.inputs.len()];
                        let parts = at.map_or_else(none, |at| collected.swap_remove(at).1);
                        root.steps[id] = Progress::Running;
                        actions.push_back(Action::Join(place, parts));
                    }
                    Work::Run { streams, .. } => {
                        root.try_step(graph, place, None, *test, actions)?;
                        match root.steps[id] {
                            Progress::Running if streams => fans.push(Fan {
                                source: id,
                                frames: VecDeque::new(),
                                retired: 0,
                                has_ended: false,
                            }),
                            Progress::Done => step.borrowed.iter().for_each(|&it| root.release(it)),
                            _ => {}
                        }
                    }
                }
            }
            root.skip_started();
            for fan in 0..self.fans.len() {
                (0..self.fans[fan].frames.len())
                    .try_for_each(|frame| self.advance_part(fan, frame))?;
            }
            if !self.retire() {
                break;
            }
        }
        if self.root.unfinished == 0 {
            let outputs =
                self.graph.outputs.iter().map(|&value| self.root.values[value].0.tensor());
            self.actions.push_back(Action::Finish(
                self.graph.streamed.is_none().then(|| outputs.collect()),
            ));
            self.root.values.clear();
        }
        Ok(())
    }

    fn advance_part(&mut self, fan: usize, frame: usize) -> Result<()> {
        let Self { graph, test, root, fans, actions, .. } = self;
        let (part, frame) = (fans[fan].retired + frame as u64, &mut fans[fan].frames[frame]);
        for step in frame.first_waiting..graph.steps.len() {
            if frame.steps[step] == Progress::Waiting {
                frame.try_step(graph, Place { step, part }, Some(root), *test, actions)?;
            }
        }
        frame.skip_started();
        Ok(())
    }

    /// Passes on the parts that are done, in order. Gives whether that used a stream up.
    fn retire(&mut self) -> bool {
        let Self { graph, root, fans, collected, actions, .. } = self;
        let before = fans.len();
        fans.retain_mut(|fan| {
            let (scope, borrowed) = (Some(fan.source), &graph.steps[fan.source].borrowed);
            let has_all = borrowed.iter().all(|&it| !matches!(root.values[it].0, Slot::Pending));
            while fan.frames.front().is_some_and(|frame| has_all && frame.unfinished == 0)
                && let Some(frame) = fan.frames.pop_front()
            {
                fan.retired += 1;
                frame.add_to(graph, scope, collected);
                let is_own = |&value: &ValueId| graph.values[value].scope == scope;
                let has_news = |value: &ValueId| {
                    is_own(value) && matches!(frame.values[*value].0, Slot::Ready(_))
                };
                let output = |value: &ValueId| {
                    if is_own(value) { &frame } else { &*root }.values[*value].0.tensor()
                };
                actions.push_back(match graph.outputs.iter().any(has_news) {
                    true => Action::Emit(graph.outputs.iter().map(output).collect()),
                    false => Action::Credit(fan.source),
                });
            }
            let is_used_up = fan.has_ended && fan.frames.is_empty();
            if is_used_up {
                borrowed.iter().for_each(|&value| root.release(value));
                root.finish(fan.source);
            }
            !is_used_up
        });
        fans.len() < before
    }
}

impl<V: Clone> Frame<V> {
    fn new(graph: &Graph, scope: Scope) -> Self {
        let progress =
            |step: &Step| if step.scope == scope { Progress::Waiting } else { Progress::Done };
        Self {
            values: graph.values.iter().map(|value| (Slot::Pending, value.uses)).collect(),
            steps: graph.steps.iter().map(progress).collect(),
            first_waiting: 0,
            unfinished: graph.steps.iter().filter(|step| step.scope == scope).count(),
        }
    }

    /// Starts or skips a step, if all that it needs is settled. A part's frame is given the root's.
    fn try_step(
        &mut self,
        graph: &Graph,
        place: Place,
        root: Option<&Self>,
        test: Test<V>,
        actions: &mut VecDeque<Action<V>>,
    ) -> Result<()> {
        let step = &graph.steps[place.step];
        let is_own = |&value: &ValueId| graph.values[value].scope == step.scope;
        let slot = |value| &root.filter(|_| !is_own(&value)).unwrap_or(self).values[value].0;
        if step.needs().any(|value| matches!(slot(value), Slot::Pending)) {
            return Ok(());
        }
        let inputs: Option<Few<V>> = step.inputs.iter().map(|&(_, it)| slot(it).tensor()).collect();
        let is_wanted = match step.condition.map(|(value, wanted)| (slot(value), wanted)) {
            Some((Slot::Ready(flag), wanted)) => {
                test(flag).map_err(|it| in_step(&step.name, it))? == wanted
            }
            condition => condition.is_none(),
        };
        match inputs.filter(|_| is_wanted) {
            Some(inputs) => {
                self.steps[place.step] = Progress::Running;
                actions.push_back(Action::Run(place, inputs));
            }
            None => {
                let stand_in = |&(_, output): &(String, ValueId)| {
                    let other = step.otherwise.iter().find(|&&(own, _)| own == output);
                    (
                        output,
                        other
                            .and_then(|&(_, it)| slot(it).tensor())
                            .map_or(Slot::Skipped, Slot::Ready),
                    )
                };
                let outputs: Few<_> = step.outputs.iter().map(stand_in).collect();
                outputs.into_iter().for_each(|(value, slot)| self.set(value, slot));
                self.finish(place.step);
            }
        }
        step.needs().filter(is_own).for_each(|value| self.release(value));
        Ok(())
    }

    /// Adds its tensors to those of each step that collects its stream.
    fn add_to(&self, graph: &Graph, from: Scope, collected: &mut Vec<(StepId, Vec<Vec<V>>)>) {
        for (id, step) in
            graph.steps.iter().enumerate().filter(|(_, it)| it.work == Work::Collect { from })
        {
            let at = collected.iter().position(|&(known, _)| known == id).unwrap_or_else(|| {
                collected.push((id, vec![Vec::new(); step.inputs.len()]));
                collected.len() - 1
            });
            for (parts, &(_, value)) in collected[at].1.iter_mut().zip(&step.inputs) {
                parts.extend(self.values[value].0.tensor());
            }
        }
    }

    fn set_outputs(&mut self, step: &Step, outputs: impl Iterator<Item = V>) {
        step.outputs
            .iter()
            .zip(outputs)
            .for_each(|(&(_, value), it)| self.set(value, Slot::Ready(it)));
    }

    fn set(&mut self, value: ValueId, slot: Slot<V>) {
        let (own, uses) = &mut self.values[value];
        *own = if *uses > 0 { slot } else { Slot::Freed };
    }

    fn release(&mut self, value: ValueId) {
        let (slot, uses) = &mut self.values[value];
        *uses -= 1;
        if *uses == 0 {
            *slot = Slot::Freed;
        }
    }

    fn finish(&mut self, step: StepId) {
        self.steps[step] = Progress::Done;
        self.unfinished -= 1;
    }

    fn skip_started(&mut self) {
        let later = &self.steps[self.first_waiting..];
        self.first_waiting += later.iter().take_while(|&&it| it != Progress::Waiting).count();
    }
}

impl<V: Clone> Slot<V> {
    fn tensor(&self) -> Option<V> {
        if let Self::Ready(tensor) = self { Some(tensor.clone()) } else { None }
    }
}
