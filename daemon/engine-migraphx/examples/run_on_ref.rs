//! Runs models on MIGraphX's `ref` target as the daemon would, but with no check of their answers.
//!
//! Each line of standard input is a model's path and its inputs' shapes, as JSON. Their bytes are
//! beside it in `input0` and so on, and the outputs' go to `output0`. It answers with their shapes,
//! or with why the model is kept off MIGraphX.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pillion_engine::{Backend, ModelFile, OnnxModel, Options};
use pillion_engine_migraphx::{Migraphx, check_any_target};
use pillion_tensor::{Layout, Tensor};
use serde_json::json;

fn run(path: &Path, shapes: &[Vec<usize>]) -> Result<Vec<Vec<usize>>, Box<dyn Error>> {
    let model = OnnxModel::new(ModelFile::open(path)?)?;
    check_any_target(&model).map_err(|rule| format!("by a rule: {rule}"))?;
    let (signature, mut inputs) = (&model.facts.signature, Vec::new());
    for (at, (port, shape)) in signature.inputs.iter().zip(shapes).enumerate() {
        let layout = Layout::new(port.dtype.ok_or("an input has no type")?, shape);
        let bytes = fs::read(path.with_file_name(format!("input{at}")))?;
        inputs.push(Tensor::from_bytes(layout, &bytes)?);
    }
    let mut context = Migraphx::Ref.load(&model, None, Options::default())?.context()?;
    let outputs = context.run_from_host(&inputs, &Vec::from_iter(0..signature.outputs.len()))?;
    for (at, output) in outputs.iter().enumerate() {
        fs::write(path.with_file_name(format!("output{at}")), output.data.to_vec())?;
    }
    Ok(outputs.iter().map(|output| output.layout.shape.to_vec()).collect())
}

fn main() -> Result<(), Box<dyn Error>> {
    Migraphx::Ref.probe()?;
    for line in io::stdin().lines() {
        let (path, shapes): (PathBuf, Vec<_>) = serde_json::from_str(&line?)?;
        println!(
            "{}",
            run(&path, &shapes).map_or_else(|why| json!(why.to_string()), |it| json!(it))
        );
    }
    Ok(())
}
