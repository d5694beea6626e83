//! Random graphs, whose steps finish in any order, against a plain evaluation of each.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use fastrand::Rng;
use pillion_config::Definition;
use pillion_runtime::pipeline::flow::{Action, Flow, Place};
use pillion_runtime::pipeline::graph::{Graph, Interface, StepId, ValueId, Work};
use pillion_tensor::signature::{Port, Signature};

use super::bind::bind;

/// The outputs of an answer, or of a part.
type Outputs = Vec<Option<u64>>;

fn mix(values: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(values)
}

fn is_true(flag: u64) -> bool {
    !flag.is_multiple_of(3)
}

fn parts_of(run: u64) -> Vec<u64> {
    (0..run % 4).map(|part| mix((run, part))).collect()
}

/// Many are refused, such as those that pair the parts of two streams.
fn random_graph(random: &mut Rng) -> Option<Graph> {
    let mut tensors = vec!["x".to_owned()];
    let mut text = String::from("inputs = ['x']\n");
    for step in 0..random.usize(1..8) {
        let (kind, has_condition, has_stand_in) =
            (random.u8(..8), random.u8(..4) == 0, random.bool());
        let mut pick =
            || &tensors[random.usize(..tensors.len()).max(random.usize(..tensors.len()))];
        let mut keys = match kind {
            0..2 => format!("model = 'parts', inputs = {{ a = '{}', b = '{}' }}", pick(), pick()),
            2 => format!("collect.y = '{}'", pick()),
            _ => format!("model = 'once', inputs = {{ a = '{}', b = '{}' }}", pick(), pick()),
        };
        if has_condition && kind != 2 {
            keys += &format!(", {} = '{}'", ["when", "unless"][step % 2], pick());
        }
        if has_stand_in && kind > 2 {
            keys += &format!(", otherwise.y = '{}'", pick());
        }
        text += &format!("steps.s{step} = {{ {keys} }}\n");
        tensors.push(format!("s{step}.y"));
    }
    let (last, any) = (tensors.last()?, random.choice(&tensors)?);
    text += &format!("outputs = {{ last = '{last}', any = '{any}' }}");
    let (inputs, outputs) = (["a", "b"].map(Port::named).into(), vec![Port::named("y")]);
    let signature = Arc::new(Signature { inputs, outputs });
    let find = |model: &str| Some(Interface::of(&signature, model == "parts"));
    bind(&Definition::parse(&text).unwrap(), &find).ok()
}

struct Plain<'a>(&'a Graph, u64);

impl Plain<'_> {
    fn run(&self, id: StepId, part: usize) -> Option<u64> {
        let step = &self.0.steps[id];
        let inputs = step.inputs.iter().map(|&(_, value)| self.value(value, part));
        let inputs: Vec<_> = inputs.collect::<Option<_>>()?;
        let holds = |(flag, wanted)| self.value(flag, part).map(is_true) == Some(wanted);
        step.condition.is_none_or(holds).then(|| mix((id, inputs)))
    }

    fn parts(&self, source: StepId) -> Vec<u64> {
        self.run(source, 0).map(parts_of).unwrap_or_default()
    }

    fn value(&self, value: ValueId, part: usize) -> Option<u64> {
        let Some(id) = self.0.values[value].maker else { return Some(self.1) };
        let step = &self.0.steps[id];
        match step.work {
            Work::Collect { from } => {
                let parts = 0..self.parts(from?).len();
                let found = parts.filter_map(|part| self.value(step.inputs[0].1, part));
                Some(mix(found.collect::<Vec<_>>()))
            }
            _ if step.streams() => Some(self.parts(id)[part]),
            _ => self.run(id, part).or_else(|| self.value(step.otherwise.first()?.1, part)),
        }
    }

    fn answers(&self) -> Vec<Outputs> {
        let graph = self.0;
        let outputs = |part| graph.outputs.iter().map(|&value| self.value(value, part)).collect();
        let Some(source) = graph.streamed else { return vec![outputs(0)] };
        let has_news = |outputs: &Outputs| {
            let mut pairs = graph.outputs.iter().zip(outputs);
            pairs.any(|(&value, it)| graph.values[value].scope.is_some() && it.is_some())
        };
        (0..self.parts(source).len()).map(outputs).filter(has_news).collect()
    }
}

enum Running {
    Once(Place, u64),
    Stream(StepId, std::vec::IntoIter<u64>),
}

fn flow_in_any_order(graph: &Arc<Graph>, input: u64, random: &mut Rng) -> Vec<Outputs> {
    let mut made: Vec<Weak<u64>> = Vec::new();
    let mut tensor = |value| {
        std::iter::once(Rc::new(value))
            .inspect(|it| made.push(Rc::downgrade(it)))
            .collect::<Vec<_>>()
            .into_iter()
    };
    let numbers = |tensors: &[Rc<u64>]| tensors.iter().map(|it| **it).collect::<Vec<_>>();
    let outputs = |all: &[Option<Rc<u64>>]| all.iter().map(|it| it.as_deref().copied()).collect();
    let mut flow = Flow::new(graph, |flag: &Rc<u64>| Ok(is_true(**flag)));
    let (mut running, mut answers, mut finishes) = (Vec::new(), Vec::new(), 0);
    flow.start(tensor(input)).unwrap();
    loop {
        for action in std::mem::take(&mut flow.actions) {
            assert_eq!(finishes, 0, "{action:?} comes after the end");
            match action {
                Action::Run(place, inputs) => {
                    let run = mix((place.step, numbers(&inputs)));
                    running.push(match graph.steps[place.step].streams() {
                        true => Running::Stream(place.step, parts_of(run).into_iter()),
                        false => Running::Once(place, run),
                    });
                }
                Action::Join(place, parts) => {
                    running.push(Running::Once(place, mix(numbers(&parts[0]))))
                }
                Action::Credit(_) => {}
                Action::Emit(part) => answers.push(outputs(&part)),
                Action::Finish(last) => {
                    answers.extend(last.map(|last| outputs(&last)));
                    finishes += 1;
                }
            }
        }
        let Some(next) = random.choice(0..running.len()) else { break };
        let outcome = match running.swap_remove(next) {
            Running::Once(place, value) => flow.done(place, tensor(value)),
            Running::Stream(source, mut parts) => match parts.next() {
                Some(part) => {
                    running.push(Running::Stream(source, parts));
                    flow.part(source, tensor(part))
                }
                None => flow.ended(source),
            },
        };
        outcome.unwrap();
    }
    assert_eq!(finishes, 1);
    assert!(made.iter().all(|tensor| tensor.strong_count() == 0), "a tensor outlasts the request");
    answers
}

#[test]
fn the_order_in_which_steps_finish_changes_no_answer() {
    let (mut random, mut fanned_out) = (Rng::with_seed(1), 0);
    for _ in 0..4000 {
        let Some(graph) = random_graph(&mut random).map(Arc::new) else { continue };
        fanned_out += usize::from(graph.steps.iter().any(|step| step.scope.is_some()));
        for input in [(); 4].map(|()| random.u64(..)) {
            let expected = Plain(&graph, input).answers();
            assert_eq!(flow_in_any_order(&graph, input, &mut random), expected, "{graph:#?}");
        }
    }
    assert!(fanned_out > 200, "only {fanned_out} graphs fan out");
}
