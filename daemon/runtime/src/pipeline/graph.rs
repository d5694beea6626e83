//! A pipeline that has been checked: its steps in an order that can run, and the tensors between.

use std::sync::Arc;

use bytesize::ByteSize;
use pillion_protocol::Error;
use pillion_tensor::about;
use pillion_tensor::signature::{Port, Signature};

use crate::sequence::StateSettings;

use super::refit::Refit;

/// The most that a pipeline has.
pub const STEPS: usize = 256;

pub type StepId = usize;
pub type ValueId = usize;
/// The step that streams, for what exists once for each of its parts. `None` for what exists once.
pub type Scope = Option<StepId>;

/// What a pipeline must know of a model.
#[derive(Clone)]
pub struct Interface {
    pub signature: Arc<Signature>,
    /// `None` for a pipeline that has a step whose model is not known.
    pub streams: Option<bool>,
    /// Whether Triton takes its tensors' first axis for a batch's. Only ensembles ask.
    pub has_rows: bool,
    /// Each input that is state, with the output that feeds it.
    pub state: Vec<(String, String)>,
}

#[derive(Debug, PartialEq)]
pub struct Graph {
    pub signature: Arc<Signature>,
    pub steps: Vec<Step>,
    /// The pipeline's inputs come first.
    pub values: Vec<Value>,
    /// In the signature's order.
    pub outputs: Vec<ValueId>,
    /// By output. Empty unless it is an ensemble.
    pub refits: Vec<Option<Refit>>,
    /// Present if the pipeline streams.
    pub streamed: Scope,
    pub state: StateSettings,
}

#[derive(Debug, PartialEq)]
pub struct Value {
    /// Its name is as the definition has it, such as `detect.boxes`.
    pub port: Port,
    pub scope: Scope,
    pub maker: Option<StepId>,
    /// By steps of its own scope, by streams, and by whatever comes after its scope.
    pub uses: usize,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub name: Arc<str>,
    pub work: Work,
    /// It runs once there.
    pub scope: Scope,
    /// By the model's names. Of a step that collects, in the order of its outputs.
    pub inputs: Vec<(String, ValueId)>,
    /// By input. Empty unless it is an ensemble's.
    pub refits: Vec<Option<Refit>>,
    /// Those that anything uses.
    pub outputs: Vec<(String, ValueId)>,
    /// With the truth that it must have.
    pub condition: Option<(ValueId, bool)>,
    /// An output, and what stands in for it.
    pub otherwise: Vec<(ValueId, ValueId)>,
    pub cache: Option<ByteSize>,
    /// Of a step that streams: what its parts use from outside, until the last is done.
    pub borrowed: Vec<ValueId>,
}

#[derive(Debug, PartialEq)]
pub enum Work {
    /// `is_known` is false for a model that was not there to check against.
    Run {
        model: String,
        streams: bool,
        is_known: bool,
    },
    Collect {
        from: Scope,
    },
}

impl Interface {
    pub fn of(signature: &Arc<Signature>, streams: bool) -> Self {
        Self {
            signature: signature.clone(),
            streams: Some(streams),
            has_rows: false,
            state: Vec::new(),
        }
    }
}

impl Graph {
    pub fn interface(&self) -> Interface {
        let streams = self.steps.iter().all(Step::is_known).then_some(self.streamed.is_some());
        let state = self.state.pairs.clone().into_iter().collect();
        Interface { signature: self.signature.clone(), streams, has_rows: false, state }
    }
}

impl Step {
    pub fn is_known(&self) -> bool {
        !matches!(self.work, Work::Run { is_known: false, .. })
    }

    /// All that must be settled before it can start.
    pub fn needs(&self) -> impl Iterator<Item = ValueId> + Clone {
        let inputs = self.inputs.iter().map(|&(_, value)| value);
        let stand_ins = self.otherwise.iter().map(|&(_, value)| value);
        inputs.chain(self.condition.map(|(value, _)| value)).chain(stand_ins)
    }

    pub fn streams(&self) -> bool {
        matches!(self.work, Work::Run { streams: true, .. })
    }

    pub fn model(&self) -> Option<&str> {
        let Work::Run { model, .. } = &self.work else { return None };
        Some(model)
    }
}

pub fn in_step(name: &str, error: Error) -> Error {
    about(format_args!("step {name:?}"), error)
}
