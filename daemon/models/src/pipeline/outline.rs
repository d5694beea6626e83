//! What can be told of a pipeline without its models: that its names fit, and an order for its steps.

use std::collections::BTreeSet;

use pillion_config::{Definition, StepDefinition};
use pillion_protocol::{Result, fail, limits};
use pillion_runtime::pipeline::graph::{STEPS, in_step};
use pillion_tensor::about;

/// How deep pipelines may lie within each other, and how many steps one may then have in all.
const DEPTH: usize = 8;
const NESTED_STEPS: usize = 4096;

/// What a tensor's name stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reference<'a> {
    Input(usize),
    Output { step: &'a str, name: &'a str },
}

/// The steps, each after those that it uses.
pub fn order(definition: &Definition) -> Result<Vec<(&str, &StepDefinition)>> {
    check_names(definition)?;
    let steps: Vec<_> = definition.steps.iter().map(|(name, step)| (name.as_str(), step)).collect();
    let makers = |step| {
        check_keys(step)?;
        let mut makers = BTreeSet::new();
        for tensor in tensors(step) {
            if let Reference::Output { step, .. } = resolve(definition, tensor)? {
                makers.extend(steps.iter().position(|&(name, _)| name == step));
            }
        }
        Ok(makers)
    };
    let earlier = steps.iter().map(|&(name, step)| makers(step).map_err(|it| in_step(name, it)));
    let earlier: Vec<_> = earlier.collect::<Result<_>>()?;
    for (name, tensor) in &definition.outputs {
        resolve(definition, tensor).map_err(|it| about(format_args!("output {name:?}"), it))?;
    }
    Ok(sort(&earlier, |at| steps[at].0)?.into_iter().map(|at| steps[at]).collect())
}

/// `earlier` has, for each step, those that it waits for.
pub fn sort<'a>(
    earlier: &[BTreeSet<usize>],
    name: impl Fn(usize) -> &'a str,
) -> Result<Vec<usize>> {
    let (mut order, mut left) = (Vec::new(), (0..earlier.len()).collect::<BTreeSet<_>>());
    while let Some(&next) = left.iter().find(|&&at| earlier[at].is_disjoint(&left)) {
        left.remove(&next);
        order.push(next);
    }
    let mut path: Vec<_> = left.first().copied().into_iter().collect();
    while let Some(&next) = path.last().and_then(|&last| earlier[last].intersection(&left).next()) {
        if let Some(start) = path.iter().position(|&at| at == next) {
            let cycle: Vec<_> = path[start..].iter().chain([&next]).map(|&at| name(at)).collect();
            let (step, cycle) = (name(next), cycle.join(" waits for "));
            fail!(InvalidRequest, "step {step:?}: it is in a cycle: {cycle}");
        }
        path.push(next);
    }
    Ok(order)
}

pub fn resolve<'a>(definition: &Definition, tensor: &'a str) -> Result<Reference<'a>> {
    if let Some(index) = definition.inputs.iter().position(|input| input.name == tensor) {
        return Ok(Reference::Input(index));
    }
    let output = tensor.split_once('.').filter(|(step, _)| definition.steps.contains_key(*step));
    if let Some((step, name)) = output {
        return Ok(Reference::Output { step, name });
    }
    let inputs: Vec<_> = definition.inputs.iter().map(|input| &input.name).collect();
    let steps: Vec<_> = definition.steps.keys().collect();
    fail!(
        InvalidRequest,
        "there is no tensor {tensor:?}; expected one of the inputs {inputs:?}, or STEP.OUTPUT for \
         one of the steps {steps:?}"
    )
}

pub fn tensors(step: &StepDefinition) -> impl Iterator<Item = &str> {
    let wired =
        step.inputs.values().chain(step.collect.iter().flat_map(|collect| collect.values()));
    wired.chain(&step.when).chain(&step.unless).chain(step.otherwise.values()).map(String::as_str)
}

fn check_names(Definition { inputs, outputs, steps, .. }: &Definition) -> Result<()> {
    let (most, longest) = (limits::TENSORS, limits::NAME_BYTES);
    if !(1..=STEPS).contains(&steps.len()) || inputs.len().max(outputs.len()) > most {
        fail!(
            InvalidRequest,
            "a pipeline has 1 to {STEPS} steps, and up to {most} inputs and outputs each"
        );
    }
    let is_unfit = |name: &&String| name.is_empty() || name.len() > longest;
    if let Some(name) = steps.keys().find(|name| is_unfit(name) || name.contains('.')) {
        fail!(InvalidRequest, "step {name:?}: a step's name has 1 to {longest} bytes, and no dot");
    } else if let Some(name) = outputs.keys().find(is_unfit) {
        fail!(InvalidRequest, "output {name:?}: a tensor's name has 1 to {longest} bytes");
    }
    for (at, input) in inputs.iter().enumerate() {
        let name = &input.name;
        if inputs[..at].iter().any(|earlier| earlier.name == *name) {
            fail!(InvalidRequest, "input {name:?} is listed twice");
        } else if name.split_once('.').is_some_and(|(step, _)| steps.contains_key(step)) {
            fail!(
                InvalidRequest,
                "input {name:?} reads as the output of a step; rename one of them"
            );
        }
    }
    Ok(())
}

fn check_keys(step: &StepDefinition) -> Result<()> {
    let alone = StepDefinition { collect: step.collect.clone(), ..StepDefinition::default() };
    if tensors(step).count() > limits::TENSORS {
        fail!(InvalidRequest, "a step uses at most {} tensors", limits::TENSORS);
    } else if step.when.is_some() && step.unless.is_some() {
        fail!(InvalidRequest, "expected `when` or `unless`, got both");
    } else if step.collect.as_ref().is_some_and(|collect| collect.is_empty() || *step != alone) {
        fail!(InvalidRequest, "`collect` needs at least one tensor, and no other key beside it");
    }
    Ok(())
}

/// `definitions` gives the pipelines that a name may stand for.
pub fn check_nesting<'a>(
    name: &'a str,
    definition: &'a Definition,
    definitions: &dyn Fn(&str) -> Vec<&'a Definition>,
) -> Result<()> {
    descend(&mut vec![name], definition, definitions, &mut 0)
}

/// `path` has the pipelines that this one lies within, and last its own name.
fn descend<'a>(
    path: &mut Vec<&'a str>,
    definition: &'a Definition,
    definitions: &dyn Fn(&str) -> Vec<&'a Definition>,
    steps: &mut usize,
) -> Result<()> {
    *steps += definition.steps.len();
    if path.len() > DEPTH || *steps > NESTED_STEPS {
        fail!(
            InvalidRequest,
            "pipelines lie at most {DEPTH} deep, with {NESTED_STEPS} steps in all"
        );
    }
    for (step, model) in definition.models() {
        let is_cycle = path.contains(&model);
        path.push(model);
        if is_cycle {
            fail!(InvalidRequest, "step {step:?}: it is in a cycle: {}", path.join(" uses "));
        }
        for inner in definitions(model) {
            descend(path, inner, definitions, steps).map_err(|error| in_step(step, error))?;
        }
        path.pop();
    }
    Ok(())
}
