//! Checks of the values in a request's inputs, for the few that need them.

use std::sync::OnceLock;

use pillion_protocol::{DType, Result, fail};
use pillion_tensor::signature::{IndexedAxis, Port, Signature};
use pillion_tensor::{Copier, Tensor, memory_error, values};

use super::Request;

pub(super) struct Checked {
    /// All inputs, with copies in place of the checked ones that lie on a GPU. Empty if none does.
    fetched: Vec<Tensor>,
    /// Why the model's own engine would round some of them.
    too_large: Option<String>,
}

impl Checked {
    pub fn unless_on_a_gpu(signature: &Signature, inputs: &[Tensor]) -> Result<OnceLock<Self>> {
        if signature.inputs.iter().zip(inputs).any(needs_fetching) {
            return Ok(OnceLock::new());
        }
        Ok(Self { too_large: check(signature, inputs)?, fetched: Vec::new() }.into())
    }
}

impl Request {
    /// An input as an engine must see it.
    pub fn input(&self, index: usize) -> &Tensor {
        let fetched = self.checked.get().and_then(|checked| checked.fetched.get(index));
        fetched.unwrap_or(&self.inputs[index])
    }

    pub fn too_large(&self) -> Option<&str> {
        self.checked.get()?.too_large.as_deref()
    }

    pub fn is_checked(&self) -> bool {
        self.checked.get().is_some()
    }

    /// Starts the copies that [`Request::check_fetched`] needs, once `copier` has finished them.
    pub fn fetch(&self, copier: &mut Copier) -> Result<Vec<Tensor>> {
        let fetch = |(port, input): (&Port, &Tensor)| {
            if !needs_fetching((port, input)) {
                return Ok(input.clone());
            }
            let copy = Tensor::zeros(input.layout.clone())?;
            let copied = copier.copy(&copy, input)?;
            self.state.lock().stats.bytes_copied += copied as u64;
            Ok(copy)
        };
        self.signature.inputs.iter().zip(&self.inputs).map(fetch).collect()
    }

    pub fn check_fetched(&self, fetched: Vec<Tensor>) -> Result<()> {
        let too_large = check(&self.signature, &fetched)?;
        // Another piece of a split request may have been first.
        let _ = self.checked.set(Checked { fetched, too_large });
        Ok(())
    }
}

fn needs_fetching((port, input): (&Port, &Tensor)) -> bool {
    port.is_checked() && input.data.gpu().is_some()
}

fn check(signature: &Signature, inputs: &[Tensor]) -> Result<Option<String>> {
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
