//! DLPack, by which array libraries hand each other tensors.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Result, error, fail, limits};

use super::{DTYPES, Placement, size_of};
use crate::Device;

const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
pub(super) const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;
pub const READ_ONLY: u64 = 1;

#[repr(C)]
pub struct DLTensor {
    pub(super) data: *mut c_void,
    pub(super) device: [i32; 2],
    pub(super) rank: i32,
    pub(super) dtype: DLDataType,
    pub(super) shape: *const i64,
    /// In elements. Null for row-major.
    pub(super) strides: *const i64,
    pub(super) byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct DLDataType {
    pub(super) code: u8,
    pub(super) bits: u8,
    pub(super) lanes: u16,
}

#[repr(C)]
pub struct DLManagedTensor {
    pub tensor: DLTensor,
    context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
pub struct DLManagedTensorVersioned {
    pub version: [u32; 2],
    context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: DLTensor,
}

/// A checked [`DLTensor`].
pub struct Described {
    pub device: Option<Device>,
    pub pointer: *mut u8,
    pub dtype: DType,
    pub shape: Shape,
    /// In elements, unless it is dense and row-major.
    pub strides: Option<Vec<isize>>,
}

/// What an exported tensor points to.
struct Context {
    /// The shape, then the strides.
    numbers: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// DLPack's kind of device, and its number.
pub fn device_code(device: Option<&Device>) -> [i32; 2] {
    device.map_or([CPU, 0], |device| {
        let description = device.0.description();
        [
            if description.api == pillion_memory::device::Api::Hip { ROCM } else { CUDA },
            description.ordinal as i32,
        ]
    })
}

pub fn open_device([kind, number]: [i32; 2]) -> Result<Option<Device>> {
    match kind {
        CPU | CUDA_HOST | ROCM_HOST => Ok(None),
        CUDA | CUDA_MANAGED => Device::open(&format!("cuda:{number}")).map(Some),
        ROCM => Device::open(&format!("hip:{number}")).map(Some),
        _ => fail!(
            InvalidRequest,
            "expected a tensor on the host, HIP or CUDA, got DLPack device type {kind}"
        ),
    }
}

fn encode(dtype: DType) -> Option<DLDataType> {
    let code = match dtype {
        DType::Int8 | DType::Int16 | DType::Int32 | DType::Int64 => 0,
        DType::Float16 | DType::Float32 | DType::Float64 => 2,
        DType::BFloat16 => 4,
        DType::Bool => 6,
        _ => 1,
    };
    Some(DLDataType { code, bits: 8 * dtype.size()? as u8, lanes: 1 })
}

fn row_major(shape: &[usize]) -> impl Iterator<Item = i64> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as i64)
}

impl DLTensor {
    /// # Safety
    /// Its shape and strides must be null, or have as many entries as its rank says.
    pub unsafe fn describe(&self) -> Result<Described> {
        let rank = usize::try_from(self.rank)
            .ok()
            .filter(|&rank| rank <= limits::RANK && (rank == 0 || !self.shape.is_null()));
        let rank = rank.ok_or_else(|| {
            error!(InvalidRequest, "expected a DLPack shape of at most {} axes", limits::RANK)
        })?;
        let read = |numbers: *const i64| {
            // SAFETY: the caller's promise.
            (!numbers.is_null()).then(|| unsafe { slice::from_raw_parts(numbers, rank) })
        };
        let shape: Shape =
            read(self.shape).unwrap_or_default().iter().map(|&length| length as usize).collect();
        let Some(dtype) = DTYPES.into_iter().find(|&dtype| encode(dtype) == Some(self.dtype))
        else {
            fail!(
                InvalidRequest,
                "expected bool, integers or floats of 16 bits or more, got {:?}",
                self.dtype
            );
        };
        let size = size_of(dtype, &shape)?;
        if size > 0 && self.data.is_null() {
            fail!(InvalidRequest, "a DLPack tensor of {size} bytes has no data");
        }
        let is_dense = |strides: &&[i64]| {
            size == 0
                || row_major(&shape)
                    .zip(*strides)
                    .zip(&shape)
                    .all(|((ours, &theirs), &length)| length == 1 || ours == theirs)
        };
        let strides = read(self.strides).filter(|strides| !is_dense(strides));
        Ok(Described {
            device: open_device(self.device)?,
            pointer: self.data.cast::<u8>().wrapping_add(self.byte_offset as usize),
            strides: strides.map(|strides| strides.iter().map(|&stride| stride as isize).collect()),
            dtype,
            shape,
        })
    }
}

impl DLManagedTensorVersioned {
    /// With whether it is read-only.
    ///
    /// # Safety
    /// `managed` must be live, and may be of any version.
    pub unsafe fn describe(managed: *const Self) -> Result<(Described, bool)> {
        // SAFETY: the caller's promise. Every version starts with its number.
        unsafe {
            match (*managed).version {
                [1, _] => Ok(((*managed).tensor.describe()?, (*managed).flags & READ_ONLY != 0)),
                [major, minor] => fail!(InvalidRequest, "expected DLPack 1.x, got {major}.{minor}"),
            }
        }
    }
}

impl Described {
    pub fn placement(&self) -> Result<Placement<'_>> {
        if let Some(strides) = &self.strides {
            fail!(
                InvalidRequest,
                "expected a dense, row-major tensor, got shape {:?} with strides {strides:?}; make it contiguous",
                self.shape
            );
        }
        Ok(Placement {
            device: self.device.as_ref(),
            pointer: self.pointer,
            dtype: self.dtype,
            shape: &self.shape,
        })
    }

    /// Its elements in row-major order.
    ///
    /// # Safety
    /// The tensor must be readable as described.
    pub unsafe fn pack(&self) -> Result<Vec<u8>> {
        if self.device.is_some() {
            self.placement()?;
            fail!(InvalidRequest, "the tensor lies on a GPU");
        }
        let (element, size) = (self.dtype.size().unwrap_or(1), size_of(self.dtype, &self.shape)?);
        let strides = self
            .strides
            .clone()
            .unwrap_or_else(|| row_major(&self.shape).map(|stride| stride as isize).collect());
        let (mut packed, mut index, mut at) = (Vec::new(), vec![0; strides.len()], 0_isize);
        packed
            .try_reserve_exact(size)
            .map_err(|_| error!(Overloaded, "cannot allocate {size} bytes"))?;
        while packed.len() < size {
            // SAFETY: the caller's promise.
            packed.extend_from_slice(unsafe {
                slice::from_raw_parts(self.pointer.offset(at * element as isize), element)
            });
            for axis in (0..index.len()).rev() {
                index[axis] = (index[axis] + 1) % self.shape[axis];
                at +=
                    strides[axis] * if index[axis] > 0 { 1 } else { 1 - self.shape[axis] as isize };
                if index[axis] > 0 {
                    break;
                }
            }
        }
        Ok(packed)
    }
}

fn export(placement: Placement<'_>, owner: Box<dyn Send>) -> Result<(DLTensor, *mut c_void)> {
    let Placement { device, pointer, dtype, shape } = placement;
    let dtype =
        encode(dtype).ok_or_else(|| error!(InvalidRequest, "DLPack has no byte strings"))?;
    let numbers = shape.iter().map(|&length| length as i64).chain(row_major(shape)).collect();
    let context = Box::new(Context { numbers, _owner: owner });
    let (lengths, strides) = context.numbers.split_at(shape.len());
    let tensor = DLTensor {
        data: pointer.cast(),
        device: device_code(device),
        rank: shape.len() as i32,
        dtype,
        shape: lengths.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    Ok((tensor, Box::into_raw(context).cast()))
}

macro_rules! exportable {
    ($managed:ident { $($fields:tt)* }) => {
        impl $managed {
            /// It keeps `owner` until its deleter is called.
            pub fn export(placement: Placement<'_>, owner: impl Send + 'static) -> Result<NonNull<Self>> {
                unsafe extern "C" fn delete(managed: *mut $managed) {
                    // SAFETY: `export` boxed both, and a deleter is called once.
                    unsafe { drop(Box::from_raw(Box::from_raw(managed).context.cast::<Context>())) }
                }
                let (tensor, context) = export(placement, Box::new(owner))?;
                Ok(Box::leak(Box::new(Self { tensor, context, deleter: Some(delete), $($fields)* })).into())
            }

            /// # Safety
            /// `managed` must be null or live, and is not used again.
            pub unsafe fn delete(managed: *mut Self) {
                // SAFETY: the caller's promise.
                unsafe { NonNull::new(managed).and_then(|it| it.as_ref().deleter).into_iter().for_each(|delete| delete(managed)) }
            }
        }
    };
}

exportable!(DLManagedTensor {});
exportable!(DLManagedTensorVersioned { version: [1, 0], flags: 0 });
