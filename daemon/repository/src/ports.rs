//! The tensors that a configuration states, and how they fit a model's own.

use itertools::Itertools;
use pillion_protocol::{DType, Result, error, fail};
use pillion_tensor::signature::{Axis, Port, Signature, find_port};
use pillion_tensor::{LeftOut, about};

use super::sequences::Rules;
use crate::proto::{DataType, ModelConfig, Reshape};

/// With its name in a configuration, and in KServe.
const TYPES: [(DType, DataType, &str); 14] = [
    (DType::Float32, DataType::TypeFp32, "FP32"),
    (DType::Int64, DataType::TypeInt64, "INT64"),
    (DType::Int32, DataType::TypeInt32, "INT32"),
    (DType::UInt8, DataType::TypeUint8, "UINT8"),
    (DType::Bytes, DataType::TypeString, "BYTES"),
    (DType::Float16, DataType::TypeFp16, "FP16"),
    (DType::Float64, DataType::TypeFp64, "FP64"),
    (DType::BFloat16, DataType::TypeBf16, "BF16"),
    (DType::Bool, DataType::TypeBool, "BOOL"),
    (DType::Int8, DataType::TypeInt8, "INT8"),
    (DType::Int16, DataType::TypeInt16, "INT16"),
    (DType::UInt16, DataType::TypeUint16, "UINT16"),
    (DType::UInt32, DataType::TypeUint32, "UINT32"),
    (DType::UInt64, DataType::TypeUint64, "UINT64"),
];

/// One input or output, with any batch axis.
#[derive(Clone)]
pub struct Stated {
    /// As callers see it.
    pub outer: Port,
    /// As the model does, after any `reshape`.
    pub inner: Port,
}

pub fn kserve_name(dtype: Option<DType>) -> &'static str {
    TYPES.iter().find(|it| Some(it.0) == dtype).map_or("INVALID", |it| it.2)
}

pub fn kserve_type(name: &str) -> Result<DType> {
    let found = TYPES.iter().find(|it| it.2 == name).map(|it| it.0);
    found.ok_or_else(|| {
        error!(InvalidRequest, "expected a datatype of {:?}, got {name:?}", TYPES.map(|it| it.2))
    })
}

pub(super) fn data_type(dtype: Option<DType>) -> i32 {
    TYPES.iter().find(|it| Some(it.0) == dtype).map_or(0, |it| it.1.into())
}

pub(super) fn dtype(data_type: i32) -> Option<DType> {
    TYPES.iter().find(|it| i32::from(it.1) == data_type).map(|it| it.0)
}

pub fn inputs(config: &ModelConfig) -> Result<Vec<Stated>> {
    each_input(config).collect()
}

pub fn outputs(config: &ModelConfig) -> Result<Vec<Stated>> {
    each_output(config).collect()
}

pub(super) fn faults(config: &ModelConfig) -> Vec<String> {
    let all = each_input(config).chain(each_output(config)).filter_map(Result::err);
    let mut faults: Vec<_> = all.map(|error| error.message().to_owned()).collect();
    let inputs = config.input.iter().map(|it| &it.name).duplicates();
    let twice = inputs.chain(config.output.iter().map(|it| &it.name).duplicates());
    faults.extend(twice.map(|name| format!("the tensor {name:?} is listed twice")));
    faults.extend((config.max_batch_size < 0).then(|| "`max_batch_size` is negative".into()));
    faults
}

fn each_input(config: &ModelConfig) -> impl Iterator<Item = Result<Stated>> {
    let inputs = config.input.iter();
    inputs.map(|it| stated(config, &it.name, it.data_type, &it.dims, it.reshape.as_ref()))
}

fn each_output(config: &ModelConfig) -> impl Iterator<Item = Result<Stated>> {
    let outputs = config.output.iter();
    outputs.map(|it| stated(config, &it.name, it.data_type, &it.dims, it.reshape.as_ref()))
}

fn stated(
    config: &ModelConfig,
    name: &str,
    data_type: i32,
    dims: &[i64],
    reshape: Option<&Reshape>,
) -> Result<Stated> {
    let port = |axes: &[i64]| {
        let shape = [&[-1][..usize::from(config.max_batch_size > 0)], axes].concat();
        Port::described(name, dtype(data_type), (!dims.is_empty()).then_some(&shape))
    };
    let reshaped = reshape.map_or(dims, |reshape| &reshape.shape);
    let (outer, inner) = (port(dims)?, port(reshaped)?);
    // Each free axis keeps its length, so the axes between two of them must keep their product.
    let products = |axes: &[i64]| -> Vec<_> {
        let product = |run: &[i64]| run.iter().fold(1, |all: i64, &it| all.saturating_mul(it));
        axes.split(|&axis| axis == -1).map(product).collect()
    };
    if products(dims) != products(reshaped) || (dims.is_empty() && reshape.is_some()) {
        fail!(InvalidRequest, "{name:?}: `dims` {dims:?} cannot be reshaped to {reshaped:?}");
    }
    Ok(Stated { outer, inner })
}

/// For a `model.py` or an ensemble, which gets no tensor in place of one that is left out.
pub fn mark_optional(config: &ModelConfig, inputs: &mut [Port]) {
    let is_optional = |port: &&mut Port| optional(config).any(|name| name == port.name);
    inputs.iter_mut().filter(is_optional).for_each(|port| port.left_out = Some(LeftOut::Absent));
}

pub(super) fn optional(config: &ModelConfig) -> impl Iterator<Item = &str> {
    config.input.iter().filter(|input| input.optional).map(|input| &*input.name)
}

/// Triton has no scalars, and writes one with `dims` of 1.
pub(super) fn holds_a_scalar(config: &ModelConfig, stated: &Port) -> bool {
    let batch_axes = usize::from(config.max_batch_size > 0);
    let dims = stated.shape.as_ref().and_then(|axes| axes.get(batch_axes..)).unwrap_or_default();
    !dims.is_empty() && dims.iter().all(|axis| *axis == Axis::Fixed(1))
}

/// What the identity engine takes and gives.
pub fn passthrough(config: &ModelConfig) -> Result<Signature> {
    let inputs: Vec<_> = self::inputs(config)?.into_iter().map(|it| it.inner).collect();
    let output =
        |(output, input): (Stated, &Port)| Port { name: output.inner.name, ..input.clone() };
    let outputs = self::outputs(config)?.into_iter().zip(&inputs).map(output).collect();
    Ok(Signature { inputs, outputs })
}

/// Checks the configuration against the model, whose inputs' free axes take any length stated.
pub fn narrow(config: &ModelConfig, model: &mut Signature) -> Result<()> {
    let differs = |own: &Port, stated: &Port| {
        let (own, stated) = (own.spec(), stated.spec());
        error!(ModelError, "config.pbtxt has {stated}, but the model has {own}; correct it")
    };
    let find = |ports: &[Port], role, stated: &Port| {
        let at = find_port(ports, role, &stated.name, 0).map_err(|it| about("config.pbtxt", it))?;
        let clashes = stated.dtype.zip(ports[at].dtype).is_some_and(|(one, other)| one != other);
        if clashes { Err(differs(&ports[at], stated)) } else { Ok(at) }
    };
    Rules::for_model(config, model)?;
    let states = config.sequences().into_iter().flat_map(|it| &it.state);
    let states = states.map(|it| stated(config, &it.input_name, it.data_type, &it.dims, None));
    for stated in each_input(config).chain(states) {
        let Stated { inner, .. } = stated?;
        let at = find(&model.inputs, "input", &inner)?;
        let own = &mut model.inputs[at];
        let mismatch = differs(own, &inner);
        if holds_a_scalar(config, &inner) && own.shape.as_ref().is_some_and(Vec::is_empty) {
            continue;
        }
        let Some((axes, stated)) = own.shape.as_mut().zip(inner.shape) else { continue };
        let clashes =
            |pair| matches!(pair, (&Axis::Fixed(one), &Axis::Fixed(other)) if one != other);
        if axes.len() != stated.len() || axes.iter().zip(&stated).any(clashes) {
            return Err(mismatch);
        }
        let fixed =
            axes.iter_mut().zip(stated).filter(|(_, stated)| matches!(stated, Axis::Fixed(_)));
        fixed.for_each(|(axis, stated)| *axis = stated);
    }
    // Files often declare an output's shape wrongly, so that is not held against them.
    outputs(config)?
        .iter()
        .try_for_each(|output| find(&model.outputs, "output", &output.inner).map(drop))
}
