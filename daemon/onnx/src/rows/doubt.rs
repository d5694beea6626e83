//! Why a value, or a whole graph, has no proof.

use std::rc::Rc;

use super::value::{Stop, Value};
use crate::proto::Node;

/// Why there is no proof, for people.
#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    /// The graph shows how one row can affect another.
    Mixes(String),
    Unproven(String),
    /// No run gets this far, so nothing need be proven of one that takes this way.
    Fails(String),
}

impl Doubt {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Fails(_))
    }
}

pub type Known = Result<Value, Rc<Doubt>>;

/// A sure failure goes before known mixing, and that before what is only unproven.
pub fn worst<'a>(values: impl IntoIterator<Item = &'a Known>) -> Option<Rc<Doubt>> {
    let doubts = values.into_iter().filter_map(|value| value.as_ref().err());
    doubts
        .min_by_key(|doubt| (!doubt.is_failure(), matches!(***doubt, Doubt::Unproven(_))))
        .cloned()
}

pub fn doubt(node: &Node, stop: Stop) -> Rc<Doubt> {
    let op =
        if node.is_standard() { node.op.clone() } else { format!("{}.{}", node.domain, node.op) };
    let source =
        node.outputs.first().map(|name| format!(" (which gives {name:?})")).unwrap_or_default();
    Rc::new(match stop {
        Stop::Mixes(how) => Doubt::Mixes(format!("{op} {how}{source}")),
        Stop::Unclear => {
            Doubt::Unproven(format!("the rows cannot be followed through {op}{source}"))
        }
        Stop::Fails => Doubt::Fails(format!("{op} fails on any input{source}")),
        Stop::NoRule => Doubt::Unproven(format!("there is no rule for the operator {op}")),
    })
}
