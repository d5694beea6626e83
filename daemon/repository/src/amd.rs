//! One model's folder in a repository of AMD Inference Server: a model, or a chain of them.

use std::path::{Path, PathBuf};

use pillion_config::{diagnose, has_extension, versioned};
use pillion_protocol::PIPELINE;
use serde::Deserialize;
use toml::{Table, toml};

use super::entry::{Entry, Scope};
use super::folders;
use super::listing::{Dialect, Listing};
use super::worker::{self, DEFAULT_BATCH};
use crate::proto::{self, AmdConfig, ModelOutput, amd_config};

/// The worker of each platform that we lack.
const WORKERS: [(&str, &str); 5] = [
    ("tensorflow_graphdef", "tfzendnn"),
    ("pytorch_torchscript", "ptzendnn"),
    ("amdinfer_cpp", "cplusplus"),
    ("vitis_xmodel", "xmodel"),
    ("rocal_json", "rocal"),
];

#[derive(Deserialize)]
pub(super) struct Model {
    name: String,
    platform: String,
    /// Its file.
    #[serde(default)]
    id: String,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    #[serde(flatten)]
    unknown: Table,
}

/// As in AMD's server, the model's own types and shapes count, and a chain is wired by position.
#[derive(Deserialize)]
struct Tensor {
    name: String,
}

#[derive(Deserialize)]
struct Chain {
    models: Option<Vec<Model>>,
}

/// At least one.
pub(super) fn parse_toml(text: &str) -> Result<Vec<Model>, String> {
    let explain = |error| format!("config.toml: {}", diagnose::explain(text, &error, true));
    match toml::from_str::<Chain>(text).map_err(explain)?.models {
        Some(models) if models.is_empty() => Err("config.toml: `models` is empty".into()),
        Some(models) => Ok(models),
        None => toml::from_str(text).map(|model| vec![model]).map_err(explain),
    }
}

/// `None` unless this `config.pbtxt` is AMD's.
pub(super) fn parse_text(text: &str) -> Option<Vec<Model>> {
    let config = proto::from_text::<AmdConfig>(text).ok().filter(|it| !it.inputs.is_empty())?;
    let AmdConfig { name, platform, inputs, outputs, parameters, .. } = config;
    let tensors =
        |all: Vec<amd_config::Tensor>| all.into_iter().map(|it| Tensor { name: it.name }).collect();
    let unknown = parameters.into_keys().map(|key| (key, true.into())).collect();
    let (id, inputs, outputs) = (String::new(), tensors(inputs), tensors(outputs));
    Some(vec![Model { name, platform, id, inputs, outputs, unknown }])
}

/// A chain comes last, under its first model's name.
pub(super) fn read(bare: &Listing, models: &[Model], scope: Scope) -> Vec<Entry> {
    let found = folders::versions(bare.folder());
    let usual = if found.contains(&1) { 1 } else { *found.last().unwrap_or(&1) };
    let version = scope.version.unwrap_or(usual);
    let listing = |model: &Model, suffix: &str| {
        let name = if model.name.is_empty() { &bare.name } else { &model.name }.clone() + suffix;
        let mut listing = Listing { name, version, dialect: Dialect::Amd, ..bare.clone() };
        listing.config.platform = model.platform.clone();
        listing
    };
    let named = |entry: Entry| match version == usual {
        true => entry,
        false => Entry { name: versioned(&entry.name, version), ..entry },
    };
    let step = |(at, model): (usize, &Model)| {
        let is_first = at == 0 && models.len() > 1;
        let mut listing = listing(model, if is_first { ".first" } else { "" });
        model.unknown.keys().for_each(|key| listing.warn(format!("the key {key:?} is ignored")));
        let folder = bare.folder().join(version.to_string());
        let file = check_platform(model).and_then(|()| match scope.is_config_only {
            true => Ok(PathBuf::new()),
            false => file(model, &folder),
        });
        let file = file.map_err(|reason| listing.refuse(reason)).unwrap_or_default();
        named(Entry::new(listing, file, toml! { max_batch = DEFAULT_BATCH }))
    };
    let mut entries: Vec<_> = models.iter().enumerate().map(step).collect();
    if let [first, .., last] = models {
        let mut listing = listing(first, "");
        let output = |it: &Tensor| ModelOutput { name: it.name.clone(), ..ModelOutput::default() };
        listing.config.output = last.outputs.iter().map(output).collect();
        entries.iter().flat_map(|it| &it.listing.refusals).for_each(|it| listing.refuse(it));
        entries.push(named(Entry::new(listing, PIPELINE.into(), chain(models, &entries))));
    }
    entries
}

fn check_platform(Model { platform, .. }: &Model) -> Result<(), String> {
    match WORKERS.iter().find(|(known, _)| known == platform) {
        Some((_, name)) => Err(worker::lacking(name)),
        None if ["onnx_onnxv1", "migraphx_mxr"].contains(&&**platform) => Ok(()),
        None => Err(format!(
            "expected the platform \"onnx_onnxv1\" or \"migraphx_mxr\", got {platform:?}"
        )),
    }
}

fn file(model: &Model, folder: &Path) -> Result<PathBuf, String> {
    let files = folders::children(folder);
    let first = |extension| files.iter().find(|it| has_extension(it, extension)).cloned();
    let named = match &*model.id {
        "" => first("onnx")
            .or_else(|| first("mxr"))
            .ok_or_else(|| format!("{folder:?} has no .onnx or .mxr file"))?,
        name => folders::inside(folder, name)?,
    };
    Ok(worker::file_for(&named, DEFAULT_BATCH))
}

fn chain(models: &[Model], entries: &[Entry]) -> Table {
    let inputs: Vec<_> = models[0].inputs.iter().map(|input| input.name.clone()).collect();
    let (mut tensors, mut steps) = (inputs.clone(), Table::new());
    for (at, (model, entry)) in models.iter().zip(entries).enumerate() {
        // The names of several inputs are the model's own.
        let input = |(place, tensor): (usize, String)| match at == 0 && inputs.len() > 1 {
            true => (tensor.clone(), tensor.into()),
            false => (format!("#{place}"), tensor.into()),
        };
        let wired = tensors.into_iter().take(model.inputs.len());
        let wiring: Table = wired.enumerate().map(input).collect();
        let name = format!("{at}-{}", model.name.replace('.', "_"));
        tensors = (0..model.outputs.len()).map(|place| format!("{name}.#{place}")).collect();
        steps.insert(name, toml! { model = (entry.name.clone()) inputs = wiring }.into());
    }
    let names = models[models.len() - 1].outputs.iter().map(|it| it.name.clone());
    let outputs: Table = names.zip(tensors.into_iter().map(Into::into)).collect();
    toml! { inputs = inputs outputs = outputs steps = steps }
}
