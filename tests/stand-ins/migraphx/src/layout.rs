//! Decides where each output is left, and with what strides.
//!
//! Where a release's passes could go either way, this takes the way that is harder for the caller.

use std::env;

use serde::{Deserialize, Serialize};

use crate::element::Element;
use crate::release;
use crate::shape::Shape;
use crate::signature::{Origin, Output, Port, Signature, View};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    /// The outputs' parameters, by index.
    pub parameters: Vec<(String, Shape)>,
    pub results: Vec<Placement>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    pub home: Home,
    /// In bytes.
    pub offset: usize,
    pub shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Home {
    Input(usize),
    /// Device memory that the program owns.
    Literal,
    Parameter(usize),
    /// Host memory that the run allocates.
    Fresh,
}

impl Layout {
    pub fn parsed(signature: &Signature) -> Layout {
        let mut layout = Layout::on_ref(signature);
        for (result, output) in layout.results.iter_mut().zip(&signature.outputs) {
            result.shape = transposed(output).unwrap_or_else(|| output.port.shape());
        }
        layout
    }

    pub fn on_ref(signature: &Signature) -> Layout {
        let place = |output: &Output| match output.origin {
            Origin::Input(index) => Placement::plain(Home::Input(index), output),
            _ => Placement::plain(Home::Fresh, output),
        };
        Layout { parameters: Vec::new(), results: signature.outputs.iter().map(place).collect() }
    }

    pub fn with_offload_copy(signature: &Signature) -> Layout {
        let results = signature.outputs.iter().map(|output| Placement::plain(Home::Fresh, output));
        Layout { parameters: Vec::new(), results: results.collect() }
    }

    pub fn in_parameters(signature: &Signature) -> Layout {
        // Outputs that share memory share a parameter, which takes the last of their indices.
        let mut allocations: Vec<Allocation> = Vec::new();
        let mut results = Vec::new();
        for (index, output) in signature.outputs.iter().enumerate() {
            let (placement, allocation) = place(signature, index, output);
            results.push((placement, allocation.as_ref().map(|allocation| allocation.value)));
            if let Some(allocation) = allocation {
                allocations.retain(|earlier| earlier.value != allocation.value);
                allocations.push(allocation);
            }
        }
        let results = results.into_iter().map(|(placement, value)| {
            let found = allocations.iter().position(|allocation| Some(allocation.value) == value);
            Placement { home: found.map_or(placement.home, Home::Parameter), ..placement }
        });
        let results = results.collect();
        let name = |each: Allocation| (parameter_name(each.index), each.shape);
        Layout { parameters: allocations.into_iter().map(name).collect(), results }
    }
}

impl Placement {
    fn plain(home: Home, output: &Output) -> Placement {
        Placement { home, offset: 0, shape: output.port.shape() }
    }
}

struct Allocation<'a> {
    value: &'a str,
    index: usize,
    shape: Shape,
}

fn parameter_name(index: usize) -> String {
    if index >= 10 && release() >= (7, 2, 3) {
        format!("main:#output_:{index:05}")
    } else {
        format!("main:#output_{index}")
    }
}

fn place<'a>(
    signature: &Signature,
    index: usize,
    output: &'a Output,
) -> (Placement, Option<Allocation<'a>>) {
    let (mut value, view) = match &output.origin {
        Origin::Input(input) => return (Placement::plain(Home::Input(*input), output), None),
        Origin::Constant(_) => return (Placement::plain(Home::Literal, output), None),
        Origin::Computed { root, view } => (root, view),
    };
    let mut placement = Placement::plain(Home::Fresh, output);
    placement.shape = transposed(output).unwrap_or(placement.shape);
    // From 7.0 a view is copied to a parameter of its own shape. A transposition can stay one there,
    // as it does behind a convolution whose layout was changed.
    let shape = match view.as_ref().filter(|_| release() < (7, 0, 0)) {
        None => {
            if !output.is_laid_out && is_channels_last(signature, &output.port) {
                placement.shape = unpermuted(&output.port, &[0, 3, 1, 2]);
            }
            placement.shape.clone()
        }
        Some((View::Reshape, operand)) => {
            if let Some(input) = signature.inputs.iter().position(|it| it.name == operand.name) {
                return (Placement::plain(Home::Input(input), output), None);
            }
            operand.shape()
        }
        Some((View::Transpose(_), operand)) => operand.shape(),
        Some((View::Slice, operand)) => {
            // Whichever part was asked for, it is put at the far end.
            placement.shape.strides = operand.shape().strides;
            placement.offset = operand.shape().bytes() - placement.shape.bytes();
            operand.shape()
        }
        Some((View::Expand, operand)) => {
            let whole = operand.shape();
            let mut axes = whole.lengths.iter().zip(&whole.strides).rev();
            for stride in placement.shape.strides.iter_mut().rev() {
                *stride = axes.next().filter(|axis| *axis.0 > 1).map_or(0, |axis| *axis.1);
            }
            whole
        }
        Some((View::TopK(values), operand)) => {
            // A tuple's buffer holds the part with the widest type first.
            let part = |element| Shape::standard(element, &output.port.dims);
            if value == values {
                placement.offset = part(Element::Int64).bytes();
            }
            value = values;
            Shape::tuple(vec![part(operand.element), part(Element::Int64)])
        }
    };
    (placement, Some(Allocation { value, index, shape }))
}

fn transposed(output: &Output) -> Option<Shape> {
    let Origin::Computed { view: Some((View::Transpose(axes), operand)), .. } = &output.origin
    else {
        return None;
    };
    let reversed = || (0..operand.dims.len().max(1)).rev().collect();
    Some(operand.shape().permuted(&axes.clone().unwrap_or_else(reversed)))
}

fn is_channels_last(signature: &Signature, output: &Port) -> bool {
    let is_asked = if release() < (10, 1, 0) {
        env::var("MIGRAPHX_ENABLE_NHWC").is_ok_and(|value| value == "1")
    } else {
        env::var("MIGRAPHX_GPU_OPTIONS").is_ok_and(|value| value.contains("channels_last"))
    };
    is_asked && output.dims.len() == 4 && signature.uses(&["Conv"])
}

/// The port's shape, stored so that its axis `i` is the `axes[i]`th in memory.
fn unpermuted(port: &Port, axes: &[usize]) -> Shape {
    let mut stored = port.dims.clone();
    for (&axis, &length) in axes.iter().zip(&port.dims) {
        stored[axis] = length;
    }
    Shape::standard(port.element, &stored).permuted(axes)
}
