//! Which of a model's outputs feed which of its inputs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::{Axis, Port, Signature, find_port};
use pillion_tensor::{Layout, Tensor, about};

use super::slab::Slab;

const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// A model's `state` and `sequence_timeout`, as they are written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StateSettings {
    /// For each input, the output that feeds it.
    pub pairs: BTreeMap<String, String>,
    pub idle_limit: Option<Duration>,
}

/// [`StateSettings`] that fit a model.
pub struct StateMap {
    /// What a sequence's requests are checked against: every output, and the inputs that are no state.
    pub signature: Arc<Signature>,
    pub pairs: Vec<Pair>,
    pub idle_limit: Duration,
    pub(super) slab: Slab,
}

pub struct Pair {
    pub input: Port,
    /// Into the signature's outputs.
    pub output: usize,
}

impl StateMap {
    /// `None` for a model that has no state.
    pub fn of(model: &Signature, settings: &StateSettings) -> Result<Option<Arc<Self>>> {
        if !settings.pairs.is_empty() {
            return Self::new(model, settings, &[]).map(Some);
        } else if settings.idle_limit.is_some() {
            fail!(InvalidRequest, "`sequence_timeout` has no effect without `state`");
        }
        Ok(None)
    }

    /// `controls` are inputs that the daemon gives with each request, and the caller does not.
    pub fn new(
        model: &Signature,
        settings: &StateSettings,
        controls: &[&str],
    ) -> Result<Arc<Self>> {
        let mut pairs: Vec<Pair> = Vec::new();
        for (input, output) in &settings.pairs {
            let pair = Pair::new(model, input, output).map_err(|error| about("`state`", error))?;
            if pairs.iter().any(|earlier| earlier.output == pair.output) {
                fail!(InvalidRequest, "`state`: output {output:?} can feed only one input");
            }
            pairs.push(pair);
        }
        let is_the_callers = |port: &&Port| {
            !settings.pairs.contains_key(&port.name) && !controls.contains(&&*port.name)
        };
        let inputs = model.inputs.iter().filter(is_the_callers).map(unchecked).collect();
        let outputs = model.outputs.iter().map(unchecked).collect();
        let signature = Arc::new(Signature { inputs, outputs });
        let idle_limit = settings.idle_limit.unwrap_or(IDLE_LIMIT);
        Ok(Arc::new(Self { signature, pairs, idle_limit, slab: Slab::default() }))
    }

    /// Each input that is state, with its output.
    pub fn names(&self) -> Vec<(String, String)> {
        let output = |pair: &Pair| self.signature.outputs[pair.output].name.clone();
        self.pairs.iter().map(|pair| (pair.input.name.clone(), output(pair))).collect()
    }

    /// What a request gets if it names no outputs: all but the state, unless that leaves none.
    pub fn default_outputs(&self) -> impl Iterator<Item = &str> {
        let is_all_state = self.pairs.len() == self.signature.outputs.len();
        let outputs = self.signature.outputs.iter().enumerate();
        outputs
            .filter(move |&(index, _)| is_all_state || self.fed_by(index).is_none())
            .map(|(_, port)| &*port.name)
    }

    /// The pair that has this output.
    pub(super) fn fed_by(&self, output: usize) -> Option<usize> {
        self.pairs.iter().position(|pair| pair.output == output)
    }

    /// Of a state's zeros, when `inputs` are those of the sequence's first request.
    pub(super) fn first_layout(&self, state: &Port, inputs: &[Tensor]) -> Result<Layout> {
        let layouts = || inputs.iter().map(|input| &input.layout);
        let free = state.shape.iter().flatten().filter(|it| matches!(it, Axis::Free(_))).count();
        let has_rows = |port: &Port| port.batch_axis.get().is_some_and(|axis| port.is_free(axis));
        let mut given = self.signature.inputs.iter().zip(layouts());
        let rows = given.find(|(port, _)| has_rows(port)).and_then(|(port, it)| port.rows(it));
        // A model that is not batched has no batch axis on record.
        let length = |axis, name: Option<&str>| {
            let mut named = self.signature.named_axes(layouts());
            let named = named.find(|&(other, ..)| Some(other) == name).map(|(.., length)| length);
            named.or(rows.filter(|_| free == 1 || state.batch_axis.get() == Some(axis)))
        };
        state.layout(length).ok_or_else(|| {
            error!(
                InvalidRequest,
                "the model does not settle the type and shape of state {}; give its first value \
                 when the sequence starts",
                state.spec()
            )
        })
    }
}

impl Pair {
    fn new(model: &Signature, input: &str, output: &str) -> Result<Self> {
        let input = &model.inputs[find_port(&model.inputs, "input", input, 0)?];
        let index = find_port(&model.outputs, "output", output, 0)?;
        let output = &model.outputs[index];
        // Files often declare an output's shape wrongly, so only a run can refuse that.
        if input.dtype.zip(output.dtype).is_some_and(|(taken, given)| taken != given) {
            fail!(InvalidRequest, "output {} cannot feed input {}", output.spec(), input.spec());
        }
        Ok(Self { input: input.clone(), output: index })
    }
}

/// Values are checked once, for the model's own request.
fn unchecked(port: &Port) -> Port {
    Port { private: false, indexes: Vec::new(), exact_up_to: None, ..port.clone() }
}
