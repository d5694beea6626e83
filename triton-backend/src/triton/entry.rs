//! The functions that Triton calls. Their safety rules are those of `tritonbackend.h`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{ptr, slice};

use pillion::Result;
use pillion::raw::{error, fail};

use super::{Model, Request, Statistics, status_of, sys, warn_of};
use crate::instance::Instance;
use crate::model::Served;

/// A panic must not unwind into Triton.
fn guarded(body: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(error!(ModelError, "the backend panicked")))
}

fn entered(body: impl FnOnce() -> Result<()>) -> sys::Status {
    status_of(guarded(body).as_ref().copied())
}

#[unsafe(no_mangle)]
extern "C" fn TRITONBACKEND_Initialize(_backend: *mut sys::Backend) -> sys::Status {
    entered(|| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes the two numbers.
        unsafe { sys::ApiVersion(&mut major, &mut minor) }?;
        if major != sys::API_MAJOR {
            fail!(Unavailable, "needs backend API {}, got {major}.{minor}", sys::API_MAJOR);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInitialize(model: *mut sys::Model) -> sys::Status {
    entered(|| {
        let state = Box::into_raw(Box::new(Arc::new(Served::open(&Model(model))?)));
        // SAFETY: the model is live.
        unsafe { sys::ModelSetState(model, state.cast()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelFinalize(model: *mut sys::Model) -> sys::Status {
    // SAFETY: the state is the box from `ModelInitialize`, or null if that failed.
    entered(|| unsafe { model_state(model).map(|state| free(state)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceInitialize(
    instance: *mut sys::Instance,
) -> sys::Status {
    // SAFETY: only a model that was initialized gets instances, and it outlives them.
    entered(|| unsafe {
        let mut model = ptr::null_mut();
        sys::ModelInstanceModel(instance, &mut model)?;
        let state = Box::into_raw(Box::new(Instance::new(Arc::clone(&*model_state(model)?))));
        sys::ModelInstanceSetState(instance, state.cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceFinalize(
    instance: *mut sys::Instance,
) -> sys::Status {
    // SAFETY: the state is the box from `ModelInstanceInitialize`, or null if that failed.
    entered(|| unsafe { instance_state(instance).map(|state| free(state)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceExecute(
    instance: *mut sys::Instance,
    requests: *const *mut sys::Request,
    count: u32,
) -> sys::Status {
    warn_of(guarded(|| {
        // SAFETY: there is at least one request, and they are ours, as we return no error. Triton
        // makes one such call at a time for each instance.
        let (requests, state) = unsafe {
            let requests = slice::from_raw_parts(requests, count as usize);
            let requests = requests.iter().map(|&request| Request::own(request)).collect();
            (requests, &mut *instance_state(instance)?)
        };
        state.execute(requests, &Statistics(instance));
        Ok(())
    }));
    ptr::null_mut()
}

/// # Safety
/// `model` must be live.
unsafe fn model_state(model: *mut sys::Model) -> Result<*mut Arc<Served>> {
    let mut state = ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe { sys::ModelState(model, &mut state) }.map(|()| state.cast())
}

/// # Safety
/// `instance` must be live.
unsafe fn instance_state(instance: *mut sys::Instance) -> Result<*mut Instance> {
    let mut state = ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe { sys::ModelInstanceState(instance, &mut state) }.map(|()| state.cast())
}

/// # Safety
/// `state` must be null, or a box that is not used again.
unsafe fn free<T: Send>(state: *mut T) {
    if !state.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(state) });
    }
}
