//! Tensors as ONNX Runtime's C API holds them. The `ort` crate's own would need a Rust reference
//! to a client's memory, and its strings must be UTF-8.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use foldhash::HashMap;
use ort::AsPointer;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::sys::{ONNXTensorElementDataType as ElementType, OrtValue};
use pillion_memory::device::Gpu;
use pillion_memory::{Backing, Span};
use pillion_protocol::{DType, Result, error, fail, strings};
use pillion_tensor::{Few, Layout, Tensor};
use smallvec::SmallVec;

use crate::session::Session;
use crate::status::{call, ort_error};

const KEPT_VALUES: usize = 256;

/// The values that runs have been bound to. Each is only an address and a layout, so it keeps no
/// memory alive, and serves whichever tensor lies there next.
pub struct ValueCache {
    host: MemoryInfo<'static>,
    device: Option<MemoryInfo<'static>>,
    /// By address, whether that is on the GPU, and layout.
    known: HashMap<(usize, bool, Layout), Value>,
    /// Copies of byte strings, which serve one run.
    strings: Vec<Value>,
}

pub struct Value(*mut OrtValue);

// SAFETY: a value has no tie to a thread.
unsafe impl Send for Value {}
// SAFETY: once shared in an `Output`, it is only dropped.
unsafe impl Sync for Value {}

/// A value that a run has made, with all else that it may point into.
struct Output {
    _value: Value,
    _inputs: Few<Span>,
    _session: Arc<Session>,
}

impl Backing for Output {}

impl ValueCache {
    pub fn new(gpu: Option<Gpu>) -> Result<Self> {
        let memory = |device, ordinal: usize| {
            MemoryInfo::new(device, ordinal as i32, AllocatorType::Device, MemoryType::Default)
                .map_err(ort_error)
        };
        let host = memory(AllocationDevice::CPU, 0)?;
        let device = gpu.map(|gpu| memory(AllocationDevice::CUDA, gpu.description().ordinal));
        Ok(Self { host, device: device.transpose()?, known: HashMap::default(), strings: vec![] })
    }

    /// It lives until the next [`ValueCache::trim`].
    pub fn get(&mut self, tensor: &Tensor) -> Result<*mut OrtValue> {
        if tensor.layout.dtype == DType::Bytes {
            let value = Value::of(tensor, &self.host)?;
            let raw = value.0;
            self.strings.push(value);
            return Ok(raw);
        }
        let device = self.device.as_ref().filter(|_| tensor.data.gpu().is_some());
        let key = (tensor.data.as_ptr().addr(), device.is_some(), tensor.layout.clone());
        if let Some(value) = self.known.get(&key) {
            return Ok(value.0);
        }
        let value = Value::of(tensor, device.unwrap_or(&self.host))?;
        Ok(self.known.entry(key).or_insert(value).0)
    }

    pub fn trim(&mut self) {
        self.strings.clear();
        if self.known.len() > KEPT_VALUES {
            self.known.clear();
        }
    }
}

impl Value {
    /// Over the tensor's own memory, which must be there whenever the value is used. Byte strings
    /// are copied.
    fn of(Tensor { layout, data }: &Tensor, memory: &MemoryInfo<'_>) -> Result<Self> {
        let shape: SmallVec<[i64; 6]> = layout.shape.iter().map(|&length| length as i64).collect();
        let (axes, rank, element) = (shape.as_ptr(), shape.len(), element_type(layout.dtype)?);
        let mut value = Self(ptr::null_mut());
        if layout.dtype == DType::Bytes {
            let mut allocator = ptr::null_mut();
            // SAFETY: `axes` has `rank` entries, and the default allocator lives for ever.
            unsafe {
                call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
                call!(CreateTensorAsOrtValue(allocator, axes, rank, element, &mut value.0))?;
            }
            value.write_strings(&strings::split(&data.to_vec(), layout.elements())?)?;
        } else {
            let (memory, start, len) = (memory.ptr(), data.as_ptr().cast(), data.len());
            let raw = &mut value.0;
            // SAFETY: `axes` has `rank` entries, and the call only notes the address.
            unsafe {
                call!(CreateTensorWithDataAsOrtValue(memory, start, len, axes, rank, element, raw))
            }?;
        }
        Ok(value)
    }

    /// # Safety
    /// `raw` must be null, or a value that nothing else will release.
    pub unsafe fn from_raw(raw: *mut OrtValue) -> Self {
        Self(raw)
    }

    /// For an output on the host, which `session` has made of these `inputs`.
    pub fn into_tensor(self, inputs: &[Tensor], session: &Arc<Session>) -> Result<Tensor> {
        let layout = self.layout()?;
        if layout.dtype == DType::Bytes {
            let encoded = self.read_strings(layout.elements())?;
            return Tensor::from_bytes(layout, &encoded);
        }
        let (mut start, len) = (ptr::null_mut(), layout.size()?);
        // SAFETY: the value is a tensor, as it has a layout.
        unsafe { call!(GetTensorMutableData(self.0, &mut start)) }?;
        let Some(start) = NonNull::new(start.cast()) else {
            return Tensor::from_bytes(layout, &[]);
        };
        let _inputs = inputs.iter().map(|input| input.data.clone()).collect();
        let output = Arc::new(Output { _value: self, _inputs, _session: session.clone() });
        // SAFETY: a tensor of this layout has `len` bytes there while `output` lives.
        Ok(Tensor { layout, data: unsafe { Span::from_raw(start, len, output) } })
    }

    fn layout(&self) -> Result<Layout> {
        if self.0.is_null() {
            fail!(ModelError, "ONNX Runtime left an output empty");
        }
        let (mut info, mut code, mut rank) = (ptr::null_mut(), 0_i32, 0);
        let mut axes = SmallVec::<[i64; 6]>::new();
        // SAFETY: `info` is used only between its making and its release, `axes` has room for
        // `rank` entries, and the element type is an `i32`, read as one since a newer library
        // has values that the enum lacks.
        unsafe {
            call!(GetTensorTypeAndShape(self.0, &mut info))?;
            let read = call!(GetTensorElementType(info, (&raw mut code).cast()))
                .and_then(|()| call!(GetDimensionsCount(info, &mut rank)))
                .and_then(|()| {
                    axes.resize(rank, 0);
                    call!(GetDimensions(info, axes.as_mut_ptr(), rank))
                });
            (ort::api().ReleaseTensorTypeAndShapeInfo)(info);
            read?;
        }
        let dtype = pillion_onnx::dtype_of(code).ok_or_else(|| {
            error!(ModelError, "an output has ONNX type {code}, which is not served")
        })?;
        Ok(Layout { dtype, shape: axes.iter().map(|&length| length as usize).collect() })
    }

    fn write_strings(&self, strings: &[&[u8]]) -> Result<()> {
        for (index, string) in strings.iter().enumerate() {
            let (mut buffer, len) = (ptr::null_mut(), string.len());
            // SAFETY: the call checks `index`, and gives a buffer of the length asked for.
            unsafe {
                call!(GetResizedStringTensorElementBuffer(self.0, index, len, &mut buffer))?;
                ptr::copy_nonoverlapping(string.as_ptr(), buffer.cast(), len);
            }
        }
        Ok(())
    }

    fn read_strings(&self, count: usize) -> Result<Vec<u8>> {
        let (mut encoded, mut string) = (Vec::new(), Vec::<u8>::new());
        for index in 0..count {
            let mut len = 0;
            // SAFETY: the calls check `index`, and `string` has room for `len` bytes.
            unsafe {
                call!(GetStringTensorElementLength(self.0, index, &mut len))?;
                string.resize(len, 0);
                call!(GetStringTensorElement(self.0, len, index, string.as_mut_ptr().cast()))?;
            }
            strings::push(&mut encoded, &string)?;
        }
        Ok(encoded)
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: we own the value, and releasing null does nothing.
        unsafe { (ort::api().ReleaseValue)(self.0) }
    }
}

fn element_type(dtype: DType) -> Result<ElementType> {
    let Some(code) = pillion_onnx::code_of(dtype) else {
        fail!(InvalidRequest, "ONNX Runtime takes no {dtype}")
    };
    // SAFETY: the enum is an `i32` with ONNX's numbers, and has every type that we serve.
    Ok(unsafe { std::mem::transmute::<i32, ElementType>(code) })
}
