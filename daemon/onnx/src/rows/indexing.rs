//! Operators that read or write a tensor at the places that another names.

use super::call::{Call, moved};
use super::expr::{Expr, Kind};
use super::value::{ACROSS, Content, Outcome, Rows, Stop, Value, offset, place};

pub fn gather(call: &Call<'_>) -> Outcome {
    let (data, indices) = (call.raw(0)?, call.raw(1)?);
    let (axis, rank, picked) = (data.axis(call.int("axis", 0))?, data.rank()?, indices.rank()?);
    let mut others = data.outline();
    match &data.rows {
        Some(rows) if rows.axis == axis => {
            // Each row must pick from its own stretch of the axis.
            let each = data
                .length(axis)?
                .per_row()
                .filter(|it| rows.inner.iter().all(|inner| inner == it));
            let (below, stride) = indices.bounds().ok_or(ACROSS)?;
            if Some(&stride) != each.as_ref() {
                return Err(ACROSS);
            } else if !stride.is_at_least(&below) {
                return Err(Stop::Unclear);
            }
            data.data()?;
            others.rows = None;
        }
        _ => _ = indices.data()?,
    }
    let gap = std::iter::repeat_n(None, picked);
    let others =
        others.with_axes((0..axis).map(Some).chain(gap).chain((axis + 1..rank).map(Some)))?;
    let spread = (0..picked).map(Some).chain(std::iter::repeat_n(None, rank - axis - 1));
    let result = others.broadcast(&indices.with_axes(spread)?)?;
    let known = indices.small_shape().zip(indices.elements());
    moved(result, data, |mut point| {
        let (shape, all) = known.as_ref()?;
        let index = all.get(offset(shape, &point[axis..axis + picked]))?.constant()?;
        point.splice(axis..axis + picked, [place(index, data.small_shape()?[axis]).ok()?]);
        Some(point)
    })
}

pub fn gather_elements(call: &Call<'_>) -> Outcome {
    let (data, mut indices) = (call.data(0)?, call.data(1)?);
    let axis = data.axis(call.int("axis", 0))?;
    let data = data.along([axis])?;
    if data.rows.is_some() || indices.row_axis().is_some_and(|rows| rows != axis) {
        indices.rows = Some(indices.common_rows(&data)?);
    }
    Ok(indices)
}

pub fn scatter_elements(call: &Call<'_>) -> Outcome {
    let axis = call.raw(0)?.axis(call.int("axis", 0))?;
    let mut result = call.data(0)?.along([axis])?;
    for slot in [1, 2] {
        result.rows = Some(result.common_rows(&call.data(slot)?.along([axis])?)?);
    }
    Ok(result)
}

/// The indices' outline without their last axis, and how many axes of the data they name.
fn points(indices: &Value) -> Outcome<(Value, usize)> {
    let last = indices.axis(-1)?;
    let named = indices.length(last)?.constant().and_then(|it| usize::try_from(it).ok());
    Ok((indices.without(&[last])?, named.ok_or(Stop::Unclear)?))
}

fn has_one_place_for_each_row(data: &Value) -> bool {
    data.length(0).is_ok_and(|first| *first == Expr::rows())
}

pub fn gather_nd(call: &Call<'_>) -> Outcome {
    let (mut data, indices) = (call.data(0)?, call.raw(1)?);
    let (points, named) = points(indices)?;
    let (rank, picked) = (data.rank()?, points.rank()?);
    let shared = usize::try_from(call.int("batch_dims", 0)).map_err(|_| Stop::Unclear)?;
    let rest = shared
        .checked_add(named)
        .filter(|&it| it <= rank && shared <= picked)
        .ok_or(Stop::Unclear)?;
    if shared == 0 && indices.starts_with_row_number() && has_one_place_for_each_row(&data) {
        data.rows = None;
    } else {
        indices.data()?;
        if [&data, &points].iter().any(|it| it.row_axis().is_some_and(|axis| axis < shared)) {
            data.common_rows(&points)?;
        }
    }
    let gap = std::iter::repeat_n(None, picked - shared);
    let data = data.with_axes((0..shared).map(Some).chain(gap).chain((rest..rank).map(Some)))?;
    data.broadcast(
        &points.with_axes((0..picked).map(Some).chain(std::iter::repeat_n(None, rank - rest)))?,
    )
}

pub fn scatter_nd(call: &Call<'_>) -> Outcome {
    let (data, indices, updates) = (call.data(0)?, call.raw(1)?, call.data(2)?);
    let (points, named) = points(indices)?;
    if indices.starts_with_row_number() && has_one_place_for_each_row(&data) {
        return points.common_rows(&updates).map(|_| data);
    }
    // Or the rows lie within each slice that is written.
    call.is_shared_but(&[0, 2])?;
    let rows = data.rows.clone().ok_or(Stop::Unclear)?;
    let within = rows.axis.checked_sub(named).ok_or(ACROSS)?;
    let slices = data.with_axes(
        std::iter::repeat_n(None, points.rank()?).chain((named..data.rank()?).map(Some)),
    )?;
    let inner = slices.common_rows(&updates)?.inner;
    Ok(Value { rows: Some(Rows { axis: named + within, inner }), content: Content::Data, ..data })
}

pub fn one_hot(call: &Call<'_>) -> Outcome {
    let indices = call.only(0)?;
    let depth = call.lengths(1)?.pop().unwrap_or_else(|| Expr::fresh(Kind::Length));
    indices.with_new_axis(call.int("axis", -1), depth)
}
