//! Operators that read a shape, make a tensor of one, or give a tensor another.

use super::call::{Call, moved};
use super::expr::{Expr, Kind};
use super::value::{ACROSS, COUNTS, Content, Outcome, Rows, Stop, Value, place};
use crate::first_axis::TARGET_PREFIX;

pub fn constant(call: &Call<'_>) -> Outcome {
    let name = &call.node.attributes.first().ok_or(Stop::Unclear)?.name;
    let value = call.attribute(name).ok_or(Stop::Unclear)?;
    let list = |all: Vec<Expr>, is_float| Value::small(&[all.len()], all, is_float);
    let float = |it: &f32| Expr::of_float((*it).into());
    Ok(match name.as_str() {
        "value" => Value::stored(value.tensor.as_ref().ok_or(Stop::Unclear)?),
        "value_int" => Value::small(&[], vec![value.int().into()], false),
        "value_ints" => list(value.ints.iter().map(|&it| it.into()).collect(), false),
        "value_float" => Value::small(&[], vec![float(&value.float)], true),
        "value_floats" => list(value.floats.iter().map(float).collect(), true),
        _ => Value::default(),
    })
}

pub fn shape(call: &Call<'_>) -> Outcome {
    let shape = call.raw(0)?.shape()?;
    let rank = shape.len() as i64;
    let clamp = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let part =
        shape.get(clamp(call.int("start", 0))..clamp(call.int("end", rank))).unwrap_or_default();
    Ok(Value::small(&[part.len()], part.to_vec(), false))
}

pub fn size(call: &Call<'_>) -> Outcome {
    Ok(Value::small(&[], vec![Expr::product(call.raw(0)?.shape()?)], false))
}

pub fn constant_of_shape(call: &Call<'_>) -> Outcome {
    let fill = call.attribute("value").and_then(|it| it.tensor.as_deref());
    let fill = fill.map_or_else(|| Value::small(&[], vec![0.into()], true), Value::stored);
    moved(Value::filled(call.lengths(0)?)?, &fill, |_| Some(Vec::new()))
}

pub fn range(call: &Call<'_>) -> Outcome {
    let scalar = |slot| match call.raw(slot)? {
        Value { rows: Some(_), .. } => Err(ACROSS),
        input => input.elements().and_then(|mut all| all.pop()).ok_or(Stop::Unclear),
    };
    let (start, limit, step) = (scalar(0)?, scalar(1)?, scalar(2)?);
    let is_float = (0..3).any(|slot| call.raw(slot).is_ok_and(Value::is_float));
    let is_counting = start.is(0) && step.is(1) && limit.is_integer();
    if let Some(each) = limit.per_row().filter(|_| is_counting && !is_float) {
        let rows = Some(Rows { axis: 0, inner: Some(each.clone()) });
        let content = Content::Indices { below: each.clone(), stride: each };
        return Ok(Value { shape: Some(vec![limit]), rows, content });
    } else if [&start, &limit, &step].iter().any(|it| it.counts_rows()) {
        return Err(COUNTS);
    }
    let exact = limit.minus(&start).divided_exactly(&step);
    let length = exact.filter(|it| it.constant().is_none_or(|length| length >= 0));
    let length =
        length.unwrap_or_else(|| Expr::opaque(Kind::Length, "range", &[&start, &limit, &step]));
    let result = Value::filled(vec![length])?;
    Ok(match result.small_shape() {
        Some(shape) => {
            let element = |at: usize| start.plus(&step.times(&(at as i64).into()));
            Value::small(&shape, (0..shape[0]).map(element).collect(), is_float)
        }
        None if is_counting && !is_float => {
            Value { content: Content::Indices { below: limit, stride: 0.into() }, ..result }
        }
        None => result,
    })
}

pub fn expand(call: &Call<'_>) -> Outcome {
    let input = call.raw(0)?;
    moved(input.broadcast(&Value::filled(call.lengths(1)?)?)?, input, Some)
}

pub fn tile(call: &Call<'_>) -> Outcome {
    let (input, repeats) = (call.raw(0)?, call.lengths(1)?);
    let (mut rows, mut shape) = (input.rows.clone(), Vec::new());
    if repeats.len() != input.rank()? {
        return Err(Stop::Unclear);
    }
    for (axis, (length, times)) in input.shape()?.iter().zip(&repeats).enumerate() {
        shape.push(length.times(times));
        if times.counts_rows() {
            let inner = Some(shape[axis].per_row().ok_or(ACROSS)?);
            let inner = inner.filter(|inner| inner.is(1) || !length.is(1));
            rows.replace(Rows { axis, inner }).map_or(Ok(()), |_| Err(ACROSS))?;
        }
    }
    let period = input.small_shape().unwrap_or_default();
    moved(Value { shape: Some(shape), rows, content: Content::Data }, input, |point| {
        point.iter().zip(&period).map(|(at, &length)| at.checked_rem(length)).collect()
    })
}

pub fn transpose(call: &Call<'_>) -> Outcome {
    let input = call.raw(0)?;
    let order: Vec<_> = match call.ints("perm") {
        Some(order) => order.iter().map(|&axis| input.axis(axis)).collect::<Outcome<_>>()?,
        None => (0..input.rank()?).rev().collect(),
    };
    moved(input.with_axes(order.iter().copied().map(Some))?, input, |point| {
        (0..order.len()).map(|axis| Some(point[order.iter().position(|&it| it == axis)?])).collect()
    })
}

pub fn squeeze(call: &Call<'_>) -> Outcome {
    let input = call.raw(0)?;
    let axes = match call.axes(1, input)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes,
        // Which axes it takes would depend on the lengths.
        None if input.shape()?.iter().any(|it| it.constant().is_none()) => {
            return Err(Stop::Unclear);
        }
        None => {
            (0..input.rank()?).filter(|&axis| input.length(axis).is_ok_and(|it| it.is(1))).collect()
        }
    };
    in_the_same_order(input.without(&axes)?, input)
}

pub fn unsqueeze(call: &Call<'_>) -> Outcome {
    let (input, new) = (call.raw(0)?, call.constants(1, "axes")?.ok_or(Stop::Unclear)?);
    let rank = input.rank()? + new.len();
    let new: Vec<_> = new.into_iter().map(|axis| place(axis, rank)).collect::<Outcome<_>>()?;
    let mut old = 0..;
    let axes = (0..rank).map(|axis| if new.contains(&axis) { None } else { old.next() });
    in_the_same_order(input.with_axes(axes)?, input)
}

pub fn flatten(call: &Call<'_>) -> Outcome {
    let (input, axis) = (call.raw(0)?, call.int("axis", 1));
    let at = if axis == input.rank()? as i64 { input.rank()? } else { input.axis(axis)? };
    let (outer, inner) = input.shape()?.split_at(at);
    reshaped(input, vec![Expr::product(outer), Expr::product(inner)])
}

pub fn reshape(call: &Call<'_>) -> Outcome {
    let (input, mut target) = (call.raw(0)?, call.lengths(1)?);
    let starts_with_rows = input.length(0).is_ok_and(|first| *first == Expr::rows());
    let is_freed = call.node.input(1).is_some_and(|name| name.starts_with(TARGET_PREFIX));
    if is_freed && !starts_with_rows && !input.length(0)?.is(1) {
        return Err(Stop::Mixes("would give another shape than the file asks for"));
    }
    if let Some(first) =
        target.first_mut().filter(|it| call.fixed_rows.is_some_and(|rows| it.is(rows)))
    {
        *first = if starts_with_rows { Expr::rows() } else { first.clone() };
    }
    for (axis, length) in target.iter_mut().enumerate() {
        // A caller may give 0 or -1, and then the axis has another length than that number.
        if call.has_unbatched_inputs && !length.is_of_lengths() {
            let copies_rows = input.row_axis() == Some(axis);
            (!length.counts_rows() && !copies_rows).then_some(()).ok_or(Stop::Unclear)?;
            *length = Expr::fresh(Kind::Length);
        } else if length.is(0) && call.int("allowzero", 0) == 0 {
            *length = input.length(axis)?.clone();
        }
    }
    if let Some(rest) = target.iter().position(|length| length.is(-1)) {
        target[rest] = 1.into();
        let all = input.shape().map_or_else(|_| Expr::fresh(Kind::Length), Expr::product);
        let others = Expr::product(&target);
        let each = all.per_row().zip(others.per_row());
        target[rest] =
            each.map_or_else(|| all.divided(&others), |(all, others)| all.divided(&others));
    }
    reshaped(input, target)
}

/// The elements that lie before the rows' place in row-major order, and those after, must each keep
/// to their side of it. Where the run succeeds, one of the two follows from the other.
fn reshaped(input: &Value, target: Vec<Expr>) -> Outcome {
    let result = Value::filled(target)?;
    let (Some(old), Some(new)) = (&input.rows, result.row_axis()) else {
        let has_no_rows = input.rows.is_none() && result.rows.is_none();
        return if has_no_rows { in_the_same_order(result, input) } else { Err(Stop::Unclear) };
    };
    let sides = |value: &Value, axis: usize| {
        let (shape, each) = (value.shape()?, value.length(axis)?.per_row().ok_or(Stop::Unclear)?);
        Ok((Expr::product(&shape[..axis]), each, Expr::product(&shape[axis + 1..])))
    };
    let ((before, each, after), (new_before, new_each, new_after)) =
        (sides(input, old.axis)?, sides(&result, new)?);
    let old_inner = old.inner.as_ref().unwrap_or(&each);
    let (outer, inner) =
        (each.divided_exactly(old_inner).map(|it| it.times(&before)), old_inner.times(&after));
    let by_outer = || new_each.divided_exactly(&outer?.divided_exactly(&new_before)?);
    let by_inner =
        || inner.divided_exactly(&new_after).filter(|it| new_each.divided_exactly(it).is_some());
    let inner = Some(by_outer().or_else(by_inner).ok_or(Stop::Unclear)?);
    in_the_same_order(Value { rows: Some(Rows { axis: new, inner }), ..result }, input)
}

fn in_the_same_order(result: Value, input: &Value) -> Outcome {
    match (&input.content, result.small_shape()) {
        (Content::Elements { all, .. }, Some(shape)) if all.len() == shape.iter().product() => {
            Ok(Value { content: input.content.clone(), ..result })
        }
        _ => result.drawn_from(input),
    }
}
