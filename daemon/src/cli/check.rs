//! `pillion check`, and the parts of it that `compile` shares.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;

use super::catalog::{self, Listed};
use super::load::{SettingFlags, for_each_model};
use crate::config::{Config, Settings};
use crate::engine::Source;
use crate::gpus;
use crate::models::Inspected;

#[derive(clap::Args)]
#[group(id = "models")]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, or a pillion.toml
    path: PathBuf,
    #[command(flatten)]
    settings: SettingFlags,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (config, listed) = arguments.list()?;
    config.devices.clone().into_iter().for_each(gpus::select);
    for_each_model(listed.into_iter(), |name, listed, progress| {
        let inspected = inspect(&listed, &config, progress)?;
        Ok(inspected.describe(name.to_owned(), &inspected.plan(&inspected.signature()?)))
    })
}

impl Arguments {
    pub fn list(&self) -> anyhow::Result<(Config, BTreeMap<String, Listed>)> {
        let flags: String =
            self.settings.pairs().map(|(key, value)| format!("{key} = {value}\n")).collect();
        let (paths, config) = if catalog::has_extension(&self.path, "toml") {
            if !flags.is_empty() {
                bail!("a configuration is taken as it is; put the settings in {:?}", self.path);
            }
            (&[][..], Config::read(&self.path)?)
        } else {
            (std::slice::from_ref(&self.path), Config::default())
        };
        let listed = catalog::list(paths, &config, &Settings::parse(&flags)?)?;
        if listed.is_empty() {
            super::say!("the configuration is valid, and lists no model")?;
        }
        Ok((config, listed))
    }
}

pub fn inspect(
    Listed { path, settings }: &Listed,
    config: &Config,
    progress: &mut dyn FnMut(&str),
) -> pillion::Result<Inspected> {
    let engine = settings.engine.or(config.engine).unwrap_or_default();
    Inspected::new(engine.decide(Source::read(path, None)?, settings)?, settings, progress)
}
