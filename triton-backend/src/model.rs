//! Finds the daemon, and the model there that stands behind one of Triton's.

use std::path::{Path, PathBuf};

use pillion::raw::{error, fail};
use pillion::{Client, ErrorKind, LoadOptions, Model, Result};
use serde_json::Value;

use crate::config::{self, Signature};
use crate::parameters::{Parameters, Settings};
use crate::triton;

const DEFAULT_FILES: [&str; 2] = ["model.onnx", "model.mxr"];

pub struct Served {
    pub client: Client,
    pub model: Model,
    pub signature: Signature,
}

impl Served {
    pub fn open(in_triton: &triton::Model) -> Result<Self> {
        let (name, mut config) = (in_triton.name()?, in_triton.config()?);
        config::refuse_unsupported(&config)?;
        let Parameters { connect, model: named, settings, default_settings } =
            Parameters::read(&config, &in_triton.backend_config()?)?;
        let folder = in_triton.version_folder()?;
        let file = if named.is_some() { None } else { model_file(&folder, &config) };
        if let (None, Some(key)) = (&file, settings.keys().next()) {
            fail!(
                InvalidRequest,
                "parameter {key:?} would be a setting, but this model loads no file; \
                 the daemon's own models have their settings in pillion.toml"
            );
        }

        let client = connect.name(format!("triton/{name}")).connect()?;
        let model = match (named, file) {
            (Some(named), _) => client.model(&named)?,
            (None, Some(file)) => client.load_with_progress(
                file,
                &load_options(default_settings, &config, settings),
                |stage| triton::inform(&format!("{name}: {stage}")),
            )?,
            (None, None) => client.model(&name).map_err(|cause| match cause.kind() {
                ErrorKind::NotFound => error!(
                    NotFound,
                    "{folder:?} has none of {DEFAULT_FILES:?}, and in the daemon: {}",
                    cause.message()
                ),
                _ => cause,
            })?,
        };

        let info = model.info();
        if in_triton.may_complete_config()? {
            config::complete(&mut config, info)?;
            in_triton.set_config(&config)?;
        }
        let signature = Signature::check(&config, info)?;
        triton::inform(&format!("{name} is pillion's {:?}, on {}", info.name, info.engine));
        info.notes.iter().for_each(|note| triton::inform(&format!("{name}: {note}")));
        Ok(Self { client, model, signature })
    }
}

fn model_file(folder: &Path, config: &Value) -> Option<PathBuf> {
    match config["default_model_filename"].as_str() {
        None | Some("") => {
            DEFAULT_FILES.iter().map(|name| folder.join(name)).find(|file| file.exists())
        }
        Some(name) => Some(folder.join(name)),
    }
}

/// The model gets no name, so it replaces none, and is shared with all who load the same.
fn load_options(defaults: Settings, config: &Value, settings: Settings) -> LoadOptions {
    let from_config = match config::max_batch_size(config) {
        // Its author has not promised that rows are independent.
        0 => config::has_dims(config).then(|| ("batch".into(), "false".into())),
        rows => Some(("max_batch".into(), rows.to_string())),
    };
    let last_wins = defaults.into_iter().chain(from_config).chain(settings);
    last_wins.fold(LoadOptions::new(), |options, (key, value)| options.set(key, value))
}
