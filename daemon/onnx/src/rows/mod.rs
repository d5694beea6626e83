//! Proves that a graph keeps the rows of a batch apart: each row's answer is that of a run of it alone.
//!
//! It follows the rows through the graph with a rule for each operator. Lengths are polynomials, so
//! the proof holds for inputs of any size. It takes a length that the graph computes to be a length,
//! and never the 0 or -1 to which `Reshape` gives another meaning.
//!
//! An input with no batch axis is taken to be the same for all rows, like a weight.

mod batched;
mod call;
mod control;
mod doubt;
mod elementwise;
mod expr;
mod guesses;
mod images;
mod indexing;
mod pieces;
mod products;
mod reductions;
mod rules;
mod shapes;
mod value;
mod walk;

use std::collections::{BTreeMap, HashSet};
use std::iter::zip;
use std::rc::Rc;

use pillion_tensor::signature::{Axis, BatchAxis, Port, Signature};
use serde::{Deserialize, Serialize};

pub use self::doubt::Doubt;
use self::doubt::worst;
use self::expr::{Expr, Kind};
use self::value::Value;
use self::walk::Walk;
use crate::facts::Facts;
use crate::proto;

/// Each doubles the walks through the graph.
const MOST_ASSUMED: usize = 6;

/// What a request must be like for the proof to hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    /// Each group has axes of equal length, as an input's place and that of the axis.
    pub equal_axes: Vec<Vec<(usize, usize)>>,
    /// Those of the inputs and then of the outputs. Any that it lacks are the first.
    pub batch_axes: Vec<BatchAxis>,
}

impl Conditions {
    /// For a graph that has no proof, and that somebody vouches for.
    pub fn by_signature(Signature { inputs, outputs }: &Signature) -> Self {
        let of_output =
            |(port, axis): (&Port, _)| port.shape.as_ref().map_or(BatchAxis::FIRST, |_| axis);
        let mut batch_axes = guesses::likeliest(inputs);
        batch_axes.extend(zip(outputs, guesses::likeliest(outputs)).map(of_output));
        Self { equal_axes: Vec::new(), batch_axes }
    }

    pub fn set_batch_axes(&self, Signature { inputs, outputs }: &mut Signature) {
        let axes = self.batch_axes.iter().copied().chain(std::iter::repeat(BatchAxis::FIRST));
        zip(inputs.iter_mut().chain(outputs), axes).for_each(|(port, axis)| port.batch_axis = axis);
    }
}

/// Finds a free axis of each input, or none, that has the rows. The doubt is about the likeliest.
pub fn prove(facts: &Facts) -> Result<Conditions, Doubt> {
    let (walk, mut first_doubt) = (&mut Walk::new(&facts.model), None);
    for axes in guesses::all(&facts.signature.inputs) {
        match prove_along(facts, walk, &axes) {
            Ok(conditions) => return Ok(conditions),
            Err(doubt) => _ = first_doubt.get_or_insert(doubt),
        }
    }
    Err(first_doubt.unwrap_or_else(|| Doubt::Unproven("no input has a free axis".into())))
}

/// Every tensor's first axis is taken for the rows, even if the file fixes their number.
pub fn prove_first_axes(facts: &Facts) -> Result<Conditions, Doubt> {
    let (mut walk, axes) = along_first_axes(facts);
    let conditions = prove_along(facts, &mut walk, &axes)?;
    let mut outputs = zip(&facts.signature.outputs, &conditions.batch_axes[axes.len()..]);
    match outputs.find(|(_, axis)| **axis != BatchAxis::FIRST) {
        Some((Port { name, .. }, _)) => {
            Err(Doubt::Mixes(format!("output {name:?} has no batch axis in front")))
        }
        None => Ok(conditions),
    }
}

/// The main graph's values whose first axis is proven to be the rows, each apart from the others.
pub fn kept_by(facts: &Facts) -> HashSet<String> {
    let names = facts.main.nodes.iter().flat_map(|node| &node.outputs);
    let outputs = names.map(|name| proto::Value { name: name.clone(), kind: None }).collect();
    let (graph, (walk, axes)) =
        (proto::Graph { outputs, ..facts.main.clone() }, along_first_axes(facts));
    let inputs = inputs(facts, &axes, &[]).map(|(name, value)| (name, value.map_err(Rc::new)));
    let known = walk.run(&graph, inputs.collect());
    let has_rows = |value: &Value| value.is_plain() && value.length(0) == Ok(&Expr::rows());
    let kept = graph.outputs.into_iter().zip(known).filter(|it| it.1.as_ref().is_ok_and(has_rows));
    kept.map(|(value, _)| value.name).collect()
}

fn along_first_axes(facts: &Facts) -> (Walk<'_>, Vec<BatchAxis>) {
    let (ports, mut walk) = (&facts.signature.inputs, Walk::new(&facts.model));
    walk.fixed_rows = ports.first().and_then(|port| match port.shape.as_ref()?.first()? {
        Axis::Fixed(rows) => Some(*rows as i64),
        Axis::Free(_) => None,
    });
    (walk, vec![BatchAxis::FIRST; ports.len()])
}

fn prove_along(
    facts: &Facts,
    walk: &mut Walk<'_>,
    axes: &[BatchAxis],
) -> Result<Conditions, Doubt> {
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for (input, port) in facts.signature.inputs.iter().enumerate() {
        for (at, axis) in port.shape.iter().flatten().enumerate() {
            if let Axis::Free(Some(name)) = axis
                && axes[input] != BatchAxis::At(at)
            {
                named.entry(name).or_default().push((input, at));
            }
        }
    }
    // No engine holds a request to the names of its axes, so they are trusted only if need be.
    let equal_axes: Vec<_> = named.into_values().filter(|group| group.len() > 1).collect();
    match follow_each_case(walk, &|walk| follow(facts, walk, axes, &[])) {
        Err(_) if !equal_axes.is_empty() => {
            follow_each_case(walk, &|walk| follow(facts, walk, axes, &equal_axes))
        }
        outcome => outcome,
    }
}

/// PyTorch writes `squeeze` as an `If` on a length, whose branches differ in rank. All the rows of a
/// batch take the same one, so it is enough that the rest of the graph is proven after each.
fn follow_each_case(
    walk: &mut Walk<'_>,
    follow: &dyn Fn(&mut Walk<'_>) -> Result<Conditions, Doubt>,
) -> Result<Conditions, Doubt> {
    let outcome = follow(walk);
    let undecided = walk.undecided.take().filter(|_| walk.assumed.len() < MOST_ASSUMED);
    let (Err(doubt), Some(node)) = (&outcome, undecided) else { return outcome };
    let mut case = |condition| {
        walk.assumed.push((node, condition));
        let outcome = follow_each_case(walk, follow);
        walk.assumed.pop();
        outcome
    };
    let first = match case(true) {
        Err(Doubt::Fails(_)) => return case(false),
        first => first?,
    };
    match case(false) {
        Ok(second) if second != first => Err(doubt.clone()),
        Err(Doubt::Fails(_)) => Ok(first),
        second => second,
    }
}

fn inputs<'a>(
    facts: &'a Facts,
    axes: &[BatchAxis],
    equal_axes: &[Vec<(usize, usize)>],
) -> impl Iterator<Item = (&'a str, Result<Value, Doubt>)> {
    facts.signature.inputs.iter().enumerate().map(move |(input, Port { name, shape, .. })| {
        let length = |(at, axis): (usize, &Axis)| match axis {
            _ if axes[input] == BatchAxis::At(at) => Expr::rows(),
            Axis::Fixed(length) => (*length as i64).into(),
            Axis::Free(_) => {
                let group = equal_axes.iter().find(|group| group.contains(&(input, at)));
                Expr::opaque(Kind::Length, group.map_or((input, at), |group| group[0]), &[])
            }
        };
        let shape = shape.as_ref().filter(|it| axes[input].get().is_none_or(|at| at < it.len()));
        let value = shape
            .and_then(|shape| Value::filled(shape.iter().enumerate().map(length).collect()).ok());
        (&**name, value.ok_or_else(|| Doubt::Unproven(format!("input {name:?} has no batch axis"))))
    })
}

fn follow(
    facts: &Facts,
    walk: &mut Walk<'_>,
    axes: &[BatchAxis],
    equal_axes: &[Vec<(usize, usize)>],
) -> Result<Conditions, Doubt> {
    walk.first_doubt.take();
    walk.has_unbatched_inputs = axes.contains(&BatchAxis::Absent);
    let inputs = inputs(facts, axes, equal_axes).map(|(name, value)| Ok((name, Ok(value?))));
    let outputs = walk.run(&facts.main, inputs.collect::<Result<_, Doubt>>()?);
    let mut found = BTreeMap::new();
    for (proto::Value { name, .. }, output) in facts.main.outputs.iter().zip(&outputs) {
        let fault = match output.as_ref().map(|value| (value, value.row_axis())) {
            Ok((value, _)) if !value.is_plain() => {
                "depends on the number of rows, or on a row's place"
            }
            Ok((value, Some(axis))) if value.length(axis) != Ok(&Expr::rows()) => {
                "has no batch axis of its own"
            }
            Ok((_, axis)) => {
                found.insert(name, axis.map_or(BatchAxis::Absent, BatchAxis::At));
                continue;
            }
            Err(_) => continue,
        };
        return Err(Doubt::Mixes(format!("output {name:?} {fault}")));
    }
    if let Some(doubt) = worst(&outputs).or(walk.first_doubt.take()) {
        return Err((*doubt).clone());
    } else if found.values().all(|axis| *axis == BatchAxis::Absent) {
        return Err(Doubt::Mixes("no output has a batch axis".into()));
    }
    let of_outputs = facts.signature.outputs.iter().map(|port| found[&port.name]);
    let batch_axes = axes.iter().copied().chain(of_outputs).collect();
    Ok(Conditions { equal_axes: equal_axes.into(), batch_axes })
}
