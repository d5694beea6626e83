//! The one kernel that stands for all of a program's: it reads the inputs and writes the outputs.

use std::slice;
use std::sync::Arc;

use stand_in_machine::Event;

use crate::MACHINE;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::program::{Plan, Target};
use crate::runtime::{Model, Tensor};
use crate::signature::Origin;

/// A NaN in every float type.
const GARBAGE: u8 = 0xff;

pub struct Kernel {
    pub plan: Arc<Plan>,
    pub model: Arc<Model>,
    /// The size of each buffer. The inputs come first, and all the others are written.
    pub sizes: Vec<usize>,
    /// For each output, the buffer that it is written to.
    pub destinations: Vec<Option<usize>>,
}

impl Kernel {
    /// A GPU checks no index, and has no way to report one that is out of range.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    pub unsafe fn run_unchecked(&self, host: *const *mut u8) {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.run(host) } {
            let _ = MACHINE.pass(Event::new("garbage").detail(error.text));
        }
    }

    /// # Safety
    /// `host` must point to an address for each of `sizes`, with that many bytes behind it.
    pub unsafe fn run(&self, host: *const *mut u8) -> Result {
        // SAFETY: the caller's promise.
        let host = unsafe { slice::from_raw_parts(host, self.sizes.len()) };
        let input_count = self.plan.signature.inputs.len();
        let read = |index: usize| {
            let mut bytes = vec![0; self.sizes[index]];
            // SAFETY: the caller's promise. No reference is formed, as a client may be writing.
            unsafe { host[index].copy_to(bytes.as_mut_ptr(), bytes.len()) };
            bytes
        };
        let outputs = self.compute((0..input_count).map(read).collect());

        let mut written: Vec<_> =
            self.sizes[input_count..].iter().map(|&size| vec![GARBAGE; size]).collect();
        for (index, output) in outputs.iter().flatten().enumerate() {
            if let Some(buffer) = self.destinations[index] {
                let placement = &self.plan.layout.results[index];
                let buffer = &mut written[buffer - input_count][placement.offset..];
                placement.shape.scatter(&output.bytes, buffer);
            }
        }
        for (address, bytes) in host[input_count..].iter().zip(written) {
            // SAFETY: the caller's promise.
            unsafe { address.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        outputs.map(drop)
    }

    fn compute(&self, inputs: Vec<Vec<u8>>) -> Result<Vec<Tensor>> {
        let signature = &self.plan.signature;
        let mut feeds = Vec::new();
        for (input, bytes) in signature.inputs.iter().zip(&inputs) {
            let mut bytes = bytes.clone();
            self.lose_precision(input.element, &mut bytes);
            feeds.push(input.holding(bytes));
        }
        let mut names: Vec<_> = signature.outputs.iter().map(|it| it.port.name.as_str()).collect();
        names.sort();
        names.dedup();
        let results = self.model.run(&feeds, &names)?;

        let mut outputs = Vec::new();
        for output in &signature.outputs {
            let name = output.port.name.as_str();
            let mut tensor = results[names.binary_search(&name).unwrap()].clone();
            if tensor.dims != output.port.dims {
                let text = format!("the shape of {name} depends on the values of the inputs");
                return Err(Error::new("program.cpp", "generic_eval", text));
            }
            match output.origin {
                Origin::Input(index) => tensor.bytes.clone_from(&inputs[index]),
                _ => {
                    if let Some(error) = self.plan.error {
                        tensor.element.add_to_floats(error, &mut tensor.bytes);
                    }
                    self.lose_precision(tensor.element, &mut tensor.bytes);
                }
            }
            outputs.push(tensor);
        }
        Ok(outputs)
    }

    fn lose_precision(&self, element: Element, bytes: &mut [u8]) {
        element.quantize(self.plan.precision, bytes);
        if self.plan.target == Some(Target::Gpu) {
            element.round_through_fp32(bytes);
        }
    }
}
