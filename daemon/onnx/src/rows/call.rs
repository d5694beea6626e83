//! One node, as its rule sees it.

use std::collections::HashMap;

use super::expr::Expr;
use super::value::{COUNTS, Content, Outcome, Stop, Value, coordinates, offset};
use crate::proto::{Attribute, Node};

/// The attributes that a function was called with.
pub type Bindings<'a> = HashMap<&'a str, &'a Attribute>;

pub struct Call<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<&'a Value>>,
    pub bindings: &'a Bindings<'a>,
    pub opset: i64,
    /// Present if the file has this many rows written into its shapes.
    pub fixed_rows: Option<i64>,
    /// If so, a number that is the same for all rows may be a caller's choice.
    pub has_unbatched_inputs: bool,
}

impl<'a> Call<'a> {
    pub fn op(&self) -> &'a str {
        &self.node.op
    }

    pub fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        resolve(self.node.attribute(name)?, self.bindings)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, Attribute::int)
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        Some(&self.attribute(name)?.ints)
    }

    pub fn text(&self, name: &str) -> &'a [u8] {
        self.attribute(name).map_or(&[], |attribute| &attribute.text)
    }

    pub fn has(&self, slot: usize) -> bool {
        self.raw(slot).is_ok()
    }

    pub fn gives(&self, slot: usize) -> bool {
        self.node.outputs.get(slot).is_some_and(|name| !name.is_empty())
    }

    /// For a rule that takes care of [`Content`] itself.
    pub fn raw(&self, slot: usize) -> Outcome<&'a Value> {
        self.inputs.get(slot).copied().flatten().ok_or(Stop::Unclear)
    }

    pub fn data(&self, slot: usize) -> Outcome {
        self.raw(slot)?.data()
    }

    /// Input `slot`, of an operator whose other inputs are weights or settings.
    pub fn only(&self, slot: usize) -> Outcome {
        self.is_shared_but(&[slot])?;
        self.data(slot)
    }

    pub fn is_shared_but(&self, slots: &[usize]) -> Outcome<()> {
        let others = self.inputs.iter().enumerate().filter(|(slot, _)| !slots.contains(slot));
        others.filter_map(|(_, input)| *input).try_for_each(|input| match input.data()?.rows {
            Some(_) => Err(Stop::Unclear),
            None => Ok(()),
        })
    }

    /// For lengths, which may count the rows.
    pub fn lengths(&self, slot: usize) -> Outcome<Vec<Expr>> {
        let input = self.raw(slot)?;
        if input.rows.is_some() {
            return Err(Stop::Mixes("takes a shape from the values of a batch"));
        }
        Ok(input.elements().ok_or(Stop::Unclear)?.iter().map(Expr::truncated).collect())
    }

    /// From an input or, as in earlier opsets, an attribute. `None` if it has neither.
    pub fn list(&self, slot: usize, name: &str) -> Outcome<Option<Vec<Expr>>> {
        match self.ints(name) {
            Some(numbers) => Ok(Some(numbers.iter().map(|&it| it.into()).collect())),
            None => self.has(slot).then(|| self.lengths(slot)).transpose(),
        }
    }

    pub fn constants(&self, slot: usize, name: &str) -> Outcome<Option<Vec<i64>>> {
        let constant =
            |it: &Expr| it.constant().ok_or(if it.counts_rows() { COUNTS } else { Stop::Unclear });
        self.list(slot, name)?.map(|list| list.iter().map(constant).collect()).transpose()
    }

    /// Those of `of`.
    pub fn axes(&self, slot: usize, of: &Value) -> Outcome<Option<Vec<usize>>> {
        let axes = self.constants(slot, "axes")?;
        axes.map(|axes| axes.into_iter().map(|axis| of.axis(axis)).collect()).transpose()
    }
}

pub fn resolve<'a>(attribute: &'a Attribute, bindings: &Bindings<'a>) -> Option<&'a Attribute> {
    match attribute.reference.as_str() {
        "" => Some(attribute),
        name => bindings.get(name).copied(),
    }
}

/// Gives `result` its elements, each from that point of `source` which `origin` names, or else
/// what is known of all of `source`'s.
pub fn moved(
    result: Value,
    source: &Value,
    origin: impl Fn(Vec<usize>) -> Option<Vec<usize>>,
) -> Outcome {
    let follow = || {
        let Content::Elements { all, is_float } = &source.content else { return None };
        let (from, to) = (source.small_shape()?, result.small_shape()?);
        let element = |point| all.get(offset(&from, &origin(point)?)).cloned();
        Some(Value::small(&to, coordinates(&to).map(element).collect::<Option<_>>()?, *is_float))
    };
    follow().map_or_else(|| result.drawn_from(source), Ok)
}
