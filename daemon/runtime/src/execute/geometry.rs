//! How the tensors that an engine gets differ from those of a batch's requests.

use std::iter::zip;
use std::ops::Range;

use pillion_protocol::{Result, fail};
use pillion_tensor::signature::{BatchAxis, Port, Signature};
use pillion_tensor::{Few, Layout, Lengths, Padding, Tensor};

use super::plan::Plan;
use super::worker::Part;

/// A batch's rows of up to this many bytes go to and from a GPU together, by way of the host,
/// since starting a copy costs more than moving them does.
pub const SMALL_COPY: usize = 32 << 10;

/// What an engine is given room for.
#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    /// Along the padded axes. `None` if the requests are not padded.
    pub lengths: Option<Lengths>,
}

#[derive(Clone, Copy)]
pub struct Geometry<'a> {
    /// The engine's rows. `None` if they are just those of one whole request.
    pub rows: Option<usize>,
    /// The engine's lengths along the padded axes. `None` if no request is shorter along any.
    pub padded: Option<(&'a Padding, Lengths)>,
    signature: &'a Signature,
    /// The engine's rows are those of one part, and each tensor has them in one stretch.
    keeps_rows: bool,
}

/// The rows that callers sent.
pub fn count_rows(parts: &[Part]) -> usize {
    let rows =
        |part: &Part| part.rows.as_ref().map(Range::len).or(part.request.rows()).unwrap_or(1);
    parts.iter().map(rows).sum()
}

/// Each part's lengths along the padded axes, and their buckets.
fn measures<'a>(plan: &'a Plan, parts: &'a [Part]) -> impl Iterator<Item = (Lengths, Lengths)> {
    parts.iter().filter_map(|part| plan.padding.as_ref()?.measure(&part.request.inputs))
}

/// Along each axis.
fn longest(all: impl Iterator<Item = Lengths>) -> Option<Lengths> {
    all.reduce(|most, one| std::array::from_fn(|at| most[at].max(one[at])))
}

impl Size {
    /// For an engine that takes any shape.
    pub fn least(plan: &Plan, parts: &[Part]) -> Self {
        // Many graphs fail on zero rows, so the shape of nothing comes from a made-up row.
        Self {
            rows: count_rows(parts).max(plan.fewest_rows()),
            lengths: longest(measures(plan, parts).map(|(lengths, _)| lengths)),
        }
    }

    /// For one that needs a program or a graph for each.
    pub fn bucket(plan: &Plan, parts: &[Part]) -> Self {
        Self {
            rows: plan.row_bucket(count_rows(parts)),
            lengths: longest(measures(plan, parts).map(|(_, buckets)| buckets)),
        }
    }

    /// Whether it is as long as `other` along every padded axis.
    pub fn holds_lengths_of(&self, other: Self) -> bool {
        match (self.lengths, other.lengths) {
            (Some(own), Some(other)) => zip(own, other).all(|(own, other)| own >= other),
            (own, other) => own == other,
        }
    }
}

impl<'a> Geometry<'a> {
    pub fn new(plan: &'a Plan, parts: &[Part], size: Size) -> Self {
        let is_longer = |lengths: &Lengths| measures(plan, parts).any(|(own, _)| own != *lengths);
        let (Part { request, rows }, own_rows) = (&parts[0], count_rows(parts));
        let is_one_part = parts.len() == 1 && (rows.is_none() || size.rows == own_rows);
        let is_whole = is_one_part && (rows.is_none() || request.rows() == Some(own_rows));
        let signature = &*plan.signature;
        let keeps_rows = is_whole || (is_one_part && has_pieces_in_one_stretch(signature));
        Self {
            rows: (!is_whole).then_some(size.rows),
            padded: plan.padding.as_ref().zip(size.lengths.filter(is_longer)),
            signature,
            keeps_rows,
        }
    }

    /// Whether the engine's outputs have just the shapes of one part's.
    pub fn is_in_place(&self) -> bool {
        self.keeps_rows && self.padded.is_none()
    }

    /// Whether the engine's input `index` has just the shape of one part's.
    pub fn keeps(&self, index: usize) -> bool {
        let is_unbatched = || self.signature.inputs[index].batch_axis == BatchAxis::Absent;
        (self.keeps_rows || is_unbatched()) && self.fill(index).is_none()
    }

    pub fn fill(&self, index: usize) -> Option<&'a [u8]> {
        self.padded?.0.fills[index].as_deref()
    }

    pub fn layout(&self, parts: &[Part], index: usize) -> Layout {
        let (port, first) = (&self.signature.inputs[index], &parts[0].request.inputs[index].layout);
        let layout = self.rows.map_or_else(|| first.clone(), |rows| port.with_rows(first, rows));
        match self.padded {
            Some((padding, lengths)) => padding.lengthen(index, &layout, lengths),
            None => layout,
        }
    }

    pub fn layouts(&self, parts: &[Part]) -> Few<Layout> {
        (0..parts[0].request.inputs.len()).map(|index| self.layout(parts, index)).collect()
    }
}

fn has_pieces_in_one_stretch(Signature { inputs, outputs }: &Signature) -> bool {
    inputs.iter().all(|port| port.batch_axis.get().is_none_or(|axis| axis == 0))
        && outputs.iter().all(|port| port.batch_axis == BatchAxis::FIRST)
}

/// A part's rows of one of its request's tensors, which must have them in one stretch.
pub fn share(port: &Port, tensor: &Tensor, part: &Part) -> Result<Tensor> {
    match &part.rows {
        Some(rows) if Some(rows.len()) != part.request.rows() => match port.batch_axis {
            BatchAxis::FIRST => tensor.rows(rows.clone()),
            BatchAxis::Absent => Ok(tensor.clone()),
            BatchAxis::At(axis) => fail!(ModelError, "rows on axis {axis} are not in one stretch"),
        },
        _ => Ok(tensor.clone()),
    }
}

/// As [`share`], for one of its inputs.
pub fn share_of_input(part: &Part, index: usize) -> Result<Tensor> {
    share(&part.request.signature.inputs[index], part.request.input(index), part)
}

/// The layout of an output for all of a request's rows, from that for any other number.
pub fn whole(port: &Port, layout: &Layout, part: &Part) -> Layout {
    let rows = part.rows.as_ref().and_then(|_| part.request.rows());
    rows.map_or_else(|| layout.clone(), |rows| port.with_rows(layout, rows))
}
