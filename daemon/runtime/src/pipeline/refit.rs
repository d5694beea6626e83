//! Gives a tensor a batch axis, or takes it away, where only one of its maker and its user has one.
//! Triton's ensembles do so, and other pipelines do not.

use pillion_tensor::Layout;
use pillion_tensor::signature::{Axis, Port};

#[derive(Debug, PartialEq)]
pub struct Refit {
    /// What its user takes.
    wanted: Port,
    /// Or else it strips.
    adds_rows: bool,
}

impl Refit {
    /// `None` if a tensor from its maker always goes to its user as it is.
    pub fn new(maker_has_rows: bool, user_has_rows: bool, wanted: &Port) -> Option<Self> {
        let wanted = Port { shape: Some(wanted.shape.clone()?), ..Port::named(&wanted.name) };
        (maker_has_rows != user_has_rows).then_some(Self { wanted, adds_rows: user_has_rows })
    }

    /// What is known of `tensor` afterwards.
    pub fn describe(&self, tensor: &Port) -> Port {
        let (mut tensor, rank) = (tensor.clone(), self.wanted.shape.as_ref().map_or(0, Vec::len));
        match &mut tensor.shape {
            Some(axes) if self.adds_rows && axes.len() + 1 == rank => {
                axes.insert(0, Axis::Fixed(1))
            }
            Some(axes) if !self.adds_rows && axes.len() == rank + 1 => _ = axes.remove(0),
            _ => {}
        }
        tensor
    }

    /// Only one row is ever added or stripped, so no byte moves.
    pub fn apply(&self, layout: &mut Layout) {
        let mut other = layout.clone();
        match layout.rows() {
            _ if self.adds_rows => other.shape.insert(0, 1),
            Some(1) => _ = other.shape.remove(0),
            _ => return,
        }
        if self.wanted.accepts(&other) {
            *layout = other;
        }
    }
}
