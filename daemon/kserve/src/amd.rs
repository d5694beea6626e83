//! AMD Inference Server's rules: a request is one sample, and neither it nor its answer has a batch
//! axis. Its axes may be joined or divided, and a lone input's name does not count.

use bytes::Bytes;
use pillion_protocol::{DType, strings};
use pillion_repository::Metadata;
use pillion_tensor::signature::{Axis, Port, find_port};
use pillion_tensor::{Few, Layout};

use crate::call::Input;
use crate::fault::{Result, refuse};

pub fn shape_inputs(model: &Metadata, inputs: &mut [Input]) -> Result<()> {
    if let ([input], [port]) = (&mut *inputs, &model.inputs[..]) {
        input.name.clone_from(&port.name);
    }
    for (at, Input { name, layout, .. }) in inputs.iter_mut().enumerate() {
        let port = &model.inputs[find_port(&model.inputs, "input", name, at)?];
        let Some(row) = as_one_row(port, layout) else {
            refuse!("the model takes one row of {}, which {layout} does not fill", port.spec());
        };
        // AMD's own example sends channels first under a shape that has them last, so neither
        // reading is safe.
        if !divides(&row.shape, &layout.shape) && !divides(&layout.shape, &row.shape) {
            refuse!(
                "the model takes one row of {}, but {layout} has its axes in another order; \
                 transpose the data, or if it is in the model's order, send that shape or a flat one",
                port.spec()
            );
        }
        *layout = row;
    }
    Ok(())
}

/// Whether joining neighbouring axes of `fine` gives `coarse`. They have as many elements.
fn divides(fine: &[usize], coarse: &[usize]) -> bool {
    let sizes = |shape: &[usize]| -> Few<usize> {
        (0..=shape.len()).map(|axes| shape[..axes].iter().product()).collect()
    };
    let (fine, coarse) = (sizes(fine), sizes(coarse));
    fine.contains(&0) || coarse.iter().all(|size| fine.contains(size))
}

fn as_one_row(port: &Port, sent: &Layout) -> Option<Layout> {
    let one_row = |axes: &[usize]| Layout {
        dtype: sent.dtype,
        shape: [1].iter().chain(axes).copied().collect(),
    };
    let row = one_row(&sent.shape);
    let Some((_, axes)) = port.shape.as_ref().and_then(|axes| axes.split_first()) else {
        return Some(row);
    };
    let any_type = Port { dtype: None, ..port.clone() };
    if any_type.accepts(&row) {
        return Some(row);
    } else if any_type.accepts(sent) && sent.rows() == Some(1) {
        return Some(sent.clone());
    }
    // It is flat, or divided otherwise. One free axis can take up what is left.
    let fixed = |axis: &Axis| if let &Axis::Fixed(length) = axis { Some(length) } else { None };
    let left = sent.elements().checked_div(axes.iter().filter_map(fixed).product())?;
    let layout = one_row(&axes.iter().map(|axis| fixed(axis).unwrap_or(left)).collect::<Few<_>>());
    let elements = layout.shape.iter().try_fold(1, |all: usize, &it| all.checked_mul(it));
    (elements == Some(sent.elements())).then_some(layout)
}

/// Its client reads one byte string, and takes the shape for that string's length.
pub fn shape_output(mut layout: Layout, bytes: Bytes) -> Result<(Layout, Bytes)> {
    if layout.dtype == DType::Bytes {
        let [only] = strings::split(&bytes, layout.elements())?[..] else {
            refuse!(Internal, "AMD's protocol has room for one byte string, got {layout}");
        };
        return Ok((Layout::new(layout.dtype, &[only.len()]), bytes));
    } else if layout.rows() == Some(1) {
        layout.shape.remove(0);
    }
    Ok((layout, bytes))
}
