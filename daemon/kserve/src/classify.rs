//! The classification extension: an output's best elements, as `value:index[:label]`.

use bytes::Bytes;
use pillion_protocol::{DType, strings};
use pillion_repository::Card;
use pillion_tensor::{Layout, values};

use super::call::Output;
use super::fault::{Result, fault};

pub fn best(card: &Card, asked: &Output, layout: &Layout, bytes: &[u8]) -> Result<(Layout, Bytes)> {
    let Some(size) = layout.dtype.size() else {
        return Err(fault!(InvalidArgument, "byte strings have no classes"));
    };
    let rows = layout.rows().filter(|_| card.has_rows());
    let classes = layout.elements().checked_div(rows.unwrap_or(1)).unwrap_or(0);
    let (count, mut encoded) = (asked.classes.min(classes), Vec::new());
    let labels = card.listing.labels.get(&asked.name).map_or(&[][..], Vec::as_slice);
    for row in bytes.chunks((classes * size).max(1)) {
        let scores = values::decode(layout.dtype, row);
        // NaN is nobody's best.
        let score =
            |at: usize| if scores[at].is_nan() { f64::NEG_INFINITY } else { scores[at] + 0.0 };
        let is_better = |&one: &usize, &other: &usize| {
            score(other).total_cmp(&score(one)).then(one.cmp(&other))
        };
        let mut order: Vec<_> = (0..classes).collect();
        order.select_nth_unstable_by(count - 1, is_better);
        order.truncate(count);
        order.sort_unstable_by(is_better);
        for at in order {
            let value = match values::is_float(layout.dtype) {
                true => format!("{:.6}", scores[at]),
                false => values::show(layout.dtype, &row[at * size..][..size]),
            };
            let label = labels.get(at).filter(|it| !it.is_empty()).map(|it| format!(":{it}"));
            strings::push(
                &mut encoded,
                format!("{value}:{at}{}", label.unwrap_or_default()).as_bytes(),
            )?;
        }
    }
    Ok((
        Layout { dtype: DType::Bytes, shape: rows.into_iter().chain([count]).collect() },
        encoded.into(),
    ))
}
