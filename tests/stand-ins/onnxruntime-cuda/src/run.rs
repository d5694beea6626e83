//! When a run's work is done, and on which thread.
//!
//! A run is one kernel that computes when its stream reaches it. But the real provider finds errors
//! of shape at once, and some models wait for the device. So the first run of some shapes, and each
//! run of such a model, waits for its inputs, computes on the calling thread, and queues its outputs.

use std::ffi::{CStr, c_char};
use std::mem;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use ort_sys::{OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue};
use parking_lot::Mutex;
use stand_in_machine::Event;

use crate::call::{Call, Contents};
use crate::driver::Work;
use crate::scratch::FRESH;
use crate::session::{self, Session};
use crate::tensor::Tensor;
use crate::{MACHINE, REAL, Result, pass, run_options, status};

pub unsafe extern "system" fn run(
    real: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
) -> OrtStatusPtr {
    // SAFETY: the arguments are those of a real `Run`, so each array has its stated length, and
    // holds C strings or values that are live or null.
    let run = || unsafe {
        let name = |names: *const *const c_char, at| CStr::from_ptr(*names.add(at)).to_owned();
        let feeds =
            (0..input_count).map(|at| (name(input_names, at), (*inputs.add(at)).cast_mut()));
        let fetches = (0..output_count).map(|at| (name(output_names, at), *outputs.add(at)));
        let (names, mut values): (_, Vec<_>) = feeds.chain(fetches).unzip();
        let tensors = values.iter().map(|&value| Tensor::of(value)).collect::<Result<_>>()?;
        let call = Arc::new(Call { names, tensors, input_count });
        match session::find(real) {
            Some(session) => session.run(&call, options, &mut values)?,
            None if call.device_tensors().next().is_some() => {
                MACHINE.violation("a CPU session is given a value in device memory")
            }
            None => drop(call.compute(real, options, &mut values, vec![])?),
        }
        for at in (0..output_count).filter(|&at| (*outputs.add(at)).is_null()) {
            *outputs.add(at) = values[input_count + at];
        }
        Ok(())
    };
    status(run())
}

impl Session {
    /// # Safety
    /// As for [`Call::compute`].
    unsafe fn run(
        &self,
        call: &Arc<Call>,
        options: *const OrtRunOptions,
        values: &mut [*mut OrtValue],
    ) -> Result {
        if call.device_tensors().any(|(_, tensor)| tensor.device != Some(self.stream.ordinal)) {
            MACHINE.violation("a CUDA session is given a value on another device");
        }
        pass(call.describe(self.stream.event("run")))?;
        self.stream.enter()?;
        let shapes = call.shapes();
        let runs = self.runs.lock().get(&shapes).copied().unwrap_or(0);
        if runs == 1 {
            self.scratch.lock().reserve_pattern(&self.stream, call.elements())?;
        }
        if runs == 0 || self.hazards.waits || !call.is_all_on_device() {
            // SAFETY: the caller's promise.
            unsafe { self.compute_here(call, options, values) }?;
        } else {
            self.compute_in_stream(call)?;
        }
        self.runs.lock().insert(shapes, runs + 1);
        if run_options::waits(options) { self.stream.wait() } else { Ok(()) }
    }

    /// # Safety
    /// As for [`Call::compute`].
    unsafe fn compute_here(
        &self,
        call: &Arc<Call>,
        options: *const OrtRunOptions,
        values: &mut [*mut OrtValue],
    ) -> Result {
        let inputs = Arc::new(Mutex::new(Contents::new()));
        let (reader, read) = (call.clone(), inputs.clone());
        // SAFETY: a kernel's first buffers are its call's.
        let work = move |host| *read.lock() = unsafe { reader.read_inputs(host) };
        self.launch(c"onnxruntime inputs", call, Box::new(work))?;
        self.stream.wait()?;

        let inputs = mem::take(&mut *inputs.lock());
        // SAFETY: the caller's promise.
        let outputs = unsafe { call.compute(self.real.as_ptr(), options, values, inputs) }?;
        if outputs.is_empty() {
            return Ok(());
        }
        self.last_outputs.iter().for_each(|last| last.lock().clone_from(&outputs));
        self.launch(c"onnxruntime outputs", call, writing(call, outputs))
    }

    fn compute_in_stream(&self, call: &Arc<Call>) -> Result {
        if let Some(last) = &self.last_outputs
            && self.stream.is_capturing()?
        {
            let frozen = last.lock().clone();
            return self.launch(c"onnxruntime", call, writing(call, frozen));
        }
        let (real, last, hazards) = (self.real.clone(), self.last_outputs.clone(), self.hazards);
        let kernels_call = call.clone();
        // SAFETY: a kernel's buffers are its call's and then the arena, and every value is a twin.
        let work = move |host: *const *mut u8| unsafe {
            let call = &kernels_call;
            let outcome = if hazards.has_host_buffer && **host.add(call.tensors.len()) != FRESH {
                Err("a host buffer is stale".to_owned())
            } else {
                let values = &mut vec![null_mut(); call.tensors.len()];
                call.compute(real.as_ptr(), null(), values, call.read_inputs(host)).map_err(text)
            };
            // A kernel has no way to report an index that is out of range.
            let log = |why| MACHINE.log(Event::new("garbage").detail(why));
            let outputs = outcome.map_err(log).unwrap_or_default();
            call.write_outputs(host, &outputs);
            last.iter().for_each(|last| last.lock().clone_from(&outputs));
        };
        self.scratch.lock().upload_host_buffer(&self.stream)?;
        self.launch(c"onnxruntime", call, Box::new(work))
    }

    fn launch(&self, name: &CStr, call: &Call, work: Work) -> Result {
        let mut scratch = self.scratch.lock();
        let own = scratch.buffers(&self.stream, call.elements())?;
        self.stream.launch(name, &call.buffers().chain(own).collect::<Vec<_>>(), work)
    }
}

fn writing(call: &Arc<Call>, outputs: Contents) -> Work {
    let call = call.clone();
    // SAFETY: a kernel's first buffers are its call's.
    Box::new(move |host| unsafe { call.write_outputs(host, &outputs) })
}

fn text(failure: OrtStatusPtr) -> String {
    // SAFETY: the status is ours, and holds a message until it is released.
    unsafe {
        let text = CStr::from_ptr((REAL.GetErrorMessage)(failure.0)).to_string_lossy().into_owned();
        (REAL.ReleaseStatus)(failure.0);
        text
    }
}
