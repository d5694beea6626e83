//! A run of a CUDA session: the real run, inside a kernel, on host twins of the device values.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use ort_sys::{OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue};
use stand_in_machine::{Buffer, Event};

use crate::driver::Stream;
use crate::tensor::Tensor;
use crate::{MACHINE, REAL, Result, check, failure, pass, session, status};

pub unsafe extern "system" fn run(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of a real `Run`, so each array has its stated length and
    // holds live values. The values given to `run_real` are these, or twins of them.
    unsafe {
        let mut values: Vec<_> = (0..input_count).map(|at| (*inputs.add(at)).cast_mut()).collect();
        values.extend((0..output_count).map(|at| *outputs.add(at)));
        let names = (0..input_count).map(|at| CStr::from_ptr(*input_names.add(at))).collect();
        let run_real = |values: &mut [*mut OrtValue]| {
            let (feeds, fetches) = values.split_at_mut(input_count);
            check((REAL.Run)(
                session,
                options,
                input_names,
                feeds.as_ptr().cast(),
                input_count,
                output_names,
                output_count,
                fetches.as_mut_ptr(),
            ))?;
            for (at, &fetch) in fetches.iter().enumerate() {
                if (*outputs.add(at)).is_null() {
                    *outputs.add(at) = fetch;
                }
            }
            Ok(())
        };
        let call = Call::new(names, values);
        status(call.and_then(|call| match session::stream(session) {
            Some(stream) => call.on_device(&stream, run_real),
            None => call.on_cpu(run_real),
        }))
    }
}

struct Call<'a> {
    input_names: Vec<&'a CStr>,
    /// The inputs, then the outputs.
    values: Vec<*mut OrtValue>,
    tensors: Vec<Option<Tensor>>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// Each value must be null, or outlive the call.
    unsafe fn new(input_names: Vec<&'a CStr>, values: Vec<*mut OrtValue>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let tensors = values.iter().map(|&value| unsafe { Tensor::of(value) });
        Ok(Call { input_names, tensors: tensors.collect::<Result<_>>()?, values })
    }

    fn on_cpu(mut self, run_real: impl Fn(&mut [*mut OrtValue]) -> Result) -> Result {
        if self.device_tensors().next().is_some() {
            MACHINE.violation("a CPU session is given a value in device memory");
        }
        run_real(&mut self.values)
    }

    fn on_device(
        self,
        stream: &Stream,
        run_real: impl Fn(&mut [*mut OrtValue]) -> Result,
    ) -> Result {
        let mut buffers = Vec::new();
        for (at, tensor) in self.device_tensors() {
            if tensor.device != Some(stream.ordinal) {
                MACHINE.violation("a CUDA session is given a value on another device");
            }
            let is_written = at >= self.input_names.len();
            buffers.push(Buffer { pointer: tensor.data, bytes: tensor.bytes(), is_written });
        }
        buffers.retain(|buffer| buffer.bytes > 0);
        pass(self.event().device(stream.device_index))?;

        let mut outcome = None;
        // SAFETY: the driver gives an address for each buffer, and sessions run on any thread.
        unsafe {
            let mut work = |host| outcome = Some(self.with_twins(host, &run_real));
            stream.compute(&buffers, &mut work)?;
        }
        outcome.unwrap_or_else(|| Err(failure("CUDA failure: the kernel was discarded")))
    }

    /// # Safety
    /// `host` must point to an address for each device tensor that is not empty.
    unsafe fn with_twins(
        &self,
        mut host: *const *mut u8,
        run_real: impl Fn(&mut [*mut OrtValue]) -> Result,
    ) -> Result {
        let (mut values, mut twins) = (self.values.clone(), Vec::new());
        for (at, tensor) in self.device_tensors() {
            // SAFETY: the caller's promise.
            let twin = unsafe {
                let mut address = null_mut();
                if tensor.bytes() > 0 {
                    (address, host) = (*host, host.add(1));
                }
                let is_input = at < self.input_names.len();
                if is_input { tensor.copy_from(address) } else { tensor.view_at(address) }
            }?;
            values[at] = twin.0;
            twins.push(twin);
        }
        run_real(&mut values)
    }

    fn device_tensors(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        let tensors = self.tensors.iter().enumerate();
        tensors.filter_map(|(at, tensor)| tensor.as_ref()?.device.and(Some((at, tensor.as_ref()?))))
    }

    fn event(&self) -> Event {
        let inputs = self.input_names.iter().zip(&self.tensors).filter_map(|(name, tensor)| {
            Some(format!("{}={:?}", name.to_string_lossy(), tensor.as_ref()?.dims))
        });
        let address = |tensor: &Option<Tensor>| tensor.as_ref().map_or(0, |it| it.data.addr());
        let pointers = self.tensors.iter().map(address);
        Event::new("run").detail(inputs.collect::<Vec<_>>().join(" ")).pointers(pointers)
    }
}
