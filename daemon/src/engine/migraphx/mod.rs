//! MIGraphX on its `ref` target, with one static program for each set of input shapes.

mod library;
mod mxr;
mod program;

use std::sync::Arc;

use pillion_protocol::{DType, Result, error, fail};

use self::library::Library;
use self::program::Program;
use super::source::OnnxModel;
use super::{Engine, Finished, Job, ModelFile, Opened};
use crate::tensor::signature::Signature;
use crate::tensor::{Layout, Tensor};

/// For each instance. Every program has its own copy of the weights.
const PROGRAMS_KEPT: usize = 32;

struct Model {
    file: ModelFile,
    format: Format,
    signature: Signature,
}

enum Format {
    Onnx,
    Mxr { needs_compiling: bool },
}

struct Instance {
    model: Arc<Model>,
    /// The most recently used is last.
    programs: Vec<(Vec<Layout>, Program)>,
    finished: Finished,
}

pub fn open_onnx(model: &OnnxModel) -> Result<Arc<dyn Opened>> {
    Library::get()?;
    let facts = &model.facts;
    let mut ports = facts.signature.inputs.iter().chain(&facts.signature.outputs);
    let padded =
        ["NonMaxSuppression", "NonZero"].into_iter().find(|&op| facts.operators.contains(op));
    let obstacle = if let Some(op) = padded {
        format!("MIGraphX pads the result of {op} with zeros, which changes the answer")
    } else if let Some(port) = ports.find(|port| port.dtype == Some(DType::Bytes)) {
        format!("MIGraphX has no strings, and {:?} holds them", port.name)
    } else if facts.external.has_unusual_order {
        "MIGraphX misreads external weights whose entries are not location, offset, length".into()
    } else {
        let (file, signature) = (model.file.clone(), facts.signature.clone());
        return Ok(Arc::new(Model { file, format: Format::Onnx, signature }));
    };
    fail!(ModelError, "{obstacle}; set engine = \"onnxruntime\" for this model")
}

pub fn open_mxr(file: &ModelFile, twin: Option<&Signature>) -> Result<Arc<dyn Opened>> {
    let needs_compiling = mxr::needs_compiling(file)?;
    let signature = mxr::signature(&Program::load(file, needs_compiling)?, twin)?;
    let file = ModelFile { bytes: bytes::Bytes::new(), ..file.clone() };
    Ok(Arc::new(Model { file, format: Format::Mxr { needs_compiling }, signature }))
}

impl Opened for Model {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn has_static_shapes(&self) -> bool {
        true
    }

    fn instance(self: Arc<Self>) -> Result<Box<dyn Engine>> {
        let fixed: Option<Vec<_>> =
            self.signature.inputs.iter().map(|port| port.layout(|_, _| None)).collect();
        let mut instance =
            Instance { model: self, programs: Vec::new(), finished: Finished::default() };
        fixed.map(|layouts| instance.prepare(&layouts)).transpose()?;
        Ok(Box::new(instance))
    }
}

impl Instance {
    fn program(&mut self, layouts: &[Layout]) -> Result<&mut Program> {
        let Model { file, format, signature } = &*self.model;
        let entry = match self.programs.iter().position(|(known, _)| known == layouts) {
            Some(at) => self.programs.remove(at),
            None if layouts.iter().any(|layout| layout.elements() == 0) => {
                fail!(InvalidRequest, "MIGraphX takes no empty tensors")
            }
            None => match *format {
                Format::Onnx => {
                    let shapes: Vec<_> = layouts.iter().map(|layout| &layout.shape).collect();
                    tracing::info!(path = ?file.path, ?shapes, "compiling");
                    (layouts.to_vec(), Program::compile(file, &signature.inputs, layouts)?)
                }
                Format::Mxr { needs_compiling } => {
                    (layouts.to_vec(), Program::load(file, needs_compiling)?)
                }
            },
        };
        if self.programs.len() == PROGRAMS_KEPT {
            self.programs.remove(0);
        }
        self.programs.push(entry);
        let last = self.programs.len() - 1;
        Ok(&mut self.programs[last].1)
    }
}

impl Engine for Instance {
    fn prepare(&mut self, inputs: &[Layout]) -> Result<()> {
        self.program(inputs).map(drop)
    }

    fn submit(&mut self, job: Job) -> Result<()> {
        let model = self.model.clone();
        let Signature { inputs, outputs: ports } = &model.signature;
        let layouts: Vec<_> = job.inputs.iter().map(|input| input.layout.clone()).collect();
        let program = self.program(&layouts)?;
        let bound = program.parameters.iter().map(|parameter| {
            let at =
                inputs.iter().position(|port| port.name.as_bytes() == parameter.name.as_bytes());
            at.map(|at| &job.inputs[at]).ok_or_else(|| {
                error!(ModelError, "the program has an unknown input {:?}", parameter.name)
            })
        });
        let bound: Vec<&Tensor> = bound.collect::<Result<_>>()?;
        let results = program.run(&bound)?;
        // Outputs are matched by position, and MIGraphX leaves out any that it does not compute.
        if results.len() != ports.len() {
            fail!(
                ModelError,
                "MIGraphX gave {} outputs for the model's {}",
                results.len(),
                ports.len()
            );
        }

        let mut outputs = Vec::new();
        for wanted in &job.outputs {
            let (port, mut output) = (&ports[wanted.index], results[wanted.index].clone());
            if port.shape.as_ref().is_some_and(Vec::is_empty) && output.layout.elements() == 1 {
                output.layout.shape.clear();
            }
            if let Some(dtype) = port.dtype.filter(|&dtype| dtype != output.layout.dtype) {
                fail!(
                    ModelError,
                    "MIGraphX gave {} for {:?}, which is {dtype}",
                    output.layout,
                    port.name
                );
            }
            outputs.push(output);
        }
        self.finished.push(outputs)
    }

    fn complete(&mut self) -> Result<Vec<Tensor>> {
        self.finished.pop()
    }
}
