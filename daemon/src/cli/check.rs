use std::path::PathBuf;

use anyhow::bail;

use super::catalog::{self, Listed};
use super::load::{SettingFlags, for_each_model};
use crate::config::{Config, Settings};
use crate::engine::Source;
use crate::models::Inspected;

#[derive(clap::Args)]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, or a pillion.toml
    path: PathBuf,
    #[command(flatten)]
    settings: SettingFlags,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let flags: String =
        arguments.settings.pairs().map(|(key, value)| format!("{key} = {value}\n")).collect();
    let (paths, config) = if catalog::has_extension(&arguments.path, "toml") {
        if !flags.is_empty() {
            bail!("a configuration is checked as it is; put the settings in {:?}", arguments.path);
        }
        (&[][..], Config::read(&arguments.path)?)
    } else {
        (std::slice::from_ref(&arguments.path), Config::default())
    };
    let listed = catalog::list(paths, &config, &Settings::parse(&flags)?)?;
    if listed.is_empty() {
        super::say!("the configuration is valid, and lists no model")?;
    }
    for_each_model(listed.into_iter(), |name, Listed { path, settings }, progress| {
        let source = Source::read(&path, None)?;
        let (kind, _) = settings.engine.or(config.engine).unwrap_or_default().resolve(&source)?;
        let inspected = Inspected::new(&source, kind, &settings, progress)?;
        Ok(match source.facts() {
            Some(facts) => inspected.describe(name.to_owned(), &facts.signature),
            None => inspected.describe(name.to_owned(), kind.open(&source)?.signature()),
        })
    })
}
