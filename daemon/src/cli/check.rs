//! `pillion check`.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail};
use pillion_models::{pipeline, state_map};
use pillion_protocol::printable;
use pillion_runtime::pipeline::Interface;

use super::catalog::{self, Listed};
use super::compile::{Request, compare, parse_request};
use super::inspect::{self, Drawing, inspect, show_pipeline, steps_first};
use super::place::PlaceFlags;
use super::progress::for_each_model;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: inspect::Arguments,
    /// How pipelines are drawn; with mermaid, nothing else goes to standard output
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    graph: Drawing,
    /// Check only a repository's configuration, or one config.pbtxt or config.toml, with no weights
    #[arg(long)]
    config_only: bool,
    /// The request's shape at which MIGraphX's answers are compared with ONNX Runtime's
    #[arg(long, value_name = "SHAPES", value_parser = parse_request)]
    shape: Option<Request>,
    #[command(flatten)]
    place: PlaceFlags,
}

pub fn run(
    Arguments { models, graph, config_only, shape, place }: &Arguments,
) -> anyhow::Result<()> {
    if *config_only || catalog::is_repository(&models.path) {
        if models.settings.pairs().next().is_some() {
            bail!("a repository is taken as it is; put the settings in its configurations");
        }
        return super::check_repository::run(&models.path, *config_only, *graph);
    }
    let (config, listed) = models.list()?;
    let cache = place.apply(&config);
    let mut known = BTreeMap::new();
    let mut check = |name: &str, listed: Listed, progress: &mut dyn FnMut(&str)| {
        let (inspected, plan, mut info) = inspect(name, &listed, &config, progress)?;
        let signature = inspected.outer_signature(&plan);
        let state = state_map(signature, &inspected.settings)?.map(|map| map.names());
        let interface =
            Interface { state: state.unwrap_or_default(), ..Interface::of(signature, false) };
        known.insert(name.to_owned(), interface);
        info.notes.extend(inspected.describe_batches(&plan));
        if inspected.decision.is_to_compile()
            && inspected.settings.check_answers
            && *graph == Drawing::Text
        {
            info.notes.extend(compare(&inspected, &plan, shape.as_slice(), &cache, progress)?);
        }
        Ok(info)
    };
    match graph {
        Drawing::Text => for_each_model(listed.into_iter(), check)?,
        Drawing::Mermaid => listed.into_iter().try_for_each(|(name, listed)| {
            check(&name, listed, &mut |_| ()).map(drop).with_context(|| printable(&name))
        })?,
    }
    let pipelines = config.pipelines.iter().map(|(name, it)| (name.get_ref(), it)).collect();
    let ordered =
        steps_first(pipelines, |(_, it), (name, _)| it.models().any(|(_, model)| model == *name));
    for (name, definition) in ordered {
        let bound = pipeline::bind(definition, &|model| known.get(model).cloned())
            .map_err(|error| anyhow!("pipeline {name:?}: {}", error.message()))?;
        known.insert(name.clone(), bound.interface());
        show_pipeline(name, &bound, *graph)?;
    }
    Ok(())
}
