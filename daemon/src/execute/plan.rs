use std::sync::Arc;

use pillion_protocol::DType;

use super::Padding;
use crate::request::Request;
use crate::schedule::{Class, Work};
use crate::tensor::signature::Signature;

/// How a model's requests may be combined, as decided at its load.
pub struct Plan {
    pub signature: Arc<Signature>,
    /// `None` if requests are neither batched nor split.
    pub max_batch: Option<usize>,
    pub padding: Option<Padding>,
    /// Shapes are rounded up to buckets, since each new one costs the engine a compile.
    pub static_shapes: bool,
}

impl Plan {
    pub(super) fn work(&self, request: &Request) -> Work {
        let (Some(_), Some(count)) = (self.max_batch, request.rows()) else { return Work::Whole };
        let bucket = self
            .padding
            .as_ref()
            .and_then(|padding| Some((padding, padding.measure(&request.inputs)?.1)));
        let (mut class, mut bytes_each) = (Class::new(), 0);
        class.push(usize::from(bucket.is_some()));
        for (index, input) in request.inputs.iter().enumerate() {
            let layout = &input.layout;
            if layout.rows() != Some(count) || layout.dtype == DType::Bytes {
                return Work::Whole;
            }
            let row = layout.with_axis(0, 1);
            let row = match bucket {
                Some((padding, bucket)) => padding.lengthen(index, &row, bucket),
                None => row,
            };
            let Ok(size) = row.size() else { return Work::Whole };
            bytes_each += size;
            class.extend([row.dtype as usize, row.shape.len()]);
            class.extend_from_slice(&row.shape[1..]);
        }
        // Rows of nothing cost their sender nothing, so there could be billions to split.
        if bytes_each == 0 { Work::Whole } else { Work::Rows { count, bytes_each, class } }
    }

    /// How many rows the engine runs for a batch of `rows`.
    pub(super) fn engine_rows(&self, rows: usize) -> usize {
        match self.max_batch {
            Some(max_batch) if self.static_shapes => rows.next_power_of_two().min(max_batch),
            // Many graphs fail on zero rows, so the shape of nothing comes from a made-up row.
            _ => rows.max(1),
        }
    }
}
