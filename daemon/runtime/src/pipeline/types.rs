//! What is known of a tensor's type and shape before anything runs.

use pillion_protocol::DType;
use pillion_tensor::Layout;
use pillion_tensor::signature::{Axis, Port};

/// Without the checks that belong to one model.
pub fn bare(name: &str, port: &Port) -> Port {
    let unnamed =
        |axis: &Axis| if let Axis::Free(_) = axis { Axis::Free(None) } else { axis.clone() };
    let shape = port.shape.as_ref().map(|shape| shape.iter().map(unnamed).collect());
    Port { dtype: port.dtype, shape, ..Port::named(name) }
}

/// What a tensor that fits both must be like. `None` if none can.
pub fn meet(one: &Port, other: &Port) -> Option<Port> {
    let axis = |pair: (&Axis, &Axis)| match pair {
        (Axis::Fixed(one), Axis::Fixed(other)) if one != other => None,
        (fixed @ Axis::Fixed(_), _) | (_, fixed @ Axis::Fixed(_)) => Some(fixed.clone()),
        _ => Some(Axis::Free(None)),
    };
    let shape = match (&one.shape, &other.shape) {
        (Some(one), Some(other)) if one.len() != other.len() => return None,
        (Some(one), Some(other)) => Some(one.iter().zip(other).map(axis).collect::<Option<_>>()?),
        (one, other) => one.clone().or(other.clone()),
    };
    let is_same = one.dtype.zip(other.dtype).is_none_or(|(one, other)| one == other);
    is_same.then(|| {
        bare(&one.name, &Port { dtype: one.dtype.or(other.dtype), shape, ..Port::default() })
    })
}

/// What a tensor that is either may be like. `None` if they differ in type or rank.
pub fn either(one: &Port, other: &Port) -> Option<Port> {
    let axis =
        |(one, other): (&Axis, &Axis)| if one == other { one.clone() } else { Axis::Free(None) };
    let shapes = one.shape.as_ref().zip(other.shape.as_ref());
    let dtypes = one.dtype.zip(other.dtype);
    if shapes.is_some_and(|(one, other)| one.len() != other.len())
        || dtypes.is_some_and(|(one, other)| one != other)
    {
        return None;
    }
    let shape = shapes.map(|(one, other)| one.iter().zip(other).map(axis).collect());
    Some(Port { dtype: dtypes.map(|(dtype, _)| dtype), shape, ..Port::named(&one.name) })
}

/// Any number of such tensors, joined along their first axis. A scalar counts as one row.
pub fn joined(name: &str, part: &Port) -> Port {
    let rows = |shape: &Vec<Axis>| {
        [Axis::Free(None)].iter().chain(shape.iter().skip(1)).cloned().collect()
    };
    Port { shape: part.shape.as_ref().map(rows), ..bare(name, part) }
}

/// Such a tensor, or else [`empty`].
pub fn or_empty(name: &str, port: &Port) -> Port {
    let is_scalar = port.shape.as_ref().is_some_and(Vec::is_empty);
    let rows = joined(name, port);
    Port { shape: rows.shape.filter(|_| !is_scalar), ..rows }
}

/// Such a tensor with no rows. Nothing is known of what a built-in model gives.
pub fn empty(port: &Port) -> Layout {
    let length = |axis: &Axis| if let Axis::Fixed(length) = axis { *length } else { 0 };
    let rest = port.shape.iter().flatten().skip(1).map(length);
    Layout {
        dtype: port.dtype.unwrap_or(DType::Float32),
        shape: [0].into_iter().chain(rest).collect(),
    }
}

pub fn may_be_a_flag(port: &Port) -> bool {
    let is_one = |axis: &Axis| matches!(axis, Axis::Free(_) | Axis::Fixed(1));
    port.dtype != Some(DType::Bytes) && port.shape.iter().flatten().all(is_one)
}
