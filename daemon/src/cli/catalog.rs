//! Which models some paths and a configuration stand for.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use pillion_config::{Config, Settings, has_extension, is_builtin};
use pillion_models::Source;
use pillion_models::pipeline;
use pillion_protocol::PIPELINE;
use pillion_repository::{self as repository, Listing, Scope};

pub struct Listed {
    pub path: PathBuf,
    pub settings: Settings,
    /// Present for a model of a repository.
    pub listing: Option<Arc<Listing>>,
}

impl Listed {
    /// A repository also lists pipelines, Python models, and models that it refuses.
    pub fn is_on_an_engine(&self) -> bool {
        let is_for_one = |it: &Listing| it.refusals.is_empty() && !it.is_python();
        self.path != Path::new(PIPELINE) && self.listing.as_deref().is_none_or(is_for_one)
    }
}

/// By name. A model in `paths` takes the settings of the table of its name, or else `defaults`.
pub fn list(
    paths: &[PathBuf],
    config: &Config,
    defaults: &Settings,
) -> anyhow::Result<BTreeMap<String, Listed>> {
    let mut models = BTreeMap::new();
    let mut add = |name: String, path: PathBuf, settings: &Settings, listing| {
        let listed = Listed { path: path.clone(), settings: settings.clone(), listing };
        let first = &models.entry(name.clone()).or_insert(listed).path;
        let is_the_same = |real: PathBuf| path.canonicalize().is_ok_and(|other| other == real);
        if *first != path && !first.canonicalize().is_ok_and(is_the_same) {
            bail!(
                "{first:?} and {path:?} would both be called {name:?}; name them in pillion.toml"
            );
        }
        Ok(())
    };
    for (name, settings) in &config.models {
        if let Some(path) = &settings.path {
            add(name.get_ref().clone(), path.clone(), settings, None)?;
        }
    }
    for path in paths {
        if is_repository(path) {
            for folder in repository::model_folders(&path::absolute(path)?) {
                for entry in repository::read_model(&folder, Scope::default()) {
                    let (name, path) = (entry.name.clone(), entry.path.clone());
                    let (settings, listing) = entry.settings(config);
                    add(name, path, &settings, Some(listing))?;
                }
            }
            continue;
        }
        let files = expand(path)?;
        let mut beside = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        if let Some(config) = beside.find(|file| repository::is_tritons_config(file)) {
            bail!(
                "{config:?} would not be read, since its folder holds model files; move the model \
                 to {:?}, or name its file to serve it with no configuration",
                path.join("1/model.onnx")
            );
        }
        for file in files {
            let name = Source::default_name(&file);
            let settings = config.models.get(name.as_str()).unwrap_or(defaults);
            add(name, file, settings, None)?;
        }
    }
    if let Some((name, place)) = config.places.iter().find(|(name, _)| !models.contains_key(*name))
    {
        bail!("{place}: model {name:?} has no `path`, and no file of that name was given");
    }
    let offers = config.offers().map(|(name, ..)| name);
    let mut others = offers.chain(config.pipeline_texts.keys().cloned());
    if let Some((name, Listed { path, .. })) = others.find_map(|it| models.get_key_value(&it)) {
        bail!(
            "{path:?} would be called {name:?}, as a provider or pipeline is; name it in pillion.toml"
        );
    }
    for (name, definition) in &config.pipelines {
        let find = |model: &str| config.pipelines.get(model).into_iter().collect();
        pipeline::check_nesting(name.get_ref(), definition, &find)
            .and_then(|()| pipeline::bind(definition, &|_| None))
            .map_err(|error| anyhow!("pipeline {:?}: {}", name.get_ref(), error.message()))?;
    }
    Ok(models)
}

/// A folder with model files of its own is none.
pub fn is_repository(path: &Path) -> bool {
    path.is_dir() && expand(path).is_err() && repository::is_repository(path)
}

/// The model files that `path` stands for: itself, or those directly inside it.
pub fn expand(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if is_builtin(path) {
        return Ok(vec![path.to_owned()]);
    }
    let unreadable = || format!("cannot read {path:?}");
    if !path.metadata().with_context(unreadable)?.is_dir() {
        return Ok(vec![path::absolute(path)?]);
    }
    let mut files = Vec::new();
    for entry in path::absolute(path)?.read_dir().with_context(unreadable)? {
        let file = entry.with_context(unreadable)?.path();
        let is_hidden =
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        // Beside its ONNX file, a .mxr file is that model compiled.
        let is_model = has_extension(&file, "onnx")
            || (has_extension(&file, "mxr") && !file.with_extension("onnx").exists());
        if is_model && !is_hidden && !file.is_dir() {
            files.push(file);
        }
    }
    if files.is_empty() {
        bail!(
            "{path:?} holds no .onnx or .mxr file; a repository is for `serve`, `check` and `compile`"
        );
    }
    files.sort();
    Ok(files)
}
