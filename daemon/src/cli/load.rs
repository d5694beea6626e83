//! `pillion load`.

use std::path::PathBuf;

use anyhow::bail;
use itertools::Itertools;
use pillion::LoadOptions;
use pillion_models::Source;
use pillion_runtime::observe::Status;

use super::catalog;
use super::progress::for_each_model;
use super::settings::SettingFlags;
use super::socket::Socket;

#[derive(clap::Args)]
pub struct Arguments {
    /// A model file (.onnx, .mxr), a folder of them, builtin:identity or builtin:noop
    path: PathBuf,
    /// What to call it [default: the file's stem]
    #[arg(long)]
    name: Option<String>,
    /// Start from the default settings, and not from those of the model that it replaces
    #[arg(long)]
    reset_settings: bool,
    #[command(flatten)]
    settings: SettingFlags,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let files = catalog::expand(&arguments.path)?;
    if arguments.name.is_some() && files.len() > 1 {
        bail!("--name names one model, but {:?} holds {}", arguments.path, files.len());
    }
    let client = socket.connect()?;
    let served = serde_json::from_str::<Status>(&client.status_json()?)?.models;
    let name =
        |file: &PathBuf| arguments.name.clone().unwrap_or_else(|| Source::default_name(file));
    for_each_model(files.iter().map(|file| (name(file), file)), |name, file, progress| {
        let old = served.iter().find(|it| it.name == name && !arguments.reset_settings);
        let old = old.and_then(|it| it.settings.as_ref()?.parse::<toml::Table>().ok());
        let mut kept = old.unwrap_or_default();
        arguments.settings.pairs().for_each(|(key, _)| _ = kept.remove(&key));
        let keeps = (!kept.is_empty()).then(|| {
            format!(
                "kept from the model before it, unless --reset-settings: {}",
                kept.keys().join(", ")
            )
        });
        let all = kept.into_iter().map(|(key, value)| (key, value.to_string()));
        let set = |options: LoadOptions, (key, value)| options.set(key, value);
        let options =
            all.chain(arguments.settings.pairs()).fold(LoadOptions::new().name(name), set);
        let model =
            client.load_with_progress(file, &options, progress).map_err(|error| match &keeps {
                Some(keeps) => {
                    pillion::Error::new(error.kind(), format!("{}; {keeps}", error.message()))
                }
                None => error,
            })?;
        let mut info = model.info().clone();
        info.notes.extend(keeps);
        Ok(info)
    })
}
