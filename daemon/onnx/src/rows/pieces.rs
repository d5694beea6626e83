//! Operators that cut tensors apart, or join and pad them.

use super::call::{Call, moved};
use super::expr::{Expr, Kind};
use super::value::{ACROSS, COUNTS, Content, Outcome, Stop, Value, coordinates, offset, place};

/// Exporters write such an end for "all the rest".
const ENDLESS: i64 = 1_000_000_000;
const LONGEST_SEQUENCE: usize = 1024;

pub fn concat(call: &Call<'_>) -> Outcome {
    let inputs: Vec<_> = call.inputs.iter().copied().flatten().collect();
    let first = *inputs.first().ok_or(Stop::Unclear)?;
    let axis = first.axis(call.int("axis", 0))?;
    let (mut result, mut length) = (first.outline().along([axis])?, Expr::default());
    for input in &inputs {
        length = length.plus(input.outline().along([axis])?.length(axis)?);
        if result.rows.is_some() || input.rows.is_some() {
            result.rows = Some(result.common_rows(input)?);
        }
    }
    let result = result.resized(axis, length)?;
    if let Some(small) = joined(&inputs, axis, &result) {
        return Ok(small);
    }
    let is_coordinates = axis + 1 == first.rank()? && first.starts_with_row_number();
    inputs[usize::from(is_coordinates)..].iter().try_for_each(|input| input.data().map(drop))?;
    Ok(Value {
        content: if is_coordinates { Content::Coordinates } else { Content::Data },
        ..result
    })
}

fn joined(inputs: &[&Value], axis: usize, result: &Value) -> Option<Value> {
    let shape = result.small_shape()?;
    let known = |input: &&Value| Some((input.small_shape()?, input.elements()?));
    let known: Vec<_> = inputs.iter().map(known).collect::<Option<_>>()?;
    let element = |mut point: Vec<usize>| {
        for (shape, all) in &known {
            match point[axis].checked_sub(*shape.get(axis)?) {
                Some(later) => point[axis] = later,
                None => return all.get(offset(shape, &point)).cloned(),
            }
        }
        None
    };
    let all = coordinates(&shape).map(element).collect::<Option<_>>()?;
    Some(Value::small(&shape, all, inputs.iter().any(|input| input.is_float())))
}

pub fn split(call: &Call<'_>) -> Outcome<Vec<Value>> {
    let input = call.raw(0)?;
    let (axis, count) = (input.axis(call.int("axis", 0))?, call.node.outputs.len());
    let lengths = call.list(1, "split")?.filter(|lengths| !lengths.is_empty());
    let whole = input.length(axis)?;
    let lengths = lengths.unwrap_or_else(|| match whole.divided_exactly(&(count as i64).into()) {
        Some(each) => vec![each; count],
        // In earlier opsets, that is all that can succeed.
        None if call.attribute("num_outputs").is_none() => {
            vec![whole.divided(&(count as i64).into()); count]
        }
        None => (0..count).map(|at| Expr::opaque(Kind::Length, (at, count), &[whole])).collect(),
    });
    cut(input, axis, lengths)
}

fn cut(input: &Value, axis: usize, lengths: Vec<Expr>) -> Outcome<Vec<Value>> {
    let mut end = Expr::default();
    let piece = |length: Expr| {
        let start = end.constant().and_then(|it| usize::try_from(it).ok());
        end = end.plus(&length);
        moved(input.outline().resized(axis, length)?, input, |mut point| {
            point[axis] = point[axis].checked_add(start?)?;
            Some(point)
        })
    };
    lengths.into_iter().map(piece).collect()
}

pub fn split_to_sequence(call: &Call<'_>) -> Outcome {
    let input = &call.data(0)?;
    let axis = input.axis(call.int("axis", 0))?;
    let lengths = match call.raw(1) {
        Ok(lengths) if lengths.rank()? == 1 => call.lengths(1)?,
        _ => {
            let each = call.constants(1, "")?.map_or(Some(1), |it| it.first().copied());
            let each = each.and_then(|it| usize::try_from(it).ok()).filter(|&it| it > 0);
            let (whole, each) = input.length(axis)?.constant().zip(each).ok_or(Stop::Unclear)?;
            let starts = (0..whole).step_by(each).take(LONGEST_SEQUENCE + 1);
            starts.map(|start| (whole - start).min(each as i64).into()).collect()
        }
    };
    let mut pieces = cut(input, axis, lengths)?;
    if !call.has(1) && call.int("keepdims", 1) == 0 {
        pieces = pieces.iter().map(|piece| piece.without(&[axis])).collect::<Outcome<_>>()?;
    }
    let is_whole = pieces.len() <= LONGEST_SEQUENCE;
    is_whole
        .then(|| Value { content: Content::Sequence(pieces), ..Value::default() })
        .ok_or(Stop::Unclear)
}

pub fn sequence_at(call: &Call<'_>) -> Outcome {
    match (&call.raw(0)?.content, call.constants(1, "")?.as_deref()) {
        (Content::Sequence(all), Some(&[at])) => Ok(all[place(at, all.len())?].clone()),
        _ => Err(Stop::Unclear),
    }
}

pub fn slice(call: &Call<'_>) -> Outcome {
    let input = call.raw(0)?;
    let (starts, ends) = call.list(1, "starts")?.zip(call.list(2, "ends")?).ok_or(Stop::Unclear)?;
    let axes = call.axes(3, input)?.unwrap_or_else(|| (0..starts.len()).collect());
    let steps = call.constants(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    let (mut result, mut walks) = (input.outline(), Vec::new());
    for (((&axis, start), end), &step) in axes.iter().zip(&starts).zip(&ends).zip(&steps) {
        let whole = input.length(axis)?;
        let reaches_end =
            end.is_at_least(whole) || end.constant().is_some_and(|end| end >= ENDLESS);
        if start.is(0) && reaches_end && step == 1 {
            continue;
        } else if Some(axis) == input.row_axis() {
            return Err(ACROSS);
        } else if start.counts_rows() || end.counts_rows() {
            return Err(COUNTS);
        }
        let known = || walk(whole.constant()?, start.constant()?, end.constant()?, step);
        let end = if reaches_end && step > 0 { whole } else { end };
        let is_within = step == 1
            && start.is_at_least(&0.into())
            && whole.is_at_least(end)
            && end.is_at_least(start);
        let length = match known() {
            Some((_, length)) => length.into(),
            None if is_within => end.minus(start),
            None => Expr::opaque(Kind::Length, ("slice", step), &[whole, start, end]),
        };
        walks.push(known().map(|(first, _)| (axis, first, step)));
        result = result.resized(axis, length)?;
    }
    moved(result, input, |mut point| {
        for walk in &walks {
            let (axis, first, step) = (*walk)?;
            point[axis] =
                usize::try_from(first.checked_add(step.checked_mul(point[axis] as i64)?)?).ok()?;
        }
        Some(point)
    })
}

/// The first place that a slice takes, and how many.
fn walk(length: i64, start: i64, end: i64, step: i64) -> Option<(i64, i64)> {
    let (length, step) = (i128::from(length), i128::from(step));
    let wrap = |at: i64| i128::from(at) + if at < 0 { length } else { 0 };
    let (first, distance) = match step {
        _ if length <= 0 || step == 0 => return None,
        1.. => (
            wrap(start).clamp(0, length),
            wrap(end).clamp(0, length) - wrap(start).clamp(0, length),
        ),
        // ONNX Runtime takes the largest end for "all the rest" here too, and ONNX does not.
        _ if end >= i32::MAX.into() => return None,
        _ => (
            wrap(start).clamp(0, length - 1),
            wrap(start).clamp(0, length - 1) - wrap(end).clamp(-1, length - 1),
        ),
    };
    Some((first as i64, ((distance.max(0) + step.abs() - 1) / step.abs()) as i64))
}

pub fn pad(call: &Call<'_>) -> Outcome {
    let mut result = call.only(0)?;
    let pads = call.list(1, "pads")?.ok_or(Stop::Unclear)?;
    let axes = call.axes(3, &result)?.unwrap_or_else(|| (0..pads.len() / 2).collect());
    let (before, after) = pads.split_at(pads.len() / 2);
    for ((&axis, before), after) in axes.iter().zip(before).zip(after) {
        if Some(axis) == result.row_axis()
            && [before, after].iter().any(|it| it.constant().is_none())
        {
            return Err(Stop::Unclear);
        } else if !(before.is(0) && after.is(0)) {
            let length = result.length(axis)?.plus(before).plus(after);
            result = result.resized(axis, length)?;
        }
    }
    Ok(result)
}
