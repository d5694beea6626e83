//! One compile and the check of its answers, in a process of its own. Its standard input is a file in
//! memory that holds the model, and afterwards the program.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use pillion_engine::ModelFile;
use pillion_engine_migraphx::{self as migraphx, Mxr, Options};
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::device::Address;
use pillion_protocol::{ErrorKind, Result, error};
use pillion_runtime::programs::{Failure, show};
use pillion_tensor::Layout;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::resources;
use crate::answers::{Reference, Verdict};
use crate::backends::Engine;
use crate::child::{self, Child};
use crate::files::Source;
use crate::gpus;

const TIME_TO_COMPILE: Duration = Duration::from_secs(6 * 60 * 60);
/// Requests come first.
const NICENESS: i32 = 10;

#[derive(Serialize, Deserialize)]
struct Task {
    /// Each input's type by ONNX's number, and its shape.
    inputs: Vec<(i32, Vec<usize>)>,
    options: Options,
    checks_answers: bool,
    /// The GPU's address. `None` for the `ref` target.
    pci: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Report {
    /// With a verdict, if one was asked for. Unless that objects, the program is written.
    Done(Option<Verdict>),
    NoMemory(String),
    Refused(String),
}

/// What a compile gave.
pub struct Built {
    /// `None` if the verdict objects to it.
    pub program: Option<Mxr>,
    pub verdict: Option<Verdict>,
}

pub(super) fn run(
    model: &ModelFile,
    inputs: &[Layout],
    (options, checks_answers): (Options, bool),
    gpu: Option<Gpu>,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Built, Failure> {
    let coded = |it: &Layout| (pillion_onnx::code_of(it.dtype).unwrap_or(0), it.shape.to_vec());
    let pci = gpu.map(|gpu| gpu.description().pci.clone());
    let task = Task { inputs: inputs.iter().map(coded).collect(), options, checks_answers, pci };
    let variables = [options.variables(), resources::variables(gpu)].concat();
    let start = || -> io::Result<_> {
        let mut file = File::from(memfd_create("pillion-compile", MemfdFlags::CLOEXEC)?);
        file.write_all(&model.bytes)?;
        let input = file.try_clone()?;
        Ok((Child::<Report>::start_with("build", &task, &model.path, input, &variables)?, file))
    };
    let (mut child, file) =
        start().map_err(|it| error!(Overloaded, "cannot start a process to compile: {it}"))?;
    let (outcome, is_fatal) = match child.next_while(TIME_TO_COMPILE, is_wanted) {
        Ok(Report::Done(verdict)) => {
            let is_written = verdict.as_ref().and_then(Verdict::objection).is_none();
            let read = || Mxr::new(ModelFile::read("compiled.mxr".as_ref(), file)?);
            return Ok(Built { program: is_written.then(read).transpose()?, verdict });
        }
        Ok(Report::NoMemory(why)) => {
            return Err(error!(Overloaded, "{}: {why}", show(inputs)).into());
        }
        Ok(Report::Refused(why)) => (format!("cannot compile for {}: {why}", show(inputs)), false),
        Err(end) => (format!("compiling for {} {end}", show(inputs)), true),
    };
    Err(Failure { error: error!(ModelError, "{outcome}{}", child.last_error()), is_fatal })
}

/// The child's side.
pub fn serve(task: &str, path: &Path) -> anyhow::Result<()> {
    let (file, task): (_, Task) = (child::begin()?, serde_json::from_str(task)?);
    let _ = rustix::process::nice(NICENESS);
    resources::keep_to_own_cores();
    pillion_engine_ort::set_threads(1);
    let report = match ModelFile::read(path, file).and_then(|model| build(&task, &model)) {
        Ok(verdict) => Report::Done(verdict),
        Err(error) if error.kind() == ErrorKind::Overloaded => {
            Report::NoMemory(error.message().into())
        }
        Err(error) => Report::Refused(error.message().into()),
    };
    Ok(child::report(&report)?)
}

fn build(task: &Task, model: &ModelFile) -> Result<Option<Verdict>> {
    let gpu =
        task.pci.clone().map(|pci| gpus::find(&Address { api: Api::Hip, pci })).transpose()?;
    let shapes: Vec<_> = task.inputs.iter().map(|(_, shape)| shape.clone()).collect();
    let compile = || migraphx::compile_to_file(model, &shapes, task.options, gpu, &model.file);
    if !task.checks_answers {
        return compile().map(|()| None);
    }
    let layout = |(code, shape): &(i32, Vec<usize>)| {
        Some(Layout::new(pillion_onnx::dtype_of(*code)?, shape))
    };
    let layouts: Vec<_> = task.inputs.iter().filter_map(layout).collect();
    // External weights are found only beside a file that is at its path.
    let at_its_path =
        || Ok(ModelFile { bytes: model.bytes.clone(), ..ModelFile::open(&model.path)? });
    let source = Source::of(model.clone()).or_else(|_| at_its_path().and_then(Source::of))?;
    // An uncompiled .mxr file is read from the descriptor that its program is about to overwrite.
    let engine = if gpu.is_some() { Engine::MIGRAPHX } else { Engine::MIGRAPHX_REF };
    let instance = engine.load(&source, gpu, Default::default())?;
    let mut reference = match Reference::open(&source, task.options.precision)? {
        Ok(reference) if reference.fits(instance.signature()) => reference,
        Ok(_) => return compile().map(|()| Some(Verdict::unrelated())),
        Err(verdict) => return compile().map(|()| Some(verdict)),
    };
    if let Some(verdict) = reference.check_zeros(&layouts)? {
        return Ok(Some(verdict));
    }
    compile()?;
    // What is judged is what the daemon will load.
    let written = model.file.try_clone().map_err(|cause| error!(Overloaded, "{cause}"))?;
    let Mxr { file, footprint, .. } = Mxr::new(ModelFile::read("compiled.mxr".as_ref(), written)?)?;
    instance.programs().iter().try_for_each(|it| it.install(&layouts, &file.file, footprint))?;
    reference.judge(&mut *instance.context()?, &layouts).map(Some)
}
