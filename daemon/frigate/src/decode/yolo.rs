//! The candidates in the outputs of the YOLO family. Each gives `None` for outputs of another shape.

use super::boxes::{Detection, Rectangle, THRESHOLD, best_class};
use super::{Array, Size};

const STRIDES: [usize; 3] = [8, 16, 32];
/// For each stride, the widths and heights that YOLOv4 and v7 were trained with. Frigate takes them
/// for every model with anchors.
const ANCHORS: [[[f32; 2]; 3]; 3] = [
    [[12.0, 16.0], [19.0, 36.0], [40.0, 28.0]],
    [[36.0, 75.0], [76.0, 55.0], [72.0, 146.0]],
    [[142.0, 110.0], [192.0, 243.0], [459.0, 401.0]],
];

/// YOLOv8 and later: a centre and a size in pixels, and then a score for each class. The longer
/// axis has the boxes.
pub fn anchor_free(output: &Array<'_>, size: Size) -> Option<Vec<Detection>> {
    let ([1, rows, columns] | [rows, columns]) = *output.shape else { return None };
    let (count, fields) = (rows.max(columns), rows.min(columns));
    let (box_step, field_step) = if rows < columns { (1, columns) } else { (columns, 1) };
    let candidate = |at: usize| {
        let field = |field: usize| output.values[at * box_step + field * field_step];
        let (class, score) = best_class((4..fields).map(field));
        let area = Rectangle::around([0, 1, 2, 3].map(field)).within(size);
        (score > THRESHOLD).then_some(Detection { class, score, area })
    };
    (fields > 4).then(|| (0..count).filter_map(candidate).collect())
}

/// YOLOv3 to v7: an output for each stride, whose values have been through a sigmoid.
pub fn anchored(outputs: &[Array<'_>], size: Size) -> Option<Vec<Detection>> {
    let mut candidates = Vec::new();
    for (level, output) in outputs.iter().enumerate() {
        let (stride, anchors) = (*STRIDES.get(level)?, ANCHORS[level]);
        let [1, channels @ (18..), rows @ (1..), columns @ (1..)] = *output.shape else {
            return None;
        };
        let covers = |cells: usize, pixels: usize| (cells * stride).abs_diff(pixels) < stride;
        if !channels.is_multiple_of(3) || !covers(rows, size.height) || !covers(columns, size.width)
        {
            return None;
        }
        let (fields, cells) = (channels / 3, rows * columns);
        for (planes, [width, height]) in output.values.chunks(fields * cells).zip(anchors) {
            candidates.extend((0..cells).filter_map(|cell| {
                let field = |field: usize| planes[field * cells + cell];
                let (class, score) = best_class((5..fields).map(field));
                let [dx, dy, dw, dh] = [0, 1, 2, 3].map(|at| 2.0 * field(at));
                let centre = |offset: f32, at: usize| (offset - 0.5 + at as f32) * stride as f32;
                let (x, y) = (centre(dx, cell % columns), centre(dy, cell / columns));
                let area = Rectangle::around([x, y, dw * dw * width, dh * dh * height]);
                let (score, area) = (score * field(4), area.within(size).clipped());
                (score > THRESHOLD).then_some(Detection { class, score, area })
            }));
        }
    }
    Some(candidates)
}

/// A row for each cell of each stride: its offset, the logarithms of its size, and its scores.
pub fn yolox(output: &Array<'_>, size: Size) -> Option<Vec<Detection>> {
    let [1, count, fields @ (6..)] = *output.shape else { return None };
    let cells = STRIDES.into_iter().flat_map(|stride| {
        let (rows, columns) = (size.height / stride, size.width / stride);
        (0..rows * columns).map(move |at| [at % columns, at / columns, stride].map(|it| it as f32))
    });
    let candidate = |(row, [column, line, stride]): (&[f32], [f32; 3])| {
        let (class, score) = best_class(row[5..].iter().map(|score| score * row[4]));
        (score > THRESHOLD).then(|| {
            let in_cells = [row[0] + column, row[1] + line, row[2].exp(), row[3].exp()];
            let area = Rectangle::around(in_cells.map(|length| length * stride)).within(size);
            Detection { class, score, area }
        })
    };
    (cells.clone().count() == count)
        .then(|| output.values.chunks(fields).zip(cells).filter_map(candidate).collect())
}

/// YOLO-NAS in its flat format. On some engines, rows of a negative class fill it up.
pub fn nas(output: &Array<'_>, size: Size) -> Option<Vec<Detection>> {
    let [_, 7] = output.shape else { return None };
    let detection = |&[_picture, left, top, right, bottom, score, class]: &[f32; 7]| Detection {
        class,
        score,
        area: Rectangle { left, top, right, bottom }.within(size),
    };
    Some(
        output
            .values
            .as_chunks()
            .0
            .iter()
            .map(detection)
            .take_while(|it| it.class >= 0.0)
            .collect(),
    )
}
