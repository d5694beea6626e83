//! Computes with the real ONNX Runtime.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::{env, fs, mem, ptr, slice};

use ort_sys::{
    GraphOptimizationLevel, ONNXTensorElementDataType, ORT_API_VERSION, OrtAllocatorType, OrtApi,
    OrtApiBase, OrtEnv, OrtLoggingLevel, OrtMemType, OrtSession, OrtStatusPtr, OrtValue,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::MACHINE;
use crate::element::Element;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    pub element: Element,
    pub dims: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// An ONNX file, shared by all the programs that are made from it.
pub struct Model {
    pub bytes: Vec<u8>,
    session: OnceLock<Result<Owned<OrtSession>>>,
}

struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

// SAFETY: only sessions and the environment cross threads, and ONNX Runtime lets them.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(
        release: unsafe extern "system" fn(*mut T),
        create: impl FnOnce(&mut *mut T) -> OrtStatusPtr,
    ) -> Result<Self> {
        let mut object = Owned(null_mut(), release);
        check(create(&mut object.0)).map(|()| object)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the type's own release function, which accepts null.
        unsafe { self.1(self.0) }
    }
}

static API: LazyLock<&OrtApi> = LazyLock::new(|| {
    // SAFETY: the file is ONNX Runtime, which is never closed, and this is its entry point.
    unsafe {
        let library = libloading::Library::new(private_copy()).unwrap();
        let entry = *library
            .get::<unsafe extern "system" fn() -> *const OrtApiBase>("OrtGetApiBase")
            .unwrap();
        mem::forget(library);
        &*((*entry()).GetApi)(ORT_API_VERSION)
    }
});

static ENVIRONMENT: LazyLock<Owned<OrtEnv>> = LazyLock::new(|| {
    let quiet = OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL;
    // SAFETY: the name is a C string, and the environment is made before it is used.
    unsafe {
        let create = |out: &mut _| (API.CreateEnv)(quiet, c"stand-in".as_ptr(), out);
        let environment = Owned::new(API.ReleaseEnv, create).unwrap();
        check((API.DisableTelemetryEvents)(environment.0)).unwrap();
        environment
    }
});

/// The library has one environment, set up by its first user. A copy of the file has its own.
fn private_copy() -> PathBuf {
    let copy = MACHINE.folder().join("private-onnxruntime.so");
    if !copy.exists() {
        let real = env::var_os("STAND_IN_ONNXRUNTIME").expect("STAND_IN_ONNXRUNTIME is not set");
        let draft = tempfile::NamedTempFile::new_in(MACHINE.folder()).unwrap().into_temp_path();
        fs::copy(real, &draft).unwrap();
        // Another process may have been faster.
        let _ = draft.persist_noclobber(&copy);
    }
    copy
}

fn check(status: OrtStatusPtr) -> Result {
    if status.0.is_null() {
        return Ok(());
    }
    let status = Owned(status.0, API.ReleaseStatus);
    // SAFETY: a status holds its message until it is released.
    let text = unsafe { CStr::from_ptr((API.GetErrorMessage)(status.0)) }.to_string_lossy();
    Err(Error::new("instruction.cpp", "compute", text.replace('\n', " ")))
}

impl Model {
    pub fn share(bytes: Vec<u8>) -> Arc<Model> {
        static LIVE: Mutex<Vec<Weak<Model>>> = Mutex::new(Vec::new());
        let mut live = LIVE.lock();
        live.retain(|model| model.strong_count() > 0);
        let known = live.iter().filter_map(Weak::upgrade).find(|model| model.bytes == bytes);
        known.unwrap_or_else(|| {
            let model = Arc::new(Model { bytes, session: OnceLock::new() });
            live.push(Arc::downgrade(&model));
            model
        })
    }

    pub fn run(&self, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Vec<Tensor>> {
        let session = self.session.get_or_init(|| self.open()).as_ref().map_err(Error::clone)?;
        let names = inputs.iter().map(|input| input.0).chain(outputs.iter().copied());
        let names: Vec<_> = names.map(|name| CString::new(name).unwrap_or_default()).collect();
        let names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let values = inputs.iter().map(|input| lend(&input.1)).collect::<Result<Vec<_>>>()?;
        let feeds: Vec<_> = values.iter().map(|value| value.0.cast_const()).collect();
        let mut results = vec![null_mut(); outputs.len()];
        // SAFETY: each array has its stated length, and the inputs outlive the call.
        check(unsafe {
            (API.Run)(
                session.0,
                ptr::null(),
                names.as_ptr(),
                feeds.as_ptr(),
                feeds.len(),
                names[feeds.len()..].as_ptr(),
                results.len(),
                results.as_mut_ptr(),
            )
        })?;
        let results: Vec<_> = results.iter().map(|&value| Owned(value, API.ReleaseValue)).collect();
        results.iter().map(copy_out).collect()
    }

    fn open(&self) -> Result<Owned<OrtSession>> {
        let environment = ENVIRONMENT.0;
        // SAFETY: each call gets live objects, and the model's bytes with their length.
        unsafe {
            let options =
                Owned::new(API.ReleaseSessionOptions, |out| (API.CreateSessionOptions)(out))?;
            check((API.SetIntraOpNumThreads)(options.0, 1))?;
            let level = GraphOptimizationLevel::ORT_ENABLE_BASIC;
            check((API.SetSessionGraphOptimizationLevel)(options.0, level))?;
            let (bytes, length) = (self.bytes.as_ptr().cast(), self.bytes.len());
            Owned::new(API.ReleaseSession, |out| {
                (API.CreateSessionFromArray)(environment, bytes, length, options.0, out)
            })
        }
    }
}

/// The value points into the tensor.
fn lend(tensor: &Tensor) -> Result<Owned<OrtValue>> {
    // SAFETY: both enums number their types as ONNX does, and sizes are laid out like `i64`s.
    unsafe {
        let memory = Owned::new(API.ReleaseMemoryInfo, |out| {
            let allocator = OrtAllocatorType::OrtDeviceAllocator;
            (API.CreateCpuMemoryInfo)(allocator, OrtMemType::OrtMemTypeDefault, out)
        })?;
        let element = tensor.element.onnx_number() as i32;
        Owned::new(API.ReleaseValue, |out| {
            (API.CreateTensorWithDataAsOrtValue)(
                memory.0,
                tensor.bytes.as_ptr().cast_mut().cast(),
                tensor.bytes.len(),
                tensor.dims.as_ptr().cast(),
                tensor.dims.len(),
                mem::transmute::<i32, ONNXTensorElementDataType>(element),
                out,
            )
        })
    }
}

fn copy_out(value: &Owned<OrtValue>) -> Result<Tensor> {
    // SAFETY: the value is live, `dims` has room for its rank, and its data has the size that they
    // give. The element type is read as a number, as the library may know more types than we do.
    unsafe {
        let info = Owned::new(API.ReleaseTensorTypeAndShapeInfo, |out| {
            (API.GetTensorTypeAndShape)(value.0, out)
        })?;
        let (mut number, mut rank, mut data) = (0u32, 0, null_mut());
        check((API.GetTensorElementType)(info.0, (&raw mut number).cast()))?;
        check((API.GetDimensionsCount)(info.0, &mut rank))?;
        let mut dims = vec![0usize; rank];
        check((API.GetDimensions)(info.0, dims.as_mut_ptr().cast(), rank))?;
        check((API.GetTensorMutableData)(value.0, &mut data))?;
        let element = Element::from_onnx(number.into())?;
        let bytes = match dims.iter().product::<usize>() * element.size() {
            0 => Vec::new(),
            length => slice::from_raw_parts(data.cast(), length).to_vec(),
        };
        Ok(Tensor { element, dims, bytes })
    }
}
