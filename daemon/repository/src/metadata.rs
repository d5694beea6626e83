//! What the gateway tells of a model: its configuration, completed from the model itself.

use std::sync::Arc;

use pillion_protocol::{ModelInfo, TensorSpec};
use pillion_tensor::signature::Port;

use super::listing::{Dialect, Listing};
use super::ports;
use crate::proto::model_config::Scheduling;
use crate::proto::{ModelConfig, ModelInput, ModelOutput, TransactionPolicy};

pub struct Metadata {
    pub listing: Arc<Listing>,
    pub config: ModelConfig,
    /// With any batch axis.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The most rows that a request may have, if its configuration says.
    pub most_rows: Option<usize>,
}

impl Metadata {
    pub fn new(info: &ModelInfo, listing: Option<&Arc<Listing>>) -> Self {
        let unlisted =
            || Arc::new(Listing { name: info.name.clone(), version: 1, ..Listing::default() });
        let listing = listing.cloned().unwrap_or_else(unlisted);
        let mut config = ModelConfig { name: listing.name.clone(), ..listing.config.clone() };
        let most_rows = usize::try_from(config.max_batch_size).ok().filter(|&rows| rows > 0);
        let has_rows = |spec: &TensorSpec| {
            spec.shape.as_ref().is_some_and(|it| it.first() == Some(&-1) && it.len() > 1)
        };
        if most_rows.is_none()
            && config.input.is_empty()
            && config.output.is_empty()
            && info.inputs.iter().chain(&info.outputs).all(has_rows)
        {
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
        let stated = |ports: pillion_protocol::Result<Vec<ports::Stated>>| {
            ports.into_iter().flatten().map(|it| it.outer).collect::<Vec<_>>()
        };
        let mut inputs = stated(ports::inputs(&listing.config));
        let unstated =
            info.inputs.iter().filter(|spec| inputs.iter().all(|it| it.name != spec.name));
        inputs.extend(unstated.map(|spec| Port::named(&spec.name)).collect::<Vec<_>>());
        let mut outputs = stated(ports::outputs(&listing.config));
        if outputs.is_empty() {
            outputs.extend(info.outputs.iter().map(|spec| Port::named(&spec.name)));
        }
        complete(&mut inputs, &info.inputs);
        complete(&mut outputs, &info.outputs);
        let mut metadata = Self { listing, config, inputs, outputs, most_rows };
        metadata.list_tensors();
        metadata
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
        let ModelConfig { input, output, .. } = &mut self.config;
        input.resize(self.inputs.len(), ModelInput::default());
        output.resize(self.outputs.len(), ModelOutput::default());
        for (input, port) in input.iter_mut().zip(&self.inputs) {
            (input.name, input.data_type, input.dims) = describe(port);
        }
        for (output, port) in output.iter_mut().zip(&self.outputs) {
            (output.name, output.data_type, output.dims) = describe(port);
        }
    }
}

fn complete(ports: &mut [Port], specs: &[TensorSpec]) {
    for port in ports {
        let spec = specs.iter().find(|spec| spec.name == port.name);
        let own = spec.and_then(|it| Port::described(&it.name, it.dtype, it.shape.as_deref()).ok());
        let Port { dtype, shape, .. } = own.unwrap_or_default();
        (port.dtype, port.shape) = (port.dtype.or(dtype), port.shape.take().or(shape));
    }
}
