//! What the gateway tells of a model: its configuration, completed from the model itself.

use std::sync::Arc;

use pillion_protocol::{ModelInfo, TensorSpec};
use pillion_tensor::signature::{Axis, Port};

use super::defaults::with_defaults;
use super::listing::{Dialect, Listing};
use super::ports::{self, Stated};
use crate::proto::model_config::Scheduling;
use crate::proto::{ModelConfig, ModelInput, ModelOutput, Reshape, TransactionPolicy};

pub struct Metadata {
    pub listing: Arc<Listing>,
    pub config: ModelConfig,
    /// With any batch axis.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The most rows that a request may have, if its configuration says.
    pub most_rows: Option<usize>,
    /// Whether Triton takes its tensors' first axis for a batch's, though we may form no batches.
    pub batches_in_triton: bool,
    /// The inputs and the outputs that have more axes here than in the model, all of length 1.
    pub widened: [Vec<Stated>; 2],
}

impl Metadata {
    pub fn new(info: &ModelInfo, listing: Option<&Arc<Listing>>) -> Self {
        let unlisted =
            || Arc::new(Listing { name: info.name.clone(), version: 1, ..Listing::default() });
        let listing = listing.cloned().unwrap_or_else(unlisted);
        let mut config = ModelConfig { name: listing.name.clone(), ..listing.config.clone() };
        let most_rows = usize::try_from(config.max_batch_size).ok().filter(|&rows| rows > 0);
        let widens = listing.is_tritons() && !listing.is_python() && !config.is_ensemble();
        let has_rows = |spec: &TensorSpec| {
            spec.shape
                .as_ref()
                .is_some_and(|it| it.first() == Some(&-1) && (widens || it.len() > 1))
        };
        let may_batch = config.input.is_empty()
            && config.output.is_empty()
            && config.sequences().is_none()
            && info.inputs.iter().chain(&info.outputs).all(has_rows);
        if most_rows.is_none() && may_batch {
            config.max_batch_size = info.max_batch.map_or(0, u32::cast_signed);
        }
        if config.max_batch_size > 0 && info.max_batch.is_some() {
            config.scheduling.get_or_insert(Scheduling::DynamicBatching(Default::default()));
        }
        if info.streams {
            config.model_transaction_policy = Some(TransactionPolicy { decoupled: true });
        }
        if config.platform.is_empty() && config.backend.is_empty() {
            config.backend = info.engine.clone();
        }
        let stated = |ports: pillion_protocol::Result<Vec<Stated>>| {
            ports.into_iter().flatten().map(|it| it.outer).collect::<Vec<_>>()
        };
        let mut inputs = stated(ports::inputs(&listing.config));
        let sequences = listing.config.sequences().cloned().unwrap_or_default();
        let known = Vec::from_iter(inputs.iter().map(|it| &*it.name).chain(sequences.own_inputs()));
        let unstated = info.inputs.iter().filter(|spec| !known.contains(&&*spec.name));
        inputs.extend(unstated.map(|spec| Port::named(&spec.name)).collect::<Vec<_>>());
        let mut outputs = stated(ports::outputs(&listing.config));
        if outputs.is_empty() {
            let is_state = |name: &String| sequences.state.iter().any(|it| it.output_name == *name);
            let names = info.outputs.iter().map(|spec| &spec.name);
            outputs.extend(names.filter(|&name| !is_state(name)).map(Port::named));
        }
        let batches_in_triton = most_rows.is_some() || may_batch;
        let widening = widens.then_some((&config, batches_in_triton));
        let widened = [(&mut inputs, &info.inputs), (&mut outputs, &info.outputs)]
            .map(|(ports, specs)| complete(ports, specs, widening));
        let mut metadata =
            Self { listing, config, inputs, outputs, most_rows, batches_in_triton, widened };
        metadata.list_tensors();
        metadata
    }

    /// With what Triton fills in, for a model that runs on `gpus`.
    pub fn with_defaults(mut self, gpus: &[usize]) -> Self {
        if self.listing.is_tritons() {
            self.config = with_defaults(self.config, gpus);
        }
        self
    }

    pub fn follows_amd(&self) -> bool {
        self.listing.dialect == Dialect::Amd
    }

    /// Whether its tensors' first axis is a batch's.
    pub fn has_rows(&self) -> bool {
        self.config.max_batch_size > 0
    }

    fn list_tensors(&mut self) {
        let skipped = usize::from(self.has_rows());
        let describe = |port: &Port| {
            let dims =
                port.spec().shape.map_or(vec![-1], |it| it.into_iter().skip(skipped).collect());
            (port.name.clone(), ports::data_type(port.dtype), dims)
        };
        let reshape = |widened: &[Stated], port: &Port| {
            let inner = widened.iter().find(|it| it.outer.name == port.name)?.inner.spec().shape?;
            (!inner.is_empty()).then(|| Reshape { shape: inner[skipped..].into() })
        };
        let ModelConfig { input, output, .. } = &mut self.config;
        input.resize(self.inputs.len(), ModelInput::default());
        output.resize(self.outputs.len(), ModelOutput::default());
        for (input, port) in input.iter_mut().zip(&self.inputs) {
            (input.name, input.data_type, input.dims) = describe(port);
            input.reshape = input.reshape.take().or_else(|| reshape(&self.widened[0], port));
        }
        for (output, port) in output.iter_mut().zip(&self.outputs) {
            (output.name, output.data_type, output.dims) = describe(port);
            output.reshape = output.reshape.take().or_else(|| reshape(&self.widened[1], port));
        }
    }
}

/// Gives those that are widened. `widening` is absent if none may be, and says whether they have rows.
fn complete(
    ports: &mut [Port],
    specs: &[TensorSpec],
    widening: Option<(&ModelConfig, bool)>,
) -> Vec<Stated> {
    let mut widened = Vec::new();
    for port in ports {
        let spec = specs.iter().find(|spec| spec.name == port.name);
        let own = spec.and_then(|it| Port::described(&it.name, it.dtype, it.shape.as_deref()).ok());
        let inner = own.unwrap_or_default();
        let outer = widening.and_then(|(config, has_rows)| widen(config, has_rows, port, &inner));
        port.dtype = port.dtype.or(inner.dtype);
        port.shape = port.shape.take().or_else(|| inner.shape.clone());
        widened.extend(
            outer
                .map(|shape| Stated { outer: Port { shape: Some(shape), ..inner.clone() }, inner }),
        );
    }
    widened
}

/// In Triton, every tensor has an axis beside its batch's. Gives the shape that requests must have,
/// unless that is the model's own.
fn widen(config: &ModelConfig, has_rows: bool, stated: &mut Port, own: &Port) -> Option<Vec<Axis>> {
    let axes = own.shape.as_deref()?;
    if stated.shape.is_none() && matches!((axes, has_rows), ([], _) | ([Axis::Free(_)], true)) {
        let rows = has_rows.then_some(Axis::Free(None));
        stated.shape = Some(rows.into_iter().chain([Axis::Fixed(1)]).collect());
        if !axes.is_empty() {
            return stated.shape.clone();
        }
    }
    let rank = stated.shape.as_ref()?.len();
    (axes.is_empty() && ports::holds_a_scalar(config, stated)).then(|| vec![Axis::Fixed(1); rank])
}
