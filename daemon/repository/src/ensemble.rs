//! An ensemble as a pipeline.

use std::collections::BTreeMap;

use pillion_config::versioned;
use pillion_tensor::signature::Port;
use toml::{Table, Value, toml};

use super::listing::Listing;
use super::ports;
use crate::proto::ensemble::Step;
use crate::proto::model_config::Scheduling;

pub(super) fn definition(listing: &mut Listing) -> Table {
    let config = listing.config.clone();
    let Some(Scheduling::EnsembleScheduling(ensemble)) = &config.scheduling else {
        return Table::new();
    };
    let names = step_names(&ensemble.step);
    // From Triton's name for a tensor to ours.
    let mut tensors: BTreeMap<_, _> =
        config.input.iter().map(|it| (&it.name, it.name.clone())).collect();
    for (name, step) in names.iter().zip(&ensemble.step) {
        for (output, tensor) in &step.output_map {
            if tensors.insert(tensor, format!("{name}.{output}")).is_some() {
                listing.refuse(format!(
                    "step {name:?} gives the tensor {tensor:?}, which exists already"
                ));
            }
        }
    }
    let mut wire = |(name, tensor): (&String, &String)| {
        if !tensors.contains_key(tensor) {
            listing.refuse(format!("the tensor {tensor:?} is no input, and no step gives it"));
        }
        (name.clone(), Value::from(tensors.get(tensor).unwrap_or(tensor).clone()))
    };
    let outputs: Table = config.output.iter().map(|it| wire((&it.name, &it.name))).collect();
    let steps = names.into_iter().zip(&ensemble.step).map(|(name, step)| {
        let model = match u64::try_from(step.model_version) {
            Ok(version @ 1..) => versioned(&step.model_name, version),
            _ => step.model_name.clone(),
        };
        let inputs: Table = step.input_map.iter().map(&mut wire).collect();
        (name, toml! { model = model inputs = inputs }.into())
    });
    let steps: Table = steps.collect();
    if config.input.iter().any(|it| it.reshape.is_some())
        || config.output.iter().any(|it| it.reshape.is_some())
    {
        listing.refuse("an ensemble's own tensors take no `reshape`; put it in its steps' models");
    }
    if !config.model_warmup.is_empty() || !config.instance_group.is_empty() {
        listing.warn("an ensemble's `model_warmup` and `instance_group` are ignored; its steps have their own");
    }
    let inputs = ports::inputs(&config).unwrap_or_default();
    let inputs: Table = inputs.iter().map(|input| describe(&input.outer)).collect();
    toml! { inputs = inputs outputs = outputs steps = steps }
}

/// Each after its model, so that errors and times name something that the user knows.
fn step_names(steps: &[Step]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for step in steps {
        let plain = step.model_name.replace('.', "_");
        let numbered = (2..).map(|number| format!("{plain}-{number}"));
        names.extend(std::iter::once(plain.clone()).chain(numbered).find(|it| !names.contains(it)));
    }
    names
}

fn describe(port: &Port) -> (String, Value) {
    let spec = port.spec();
    let dtype = spec.dtype.map(|dtype| ("dtype".into(), dtype.name().into()));
    let shape = spec.shape.map(|shape| ("shape".into(), shape.into()));
    (spec.name, Value::Table(dtype.into_iter().chain(shape).collect()))
}
