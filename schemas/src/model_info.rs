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

impl wire::TensorSpec<'_> {
    pub fn describe(name: String, dtype: Option<DType>, shape: Option<Vec<i64>>) -> TensorSpec {
        TensorSpec { name, dtype, shape }
    }

    fn encode_all(builder: &mut Builder, specs: &[TensorSpec]) -> WIPOffset<Specs<'static>> {
        let encode = |spec: &TensorSpec| {
            let args = wire::TensorSpecArgs {
                name: Some(builder.create_string(&spec.name)),
                dtype: spec.dtype.map_or(wire::DType::Any, wire::DType::encode),
                shape: spec.shape.as_ref().map(|shape| builder.create_vector(shape)),
            };
            wire::TensorSpec::create(builder, &args)
        };
        let encoded: Vec<_> = specs.iter().map(encode).collect();
        builder.create_vector(&encoded)
    }

    fn decode_all(specs: Option<Specs<'_>>) -> Vec<TensorSpec> {
        let decode = |spec: wire::TensorSpec<'_>| TensorSpec {
            name: spec.name().to_owned(),
            dtype: spec.dtype().decode(),
            shape: spec.shape().map(|shape| shape.iter().collect()),
        };
        specs.iter().flatten().map(decode).collect()
    }
}

impl wire::ModelInfo<'_> {
    pub fn encode(builder: &mut Builder, info: &ModelInfo) -> Body {
        let notes: Vec<_> = info.notes.iter().map(|note| builder.create_string(note)).collect();
        body!(
            builder,
            ModelInfo,
            ModelInfoArgs {
                name: Some(builder.create_string(&info.name)),
                engine: Some(builder.create_string(&info.engine)),
                inputs: Some(wire::TensorSpec::encode_all(builder, &info.inputs)),
                outputs: Some(wire::TensorSpec::encode_all(builder, &info.outputs)),
                max_batch: info.max_batch.unwrap_or(0),
                notes: Some(builder.create_vector(&notes)),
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
        }
    }
}
