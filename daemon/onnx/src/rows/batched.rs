//! Operators that are defined for a batch, with a place for it in several inputs.

use super::call::Call;
use super::expr::{Expr, Kind};
use super::value::{ACROSS, Content, Outcome, Rows, Stop, Value};

/// The batch of a call, whose length may be a multiple of the rows.
pub struct Batch {
    length: Expr,
    inner: Option<Expr>,
}

impl Batch {
    /// `each` has the inputs that hold an entry for each member of the batch, with its axis in them.
    /// Those in `or_one` may hold one entry for all instead. Any others must have no rows.
    pub fn of(call: &Call<'_>, each: &[(usize, usize)], or_one: &[usize]) -> Outcome<Self> {
        let slots: Vec<_> =
            each.iter().map(|&(slot, _)| slot).chain(or_one.iter().copied()).collect();
        call.is_shared_but(&slots)?;
        let is_for_all = |&slot: &usize| {
            call.raw(slot).is_ok_and(|it| it.is_shared() && it.length(0).is_ok_and(|it| it.is(1)))
        };
        let optional = or_one.iter().filter(|slot| !is_for_all(slot)).map(|&slot| (slot, 0));
        let mut common: Option<Value> = None;
        for (slot, axis) in each.iter().copied().chain(optional).filter(|&(slot, _)| call.has(slot))
        {
            let mut entries = call.data(slot)?.with_axes([Some(axis)])?;
            entries.rows = Some(entries.common_rows(common.as_ref().unwrap_or(&entries))?);
            common = Some(entries);
        }
        let common = common.ok_or(Stop::Unclear)?;
        Ok(Self { length: common.length(0)?.clone(), inner: common.rows.ok_or(ACROSS)?.inner })
    }

    /// An output with these axes before the batch's, and those after.
    pub fn between(&self, before: &[Expr], after: &[Expr]) -> Value {
        let shape = Some([before, std::slice::from_ref(&self.length), after].concat());
        let rows = Some(Rows { axis: before.len(), inner: self.inner.clone() });
        Value { shape, rows, content: Content::Data }
    }
}

fn unknown() -> Expr {
    Expr::fresh(Kind::Length)
}

/// `RNN`, `GRU` and `LSTM`.
pub fn recurrent(call: &Call<'_>) -> Outcome<Vec<Value>> {
    if call.raw(0)?.rank()? != 3 {
        return Err(Stop::Fails);
    }
    let axis = usize::from(call.int("layout", 0) == 0);
    let batch = Batch::of(call, &[(0, axis), (4, 0), (5, axis), (6, axis)], &[])?;
    let (steps, weights) = (call.raw(0)?.length(1 - axis)?.clone(), call.raw(2)?);
    let (directions, hidden) = (weights.length(0)?.clone(), weights.length(2)?.clone());
    let (all, last) = match axis {
        0 => (
            batch.between(&[], &[steps, directions.clone(), hidden.clone()]),
            batch.between(&[], &[directions, hidden]),
        ),
        _ => {
            let hidden = [hidden];
            (
                batch.between(&[steps, directions.clone()], &hidden),
                batch.between(&[directions], &hidden),
            )
        }
    };
    Ok(vec![all, last.clone(), last])
}

/// Its first output, which has the first input's shape but for the last axis.
pub fn attention(call: &Call<'_>, each: &[usize], or_one: &[usize]) -> Outcome {
    let each: Vec<_> = each.iter().map(|&slot| (slot, 0)).collect();
    let batch = Batch::of(call, &each, or_one)?;
    match call.raw(0)?.shape()? {
        [_, steps, _] => Ok(batch.between(&[], &[steps.clone(), unknown()])),
        [_, heads, steps, _] if call.node.is_standard() => {
            Ok(batch.between(&[], &[heads.clone(), steps.clone(), unknown()]))
        }
        _ => Err(Stop::Unclear),
    }
}

/// That of ONNX itself, whose mask broadcasts to `[batch, heads, queries, keys]`.
pub fn standard_attention(call: &Call<'_>) -> Outcome {
    match call.raw(3) {
        Ok(mask) if mask.rank()? == 4 => attention(call, &[0, 1, 2, 4, 5, 6], &[3]),
        _ => attention(call, &[0, 1, 2, 4, 5, 6], &[]),
    }
}

pub fn rotary_embedding(call: &Call<'_>) -> Outcome {
    let each: &[_] = if call.has(3) { &[(0, 0), (3, 0)] } else { &[(0, 0), (1, 0), (2, 0)] };
    Ok(Batch::of(call, each, &[])?.between(&[], &call.raw(0)?.shape()?[1..]))
}

/// The embeddings, each row's count of tokens, and the embeddings before they are normalised.
pub fn embed_layer_normalization(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let batch = Batch::of(call, &[(0, 0), (1, 0), (7, 0)], &[8])?;
    let embedded =
        batch.between(&[], &[call.raw(0)?.length(1)?.clone(), call.raw(2)?.length(1)?.clone()]);
    Ok(vec![embedded.clone(), batch.between(&[], &[]), embedded])
}

pub fn grid_sample(call: &Call<'_>) -> Outcome {
    let batch = Batch::of(call, &[(0, 0), (1, 0)], &[])?;
    let [_, places @ .., _] = call.raw(1)?.shape()? else { return Err(Stop::Unclear) };
    Ok(batch.between(&[], &[std::slice::from_ref(call.raw(0)?.length(1)?), places].concat()))
}

pub fn deformable_convolution(call: &Call<'_>) -> Outcome {
    let batch = Batch::of(call, &[(0, 0), (2, 0), (4, 0)], &[])?;
    Ok(batch.between(&[], &super::images::convolve(call, 1)?.shape()?[1..]))
}

pub fn reverse_sequence(call: &Call<'_>) -> Outcome {
    let axis = call.raw(0)?.axis(call.int("batch_axis", 1))?;
    let (batch, shape) = (Batch::of(call, &[(0, axis), (1, 0)], &[])?, call.raw(0)?.shape()?);
    Ok(batch.between(&shape[..axis], &shape[axis + 1..]))
}

/// An output of each of these ranks, from a first input that has at least two axes.
pub fn row_by_row(call: &Call<'_>, ranks: &[usize]) -> Outcome<Vec<Value>> {
    let batch = Batch::of(call, &[(0, 0)], &[])?;
    call.raw(0)?.length(1)?;
    let output =
        |&rank: &usize| batch.between(&[], &(1..rank).map(|_| unknown()).collect::<Vec<_>>());
    Ok(ranks.iter().map(output).collect())
}
