//! The questions about a session that its skeleton would get wrong.

use std::ffi::{c_char, c_void};
use std::ptr;

use ort_sys::{OrtAllocator, OrtMemoryInfo, OrtSession, OrtStatusPtr, OrtTypeInfo};

use super::{SHARED, skeleton};
use crate::real;
use crate::status::{Result, Status, catching, check};

pub unsafe extern "system" fn input_count(
    session: *const OrtSession,
    out: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionGetInputCount(session, out))?;
        *out = SHARED.get(session.addr()).map_or(*out, |shared| shared.inputs);
        Ok(())
    })
}

pub unsafe extern "system" fn input_name(
    session: *const OrtSession,
    index: usize,
    allocator: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe { entry!(SessionGetInputName)(session, hiding_weights(session, index), allocator, out) }
}

pub unsafe extern "system" fn input_type(
    session: *const OrtSession,
    index: usize,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe { entry!(SessionGetInputTypeInfo)(session, hiding_weights(session, index), out) }
}

/// A weight's index becomes one that is out of range.
fn hiding_weights(session: *const OrtSession, index: usize) -> usize {
    let is_weight = SHARED.get(session.addr()).is_some_and(|shared| index >= shared.inputs);
    if is_weight { usize::MAX } else { index }
}

/// For an entry that gives a pointer for each input.
pub unsafe extern "system" fn for_each_input<const SLOT: usize>(
    session: *const OrtSession,
    out: *mut *const c_void,
    count: usize,
) -> OrtStatusPtr {
    type Entry =
        unsafe extern "system" fn(*const OrtSession, *mut *const c_void, usize) -> OrtStatusPtr;
    // SAFETY: the entry's contract. The program has called it, so its ONNX Runtime has that slot.
    catching(|| unsafe {
        let entry = *real::table().cast::<Entry>().add(SLOT);
        let Some(shared) = SHARED.get(session.addr()) else {
            return check(entry(session, out, count));
        };
        if count != shared.inputs {
            return Err(Status::invalid(format!("expected {} inputs, got {count}", shared.inputs)));
        }
        let mut all = vec![ptr::null(); get!(SessionGetInputCount(session))?];
        check(entry(session, all.as_mut_ptr(), all.len()))?;
        (0..count).for_each(|at| out.add(at).write(all[at]));
        Ok(())
    })
}

pub unsafe extern "system" fn overridable_count(
    session: *const OrtSession,
    out: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe { ort!(SessionGetOverridableInitializerCount(with_weights(session)?, out)) })
}

pub unsafe extern "system" fn overridable_name(
    session: *const OrtSession,
    index: usize,
    allocator: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionGetOverridableInitializerName(with_weights(session)?, index, allocator, out))
    })
}

pub unsafe extern "system" fn overridable_type(
    session: *const OrtSession,
    index: usize,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionGetOverridableInitializerTypeInfo(with_weights(session)?, index, out))
    })
}

fn with_weights(session: *const OrtSession) -> Result<*const OrtSession> {
    match SHARED.get(session.addr()).filter(|shared| shared.lacks_overridable_weights) {
        Some(shared) => Ok(shared.copy("the program asks which weights it can override")?),
        None => Ok(session),
    }
}

/// The skeleton is on the CPU, so that only a program which allocates on a GPU pays for a context.
pub unsafe extern "system" fn create_allocator(
    session: *const OrtSession,
    memory: *const OrtMemoryInfo,
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. The model's bytes are copied.
    catching(|| unsafe {
        let outcome = ort!(CreateAllocator(session, memory, out));
        let Some(shared) = SHARED.get(session.addr()).filter(|_| outcome.is_err()) else {
            return outcome;
        };
        let mut on_providers = shared.on_providers.lock();
        let session = match on_providers.take() {
            Some(session) => session,
            None => {
                let (env, options) = (shared.env.as_ptr(), shared.options.as_ptr());
                let model = skeleton::empty_model();
                let (bytes, size) = (model.as_ptr().cast(), model.len());
                create!(CreateSessionFromArray(env, bytes, size, options), ReleaseSession)?
            }
        };
        ort!(CreateAllocator(on_providers.insert(session).as_ptr(), memory, out))
    })
}
