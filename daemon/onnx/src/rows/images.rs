//! Operators on `[N, C, ...]` that work on windows of the further axes.

use super::call::Call;
use super::expr::{Expr, Kind};
use super::value::{ACROSS, COUNTS, Outcome, Stop, Value};

/// For an input whose weights are in that slot, and whose other inputs have been checked.
pub fn convolve(call: &Call<'_>, weights: usize) -> Outcome {
    let weights = call.raw(weights)?.shape()?;
    let (filters, kernel) = weights.split_at_checked(2).ok_or(Stop::Unclear)?;
    windows(call, kernel)?.resized(1, filters[0].clone())
}

pub fn convolution(call: &Call<'_>, weights: usize) -> Outcome {
    call.is_shared_but(&[0])?;
    convolve(call, weights)
}

pub fn pool(call: &Call<'_>) -> Outcome {
    call.is_shared_but(&[0])?;
    // Its indices count through the whole batch.
    if call.gives(1) && call.raw(0)?.rows.is_some() {
        return Err(COUNTS);
    }
    windows(call, &call.list(usize::MAX, "kernel_shape")?.unwrap_or_default())
}

fn windows(call: &Call<'_>, kernel: &[Expr]) -> Outcome {
    let (mut result, one) = (call.data(0)?, Expr::from(1));
    if result.rank()? != 2 + kernel.len() {
        return Err(Stop::Unclear);
    }
    for (at, size) in kernel.iter().enumerate() {
        let setting = |name, at: usize, default| {
            call.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(default)
        };
        let (length, stride) = (result.length(2 + at)?, setting("strides", at, 1));
        let span = size.minus(&one).times(&setting("dilations", at, 1).into()).plus(&one);
        let pads = [at, kernel.len() + at].map(|at| Expr::from(setting("pads", at, 0)));
        // The places where a window can start, less one.
        let room = match call.text("auto_pad") {
            b"SAME_UPPER" | b"SAME_LOWER" => length.minus(&one),
            b"VALID" => length.minus(&span),
            _ => length.plus(&pads[0]).plus(&pads[1]).minus(&span),
        };
        let is_rounded_up = call.int("ceil_mode", 0) != 0;
        let length = match (room.constant(), stride) {
            (_, 1) if !is_rounded_up => room.plus(&one),
            (Some(room @ 0..), 1..) if !is_rounded_up => Expr::from(room / stride).plus(&one),
            _ => Expr::opaque(
                Kind::Length,
                (stride, is_rounded_up.then_some(&pads), is_rounded_up.then_some(length)),
                &[&room],
            ),
        };
        result = result.resized(2 + at, length)?;
    }
    Ok(result)
}

/// For an operator whose every axis from that one on gets a length that we do not work out.
fn with_new_lengths(input: Value, first: usize) -> Outcome {
    (first..input.rank()?)
        .try_fold(input, |value, axis| value.resized(axis, Expr::fresh(Kind::Length)))
}

pub fn transposed_convolution(call: &Call<'_>) -> Outcome {
    let channels = call.raw(1)?.length(1)?.times(&call.int("group", 1).into());
    with_new_lengths(call.only(0)?, 2)?.resized(1, channels)
}

pub fn shuffle_blocks(call: &Call<'_>) -> Outcome {
    let (input, block) = (call.only(0)?, Expr::from(call.int("blocksize", 1)));
    let [_, channels, height, width] = input.shape()? else { return Err(Stop::Unclear) };
    let area = block.times(&block);
    let lengths = match call.op() {
        "DepthToSpace" => [channels.divided(&area), height.times(&block), width.times(&block)],
        _ => [channels.times(&area), height.divided(&block), width.divided(&block)],
    };
    lengths
        .into_iter()
        .zip(1..)
        .try_fold(input, |value, (length, axis)| value.resized(axis, length))
}

pub fn resize(call: &Call<'_>) -> Outcome {
    call.is_shared_but(&[0, 3])?;
    let mut result = call.data(0)?;
    let axes = call.axes(usize::MAX, &result)?.unwrap_or((0..result.rank()?).collect());
    let scales = match call.attribute("scales") {
        Some(scales) => Some(scales.floats.iter().map(|&it| Expr::of_float(it.into())).collect()),
        None => call.raw(if call.inputs.len() == 2 { 1 } else { 2 }).ok().and_then(Value::elements),
    };
    let sizes = call.list(3, "")?.filter(|sizes| !sizes.is_empty());
    let keeps_ratio = !matches!(call.text("keep_aspect_ratio_policy"), b"" | b"stretch");
    // These modes move the values of an axis even where its length stays.
    let shifts = keeps_ratio || call.text("coordinate_transformation_mode").starts_with(b"tf_");
    // Any other takes 0 times the next row, which may be NaN. On four axes, it leaves the first alone.
    let is_nearest = matches!(call.text("mode"), b"" | b"nearest");
    if result
        .row_axis()
        .is_some_and(|axis| !is_nearest && (axis > 0 || result.rank().is_ok_and(|it| it < 4)))
    {
        return Err(Stop::Unclear);
    }
    let given = sizes
        .as_ref()
        .or(scales.as_ref())
        .filter(|it| it.len() == axes.len())
        .ok_or(Stop::Unclear)?;
    for (&axis, given) in axes.iter().zip(given) {
        let old = result.length(axis)?;
        let new = match () {
            () if shifts && (keeps_ratio || sizes.is_none()) => Expr::fresh(Kind::Length),
            () if sizes.is_some() => given.clone(),
            () if given.is_integer() => old.times(given),
            () => Expr::opaque(Kind::Length, "scaled", &[old, given]),
        };
        if Some(axis) != result.row_axis() {
            result = result.resized(axis, new)?;
        } else if shifts || new != *old {
            return Err(if shifts || !given.is_integer() { Stop::Unclear } else { ACROSS });
        }
    }
    Ok(result)
}
