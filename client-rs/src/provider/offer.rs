use pillion_protocol::{Body, Builder, DType, TensorSpec, body, wire};

use crate::{Device, LoadOptions};

/// What a provider takes and gives, for [`crate::Client::provide`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Offer {
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    settings: LoadOptions,
    pub(super) streams: bool,
    pub(super) device: Option<Device>,
}

impl Offer {
    /// One with no inputs or outputs, whose requests each run alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. -1 marks an axis of any length.
    pub fn input(mut self, name: &str, dtype: DType, shape: &[i64]) -> Self {
        self.inputs.push(spec(name, dtype, shape));
        self
    }

    /// Adds an output. -1 marks an axis of any length.
    pub fn output(mut self, name: &str, dtype: DType, shape: &[i64]) -> Self {
        self.outputs.push(spec(name, dtype, shape));
        self
    }

    /// Adds an output of any rank.
    pub fn output_of_any_shape(mut self, name: &str, dtype: DType) -> Self {
        self.outputs.push(wire::TensorSpec::describe(name.into(), Some(dtype), None, Vec::new()));
        self
    }

    /// Lets requests share batches of up to so many rows. That is a promise that each row of each
    /// output depends only on the same row of the inputs.
    pub fn max_batch(self, rows: u32) -> Self {
        Self { settings: self.settings.max_batch(rows), ..self }
    }

    /// `max_wait`, `latency_target`, `run_timeout`, `whole_requests` or `cache`, with its value written as in TOML.
    pub fn set(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { settings: self.settings.set(key, value), ..self }
    }

    /// Each request gives any number of parts, through [`crate::Provider::serve_streams`].
    pub fn streams(self) -> Self {
        Self { streams: true, ..self }
    }

    /// Has its inputs put on a GPU, except for byte strings.
    pub fn on_device(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    pub(crate) fn encode(&self, builder: &mut Builder, name: &str) -> Body {
        body!(
            builder,
            Provide,
            ProvideArgs {
                name: Some(builder.create_string(name)),
                inputs: Some(wire::TensorSpec::encode_all(builder, &self.inputs)),
                outputs: Some(wire::TensorSpec::encode_all(builder, &self.outputs)),
                settings: Some(builder.create_string(&self.settings.to_toml())),
                streams: self.streams,
                device: self.device.as_ref().map(|device| wire::Device::encode(builder, device.0)),
            }
        )
    }
}

fn spec(name: &str, dtype: DType, shape: &[i64]) -> TensorSpec {
    wire::TensorSpec::describe(name.into(), Some(dtype), Some(shape.into()), Vec::new())
}
