//! Checks of a request's memory, and of its inputs' values for the few that need them.

use std::sync::OnceLock;

use pillion_memory::Span;
use pillion_protocol::{DType, Error, Result, error, fail};
use pillion_tensor::signature::{IndexedAxis, Port, Signature};
use pillion_tensor::{Tensor, memory_error, values};

pub(super) struct Checked {
    /// All inputs, with copies in place of the checked ones that lie on a GPU. Empty if none does.
    pub fetched: Vec<Tensor>,
    /// Why the model's own engine would round some of them.
    pub too_large: Option<String>,
}

impl Checked {
    pub fn unless_on_a_gpu(signature: &Signature, inputs: &[Tensor]) -> Result<OnceLock<Self>> {
        if signature.inputs.iter().zip(inputs).any(needs_fetching) {
            return Ok(OnceLock::new());
        }
        Ok(Self { too_large: check(signature, inputs)?, fetched: Vec::new() }.into())
    }
}

pub(super) fn needs_fetching((port, input): (&Port, &Tensor)) -> bool {
    port.is_checked() && input.data.gpu().is_some()
}

pub(super) fn check(signature: &Signature, inputs: &[Tensor]) -> Result<Option<String>> {
    let mut too_large = None;
    for (port, input) in signature.inputs.iter().zip(inputs) {
        check_indices(port, input, inputs)?;
        let Some(limit) = port.exact_up_to else { continue };
        let largest = values::largest_integer(input.layout.dtype, &input.data.to_vec());
        if largest > limit {
            too_large = Some(format!(
                "input {:?} reaches {largest}, and on a GPU this model is exact up to {limit}",
                port.name
            ));
        }
    }
    Ok(too_large)
}

fn check_indices(port: &Port, input: &Tensor, inputs: &[Tensor]) -> Result<()> {
    let length = |indexed: &IndexedAxis| match *indexed {
        IndexedAxis::Fixed(length) => length as i64,
        IndexedAxis::OfInput { input, axis } => inputs[input].layout.shape[axis] as i64,
    };
    let Some(length) = port.indexes.iter().map(length).min() else { return Ok(()) };
    let is_outside = |value: &i64| !(-length..length).contains(value);
    let (mut buffer, mut outside) = ([0; 512], None);
    for start in (0..input.data.len()).step_by(buffer.len()) {
        let len = buffer.len().min(input.data.len() - start);
        let bytes = &mut buffer[..len];
        input.data.read(start, bytes).map_err(memory_error)?;
        outside = outside.or(match input.layout.dtype {
            DType::Int32 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&raw| i32::from_le_bytes(raw).into())
                .find(is_outside),
            _ => bytes.as_chunks().0.iter().map(|&raw| i64::from_le_bytes(raw)).find(is_outside),
        });
    }
    if let Some(value) = outside {
        fail!(
            InvalidRequest,
            "input {:?}: expected indices from {} to {}, got {value}",
            port.name,
            -length,
            length - 1
        );
    }
    Ok(())
}

pub(crate) fn shrunk() -> Error {
    error!(
        InvalidRequest,
        "a region shrank after it was registered, or /dev/shm is full; register it again"
    )
}

pub(super) fn check_alignment(span: &Span, dtype: DType) -> Result<()> {
    let size = dtype.size().unwrap_or(1);
    let excess = span.as_ptr().addr() % size;
    if excess != 0 {
        fail!(
            InvalidRequest,
            "{dtype} must be aligned to {size} bytes, but its offset in the memory is {excess} past \
             a multiple of {size}"
        );
    }
    Ok(())
}
