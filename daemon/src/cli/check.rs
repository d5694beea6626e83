//! `pillion check`, and the parts of it that `compile` shares.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use pillion_config::{Config, Settings, has_extension};
use pillion_models::Source;
use pillion_models::gpus;
use pillion_models::pipeline::{self, draw};
use pillion_models::{Inspected, decide};
use pillion_protocol::printable;
use pillion_runtime::pipeline::{Graph, Interface};

use super::catalog::{self, Listed};
use super::progress::for_each_model;
use super::settings::SettingFlags;

#[derive(clap::Args)]
#[group(id = "models")]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, a Triton or AMD repository, or a pillion.toml
    path: PathBuf,
    #[command(flatten)]
    settings: SettingFlags,
}

#[derive(clap::Args)]
pub struct CheckArguments {
    #[command(flatten)]
    models: Arguments,
    /// How pipelines are drawn; with mermaid, nothing else goes to standard output
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    graph: Drawing,
    /// Check only a repository's configuration, or one config.pbtxt or config.toml, with no weights
    #[arg(long)]
    config_only: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Drawing {
    Text,
    Mermaid,
}

pub fn run(CheckArguments { models, graph, config_only }: &CheckArguments) -> anyhow::Result<()> {
    if *config_only || catalog::is_repository(&models.path) {
        if models.settings.pairs().next().is_some() {
            bail!("a repository is taken as it is; put the settings in its configurations");
        }
        return super::check_repository::run(&models.path, *config_only, *graph);
    }
    let (config, listed) = models.list()?;
    config.devices.clone().into_iter().for_each(gpus::select);
    let mut known = BTreeMap::new();
    let mut check = |name: &str, listed: Listed, progress: &mut dyn FnMut(&str)| {
        let inspected = inspect(&listed, &config, progress)?;
        let plan = inspected.plan(&inspected.signature()?)?;
        known.insert(name.to_owned(), Interface::of(&plan.signature, false));
        Ok(inspected.describe(name.to_owned(), &plan))
    };
    match graph {
        Drawing::Text => for_each_model(listed.into_iter(), check)?,
        Drawing::Mermaid => listed.into_iter().try_for_each(|(name, listed)| {
            check(&name, listed, &mut |_| ()).map(drop).with_context(|| printable(&name))
        })?,
    }
    let mut names = config.pipelines.keys().map(|name| name.get_ref());
    names.try_for_each(|name| draw_pipeline(name, &config, &mut known, *graph))
}

/// After the pipelines that it uses, which are known to have no cycle. Does nothing the second time.
fn draw_pipeline(
    name: &str,
    config: &Config,
    known: &mut BTreeMap<String, Interface>,
    drawing: Drawing,
) -> anyhow::Result<()> {
    let Some(definition) = config.pipelines.get(name).filter(|_| !known.contains_key(name)) else {
        return Ok(());
    };
    definition.models().try_for_each(|(_, model)| draw_pipeline(model, config, known, drawing))?;
    let graph = pipeline::bind(definition, &|model| known.get(model).cloned())
        .map_err(|error| anyhow!("pipeline {name:?}: {}", error.message()))?;
    known.insert(name.to_owned(), graph.interface());
    show_pipeline(name, &graph, drawing)
}

pub fn show_pipeline(name: &str, graph: &Graph, drawing: Drawing) -> anyhow::Result<()> {
    let lines = match drawing {
        Drawing::Mermaid => draw::mermaid(name, graph),
        Drawing::Text => {
            super::say!("{} is a pipeline", printable(name))?;
            draw::text(graph).iter().map(|line| format!("  {line}")).collect()
        }
    };
    Ok(lines.iter().try_for_each(|line| super::say!("{line}"))?)
}

impl Arguments {
    pub fn list(&self) -> anyhow::Result<(Config, BTreeMap<String, Listed>)> {
        let flags: String =
            self.settings.pairs().map(|(key, value)| format!("{key} = {value}\n")).collect();
        let (paths, config) = if has_extension(&self.path, "toml") {
            if !flags.is_empty() {
                bail!("a configuration is taken as it is; put the settings in {:?}", self.path);
            }
            (&[][..], Config::read(&self.path)?)
        } else {
            (std::slice::from_ref(&self.path), Config::default())
        };
        let listed = catalog::list(paths, &config, &Settings::parse(&flags)?)?;
        if listed.is_empty() && config.pipelines.is_empty() {
            super::say!("the configuration is valid, and lists no model")?;
        }
        Ok((config, listed))
    }
}

pub fn inspect(
    Listed { path, settings, listing }: &Listed,
    config: &Config,
    progress: &mut dyn FnMut(&str),
) -> pillion::Result<Inspected> {
    let engine = settings.engine.or(config.engine).unwrap_or_default();
    let decision = decide(engine, Source::read(path, None)?, settings)?;
    Inspected::new(decision, settings.clone(), listing.clone(), None, progress)
}
