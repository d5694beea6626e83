//! Saved MIGraphX programs.

use pillion_protocol::{Result, error, fail};
use serde::Deserialize;

use super::library::Strided;
use super::program::Program;
use crate::engine::ModelFile;
use crate::tensor::signature::{Axis, Port, Signature};
use crate::tensor::values::is_index;

/// The format of every release from ROCm 6.0 to 7.2.
const FORMAT: u32 = 7;

/// A .mxr file is one MessagePack map.
#[derive(Deserialize)]
struct Header {
    version: u32,
    #[serde(default)]
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

/// Checks that the `ref` target can run the file, and gives whether it still needs compiling.
pub fn needs_compiling(file: &ModelFile) -> Result<bool> {
    let Header { version, targets } = rmp_serde::from_slice(&file.bytes)
        .map_err(|cause| error!(ModelError, "not a .mxr file, or a damaged one: {cause}"))?;
    if version < FORMAT {
        fail!(
            ModelError,
            "the file has format {version}, from before ROCm 6.0; give pillion the ONNX file instead"
        );
    }
    if let Some(Target { name }) = targets.iter().find(|target| target.name != "ref") {
        fail!(
            ModelError,
            "the program was compiled for the target {name:?}, and this release runs \"ref\" only; \
             give pillion the ONNX file instead"
        );
    }
    Ok(targets.is_empty())
}

/// Takes output names and index ranges from `twin`, if that describes the same model.
pub fn signature(program: &Program, twin: Option<&Signature>) -> Result<Signature> {
    let inputs = program.parameters.iter().map(|parameter| {
        let port = port(parameter.name.to_string_lossy().into_owned(), &parameter.shape);
        // With no graph to read, any integers may be indices.
        Port { private: port.dtype.is_some_and(is_index), ..port }
    });
    let outputs = program.output_shapes()?.into_iter().enumerate();
    let outputs = outputs.map(|(index, shape)| port(format!("output_{index}"), &shape));
    let own = Signature { inputs: inputs.collect(), outputs: outputs.collect() };
    Ok(twin.and_then(|twin| with_shapes_of(twin, &own)).unwrap_or(own))
}

fn port(name: String, strided: &Strided) -> Port {
    let is_scalar = strided.layout.shape[..] == [1] && strided.strides[..] == [0];
    let axes = strided.layout.shape.iter().filter(|_| !is_scalar).copied().map(Axis::Fixed);
    Port { dtype: Some(strided.layout.dtype), shape: Some(axes.collect()), ..Port::named(name) }
}

fn with_shapes_of(twin: &Signature, own: &Signature) -> Option<Signature> {
    let merge = |declared: &Port, compiled: &Port| {
        let fits = declared.accepts(&compiled.layout(|_, _| None)?);
        fits.then(|| Port {
            dtype: compiled.dtype,
            shape: compiled.shape.clone(),
            ..declared.clone()
        })
    };
    if (twin.inputs.len(), twin.outputs.len()) != (own.inputs.len(), own.outputs.len()) {
        return None;
    }
    let by_name = |port: &Port| merge(port, own.inputs.iter().find(|own| own.name == port.name)?);
    let outputs = twin.outputs.iter().zip(&own.outputs).map(|(port, own)| merge(port, own));
    Some(Signature {
        inputs: twin.inputs.iter().map(by_name).collect::<Option<_>>()?,
        outputs: outputs.collect::<Option<_>>()?,
    })
}
