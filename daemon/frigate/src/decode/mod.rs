//! Makes detections of a model's outputs, by the type of model that Frigate names.

mod boxes;
mod detr;
#[cfg(test)]
mod tests;
mod yolo;

use pillion_protocol::{DType, Result, error};
use pillion_tensor::{Tensor, values};

pub use self::boxes::{Detection, MOST_DETECTIONS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelType {
    YoloGeneric,
    Yolox,
    YoloNas,
    RfDetr,
    Dfine,
}

/// Each with its name on the wire, and the outputs that it has.
const MODEL_TYPES: [(ModelType, &str, &str); 5] = [
    (
        ModelType::YoloGeneric,
        "yologeneric",
        "[1, 4 + classes, boxes], or [1, 3 * (5 + classes), rows, columns] for the strides 8, 16 \
         and 32",
    ),
    (ModelType::Yolox, "yolox", "[1, cells, 5 + classes], for the strides 8, 16 and 32"),
    (ModelType::YoloNas, "yolonas", "[detections, 7]"),
    (ModelType::RfDetr, "rfdetr", "boxes [1, queries, 4] and logits [1, queries, classes]"),
    (
        ModelType::Dfine,
        "dfine",
        "labels [1, queries], boxes [1, queries, 4] and scores [1, queries]",
    ),
];

/// A picture's, in pixels.
#[derive(Clone, Copy)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

/// An output that has numbers.
struct Array<'a> {
    shape: &'a [usize],
    values: Vec<f32>,
}

impl ModelType {
    pub fn named(name: &str) -> Result<Self> {
        let found = MODEL_TYPES.iter().find(|(_, own, _)| *own == name);
        found.map(|&(model_type, ..)| model_type).ok_or_else(|| {
            error!(
                InvalidRequest,
                "no boxes are decoded for the `model_type` {name:?}; in Frigate's `model`, set it \
                 to yolo-generic, yolox, yolonas, rfdetr or dfine"
            )
        })
    }

    /// Gives the best, by falling score.
    pub fn decode(self, outputs: &[Tensor], size: Size) -> Result<Vec<Detection>> {
        let arrays: Option<Vec<_>> = outputs.iter().map(Array::of).collect();
        let candidates = arrays.and_then(|arrays| match (self, &arrays[..]) {
            (Self::YoloGeneric, [only]) => yolo::anchor_free(only, size),
            (Self::YoloGeneric, [_, _, ..]) => yolo::anchored(&arrays, size),
            (Self::Yolox, [first, ..]) => yolo::yolox(first, size),
            (Self::YoloNas, [first, ..]) => yolo::nas(first, size),
            (Self::RfDetr, [boxes, logits, ..]) => detr::rfdetr(boxes, logits),
            (Self::Dfine, [labels, boxes, scores, ..]) => detr::dfine(labels, boxes, scores, size),
            _ => None,
        });
        let candidates = candidates.ok_or_else(|| {
            let (_, name, expected) = MODEL_TYPES[self as usize];
            let given: Vec<_> = outputs.iter().map(|output| output.layout.to_string()).collect();
            error!(
                InvalidRequest,
                "a {name} model gives {expected}, but this one gives {}; check `model_type` in \
                 Frigate's `model`",
                given.join(" and ")
            )
        })?;
        // The graph of YOLO-NAS has applied its own thresholds.
        Ok(if self == Self::YoloNas {
            boxes::best(candidates)
        } else {
            boxes::suppress(candidates)
        })
    }
}

impl<'a> Array<'a> {
    fn of(Tensor { layout, data }: &'a Tensor) -> Option<Self> {
        let bytes = data.to_vec();
        let values = match layout.dtype {
            DType::Bytes => return None,
            DType::Float32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            dtype => values::decode(dtype, &bytes).into_iter().map(|it| it as f32).collect(),
        };
        Some(Self { shape: &layout.shape, values })
    }
}
