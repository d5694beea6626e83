//! Products of matrices.

use super::call::Call;
use super::reductions::with_further_inputs;
use super::value::{Outcome, Stop, Value};

/// The other inputs are scales and zero points, of which a factor with rows has just one.
pub fn quantized_matmul(call: &Call<'_>, slots: [usize; 2], of_first: &[usize]) -> Outcome {
    call.is_shared_but(&slots[..1])?;
    let is_single =
        |input: &Value| input.shape().is_ok_and(|shape| shape.iter().all(|it| it.is(1)));
    let first = call.data(slots[0])?;
    let is_clear = of_first.iter().all(|&slot| call.raw(slot).ok().is_none_or(is_single));
    if is_clear && call.raw(slots[1])?.rank()? <= 2 {
        matmul(&first, &call.data(slots[1])?)
    } else {
        Err(Stop::Unclear)
    }
}

pub fn matmul(a: &Value, b: &Value) -> Outcome {
    let leading = |rank: usize| (0..rank.saturating_sub(2)).map(Some);
    let (a_rank, b_rank) = (a.rank()?, b.rank()?);
    // Both without the axis that is summed over, and with room for the other's.
    let left = a.with_axes(leading(a_rank).chain([a_rank.checked_sub(2), None]))?;
    let right = b.with_axes(leading(b_rank).chain([None, (b_rank > 1).then(|| b_rank - 1)]))?;
    let product = left.broadcast(&right)?;
    let rank = product.rank()?;
    let of_vectors = [(a_rank == 1).then(|| rank - 2), (b_rank == 1).then(|| rank - 1)];
    product.without(&of_vectors.into_iter().flatten().collect::<Vec<_>>())
}

/// The inputs from `bias` on are added.
pub fn gemm(call: &Call<'_>, slots: [usize; 2], bias: usize) -> Outcome {
    let factor = |slot, flag| {
        let factor = call.data(slot)?;
        if call.int(flag, 0) == 0 || factor.rank()? == 1 {
            return Ok(factor);
        }
        let (last, before) = (factor.axis(-1)?, factor.axis(-2)?);
        factor.with_axes((0..before).chain([last, before]).map(Some))
    };
    if call.int("transBatchA", 0) != 0 || call.int("transBatchB", 0) != 0 {
        return Err(Stop::Unclear);
    }
    with_further_inputs(
        call,
        matmul(&factor(slots[0], "transA")?, &factor(slots[1], "transB")?)?,
        bias,
    )
}

pub fn einsum(call: &Call<'_>) -> Outcome {
    let equation = String::from_utf8_lossy(call.text("equation")).replace(' ', "");
    let (terms, result) = equation.split_once("->").ok_or(Stop::Unclear)?;
    let mut inputs = Vec::new();
    for (slot, term) in terms.split(',').enumerate() {
        let input = call.data(slot)?;
        let unnamed = input.rank()?.saturating_sub(term.replace("...", "").len());
        inputs.push((labels(term, unnamed), input));
    }
    let unnamed =
        inputs.iter().map(|(labels, _)| labels.iter().filter(|&&it| it < 0).count()).max();
    let result = labels(result, unnamed.unwrap_or(0));
    let mut product = Value::filled(Vec::new())?;
    for (labels, input) in &inputs {
        let is_repeated =
            |axis: usize| labels.iter().filter(|&it| Some(it) == labels.get(axis)).count() != 1;
        if labels.len() != input.rank()?
            || input.row_axis().is_some_and(is_repeated)
            || inputs.len() != call.inputs.len()
        {
            return Err(Stop::Unclear);
        }
        let axes = result.iter().map(|label| labels.iter().position(|it| it == label));
        product = product.broadcast(&input.with_axes(axes)?)?;
    }
    Ok(product)
}

/// The axes of an ellipsis count back from -1.
fn labels(term: &str, unnamed: usize) -> Vec<i64> {
    let letters = |text: &str| text.bytes().map(i64::from).collect::<Vec<_>>();
    match term.split_once("...") {
        Some((before, after)) => {
            [letters(before), (-(unnamed as i64)..0).collect(), letters(after)].concat()
        }
        None => letters(term),
    }
}
