//! Operators that take each element by itself, and the arithmetic of shapes and indices.

use pillion_protocol::DType;

use super::call::Call;
use super::expr::{Expr, Kind};
use super::value::{Content, Outcome, RANDOM, Stop, Value, coordinates, offset};
use crate::proto::dtype_of;

pub fn any(call: &Call<'_>) -> Outcome {
    let inputs: Vec<_> = call.inputs.iter().copied().flatten().collect();
    let first = inputs.first().ok_or(Stop::Unclear)?.outline();
    let result = inputs[1..].iter().try_fold(first, |all, input| all.broadcast(input))?;
    if let Some(small) = with_elements(call, &inputs, &result) {
        return Ok(small);
    }
    if let Some((below, stride)) = bounds(call, &inputs) {
        return Ok(Value { content: Content::Indices { below, stride }, ..result });
    }
    let is_plain = inputs.iter().all(|input| input.is_plain());
    Ok(if is_plain { result } else { Value { content: Content::Counted, ..result } })
}

/// Only the second input's type matters.
pub fn cast_like(call: &Call<'_>) -> Outcome {
    let (input, like) = (call.raw(0)?, call.raw(1)?);
    let is_same =
        input.has_elements() && like.has_elements() && input.is_float() == like.is_float();
    if is_same && input.is_plain() { Ok(input.clone()) } else { input.data() }
}

pub fn dropout(call: &Call<'_>) -> Outcome<Vec<Value>> {
    match call.constants(2, "")?.as_deref() {
        None | Some([0]) => Ok(vec![call.only(0)?; 2]),
        Some(_) => Err(RANDOM),
    }
}

pub fn quantize(call: &Call<'_>) -> Outcome {
    let (input, scale) = (call.only(0)?, call.raw(1)?);
    match scale.shape()? {
        lengths if lengths.iter().all(|it| it.is(1)) => input.along(block_axis(call)?),
        [_] => input.clone().along([input.axis(call.int("axis", 1))?]),
        _ => Err(Stop::Unclear),
    }
}

fn block_axis(call: &Call<'_>) -> Outcome<Option<usize>> {
    (call.int("block_size", 0) != 0).then(|| call.raw(0)?.axis(call.int("axis", 1))).transpose()
}

fn bounds(call: &Call<'_>, inputs: &[&Value]) -> Option<(Expr, Expr)> {
    let one = Expr::from(1);
    let scaled = |indices: &Value, factor: &Value| {
        let ((below, stride), [factor]) = (indices.bounds()?, &factor.elements()?[..]) else {
            return None;
        };
        let fits = factor.is_at_least(&0.into()) && !factor.counts_rows();
        fits.then(|| (below.minus(&one).times(factor).plus(&one), stride.times(factor)))
    };
    match (call.op(), inputs) {
        ("Cast", [input]) if cast_to(call) == Some(DType::Int64) => input.bounds(),
        ("Add", [a, b]) => {
            let (a, b) = (a.bounds()?, b.bounds()?);
            Some((a.0.plus(&b.0).minus(&one), a.1.plus(&b.1)))
        }
        ("Mul", [a, b]) => scaled(a, b).or_else(|| scaled(b, a)),
        _ => None,
    }
}

fn cast_to(call: &Call<'_>) -> Option<DType> {
    dtype_of(i32::try_from(call.int("to", 0)).ok()?)
}

fn with_elements(call: &Call<'_>, inputs: &[&Value], result: &Value) -> Option<Value> {
    let shape = result.small_shape().filter(|_| inputs.iter().any(|it| it.has_elements()))?;
    let known = |input: &&Value| Some((input.small_shape()?, input.elements()?));
    let known: Vec<_> = inputs.iter().map(known).collect::<Option<_>>()?;
    let is_float = match call.op() {
        "Cast" => matches!(cast_to(call), Some(DType::Float32 | DType::Float64)),
        _ => inputs.iter().any(|input| input.is_float()),
    };
    let element = |point: Vec<usize>| {
        let arguments = known.iter().map(|(shape, all)| all.get(offset(shape, &point)));
        let arguments: Vec<_> = arguments.collect::<Option<_>>()?;
        Some(exactly(call, &arguments, is_float).unwrap_or_else(|| {
            let is_integer =
                !is_float && call.op() != "Cast" && arguments.iter().all(|it| it.is_integer());
            let kind = if is_integer { Kind::Integer } else { Kind::Real };
            let identity = (!call.node.attributes.is_empty()).then(|| Expr::fresh(kind));
            Expr::opaque(kind, (call.op(), is_float, identity), &arguments)
        }))
    };
    Some(Value::small(&shape, coordinates(&shape).map(element).collect::<Option<_>>()?, is_float))
}

/// `None` if the result is no more than some function of the arguments.
fn exactly(call: &Call<'_>, arguments: &[&Expr], is_float: bool) -> Option<Expr> {
    let decide = |yes: bool, no: bool| (yes || no).then(|| Expr::from(i64::from(yes)));
    let truth = |it: &Expr| Some(it.constant()? != 0);
    match (call.op(), arguments) {
        ("Add", [a, b]) => Some(a.plus(b)),
        ("Sub", [a, b]) => Some(a.minus(b)),
        ("Mul", [a, b]) => Some(a.times(b)),
        ("Neg", [a]) => Some(a.times(&(-1).into())),
        ("Div", [a, b]) if is_float => a.divided_exactly(b),
        ("Div", [a, b]) => Some(a.divided(b)),
        ("Mod", [a, b]) => match (a.constant(), b.constant()) {
            (Some(a @ 0..), Some(b @ 1..)) => Some((a % b).into()),
            _ => a.divided_exactly(b).map(|_| 0.into()),
        },
        ("Abs", [a]) if a.is_at_least(&0.into()) => Some((*a).clone()),
        ("Ceil" | "Floor" | "Round", [a]) if a.is_integer() => Some((*a).clone()),
        ("Max", _) => {
            arguments.iter().copied().find(|a| arguments.iter().all(|b| a.is_at_least(b))).cloned()
        }
        ("Min", _) => {
            arguments.iter().copied().find(|a| arguments.iter().all(|b| b.is_at_least(a))).cloned()
        }
        ("Equal", [a, b]) => decide(a == b && a.is_integer(), a.is_above(b) || b.is_above(a)),
        ("Greater", [a, b]) | ("Less", [b, a]) => decide(a.is_above(b), b.is_at_least(a)),
        ("GreaterOrEqual", [a, b]) | ("LessOrEqual", [b, a]) => {
            decide(a.is_at_least(b), b.is_above(a))
        }
        ("Not", [a]) => Some(i64::from(!truth(a)?).into()),
        ("And", [a, b]) => Some(i64::from(truth(a)? && truth(b)?).into()),
        ("Or", [a, b]) => Some(i64::from(truth(a)? || truth(b)?).into()),
        ("Where", [_, a, b]) if a == b => Some((*a).clone()),
        ("Where", [condition, a, b]) => Some((*if truth(condition)? { a } else { b }).clone()),
        ("Cast", [a]) => match cast_to(call)? {
            DType::Float32 | DType::Float64 if a.is_integer() => Some((*a).clone()),
            DType::Int32 if a.constant().is_some_and(|it| i32::try_from(it).is_err()) => None,
            DType::Int32 | DType::Int64 => Some(a.truncated()),
            DType::Bool => decide(a.is_above(&0.into()), a.is(0)),
            _ => None,
        },
        _ => None,
    }
}
