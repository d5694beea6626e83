//! The candidates in the outputs of detection transformers. Each gives `None` for outputs of another
//! shape.

use super::boxes::{Detection, Rectangle, THRESHOLD, best_class};
use super::{Array, Size};

/// A centre and a size in fractions, and logits whose first is for no object.
pub fn rfdetr(boxes: &Array<'_>, logits: &Array<'_>) -> Option<Vec<Detection>> {
    let [1, queries, classes @ (2..)] = *logits.shape else { return None };
    let candidate = |(&area, logits): (&[f32; 4], &[f32])| {
        let (class, best) = best_class(logits[1..].iter().copied());
        let score = logits.iter().map(|logit| (logit - best).exp()).sum::<f32>().recip();
        (score > THRESHOLD).then_some(Detection { class, score, area: Rectangle::around(area) })
    };
    let rows = boxes.values.as_chunks().0.iter().zip(logits.values.chunks(classes));
    (boxes.shape == [1, queries, 4]).then(|| rows.filter_map(candidate).collect())
}

/// The model has multiplied x by the first of the sizes that it was given, which is the height.
pub fn dfine(
    labels: &Array<'_>,
    boxes: &Array<'_>,
    scores: &Array<'_>,
    size: Size,
) -> Option<Vec<Detection>> {
    let [1, queries, 4] = *boxes.shape else { return None };
    let scale = Size { width: size.height, height: size.width };
    let candidate = |((&corners, &class), &score): ((&[f32; 4], &f32), &f32)| {
        let area = Rectangle::of_corners(corners).within(scale);
        (score > THRESHOLD).then_some(Detection { class, score, area })
    };
    let rows = boxes.values.as_chunks().0.iter().zip(&labels.values).zip(&scores.values);
    (labels.shape == [1, queries] && scores.shape == [1, queries])
        .then(|| rows.filter_map(candidate).collect())
}
