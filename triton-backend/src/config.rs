//! Fills in Triton's configuration of a model from the daemon's, and checks one against the other.

use pillion::raw::{error, fail};
use pillion::{DType, ModelInfo, Result, TensorSpec};
use serde_json::{Value, json};

use crate::triton::datatype;

/// The length of an axis that may have any.
const FREE: i64 = -1;

/// What Triton and the daemon's model agree on.
pub struct Signature {
    pub has_batch_axis: bool,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// An input or an output.
pub struct Port {
    pub name: String,
    pub dtype: DType,
    /// As Triton hands it to a backend: with the batch axis, and after any `reshape`.
    shape: Vec<i64>,
    /// Triton has no scalars, so one of the model's has the shape `[1]` there.
    pub is_scalar: bool,
}

pub fn max_batch_size(config: &Value) -> u32 {
    config["max_batch_size"].as_u64().and_then(|rows| rows.try_into().ok()).unwrap_or(0)
}

/// Whether it gives any shape. If so, a `max_batch_size` of 0 is meant, and not just left out.
pub fn has_dims(config: &Value) -> bool {
    list(&config["input"])
        .iter()
        .chain(list(&config["output"]))
        .any(|entry| !list(&entry["dims"]).is_empty())
}

pub fn refuse_unsupported(config: &Value) -> Result<()> {
    if config["sequence_batching"].is_object() {
        fail!(
            InvalidRequest,
            "`sequence_batching` is not supported through this backend; serve the model with pillion's own gateway"
        );
    }
    for key in ["batch_input", "batch_output"] {
        if !list(&config[key]).is_empty() {
            fail!(
                InvalidRequest,
                "`{key}` is not supported, as the daemon forms the batches; see its `pad` setting"
            );
        }
    }
    Ok(())
}

/// Adds what is missing, and changes nothing that is given.
pub fn complete(config: &mut Value, info: &ModelInfo) -> Result<()> {
    if max_batch_size(config) == 0 && !has_dims(config) {
        config["max_batch_size"] = info.max_batch.unwrap_or(0).into();
    }
    let rows = max_batch_size(config);
    if rows > 1 && !config["dynamic_batching"].is_object() {
        config["dynamic_batching"] = json!({});
    }
    if info.streams {
        config["model_transaction_policy"] = json!({ "decoupled": true });
    }
    for (role, specs) in [("input", &info.inputs), ("output", &info.outputs)] {
        let mut entries = list(&config[role]).to_vec();
        // A configuration may offer only some outputs.
        if role == "input" || entries.is_empty() {
            for spec in specs {
                if !entries.iter().any(|entry| entry["name"] == spec.name) {
                    entries.push(json!({ "name": spec.name }));
                }
            }
        }
        for entry in &mut entries {
            complete_entry(entry, role, spec_of(entry, role, specs)?, rows > 0)?;
        }
        config[role] = entries.into();
    }
    Ok(())
}

fn complete_entry(
    entry: &mut Value,
    role: &str,
    spec: &TensorSpec,
    has_batch_axis: bool,
) -> Result<()> {
    let unknown = |key| {
        error!(
            InvalidRequest,
            "the model has {role} {spec}, so the configuration must give its `{key}`"
        )
    };
    if dtype_of(entry).is_none() {
        entry["data_type"] = datatype::name(spec.dtype.ok_or_else(|| unknown("data_type"))?).into();
    }
    if list(&entry["dims"]).is_empty() {
        let shape = spec.shape.as_ref().ok_or_else(|| unknown("dims"))?;
        let dims = shape.get(usize::from(has_batch_axis)..).unwrap_or_default();
        // Triton wants at least one axis.
        entry["dims"] = if dims.is_empty() { json!([1]) } else { json!(dims) };
        if dims.is_empty() && has_batch_axis {
            entry["reshape"] = json!({ "shape": [] });
        }
    }
    Ok(())
}

impl Signature {
    pub fn check(config: &Value, info: &ModelInfo) -> Result<Self> {
        if info.streams && config["model_transaction_policy"]["decoupled"] != true {
            fail!(
                InvalidRequest,
                "the model streams, so it needs `model_transaction_policy {{ decoupled: true }}`"
            );
        }
        let rows = max_batch_size(config);
        let ports = |role, specs| -> Result<Vec<_>> {
            let port = |entry| Port::check(entry, role, spec_of(entry, role, specs)?, rows, info);
            list(&config[role]).iter().map(port).collect()
        };
        let (inputs, outputs) = (ports("input", &info.inputs)?, ports("output", &info.outputs)?);
        let is_missing = |spec: &&TensorSpec| inputs.iter().all(|port| port.name != spec.name);
        if let Some(spec) = info.inputs.iter().find(is_missing) {
            fail!(InvalidRequest, "the configuration lacks the model's input {spec}");
        }
        Ok(Self { has_batch_axis: rows > 0, inputs, outputs })
    }
}

impl Port {
    fn check(
        entry: &Value,
        role: &str,
        spec: &TensorSpec,
        rows: u32,
        info: &ModelInfo,
    ) -> Result<Self> {
        let differs = |given: String| {
            error!(
                InvalidRequest,
                "the model has {role} {spec}, but the configuration gives it {given}"
            )
        };
        let dtype = dtype_of(entry).filter(|&dtype| spec.dtype.is_none_or(|own| own == dtype));
        let dtype = dtype.ok_or_else(|| differs(entry["data_type"].to_string()))?;

        let dims =
            if entry["reshape"].is_object() { &entry["reshape"]["shape"] } else { &entry["dims"] };
        let batch_axis = (rows > 0).then_some(FREE);
        let shape: Vec<_> =
            batch_axis.into_iter().chain(list(dims).iter().filter_map(Value::as_i64)).collect();
        let is_scalar = shape == [1] && spec.shape.as_ref().is_some_and(Vec::is_empty);
        if let (Some(own), false) = (&spec.shape, is_scalar) {
            let agrees = |(axis, (&given, &own)): (usize, (&i64, &i64))| match (axis, rows) {
                (0, 1..) => own == FREE || info.max_batch.is_some() || (own, rows) == (1, 1),
                _ => given == own || given == FREE || own == FREE,
            };
            if shape.len() != own.len() || !shape.iter().zip(own).enumerate().all(agrees) {
                return Err(differs(format!("{shape:?}, with a `max_batch_size` of {rows}")));
            }
        }
        Ok(Self { name: spec.name.clone(), dtype, shape, is_scalar })
    }

    /// The model's shape for it, if that is known before the model has run.
    pub fn fixed_shape(&self, rows: Option<usize>) -> Option<Vec<usize>> {
        if self.is_scalar {
            return Some(Vec::new());
        }
        let rest = self.shape.iter().skip(usize::from(rows.is_some()));
        rows.map(Some).into_iter().chain(rest.map(|&length| length.try_into().ok())).collect()
    }

    /// Triton's shape for an output that came. Triton does not check it, and the daemon's model may
    /// have been replaced since it was loaded.
    pub fn check_output<'a>(&self, dtype: DType, shape: &'a [usize]) -> Result<&'a [usize]> {
        let shape = if self.is_scalar && shape.is_empty() { &[1] } else { shape };
        let agrees = |(&expected, &got): (&i64, &usize)| expected == FREE || expected == got as i64;
        if dtype != self.dtype
            || shape.len() != self.shape.len()
            || !self.shape.iter().zip(shape).all(agrees)
        {
            let Self { name, dtype: expected, shape: lengths, .. } = self;
            fail!(
                ModelError,
                "output {name:?} is {dtype} {shape:?}, \
                 but the configuration says {expected} {lengths:?}"
            );
        }
        Ok(shape)
    }
}

fn spec_of<'a>(entry: &Value, role: &str, specs: &'a [TensorSpec]) -> Result<&'a TensorSpec> {
    specs.iter().find(|spec| entry["name"] == spec.name).ok_or_else(|| {
        let names: Vec<_> = specs.iter().map(|spec| &spec.name).collect();
        error!(InvalidRequest, "the model has no {role} {}; it has {names:?}", entry["name"])
    })
}

fn dtype_of(entry: &Value) -> Option<DType> {
    entry["data_type"].as_str().and_then(datatype::from_name)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
