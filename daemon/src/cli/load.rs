//! `pillion load`.

use std::path::PathBuf;

use anyhow::bail;
use pillion::LoadOptions;
use pillion_models::Source;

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
    #[command(flatten)]
    settings: SettingFlags,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let files = catalog::expand(&arguments.path)?;
    if arguments.name.is_some() && files.len() > 1 {
        bail!("--name names one model, but {:?} holds {}", arguments.path, files.len());
    }
    let client = socket.connect()?;
    let set = |options: LoadOptions, (key, value)| options.set(key, value);
    let options = arguments.settings.pairs().fold(LoadOptions::new(), set);
    let name =
        |file: &PathBuf| arguments.name.clone().unwrap_or_else(|| Source::default_name(file));
    for_each_model(files.iter().map(|file| (name(file), file)), |name, file, progress| {
        let model = client.load_with_progress(file, &options.clone().name(name), progress)?;
        Ok(model.info().clone())
    })
}
