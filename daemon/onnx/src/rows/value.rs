//! What is known of a tensor, for any inputs and any number of rows.

use pillion_protocol::{DType, limits};

use super::expr::{Expr, Kind};
use crate::proto;
use crate::weights::MOST_ELEMENTS;

/// Why an operator's rule gives no result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// What it does, by which one row can affect another.
    Mixes(&'static str),
    Unclear,
    NoRule,
    /// Whatever the values are, and for any number of rows.
    Fails,
}

pub const ACROSS: Stop = Stop::Mixes("works across the rows of a batch");
pub const COUNTS: Stop = Stop::Mixes("uses the number of rows, or a row's place, as a value");
pub const RANDOM: Stop =
    Stop::Mixes("gives random numbers, which depend on a row's place in its batch");

pub type Outcome<T = Value> = Result<T, Stop>;

/// With `rows`, each row's part of it is what a run of that row alone gives. Without, it is the
/// same in both runs. Either holds except as `content` says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value {
    /// Known if it has rows. No other axis depends on their number.
    pub shape: Option<Vec<Expr>>,
    pub rows: Option<Rows>,
    pub content: Content,
}

/// Place `p` on that axis belongs to row `p / inner % N`, as after a reshape to `[outer * N * inner]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    pub axis: usize,
    /// `None` if all places hold the same, so that any will do.
    pub inner: Option<Expr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Content {
    #[default]
    Data,
    /// In row-major order. It has no rows, but these may count them.
    Elements {
        all: Vec<Expr>,
        is_float: bool,
    },
    /// Integers from 0 to less than `below`, to which row `i` adds `i * stride`.
    Indices {
        below: Expr,
        stride: Expr,
    },
    /// Along its last axis: the row's number, and then data.
    Coordinates,
    Sequence(Vec<Value>),
    /// Anything else that tells a batch from a row alone. Only its shape is of use.
    Counted,
}

impl Value {
    /// For a tensor that holds the same everywhere, or has no rows.
    pub fn filled(shape: Vec<Expr>) -> Outcome {
        let counted: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis].counts_rows()).collect();
        let rows = match counted[..] {
            [] => None,
            [axis] => {
                let each = shape[axis].per_row().ok_or(Stop::Unclear)?;
                Some(Rows { axis, inner: each.is(1).then_some(each) })
            }
            _ => return Err(ACROSS),
        };
        Ok(Self { shape: Some(shape), rows, content: Content::Data })
    }

    pub fn small(shape: &[usize], all: Vec<Expr>, is_float: bool) -> Self {
        let shape = Some(shape.iter().map(|&length| (length as i64).into()).collect());
        Self { shape, rows: None, content: Content::Elements { all, is_float } }
    }

    pub fn stored(tensor: &proto::Tensor) -> Self {
        if tensor.dims.len() > limits::RANK {
            return Self::default();
        }
        let shape = Some(tensor.dims.iter().map(|&length| length.into()).collect());
        let value = Self { shape, ..Self::default() };
        let Some(shape) = value.small_shape().filter(|_| tensor.external_data.is_empty()) else {
            return value;
        };
        let (all, is_float): (Vec<_>, _) = match tensor.dtype() {
            Some(DType::Int32 | DType::Int64 | DType::Bool) => {
                (tensor.as_int64().into_iter().map(Expr::from).collect(), false)
            }
            Some(DType::Float32) => (
                tensor.as_float32().into_iter().map(|it| Expr::of_float(it.into())).collect(),
                true,
            ),
            _ => return value,
        };
        if all.len() == shape.iter().product() { Self::small(&shape, all, is_float) } else { value }
    }

    pub fn shape(&self) -> Outcome<&[Expr]> {
        self.shape.as_deref().ok_or(Stop::Unclear)
    }

    pub fn rank(&self) -> Outcome<usize> {
        Ok(self.shape()?.len())
    }

    /// A negative one counts from the end.
    pub fn axis(&self, axis: i64) -> Outcome<usize> {
        place(axis, self.rank()?)
    }

    pub fn length(&self, axis: usize) -> Outcome<&Expr> {
        self.shape()?.get(axis).ok_or(Stop::Unclear)
    }

    pub fn row_axis(&self) -> Option<usize> {
        Some(self.rows.as_ref()?.axis)
    }

    /// Whether `content` makes no exception.
    pub fn is_plain(&self) -> bool {
        match &self.content {
            Content::Data => true,
            Content::Elements { all, .. } => !all.iter().any(Expr::counts_rows),
            Content::Indices { stride, .. } => stride.is(0),
            Content::Coordinates | Content::Sequence(_) | Content::Counted => false,
        }
    }

    /// Whether it is the same in a batch as for each row alone.
    pub fn is_shared(&self) -> bool {
        self.rows.is_none() && self.is_plain()
    }

    /// With other values. Fails if the old ones would tell a batch from a row alone.
    pub fn data(&self) -> Outcome {
        match self.content {
            Content::Sequence(_) => Err(Stop::Unclear),
            _ if !self.is_plain() => Err(COUNTS),
            _ => Ok(self.outline()),
        }
    }

    /// Its shape and its rows alone.
    pub fn outline(&self) -> Self {
        Self { shape: self.shape.clone(), rows: self.rows.clone(), content: Content::Data }
    }

    /// For a result whose every element is one of `source`'s, of the same row.
    pub fn drawn_from(self, source: &Self) -> Outcome {
        match source.content {
            Content::Indices { .. } => Ok(Self { content: source.content.clone(), ..self }),
            _ => match source.bounds() {
                Some((below, stride)) => {
                    Ok(Self { content: Content::Indices { below, stride }, ..self })
                }
                None => source.data().map(|_| self),
            },
        }
    }

    /// As [`Content::Indices`] has them.
    pub fn bounds(&self) -> Option<(Expr, Expr)> {
        match &self.content {
            Content::Indices { below, stride } => Some((below.clone(), stride.clone())),
            Content::Elements { all, is_float: false } if self.is_plain() => {
                let largest = all.iter().max_by_key(|it| it.constant())?;
                let is_within = |it: &Expr| it.is_at_least(&0.into()) && largest.is_at_least(it);
                all.iter().all(is_within).then(|| (largest.plus(&1.into()), 0.into()))
            }
            _ => None,
        }
    }

    /// Whether the first of the coordinates along its last axis is the number of their row.
    pub fn starts_with_row_number(&self) -> bool {
        let is_single = self.shape().is_ok_and(|shape| shape.last().is_some_and(|it| it.is(1)));
        self.content == Content::Coordinates
            || (is_single && self.bounds() == Some((1.into(), 1.into())))
    }

    /// Present if it has no rows, and so few elements that they can be followed.
    pub fn small_shape(&self) -> Option<Vec<usize>> {
        let length =
            |it: &Expr| usize::try_from(it.constant()?).ok().filter(|&it| it <= MOST_ELEMENTS);
        let shape: Vec<_> = self.shape.as_ref()?.iter().map(length).collect::<Option<_>>()?;
        let count = shape.iter().try_fold(1_usize, |all, &it| all.checked_mul(it))?;
        (count <= MOST_ELEMENTS && self.rows.is_none()).then_some(shape)
    }

    /// Those that are not known get symbols.
    pub fn elements(&self) -> Option<Vec<Expr>> {
        let count = self.small_shape()?.iter().product();
        match &self.content {
            Content::Elements { all, .. } => Some(all.clone()).filter(|all| all.len() == count),
            _ => self.is_plain().then(|| (0..count).map(|_| Expr::fresh(Kind::Real)).collect()),
        }
    }

    pub fn has_elements(&self) -> bool {
        matches!(self.content, Content::Elements { .. })
    }

    pub fn is_float(&self) -> bool {
        matches!(self.content, Content::Elements { is_float: true, .. })
    }

    /// For an operator that combines or moves values along these axes.
    pub fn along(self, axes: impl IntoIterator<Item = usize>) -> Outcome {
        if axes.into_iter().any(|axis| Some(axis) == self.row_axis()) {
            Err(ACROSS)
        } else {
            Ok(self)
        }
    }

    /// As [`Value::along`], for one that also gives the axis another length.
    pub fn resized(self, axis: usize, length: Expr) -> Outcome {
        let mut value = self.along([axis])?;
        if length.counts_rows() {
            return Err(COUNTS);
        }
        *value.shape.as_mut().and_then(|shape| shape.get_mut(axis)).ok_or(Stop::Unclear)? = length;
        Ok(value)
    }

    /// Its outline with these of its axes, where `None` is a new one of length 1.
    pub fn with_axes(&self, axes: impl IntoIterator<Item = Option<usize>>) -> Outcome {
        let axes: Vec<_> = axes.into_iter().collect();
        let length =
            |axis: &Option<usize>| axis.map_or(Ok(1.into()), |it| self.length(it).cloned());
        let moved = |rows: &Rows| {
            let axis = axes.iter().position(|&axis| axis == Some(rows.axis)).ok_or(ACROSS)?;
            Ok(Rows { axis, inner: rows.inner.clone() })
        };
        let shape = Some(axes.iter().map(length).collect::<Outcome<_>>()?);
        Ok(Self { shape, rows: self.rows.as_ref().map(moved).transpose()?, content: Content::Data })
    }

    /// Its outline with one more axis, which is the result's `axis`.
    pub fn with_new_axis(&self, axis: i64, length: Expr) -> Outcome {
        let rank = self.rank()?;
        let axis = place(axis, rank + 1)?;
        self.with_axes((0..axis).map(Some).chain([None]).chain((axis..rank).map(Some)))?
            .resized(axis, length)
    }

    pub fn without(&self, axes: &[usize]) -> Outcome {
        self.with_axes((0..self.rank()?).filter(|axis| !axes.contains(axis)).map(Some))
    }

    /// The outline of a result that takes one element of each, as NumPy pairs them.
    pub fn broadcast(&self, other: &Self) -> Outcome {
        let rank = self.rank()?.max(other.rank()?);
        let widen = |it: &Self| {
            let missing = rank - it.rank()?;
            it.with_axes((0..rank).map(|axis| axis.checked_sub(missing)))
        };
        let (a, b) = (widen(self)?, widen(other)?);
        let rows = match (&a, &b) {
            (Self { rows: None, .. }, Self { rows: None, .. }) => None,
            (Self { rows: Some(rows), .. }, shared @ Self { rows: None, .. })
            | (shared @ Self { rows: None, .. }, Self { rows: Some(rows), .. }) => {
                shared.length(rows.axis)?.is(1).then_some(()).ok_or(Stop::Unclear)?;
                Some(rows.clone())
            }
            _ => Some(a.common_rows(&b)?),
        };
        let longer = |(a, b): (&Expr, &Expr)| match (a, b) {
            _ if a == b || b.is(1) => a.clone(),
            _ if a.is(1) || b.constant().is_some() => b.clone(),
            _ if a.constant().is_some() => a.clone(),
            _ => Expr::opaque(Kind::Length, "broadcast", &[a.min(b), a.max(b)]),
        };
        let shape = Some(a.shape()?.iter().zip(b.shape()?).map(longer).collect());
        Ok(Self { shape, rows, content: Content::Data })
    }

    /// Fails unless both have each row at the same places of the same axis.
    pub fn common_rows(&self, other: &Self) -> Outcome<Rows> {
        let (a, b) = self.rows.as_ref().zip(other.rows.as_ref()).ok_or(Stop::Unclear)?;
        if a.axis != b.axis {
            return Err(ACROSS);
        }
        let is_alike = a.inner.as_ref().zip(b.inner.as_ref()).is_none_or(|(a, b)| a == b);
        if !is_alike || self.length(a.axis)? != other.length(a.axis)? {
            return Err(Stop::Unclear);
        }
        Ok(Rows { axis: a.axis, inner: a.inner.clone().or_else(|| b.inner.clone()) })
    }

    /// A guard behind every rule.
    pub fn checked(self) -> Outcome {
        let is_right = |(axis, length): (usize, &Expr)| match Some(axis) == self.row_axis() {
            true => length.per_row().is_some(),
            false => !length.counts_rows(),
        };
        let is_sound = match &self.shape {
            Some(shape) => {
                let has_axis = self.row_axis().is_none_or(|axis| axis < shape.len());
                has_axis && shape.len() <= limits::RANK && shape.iter().enumerate().all(is_right)
            }
            None => self.rows.is_none(),
        };
        if is_sound { Ok(self) } else { Err(Stop::Unclear) }
    }
}

/// Among so many, where a negative one counts from the end.
pub fn place(index: i64, count: usize) -> Outcome<usize> {
    let index = if index < 0 { index + count as i64 } else { index };
    usize::try_from(index).ok().filter(|&it| it < count).ok_or(Stop::Unclear)
}

/// The coordinates of each element, in row-major order.
pub fn coordinates(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut at: usize| {
        let mut point = vec![0; shape.len()];
        for (coordinate, length) in point.iter_mut().zip(shape).rev() {
            (*coordinate, at) = (at % length, at / length);
        }
        point
    })
}

/// The place in row-major order of a point, whose further leading axes, and axes of 1, broadcast.
pub fn offset(shape: &[usize], point: &[usize]) -> usize {
    let point = &point[point.len().saturating_sub(shape.len())..];
    shape
        .iter()
        .zip(point)
        .fold(0, |at, (&length, &it)| at * length + if length == 1 { 0 } else { it })
}
