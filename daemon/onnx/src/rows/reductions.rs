//! Operators that combine values along some axes.

use super::call::Call;
use super::expr::Expr;
use super::value::{ACROSS, Outcome, Stop, Value};

pub const REDUCTIONS: &str = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean \
    ReduceMin ReduceProd ReduceSum ReduceSumSquare";

pub fn reduce(call: &Call<'_>) -> Outcome {
    let input = call.raw(0)?;
    let axes = match call.axes(1, input)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes,
        None if call.int("noop_with_empty_axes", 0) != 0 => return input.data(),
        None => (0..input.rank()?).collect(),
    };
    let result = reduced(call, input.outline(), &axes)?;
    match (input.elements(), result.small_shape()) {
        (Some(all), Some(shape))
            if call.op() == "ReduceProd"
                && axes.len() == input.rank()?
                && shape.iter().all(|&it| it == 1) =>
        {
            Ok(Value::small(&shape, vec![Expr::product(&all)], input.is_float()))
        }
        _ => input.data().map(|_| result),
    }
}

pub fn arg_extreme(call: &Call<'_>) -> Outcome {
    let input = call.data(0)?;
    let axis = input.axis(call.int("axis", 0))?;
    reduced(call, input, &[axis])
}

fn reduced(call: &Call<'_>, input: Value, axes: &[usize]) -> Outcome {
    match call.int("keepdims", 1) {
        0 => input.without(axes),
        _ => to_one(input, axes.iter().copied()),
    }
}

pub fn to_one(input: Value, axes: impl IntoIterator<Item = usize>) -> Outcome {
    axes.into_iter().try_fold(input, |value, axis| value.resized(axis, 1.into()))
}

pub fn softmax(call: &Call<'_>) -> Outcome {
    // Before opset 13 it takes all axes from that one on.
    match call.opset < 13 {
        true => from_axis(call, call.int("axis", 1)),
        false => along_axis(call, call.int("axis", -1)),
    }
}

pub fn along_axis(call: &Call<'_>, axis: i64) -> Outcome {
    call.only(0)?.along([call.raw(0)?.axis(axis)?])
}

pub fn from_axis(call: &Call<'_>, axis: i64) -> Outcome {
    let input = call.raw(0)?;
    call.only(0)?.along(input.axis(axis)?..input.rank()?)
}

pub fn cumulative(call: &Call<'_>) -> Outcome {
    along_axis(call, *call.constants(1, "")?.unwrap_or_default().first().ok_or(Stop::Unclear)?)
}

pub fn top_k(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let count = if call.has(1) { call.lengths(1)?.pop() } else { Some(call.int("k", 0).into()) };
    let axis = call.raw(0)?.axis(call.int("axis", -1))?;
    Ok(vec![call.only(0)?.resized(axis, count.ok_or(Stop::Unclear)?)?; 2])
}

/// With its mean, and its inverse deviation.
pub fn layer_normalization(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let input = call.data(0)?;
    let statistics = to_one(input.clone(), input.axis(call.int("axis", -1))?..input.rank()?)?;
    Ok(vec![with_further_inputs(call, input, 1)?, statistics.clone(), statistics])
}

/// As [`layer_normalization`], and then the sum that it normalises.
pub fn skip_layer_normalization(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let sum = with_further_inputs(call, call.data(0)?, 1)?;
    let statistics = to_one(sum.clone(), [sum.axis(-1)?])?;
    Ok(vec![sum.clone(), statistics.clone(), statistics, sum])
}

/// Broadcast against the inputs from that slot on.
pub fn with_further_inputs(call: &Call<'_>, value: Value, first: usize) -> Outcome {
    call.inputs
        .iter()
        .skip(first)
        .flatten()
        .try_fold(value, |all, input| all.broadcast(&input.data()?))
}

pub fn batch_normalization(call: &Call<'_>) -> Outcome {
    if call.int("training_mode", 0) != 0 || call.gives(1) {
        return Err(Stop::Mixes("in training mode takes its mean from all the rows of a batch"));
    }
    let input = call.only(0)?;
    if input.rank()? < 2 || call.int("spatial", 1) != 1 {
        from_axis(call, 1)
    } else {
        input.along([1])
    }
}

pub fn mean_variance_normalization(call: &Call<'_>) -> Outcome {
    let input = call.only(0)?;
    let axes = call.axes(usize::MAX, &input)?.filter(|axes| !axes.is_empty()).ok_or(ACROSS)?;
    input.along(axes)
}
