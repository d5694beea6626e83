//! Opens models with no daemon, for `check` and `compile`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;
use pillion::ModelInfo;
use pillion_config::{Config, Settings, has_extension};
use pillion_models::Source;
use pillion_models::pipeline::draw;
use pillion_models::{Inspected, decide};
use pillion_runtime::execute::Plan;
use pillion_runtime::pipeline::Graph;

use super::catalog::{self, Listed};
use super::output::{print, say};
use super::settings::SettingFlags;

#[derive(clap::Args)]
#[group(id = "models")]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, a Triton or AMD repository, or a pillion.toml
    pub path: PathBuf,
    #[command(flatten)]
    pub settings: SettingFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Drawing {
    Text,
    Mermaid,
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
            say!("the configuration is valid, and lists no model")?;
        }
        Ok((config, listed))
    }
}

pub fn inspect(
    name: &str,
    Listed { path, settings, listing }: &Listed,
    config: &Config,
    progress: &mut dyn FnMut(&str),
) -> pillion::Result<(Inspected, Plan, ModelInfo)> {
    let engine = settings.engine.or(config.engine).unwrap_or_default();
    let decision = decide(engine, Source::read(path, None)?, settings)?;
    let inspected = Inspected::check(decision, settings.clone(), listing.clone(), progress)?;
    let plan = inspected.plan(&inspected.signature()?)?;
    let info = inspected.describe(name.to_owned(), &plan);
    Ok((inspected, plan, info))
}

/// Each after those that it `uses`, unless they are in a cycle.
pub fn steps_first<T>(mut left: Vec<T>, uses: impl Fn(&T, &T) -> bool) -> Vec<T> {
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let free = left.iter().position(|it| !left.iter().any(|other| uses(it, other)));
        ordered.push(left.remove(free.unwrap_or(0)));
    }
    ordered
}

pub fn show_pipeline(name: &str, graph: &Graph, drawing: Drawing) -> anyhow::Result<()> {
    if drawing == Drawing::Mermaid {
        return print(draw::mermaid(name, graph));
    }
    say!("{name} is a pipeline")?;
    print(draw::text(graph).iter().map(|line| format!("  {line}")))
}
