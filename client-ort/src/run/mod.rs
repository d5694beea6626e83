//! `Run` and `RunAsync`.

mod call;
mod repeats;

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::thread;

use ort_sys::{OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue, RunAsyncCallbackFn};

pub use self::call::{Call, Place, UNFIT};
pub use self::repeats::Repeats;
use crate::real::{self, items};
use crate::session::{Route, SHARED, Session};
use crate::status::{Result, Status, catching};
use crate::value::{Memory, Tensor};

/// What both are given after the session.
struct Arguments {
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
}

// SAFETY: the caller of `RunAsync` keeps all of it for the thread that runs, until the callback.
unsafe impl Send for Arguments {}

pub unsafe extern "system" fn blocking(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
) -> OrtStatusPtr {
    let given = Arguments {
        options,
        input_names,
        inputs,
        input_count,
        output_names,
        output_count,
        outputs,
    };
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        match SHARED.get(session.addr()) {
            Some(shared) => given.run(&shared, shared.route(options, input_count)?),
            None => given.run_in_process(session),
        }
    })
}

pub unsafe extern "system" fn in_background(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
    callback: RunAsyncCallbackFn,
    user_data: *mut c_void,
) -> OrtStatusPtr {
    let Some(shared) = SHARED.get(session.addr()) else {
        // SAFETY: the entry's contract.
        return unsafe {
            entry!(RunAsync)(
                session,
                options,
                input_names,
                inputs,
                input_count,
                output_names,
                output_count,
                outputs,
                callback,
                user_data,
            )
        };
    };
    let given = Arguments {
        options,
        input_names,
        inputs,
        input_count,
        output_names,
        output_count,
        outputs,
    };
    let user_data = user_data.expose_provenance();
    catching(|| {
        let callback = callback.ok_or_else(|| Status::invalid("RunAsync needs a callback"))?;
        let route = shared.route(options, input_count);
        // SAFETY: the entry's contract. The callback owns the status.
        let run = move || unsafe {
            let status = catching(|| given.run(&shared, route?));
            // The callback may let the program exit, and then a release would come too late.
            drop(shared);
            let count = if status.0.is_null() { output_count } else { 0 };
            callback(
                std::ptr::with_exposed_provenance_mut(user_data),
                given.outputs,
                count,
                status,
            );
        };
        thread::Builder::new()
            .name("pillion-run".into())
            .spawn(run)
            .map(drop)
            .map_err(Status::failed)
    })
}

impl Arguments {
    unsafe fn run(&self, session: &Session, route: Route) -> Result {
        // SAFETY: the contract of `Run`, under which each place for an output is null or a value.
        unsafe {
            let (model, call) = match route {
                Route::InProcess(reason) => return self.run_in_process(session.copy(&reason)?),
                Route::Daemon(model) => (model, self.call()?),
            };
            let Some(call) = call else { return self.run_in_process(session.copy(UNFIT)?) };
            if let Some(reason) = call.obstacle(session) {
                return self.run_in_process(session.copy(&reason)?);
            }
            for (at, made) in call.run(session, &model)?.into_iter().enumerate() {
                if let Some(value) = made {
                    self.outputs.add(at).write(value.into_raw());
                }
            }
        }
        Ok(())
    }

    /// `None` if a shared model cannot take one of the values.
    unsafe fn call(&self) -> Result<Option<Call<'_>>> {
        let mut call = Call::default();
        // SAFETY: the contract of `Run`.
        unsafe {
            let names = |first, count| {
                items::<*const c_char>(first, count).iter().map(|&it| -> Cow<_> { real::text(it) })
            };
            let inputs = items(self.inputs, self.input_count);
            for (name, &value) in names(self.input_names, self.input_count).zip(inputs) {
                let Some(tensor) = Tensor::of(value)? else { return Ok(None) };
                call.inputs.push((name, tensor));
            }
            let outputs = items(self.outputs, self.output_count);
            for (name, &value) in names(self.output_names, self.output_count).zip(outputs) {
                let place = match value.is_null() {
                    true => Some(Place::New(Memory::Host)),
                    false => Tensor::of(value)?.map(Place::Given),
                };
                let Some(place) = place else { return Ok(None) };
                call.outputs.push((name, place));
            }
        }
        Ok(Some(call))
    }

    unsafe fn run_in_process(&self, session: *mut OrtSession) -> Result {
        // SAFETY: the contract of `Run`.
        unsafe {
            ort!(Run(
                session,
                self.options,
                self.input_names,
                self.inputs,
                self.input_count,
                self.output_names,
                self.output_count,
                self.outputs
            ))
        }
    }
}
