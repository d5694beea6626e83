//! One compile, in a process of its own. Its standard input is a file in memory that holds the
//! model, and afterwards the program.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use pillion_engine::ModelFile;
use pillion_engine_migraphx::{self as migraphx, Mxr, Options};
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, error};
use pillion_runtime::programs::{Failure, show};
use pillion_tensor::Layout;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::child::{self, Child};
use crate::gpus;

const TIME_TO_COMPILE: Duration = Duration::from_secs(6 * 60 * 60);
/// Requests come first.
const NICENESS: i32 = 10;

#[derive(Serialize, Deserialize)]
struct Task {
    shapes: Vec<Vec<usize>>,
    options: Options,
    /// The GPU's address. `None` for the `ref` target.
    pci: Option<String>,
}

type Report = Result<(), String>;

pub(super) fn run(
    model: &ModelFile,
    inputs: &[Layout],
    options: Options,
    gpu: Option<Gpu>,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Mxr, Failure> {
    let shapes = inputs.iter().map(|layout| layout.shape.to_vec()).collect();
    let task = Task { shapes, options, pci: gpu.map(|gpu| gpu.description().pci.clone()) };
    let start = || -> io::Result<_> {
        let mut file = File::from(memfd_create("pillion-compile", MemfdFlags::CLOEXEC)?);
        file.write_all(&model.bytes)?;
        Ok((Child::<Report>::start("build", &task, &model.path, file.try_clone()?)?, file))
    };
    let (mut child, file) =
        start().map_err(|it| error!(Overloaded, "cannot start a process to compile: {it}"))?;
    let (outcome, is_fatal) = match child.next_while(TIME_TO_COMPILE, is_wanted) {
        Ok(Ok(())) => return Ok(Mxr::new(ModelFile::read("compiled.mxr".as_ref(), file)?)?),
        Ok(Err(reason)) => (format!("cannot compile for {}: {reason}", show(inputs)), false),
        Err(end) => (format!("compiling for {} {end}", show(inputs)), true),
    };
    Err(Failure { error: error!(ModelError, "{outcome}{}", child.last_error()), is_fatal })
}

/// The child's side.
pub fn serve(task: &str, path: &Path) -> anyhow::Result<()> {
    let (file, Task { shapes, options, pci }) = (child::begin()?, serde_json::from_str(task)?);
    let _ = rustix::process::nice(NICENESS);
    let compile = || -> Result<()> {
        let gpu = pci.map(|pci| gpus::find(&Address { api: Api::Hip, pci })).transpose()?;
        let model = ModelFile::read(path, file)?;
        migraphx::compile_to_file(&model, &shapes, options, gpu, &model.file)
    };
    let report: Report = compile().map_err(|error| error.message().to_owned());
    Ok(child::report(&report)?)
}
