use std::fmt;

use flatbuffers::{ForwardsUOffset, Vector, WIPOffset};

use crate::{Body, Builder, DType, body, wire};

/// One input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    pub name: String,
    /// `None` when the model takes every type.
    pub dtype: Option<DType>,
    /// -1 marks a free axis. `None` when the model does not fix the rank.
    pub shape: Option<Vec<i64>>,
    /// The model's name for each axis of `shape`, or an empty string.
    pub axis_names: Vec<String>,
}

/// What a loaded model takes and gives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    pub name: String,
    pub engine: String,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    /// The most rows in one batch. `None` when the model is not batched.
    pub max_batch: Option<u32>,
    /// Why the model is not batched, or why `pad` is not applied.
    pub notes: Vec<String>,
    /// From an ONNX file: `producer_name`, `graph_name`, `graph_description`, `domain`,
    /// `description` and `version`.
    pub properties: Vec<(String, String)>,
    /// What the model's author stored in it, such as labels.
    pub metadata: Vec<(String, String)>,
    /// Equal for equal model files and weights.
    pub fingerprint: u64,
    /// Whether a request gives any number of parts in place of one answer.
    pub streams: bool,
    /// Each input that a sequence keeps, with the output that feeds it.
    pub state: Vec<(String, String)>,
    /// For a pipeline: a hash of the name and fingerprint of each model that it reaches.
    #[doc(hidden)]
    pub steps: Vec<u64>,
}

impl ModelInfo {
    /// The fingerprint of the file that was loaded. It is the model's own, unless an operator has
    /// that file's sessions follow another.
    pub fn stands_for(&self) -> u64 {
        let given = self.properties.iter().find(|(key, _)| key == crate::STANDS_FOR);
        given.and_then(|(_, value)| value.parse().ok()).unwrap_or(self.fingerprint)
    }

    /// What a client that has heard this sends as `last_seen`.
    #[doc(hidden)]
    pub fn seen(&self) -> impl Iterator<Item = u64> {
        std::iter::once(self.fingerprint).chain(self.steps.iter().copied())
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} ", self.name, self.dtype.map_or("any type", DType::name))?;
        match &self.shape {
            Some(shape) => write!(f, "{shape:?}"),
            None => write!(f, "of any shape"),
        }
    }
}

type Specs<'a> = Vector<'a, ForwardsUOffset<wire::TensorSpec<'a>>>;
type Entries<'a> = Vector<'a, ForwardsUOffset<wire::Entry<'a>>>;

impl wire::TensorSpec<'_> {
    pub fn describe(
        name: String,
        dtype: Option<DType>,
        shape: Option<Vec<i64>>,
        axis_names: Vec<String>,
    ) -> TensorSpec {
        TensorSpec { name, dtype, shape, axis_names }
    }

    pub fn encode_all(builder: &mut Builder, specs: &[TensorSpec]) -> WIPOffset<Specs<'static>> {
        let encode = |spec: &TensorSpec| {
            let args = wire::TensorSpecArgs {
                name: Some(builder.create_string(&spec.name)),
                dtype: spec.dtype.map_or(wire::DType::Any, wire::DType::encode),
                shape: spec.shape.as_ref().map(|shape| builder.create_vector(shape)),
                axis_names: Some(encode_strings(builder, &spec.axis_names)),
            };
            wire::TensorSpec::create(builder, &args)
        };
        let encoded: Vec<_> = specs.iter().map(encode).collect();
        builder.create_vector(&encoded)
    }

    pub fn decode_all(specs: Option<Specs<'_>>) -> Vec<TensorSpec> {
        let decode = |spec: wire::TensorSpec<'_>| TensorSpec {
            name: spec.name().to_owned(),
            dtype: spec.dtype().decode(),
            shape: spec.shape().map(|shape| shape.iter().collect()),
            axis_names: spec.axis_names().iter().flatten().map(str::to_owned).collect(),
        };
        specs.iter().flatten().map(decode).collect()
    }
}

impl wire::ModelInfo<'_> {
    pub fn encode(builder: &mut Builder, info: &ModelInfo) -> Body {
        body!(
            builder,
            ModelInfo,
            ModelInfoArgs {
                name: Some(builder.create_string(&info.name)),
                engine: Some(builder.create_string(&info.engine)),
                inputs: Some(wire::TensorSpec::encode_all(builder, &info.inputs)),
                outputs: Some(wire::TensorSpec::encode_all(builder, &info.outputs)),
                max_batch: info.max_batch.unwrap_or(0),
                notes: Some(encode_strings(builder, &info.notes)),
                properties: Some(encode_entries(builder, &info.properties)),
                metadata: Some(encode_entries(builder, &info.metadata)),
                fingerprint: info.fingerprint,
                streams: info.streams,
                state: (!info.state.is_empty()).then(|| encode_entries(builder, &info.state)),
                steps: (!info.steps.is_empty()).then(|| builder.create_vector(&info.steps)),
            }
        )
    }

    pub fn decode(&self) -> ModelInfo {
        ModelInfo {
            name: self.name().to_owned(),
            engine: self.engine().unwrap_or_default().to_owned(),
            inputs: wire::TensorSpec::decode_all(self.inputs()),
            outputs: wire::TensorSpec::decode_all(self.outputs()),
            max_batch: Some(self.max_batch()).filter(|&rows| rows > 0),
            notes: self.notes().iter().flatten().map(str::to_owned).collect(),
            properties: decode_entries(self.properties()),
            metadata: decode_entries(self.metadata()),
            fingerprint: self.fingerprint(),
            streams: self.streams(),
            state: decode_entries(self.state()),
            steps: self.steps().iter().flatten().collect(),
        }
    }
}

fn encode_strings(
    builder: &mut Builder,
    strings: &[String],
) -> WIPOffset<Vector<'static, ForwardsUOffset<&'static str>>> {
    let strings: Vec<_> = strings.iter().map(|string| builder.create_string(string)).collect();
    builder.create_vector(&strings)
}

fn encode_entries(
    builder: &mut Builder,
    entries: &[(String, String)],
) -> WIPOffset<Entries<'static>> {
    let encode = |(key, value): &(String, String)| {
        let (key, value) = (Some(builder.create_string(key)), Some(builder.create_string(value)));
        wire::Entry::create(builder, &wire::EntryArgs { key, value })
    };
    let entries: Vec<_> = entries.iter().map(encode).collect();
    builder.create_vector(&entries)
}

fn decode_entries(entries: Option<Entries<'_>>) -> Vec<(String, String)> {
    entries
        .iter()
        .flatten()
        .map(|entry| (entry.key().to_owned(), entry.value().to_owned()))
        .collect()
}
