//! The names and tensors of one run, and the real run on host twins of those that are on a device.

use std::ffi::CString;

use ort_sys::{OrtRunOptions, OrtSession, OrtValue};
use stand_in_machine::{Buffer, Event};

use crate::tensor::Tensor;
use crate::{REAL, Result, check};

/// The bytes of each input, or of each output, that is on the device.
pub type Contents = Vec<Vec<u8>>;

/// A NaN in every float type.
const GARBAGE: u8 = 0xff;

pub struct Call {
    /// Both have the inputs, then the outputs.
    pub names: Vec<CString>,
    pub tensors: Vec<Option<Tensor>>,
    pub input_count: usize,
}

impl Call {
    pub fn device_tensors(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        let tensors = self.tensors.iter().enumerate();
        tensors.filter_map(|(at, tensor)| tensor.as_ref()?.device.and(Some((at, tensor.as_ref()?))))
    }

    pub fn is_all_on_device(&self) -> bool {
        self.device_tensors().count() == self.tensors.len()
    }

    /// One for each device tensor.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        self.device_tensors().map(|(at, tensor)| Buffer {
            pointer: tensor.address as _,
            bytes: tensor.bytes(),
            is_written: at >= self.input_count,
        })
    }

    /// Those of the largest input.
    pub fn elements(&self) -> usize {
        self.tensors[..self.input_count].iter().flatten().map(Tensor::elements).max().unwrap_or(0)
    }

    /// Equal for calls that differ only in their addresses and values.
    pub fn shapes(&self) -> String {
        let shapes = self.tensors.iter().map(|it| it.as_ref().map(|it| (it.element, &it.dims)));
        format!("{:?}", self.names.iter().zip(shapes).collect::<Vec<_>>())
    }

    pub fn describe(&self, event: Event) -> Event {
        let inputs = self.names.iter().zip(&self.tensors[..self.input_count]);
        let inputs = inputs.filter_map(|(name, tensor)| {
            Some(format!("{}={:?}", name.to_string_lossy(), tensor.as_ref()?.dims))
        });
        let pointers = self.tensors.iter().map(|it| it.as_ref().map_or(0, |it| it.address));
        event.detail(inputs.collect::<Vec<_>>().join(" ")).pointers(pointers)
    }

    /// # Safety
    /// `host` must point to an address for each of [`Call::buffers`].
    pub unsafe fn read_inputs(&self, host: *const *mut u8) -> Contents {
        let read = |(at, buffer): (usize, Buffer)| {
            let mut bytes = vec![0; buffer.bytes];
            // SAFETY: the caller's promise. No reference is formed, as a client may be writing.
            unsafe { (*host.add(at)).copy_to(bytes.as_mut_ptr(), bytes.len()) };
            bytes
        };
        self.buffers().enumerate().filter(|(_, buffer)| !buffer.is_written).map(read).collect()
    }

    /// An output for which `outputs` has nothing of its size gets garbage.
    ///
    /// # Safety
    /// As for [`Call::read_inputs`].
    pub unsafe fn write_outputs(&self, host: *const *mut u8, outputs: &[Vec<u8>]) {
        let written = self.buffers().enumerate().filter(|(_, buffer)| buffer.is_written);
        for (index, (at, Buffer { bytes, .. })) in written.enumerate() {
            // SAFETY: the caller's promise, and the sizes are equal.
            unsafe {
                match outputs.get(index).filter(|output| output.len() == bytes) {
                    Some(output) => (*host.add(at)).copy_from(output.as_ptr(), bytes),
                    None => (*host.add(at)).write_bytes(GARBAGE, bytes),
                }
            }
        }
    }

    /// The real run. It makes an output wherever it finds a null that stands for no device tensor.
    ///
    /// # Safety
    /// The session and the options are live or, for the options, null. `values` has an entry for
    /// each name, and a live value for each tensor in host memory.
    pub unsafe fn compute(
        &self,
        session: *mut OrtSession,
        options: *const OrtRunOptions,
        values: &mut [*mut OrtValue],
        inputs: Contents,
    ) -> Result<Contents> {
        let (mut inputs, mut twins) = (inputs.into_iter(), Vec::new());
        for (at, tensor) in self.device_tensors() {
            let twin =
                tensor.twin(&inputs.next().unwrap_or_else(|| vec![GARBAGE; tensor.bytes()]))?;
            values[at] = twin.value;
            twins.push((at, twin));
        }
        let names: Vec<_> = self.names.iter().map(|name| name.as_ptr()).collect();
        let (feeds, fetches) = values.split_at_mut(self.input_count);
        // SAFETY: the caller's promise, and each array has its stated length.
        check(unsafe {
            (REAL.Run)(
                session,
                options,
                names.as_ptr(),
                feeds.as_ptr().cast(),
                feeds.len(),
                names[feeds.len()..].as_ptr(),
                fetches.len(),
                fetches.as_mut_ptr(),
            )
        })?;
        let outputs = twins.iter().filter(|(at, _)| *at >= self.input_count);
        Ok(outputs.map(|(_, twin)| twin.contents()).collect())
    }
}
