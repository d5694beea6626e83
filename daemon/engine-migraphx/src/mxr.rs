//! Saved MIGraphX programs. The library checks their format number and nothing else.

use std::collections::{BTreeMap, BTreeSet};

use pillion_engine::ModelFile;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::signature::{Axis, Port, Signature};
use pillion_tensor::values::is_index;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::build;
use super::library::Strided;
use super::program::Program;

/// That of ROCm 6.0 to 7.2. Format 8, from 7.14, only adds fields.
const OLDEST_FORMAT: u32 = 7;
/// In each compiled kernel, before the architecture that it is for.
const TRIPLE: &[u8] = b"amdgcn-amd-amdhsa--";

pub struct Mxr {
    pub file: ModelFile,
    header: Header,
    /// `None` if it is not compiled.
    pub target: Option<String>,
    /// The device memory that it takes: its weights, and its scratch space.
    pub footprint: usize,
    /// Each parameter's name, and MIGraphX's name for its type.
    pub inputs: Vec<(String, String)>,
    pub(super) copies_to_host: bool,
    pub(super) has_control_flow: bool,
    padded_operator: Option<&'static str>,
}

/// A .mxr file is one MessagePack map.
#[derive(Deserialize)]
pub(super) struct Header {
    #[serde(rename = "version")]
    format: u32,
    /// The version of MIGraphX.
    #[serde(default, rename = "migraphx_version")]
    pub made_by: String,
}

impl Header {
    pub fn read(file: &ModelFile) -> Result<Self> {
        decode(file)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Contents {
    targets: Option<Vec<Target>>,
    modules: BTreeMap<String, Module>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Module {
    nodes: Option<Vec<Node>>,
}

#[derive(Deserialize)]
struct Node {
    name: String,
    shape: Shape,
    operator: Option<Operator>,
}

#[derive(Deserialize)]
struct Shape {
    #[serde(rename = "type")]
    kind: String,
    lens: Option<Vec<usize>>,
}

/// Each operator has fields of its own. One with none is an empty list.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Operator {
    parameter: Option<String>,
}

impl Mxr {
    pub fn new(file: ModelFile) -> Result<Self> {
        let header = Header::read(&file)?;
        let is_known = header.format >= OLDEST_FORMAT;
        let contents: Contents = if is_known { decode(&file)? } else { Contents::default() };
        let nodes = || contents.modules.values().flat_map(|module| module.nodes.iter().flatten());
        let bytes = |node: &Node| {
            node.shape
                .lens
                .iter()
                .flatten()
                .fold(1, |size: usize, &length| size.saturating_mul(length))
        };
        let scratch = nodes().filter(|node| node.name == "hip::hip_allocate_memory").map(bytes);
        let input = |node: &Node| {
            let name = node.operator.as_ref()?.parameter.clone()?;
            (!name.contains(":#output_")).then(|| (name, node.shape.kind.clone()))
        };
        let main = contents.modules.get("main").and_then(|main| main.nodes.as_ref());
        let has = |op: &&str| nodes().any(|node| node.name.ends_with(&op.to_ascii_lowercase()));
        Ok(Self {
            header,
            target: contents.targets.iter().flatten().next().map(|target| target.name.clone()),
            footprint: scratch.fold(file.bytes.len(), usize::saturating_add).min(usize::MAX / 2),
            inputs: main.into_iter().flatten().filter_map(input).collect(),
            copies_to_host: has(&"hip::copy_from_gpu"),
            has_control_flow: ["If", "Loop"].iter().any(has),
            padded_operator: ["NonMaxSuppression", "NonZero"].into_iter().find(has),
            file,
        })
    }

    pub fn check_usable(&self) -> Result<()> {
        let Header { format, made_by } = &self.header;
        if *format < OLDEST_FORMAT {
            fail!(ModelError, "the .mxr file has format {format}, from before ROCm 6.0");
        }
        // If there is no library, whoever goes on to use it says so.
        if let Some(ours) = build::empty_program().ok().filter(|ours| ours.format != *format) {
            fail!(
                ModelError,
                "the .mxr file has format {format}, from MIGraphX {made_by}, and MIGraphX {} reads \
                 only format {}",
                ours.made_by,
                ours.format
            );
        }
        self.padded_operator.map_or(Ok(()), |op| Err(error!(ModelError, "{}", pads(op))))
    }

    /// Those of `gpus` that its kernels were compiled for. At least one.
    pub fn fitting(&self, gpus: &[Gpu]) -> Result<Vec<Gpu>> {
        let bytes = &self.file.bytes;
        let name_at = |at: usize| {
            let name = bytes[at + TRIPLE.len()..]
                .iter()
                .take(64)
                .take_while(|byte| byte.is_ascii_alphanumeric() || b":+-".contains(byte));
            name.map(|&byte| char::from(byte)).collect::<String>()
        };
        let names = memchr::memmem::find_iter(bytes, TRIPLE).map(name_at);
        let names: BTreeSet<_> =
            names.filter(|name| name.starts_with("gfx") && !name.contains("generic")).collect();
        let fits =
            |gpu: &Gpu| names.iter().all(|name| runs_on(name, &gpu.description().architecture));
        let fitting: Vec<_> = gpus.iter().copied().filter(fits).collect();
        if fitting.is_empty() {
            let ours: Vec<_> = gpus.iter().map(|gpu| &gpu.description().architecture).collect();
            fail!(
                ModelError,
                "the .mxr file was compiled for {names:?}, and the GPUs are {ours:?}"
            );
        }
        Ok(fitting)
    }
}

pub(super) fn pads(op: &str) -> String {
    format!("MIGraphX pads the result of {op} with zeros, which changes the answer")
}

/// Code that names no setting of a feature, such as `xnack-`, runs under either.
pub fn runs_on(code: &str, gpu: &str) -> bool {
    let base = |name: &str| name.split(':').next().map(str::to_owned);
    let is_set = |feature: &&str| feature.ends_with(['+', '-']);
    base(code) == base(gpu)
        && code
            .split(':')
            .skip(1)
            .filter(is_set)
            .all(|feature| gpu.split(':').any(|ours| ours == feature))
}

fn decode<T: DeserializeOwned>(file: &ModelFile) -> Result<T> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(&file.bytes[..]);
    decoder.set_max_depth(64);
    T::deserialize(&mut decoder)
        .map_err(|cause| error!(ModelError, "not a .mxr file, or a damaged one: {cause}"))
}

/// Takes output names and index ranges from `twin`, if that describes the same model.
pub(super) fn signature(program: &Program, twin: Option<&Signature>) -> Result<Signature> {
    let inputs =
        program.parameters.iter().filter(|parameter| parameter.output.is_none()).map(|parameter| {
            let port =
                port(parameter.name.to_string_lossy().into_owned(), parameter.shape.as_ref()?);
            // With no graph to read, any integers may be indices.
            Some(Port { private: port.dtype.is_some_and(is_index), ..port })
        });
    let inputs = inputs
        .collect::<Option<_>>()
        .ok_or_else(|| error!(ModelError, "the program takes a type that is not served"))?;
    let outputs = program.outputs.iter().enumerate();
    let outputs = outputs.map(|(index, shape)| port(format!("output_{index}"), shape));
    let own = Signature { inputs, outputs: outputs.collect() };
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

#[cfg(test)]
mod tests {
    use super::runs_on;

    #[test]
    fn code_runs_on_its_architecture_with_the_features_that_it_names() {
        let gpu = "gfx942:sramecc+:xnack-";
        assert!(["gfx942", "gfx942:xnack-", gpu].iter().all(|code| runs_on(code, gpu)));
        assert!(!["gfx94", "gfx90a", "gfx942:xnack+"].iter().any(|code| runs_on(code, gpu)));
    }
}
