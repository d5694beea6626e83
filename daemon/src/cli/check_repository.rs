//! `pillion check` of a repository: for each model, what is ignored and why it is refused.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use pillion_config::{Config, Definition, versioned, without_version};
use pillion_models::pipeline;
use pillion_protocol::{ModelInfo, Result, fail, printable};
use pillion_repository::{self as repository, Entry, Listing, Metadata, Scope, ports};
use pillion_runtime::pipeline::{Graph, Interface};
use pillion_tensor::signature::{Port, Signature};

use super::catalog::Listed;
use super::inspect::{Drawing, inspect, show_pipeline, steps_first};
use super::output::{print, say};
use super::progress;

#[derive(Default)]
struct Checker {
    is_config_only: bool,
    /// With `None` for a model that has passed, but whose tensors are not known.
    passed: BTreeMap<String, Option<Interface>>,
}

enum Outcome {
    Model(ModelInfo),
    Pipeline(Graph),
    /// Nothing has been run.
    Accepted(&'static str),
}

pub fn run(path: &Path, is_config_only: bool, drawing: Drawing) -> anyhow::Result<()> {
    let (path, scope) = (path::absolute(path)?, Scope { is_config_only, version: None });
    let read = |folder: PathBuf| repository::read_model(&folder, scope);
    let entries = match path.metadata().with_context(|| format!("cannot read {path:?}"))?.is_dir() {
        true => repository::model_folders(&path).into_iter().flat_map(read).collect(),
        false => repository::read_config(path.parent().unwrap_or(&path), &path, scope),
    };
    if entries.is_empty() {
        bail!("{path:?} holds no model");
    }
    let (count, mut refused) = (entries.len(), 0);
    let mut checker = Checker { is_config_only, ..Checker::default() };
    let uses = |entry: &Entry, other: &Entry| {
        entry.steps().any(|model| without_version(model) == other.listing.name)
    };
    for entry in steps_first(entries, uses) {
        let (name, path) = (entry.name.clone(), entry.path.clone());
        let (settings, listing) = entry.settings(&Config::default());
        let listed = Listed { path, settings, listing: Some(listing.clone()) };
        let outcome = listing.check().and_then(|()| checker.check(&name, listed, &listing));
        refused += usize::from(outcome.is_err());
        match (&outcome, drawing) {
            (Ok(Outcome::Pipeline(graph)), Drawing::Mermaid) => {
                show_pipeline(&name, graph, drawing)?
            }
            (Err(error), Drawing::Mermaid) => eprintln!("error: {}: {error}", printable(&name)),
            (_, Drawing::Mermaid) => {}
            (_, Drawing::Text) => show(&name, outcome, &listing)?,
        }
    }
    if refused > 0 {
        bail!("{refused} of {count} models are refused");
    }
    Ok(())
}

impl Checker {
    fn check(&mut self, name: &str, listed: Listed, listing: &Arc<Listing>) -> Result<Outcome> {
        let (outcome, own) = if listing.is_python() {
            (Outcome::Accepted("runs in Python; its code is first run when it is served"), None)
        } else if !listed.is_on_an_engine() {
            let graph = self.bind(&Definition::parse(&listed.settings.text)?, listing)?;
            let interface = graph.interface();
            (Outcome::Pipeline(graph), Some(interface))
        } else if self.is_config_only {
            (Outcome::Accepted("has a configuration that pillion takes"), None)
        } else {
            let (_, _, mut info) = inspect(name, &listed, &Config::default(), &mut |_| ())?;
            info.notes.retain(|note| !listing.warnings.iter().any(|it| printable(it) == *note));
            let Metadata { mut inputs, outputs, batches_in_triton: has_rows, .. } =
                Metadata::new(&info, Some(listing));
            ports::mark_optional(&listing.config, &mut inputs);
            let interface = Interface::of(&Arc::new(Signature { inputs, outputs }), false);
            (Outcome::Model(info), Some(Interface { has_rows, ..interface }))
        };
        let interface = stated(listing)?.or(own);
        self.passed.insert(versioned(&listing.name, listing.version), interface.clone());
        self.passed.insert(name.to_owned(), interface);
        Ok(outcome)
    }

    fn bind(&self, definition: &Definition, listing: &Listing) -> Result<Graph> {
        let mut missing =
            definition.models().filter(|(_, model)| !self.passed.contains_key(*model));
        if let Some((step, model)) = missing.next().filter(|_| !self.is_config_only) {
            fail!(
                NotFound,
                "step {step:?}: the model {model:?} is refused, in a cycle, or not in the repository"
            );
        }
        let find = |model: &str| self.passed.get(model).cloned().flatten();
        pipeline::bind_listed(definition, Some(listing), &find)
    }
}

/// What its configuration says, if that lists its tensors. Outputs are not held to their shapes.
fn stated(listing: &Listing) -> Result<Option<Interface>> {
    let mut inputs: Vec<_> =
        ports::inputs(&listing.config)?.into_iter().map(|it| it.outer).collect();
    ports::mark_optional(&listing.config, &mut inputs);
    let outputs =
        ports::outputs(&listing.config)?.into_iter().map(|it| Port { shape: None, ..it.outer });
    let signature = Arc::new(Signature { inputs, outputs: outputs.collect() });
    let is_listed = !signature.inputs.is_empty() && !signature.outputs.is_empty();
    let interface = Interface::of(&signature, listing.config.is_decoupled());
    Ok(is_listed.then_some(Interface { has_rows: listing.config.max_batch_size > 0, ..interface }))
}

fn show(name: &str, outcome: Result<Outcome>, listing: &Listing) -> anyhow::Result<()> {
    match outcome {
        Ok(Outcome::Model(info)) => progress::describe(&info)?,
        Ok(Outcome::Pipeline(graph)) => show_pipeline(name, &graph, Drawing::Text)?,
        Ok(Outcome::Accepted(what)) => say!("{name} {what}")?,
        Err(error) => {
            say!("{name} is refused")?;
            let own = listing.refusals.is_empty().then(|| error.message().to_owned());
            print(listing.refusals.iter().chain(&own).map(|it| format!("  refused: {it}")))?;
        }
    }
    print(listing.warnings.iter().map(|it| format!("  warning: {it}")))
}
