//! Proves that a graph keeps the rows of a batch apart: each row's answer is that of a run of it alone.
//!
//! It follows the rows through the graph with a rule for each operator. Lengths are polynomials, so
//! the proof holds for inputs of any size. It takes a length that the graph computes to be a length,
//! and never the 0 or -1 to which `Reshape` gives another meaning.

mod batched;
mod call;
mod control;
mod doubt;
mod elementwise;
mod expr;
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
use std::rc::Rc;

use pillion_tensor::signature::{Axis, Port};
use serde::{Deserialize, Serialize};

pub use self::doubt::Doubt;
use self::doubt::worst;
use self::expr::{Expr, Kind};
use self::value::Value;
use self::walk::Walk;
use crate::facts::Facts;
use crate::proto;

/// What a request must be like for the proof to hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    /// Each group has axes of equal length, as an input's place and that of the axis.
    pub equal_axes: Vec<Vec<(usize, usize)>>,
}

/// Every input's first axis is taken for the rows, even if the file fixes their number.
pub fn prove(facts: &Facts) -> Result<Conditions, Doubt> {
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for (input, port) in facts.signature.inputs.iter().enumerate() {
        for (at, axis) in port.shape.iter().flatten().enumerate().skip(1) {
            if let Axis::Free(Some(name)) = axis {
                named.entry(name).or_default().push((input, at));
            }
        }
    }
    // No engine holds a request to the names of its axes, so they are trusted only if need be.
    let equal_axes: Vec<_> = named.into_values().filter(|group| group.len() > 1).collect();
    match follow(facts, &[]) {
        Err(_) if !equal_axes.is_empty() => {
            follow(facts, &equal_axes).map(|()| Conditions { equal_axes })
        }
        outcome => outcome.map(|()| Conditions::default()),
    }
}

/// The main graph's values whose first axis is proven to be the rows, each apart from the others.
pub fn kept_by(facts: &Facts) -> HashSet<String> {
    let names = facts.main.nodes.iter().flat_map(|node| &node.outputs);
    let outputs = names.map(|name| proto::Value { name: name.clone(), kind: None }).collect();
    let graph = proto::Graph { outputs, ..facts.main.clone() };
    let inputs = inputs(facts, &[]).map(|(name, value)| (name, value.map_err(Rc::new)));
    let known = walk(facts).run(&graph, inputs.collect());
    let has_rows = |value: &Value| value.is_plain() && value.length(0) == Ok(&Expr::rows());
    let kept = graph.outputs.into_iter().zip(known).filter(|it| it.1.as_ref().is_ok_and(has_rows));
    kept.map(|(value, _)| value.name).collect()
}

fn inputs<'a>(
    facts: &'a Facts,
    equal_axes: &'a [Vec<(usize, usize)>],
) -> impl Iterator<Item = (&'a str, Result<Value, Doubt>)> {
    facts.signature.inputs.iter().enumerate().map(move |(input, Port { name, shape, .. })| {
        let length = |(at, axis): (usize, &Axis)| match axis {
            _ if at == 0 => Expr::rows(),
            Axis::Fixed(length) => (*length as i64).into(),
            Axis::Free(_) => {
                let group = equal_axes.iter().find(|group| group.contains(&(input, at)));
                Expr::opaque(Kind::Length, group.map_or((input, at), |group| group[0]), &[])
            }
        };
        let shape = shape.as_ref().filter(|shape| !shape.is_empty());
        let value = shape
            .and_then(|shape| Value::filled(shape.iter().enumerate().map(length).collect()).ok());
        (&**name, value.ok_or_else(|| Doubt::Unproven(format!("input {name:?} has no batch axis"))))
    })
}

fn walk(facts: &Facts) -> Walk<'_> {
    let fixed_rows =
        facts.signature.inputs.first().and_then(|port| match port.shape.as_ref()?.first()? {
            Axis::Fixed(rows) => Some(*rows as i64),
            Axis::Free(_) => None,
        });
    Walk::new(&facts.model, fixed_rows)
}

fn follow(facts: &Facts, equal_axes: &[Vec<(usize, usize)>]) -> Result<(), Doubt> {
    let inputs = inputs(facts, equal_axes).map(|(name, value)| Ok((name, Ok(value?))));
    let (walk, graph) = (walk(facts), &facts.main);
    let outputs = walk.run(graph, inputs.collect::<Result<_, Doubt>>()?);
    for (proto::Value { name, .. }, output) in graph.outputs.iter().zip(&outputs) {
        match output {
            Ok(value) if !value.is_plain() => {
                return Err(Doubt::Mixes(format!(
                    "output {name:?} depends on the number of rows, or on a row's place"
                )));
            }
            Ok(value) if value.length(0) != Ok(&Expr::rows()) => {
                return Err(Doubt::Mixes(format!("output {name:?} has no batch axis in front")));
            }
            _ => {}
        }
    }
    worst(&outputs).or(walk.first_doubt.into_inner()).map_or(Ok(()), |doubt| Err((*doubt).clone()))
}
