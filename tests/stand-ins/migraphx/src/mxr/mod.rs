//! Saved programs: one MessagePack map with MIGraphX's keys, and two of our own for loading.

mod nodes;
mod value;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};

use serde::{Deserialize, Serialize};
use stand_in_machine::Event;

use crate::error::{Error, Result, pass};
use crate::program::{Plan, Program, Target};
use crate::runtime::Model;
use crate::{UNKNOWN_RELEASE, release};
use value::{Value, map};

#[derive(Serialize)]
struct Saved<'a> {
    version: u32,
    migraphx_version: &'a str,
    targets: Vec<Value<'a>>,
    contexts: Vec<Value<'a>>,
    modules: Value<'a>,
    stand_in_plan: &'a Plan,
    stand_in_model: Value<'a>,
}

#[derive(Deserialize)]
struct Loaded<'a> {
    version: u32,
    migraphx_version: &'a str,
    modules: BTreeMap<String, Module>,
    stand_in_plan: Option<Plan>,
    stand_in_model: Option<[&'a [u8]; 1]>,
}

#[derive(Deserialize)]
struct Module {
    nodes: Option<Vec<Node>>,
}

#[derive(Deserialize)]
struct Node {
    output: String,
    name: String,
    inputs: Vec<String>,
}

impl Module {
    /// The outputs that someone has put a `layout` operator in front of.
    fn laid_out(&self) -> Vec<usize> {
        let nodes = self.nodes.as_deref().unwrap_or_default();
        let is_layout = |id| nodes.iter().any(|node| node.output == id && node.name == "layout");
        let results = nodes.last().into_iter().flat_map(|last| &last.inputs).enumerate();
        results.filter(|(_, id)| is_layout(id.as_str())).map(|(index, _)| index).collect()
    }
}

fn file_format() -> u32 {
    7 + u32::from(release() >= (7, 13, 0)) + u32::from(release() >= UNKNOWN_RELEASE)
}

fn library_version() -> &'static str {
    match release() {
        (6, ..=2, _) => "2.10.0",
        (6, 3, _) => "2.11.0",
        (6, ..) => "2.12.0",
        (7, 0, _) => "2.13.0",
        (7, 1, _) => "2.14.0",
        (7, 2, _) => "2.15.0",
        (7, ..) => "2.16.0",
        (10, 0, _) => "2.17.0",
        (10, 1, _) => "2.18.0",
        _ => "2.99.0",
    }
}

pub fn save(program: &Program, path: &str) -> Result {
    pass(program.event("save").detail(path))?;
    let plan = &*program.plan;
    let main = map! { "name": "main", "nodes": nodes::list(plan) };
    let saved = Saved {
        version: file_format(),
        migraphx_version: library_version(),
        targets: plan.target.iter().map(|target| map! { "name": target.name() }).collect(),
        contexts: plan.target.iter().map(|&target| context(program, target)).collect(),
        modules: map! { "main": main },
        stand_in_plan: plan,
        stand_in_model: Value::binary(&program.model.bytes),
    };
    let error = |what| Error::new("file_buffer.cpp", "write_buffer", format!("{what}: {path}"));
    let mut file = BufWriter::new(File::create(path).map_err(|_| error("Failure opening file"))?);
    let is_written = rmp_serde::encode::write_named(&mut file, &saved).is_ok();
    (is_written && file.flush().is_ok()).then_some(()).ok_or_else(|| error("Error writing file"))
}

fn context(program: &Program, target: Target) -> Value<'static> {
    match (target, &program.context) {
        // No other release says which GPU it was.
        (Target::Gpu, Some(context)) if matches!(release(), (6, 3, _)) => {
            let name = context.device.arch().split(':').next().unwrap();
            map! { "events": 0, "streams": 1, "gfx_name": name }
        }
        (Target::Gpu, _) => map! { "events": 0, "streams": 1 },
        (Target::Ref, _) => Value::Nil,
    }
}

pub fn load(path: &str) -> Result<Program> {
    pass(Event::new("load").detail(path))?;
    let file = fs::read(path).map_err(|_| {
        Error::new("file_buffer.cpp", "generic_read_file", format!("Failure opening file: {path}"))
    })?;
    let error = |text: String| Error::new("program.cpp", "from_value", text);
    let loaded: Loaded = rmp_serde::from_slice(&file).map_err(|it| error(it.to_string()))?;
    if loaded.version != file_format() {
        return Err(error(format!(
            "Error: Program version mismatch. The file has format {}, and not {}",
            loaded.version,
            file_format()
        )));
    }
    if loaded.migraphx_version != library_version() {
        let _ = writeln!(
            io::stderr(),
            "[WARNING]: MXR File was created using MIGraphX version: {}, and not {}",
            loaded.migraphx_version,
            library_version()
        );
    }
    match loaded.stand_in_plan.zip(loaded.stand_in_model) {
        Some((mut plan, [model])) => {
            for index in loaded.modules["main"].laid_out() {
                let output = &mut plan.signature.outputs[index];
                output.lay_out();
                plan.layout.results[index].shape = output.port.shape();
            }
            Program::new(plan, Model::share(model.to_vec()))
        }
        None => Err(error("the stand-in loads only the files that it saved".to_owned())),
    }
}
