//! `OrtIoBinding`.
//!
//! The program's handle is a real binding of the skeleton, which holds the outputs and answers for
//! them. The inputs are kept here, since ONNX Runtime would copy them to the skeleton's device.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use ort_sys::{OrtIoBinding, OrtMemoryInfo, OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue};
use pillion::{DType, raw};
use pillion_memory::sync::Mutex;

use crate::real::{self, Owned};
use crate::registry::Registry;
use crate::run::{Call, Place, UNFIT};
use crate::session::{Route, SHARED, Session};
use crate::status::{Result, Status, catching};
use crate::value::{self, Memory, Tensor, Value};

static BINDINGS: Registry<Arc<Mutex<Binding>>> = Registry::new();

struct Binding {
    inputs: Vec<(CString, Value)>,
    /// In the handle's order, each with where it is to lie if it has no value yet.
    outputs: Vec<(CString, Memory)>,
    /// A binding of the copy in process, which has everything from then on.
    in_process: Option<Owned<OrtIoBinding>>,
    handle: Owned<OrtIoBinding>,
    /// It is last, since bindings must go before their sessions.
    session: Arc<Session>,
}

/// The binding that answers for the program's handle now.
pub fn current(handle: usize) -> usize {
    let moved = BINDINGS.get(handle).and_then(|binding| binding.lock().moved());
    moved.map_or(handle, |binding| binding.expose_provenance())
}

/// Gives a binding in process in place of one of ours, and any other address as it is.
pub fn leave_daemon(address: usize, reason: &str) -> Result<usize> {
    let Some(binding) = BINDINGS.get(address) else { return Ok(address) };
    let moved = binding.lock().leave_daemon(reason)?;
    Ok(moved.expose_provenance())
}

/// Gives `shared` a binding that the daemon runs, and `own` any other.
fn dispatch(
    handle: *const OrtIoBinding,
    shared: impl FnOnce(&mut Binding) -> Result,
    own: impl FnOnce(*mut OrtIoBinding) -> Result,
) -> OrtStatusPtr {
    catching(|| {
        let Some(binding) = BINDINGS.get(handle.addr()) else { return own(handle.cast_mut()) };
        let mut binding = binding.lock();
        match binding.moved() {
            Some(moved) => own(moved),
            None => shared(&mut binding),
        }
    })
}

pub unsafe extern "system" fn create(
    session: *mut OrtSession,
    out: *mut *mut OrtIoBinding,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. The program releases the handle through `release`.
    catching(|| unsafe {
        ort!(CreateIoBinding(session, out))?;
        if let Some(session) = SHARED.get(session.addr()) {
            let (inputs, outputs) = (Vec::new(), Vec::new());
            let handle = Owned::new(*out, entry!(ReleaseIoBinding));
            let binding = Binding { inputs, outputs, in_process: None, handle, session };
            BINDINGS.insert((*out).addr(), Arc::new(Mutex::new(binding)));
        }
        Ok(())
    })
}

pub unsafe extern "system" fn release(handle: *mut OrtIoBinding) {
    if BINDINGS.remove(handle.addr()).is_none() {
        // SAFETY: the entry's contract.
        unsafe { entry!(ReleaseIoBinding)(handle) }
    }
}

pub unsafe extern "system" fn bind_input(
    handle: *mut OrtIoBinding,
    name: *const c_char,
    value: *const OrtValue,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        let shared = |binding: &mut Binding| {
            // A provider for a GPU uploads it now, so its program may use the memory again.
            let uploads = binding.session.gpu.provider.is_some();
            let kept = match Tensor::of(value)? {
                Some(it) if uploads && !it.is_on_gpu && it.dtype != DType::Bytes => {
                    value::copied(it.dtype, &it.shape, it.bytes())?
                }
                _ => binding.retain(value)?,
            };
            put(&mut binding.inputs, CStr::from_ptr(name), kept);
            Ok(())
        };
        dispatch(handle, shared, |own| ort!(BindInput(own, name, value)))
    }
}

pub unsafe extern "system" fn bind_output(
    handle: *mut OrtIoBinding,
    name: *const c_char,
    value: *const OrtValue,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        let bind = |binding| ort!(BindOutput(binding, name, value));
        let shared = |binding: &mut Binding| {
            bind(handle).map(|()| put(&mut binding.outputs, CStr::from_ptr(name), Memory::Host))
        };
        dispatch(handle, shared, bind)
    }
}

pub unsafe extern "system" fn bind_output_to_device(
    handle: *mut OrtIoBinding,
    name: *const c_char,
    info: *const OrtMemoryInfo,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        let bind = |binding| ort!(BindOutputToDevice(binding, name, info));
        let shared = |binding: &mut Binding| match Memory::of(info)? {
            Some(memory) => {
                bind(handle).map(|()| put(&mut binding.outputs, CStr::from_ptr(name), memory))
            }
            None => bind(binding.leave_daemon(UNFIT)?),
        };
        dispatch(handle, shared, bind)
    }
}

pub unsafe extern "system" fn clear_inputs(handle: *mut OrtIoBinding) {
    BINDINGS.get(handle.addr()).inspect(|binding| binding.lock().inputs.clear());
    // SAFETY: the entry's contract.
    unsafe { entry!(ClearBoundInputs)(ptr::with_exposed_provenance_mut(current(handle.addr()))) }
}

pub unsafe extern "system" fn clear_outputs(handle: *mut OrtIoBinding) {
    BINDINGS.get(handle.addr()).inspect(|binding| binding.lock().outputs.clear());
    // SAFETY: the entry's contract.
    unsafe { entry!(ClearBoundOutputs)(ptr::with_exposed_provenance_mut(current(handle.addr()))) }
}

pub unsafe extern "system" fn synchronize_inputs(handle: *mut OrtIoBinding) -> OrtStatusPtr {
    let shared = |binding: &mut Binding| {
        for (_, value) in &binding.inputs {
            // SAFETY: the binding keeps the value.
            if let Some(tensor) = unsafe { Tensor::of(value.as_ptr()) }?
                && let Some(device) = tensor.device()?
            {
                raw::synchronize(&device)?;
            }
        }
        Ok(())
    };
    // SAFETY: the entry's contract.
    dispatch(handle, shared, |own| unsafe { ort!(SynchronizeBoundInputs(own)) })
}

pub unsafe extern "system" fn run(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    handle: *const OrtIoBinding,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        let (shared, binding) = match (SHARED.get(session.addr()), BINDINGS.get(handle.addr())) {
            (None, None) => return ort!(RunWithBinding(session, options, handle)),
            // ONNX Runtime runs a binding of any session. Only it can read this one's inputs.
            (Some(shared), None) => {
                let copy = shared.copy("it was given the binding of a session in process")?;
                return ort!(RunWithBinding(copy, options, handle));
            }
            (shared, Some(binding)) => (shared, binding),
        };
        let mut binding = binding.lock();
        let reason = match &shared {
            None => "its binding was given to a session in process".into(),
            Some(_) if binding.moved().is_some() => "its binding has left the daemon".into(),
            Some(shared) => match binding.run(shared, options)? {
                Some(reason) => reason,
                None => return Ok(()),
            },
        };
        let session = shared.as_ref().map_or(Ok(session), |shared| shared.copy(&reason))?;
        ort!(RunWithBinding(session, options, binding.leave_daemon(&reason)?))
    })
}

impl Binding {
    fn moved(&self) -> Option<*mut OrtIoBinding> {
        self.in_process.as_ref().map(Owned::as_ptr)
    }

    /// Gives the reason, if it must run in process instead.
    fn run(&self, session: &Session, options: *const OrtRunOptions) -> Result<Option<String>> {
        let model = match session.route(options, self.inputs.len())? {
            Route::Daemon(model) => model,
            Route::InProcess(reason) => return Ok(Some(reason)),
        };
        let (mut call, bound) = (Call::default(), outputs_of(&self.handle)?);
        // SAFETY: `self` and `bound` keep the values, and the names are C strings.
        unsafe {
            for (name, value) in &self.inputs {
                let Some(tensor) = Tensor::of(value.as_ptr())? else {
                    return Ok(Some(UNFIT.into()));
                };
                call.inputs.push((name.to_string_lossy(), tensor));
            }
            for ((name, memory), value) in self.outputs.iter().zip(&bound) {
                let place = match (Tensor::of(value.as_ptr())?, *memory) {
                    (Some(tensor), _) => Place::Given(tensor),
                    _ if get!(HasValue(value.as_ptr()))? != 0 => return Ok(Some(UNFIT.into())),
                    (None, memory) => Place::New(memory),
                };
                call.outputs.push((name.to_string_lossy(), place));
            }
            if let Some(reason) = call.obstacle(session) {
                return Ok(Some(reason));
            }
            // As in ONNX Runtime, the next run writes into these unless they are bound again.
            for ((name, _), made) in self.outputs.iter().zip(call.run(session, &model)?) {
                if let Some(value) = made {
                    ort!(BindOutput(self.handle.as_ptr(), name.as_ptr(), value.as_ptr()))?;
                }
            }
        }
        Ok(None)
    }

    fn leave_daemon(&mut self, reason: &str) -> Result<*mut OrtIoBinding> {
        if let Some(binding) = self.moved() {
            return Ok(binding);
        }
        let session = self.session.copy(reason)?;
        // SAFETY: each object is live, and the names are C strings.
        unsafe {
            let owned = create!(CreateIoBinding(session), ReleaseIoBinding)?;
            let binding = owned.as_ptr();
            for (name, value) in &self.inputs {
                ort!(BindInput(binding, name.as_ptr(), value.as_ptr()))?;
            }
            for ((name, memory), value) in self.outputs.iter().zip(outputs_of(&self.handle)?) {
                if get!(HasValue(value.as_ptr()))? != 0 {
                    ort!(BindOutput(binding, name.as_ptr(), value.as_ptr()))?;
                } else {
                    ort!(BindOutputToDevice(binding, name.as_ptr(), memory.describe()?.as_ptr()))?;
                }
            }
            self.inputs.clear();
            entry!(ClearBoundOutputs)(self.handle.as_ptr());
            self.in_process = Some(owned);
            Ok(binding)
        }
    }

    /// A reference of our own, as the program may release its. Only a binding can make one.
    unsafe fn retain(&self, value: *const OrtValue) -> Result<Value> {
        // SAFETY: the value is live.
        let scratch = unsafe {
            let scratch =
                create!(CreateIoBinding(self.session.skeleton.as_ptr()), ReleaseIoBinding)?;
            ort!(BindOutput(scratch.as_ptr(), c"value".as_ptr(), value)).map(|()| scratch)?
        };
        outputs_of(&scratch)?.pop().ok_or_else(|| Status::failed("a binding lost its value"))
    }
}

fn outputs_of(binding: &Owned<OrtIoBinding>) -> Result<Vec<Value>> {
    let (mut values, mut count) = (null_mut(), 0);
    // SAFETY: the binding is live. The list and its values are ours.
    unsafe {
        let allocator = get!(GetAllocatorWithDefaultOptions())?;
        ort!(GetBoundOutputValues(binding.as_ptr(), allocator, &mut values, &mut count))?;
        let listed = real::items(values, count).iter();
        let owned = listed.map(|&value| Owned::new(value, entry!(ReleaseValue))).collect();
        ort!(AllocatorFree(allocator, values.cast())).map(|()| owned)
    }
}

/// A name that is bound again keeps its place.
fn put<T>(bound: &mut Vec<(CString, T)>, name: &CStr, new: T) {
    match bound.iter_mut().find(|(known, _)| **known == *name) {
        Some((_, old)) => *old = new,
        None => bound.push((name.into(), new)),
    }
}
