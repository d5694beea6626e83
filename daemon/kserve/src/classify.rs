//! The classification extension: an output's best elements, as `value:index[:label]`.

use bytes::Bytes;
use itertools::Itertools;
use pillion_protocol::{DType, strings};
use pillion_repository::Metadata;
use pillion_tensor::{Layout, values};

use crate::call::Output;
use crate::fault::{Result, refuse};

pub fn best(
    model: &Metadata,
    asked: &Output,
    layout: &Layout,
    bytes: &[u8],
) -> Result<(Layout, Bytes)> {
    let Some(size) = layout.dtype.size() else {
        refuse!("byte strings have no classes");
    };
    let rows = layout.rows().filter(|_| model.has_rows());
    let classes = layout.elements().checked_div(rows.unwrap_or(1)).unwrap_or(0);
    let (count, mut encoded) = (asked.classes.min(classes), Vec::new());
    let labels = asked.labels.as_deref().unwrap_or_default();
    for row in bytes.chunks((classes * size).max(1)) {
        let scores = values::decode(layout.dtype, row);
        // NaN is nobody's best.
        let score =
            |at: usize| if scores[at].is_nan() { f64::NEG_INFINITY } else { scores[at] + 0.0 };
        let is_better = |&a: &usize, &b: &usize| score(b).total_cmp(&score(a)).then(a.cmp(&b));
        for at in (0..classes).k_smallest_relaxed_by(count, is_better) {
            let value = match values::is_float(layout.dtype) {
                true => format!("{:.6}", scores[at]),
                false => values::show(layout.dtype, &row[at * size..][..size]),
            };
            let label = labels.get(at).filter(|it| !it.is_empty()).map(|it| format!(":{it}"));
            let class = format!("{value}:{at}{}", label.unwrap_or_default());
            strings::push(&mut encoded, class.as_bytes())?;
        }
    }
    let shape = rows.into_iter().chain([count]).collect();
    Ok((Layout { dtype: DType::Bytes, shape }, encoded.into()))
}
