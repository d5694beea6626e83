//! One handle for a tensor, wherever its memory lies.

use std::ffi::{CString, c_char, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock};

use pillion::raw::{self, Placement, fail, strings};
use pillion::{AnyTensor, Client, DType, Device, DeviceTensor, Result, View};
use smallvec::SmallVec;

use crate::arguments::{Shape, c_string, give, item, offer, read_shape, read_strings};
use crate::dlpack::Imported;
use crate::dtype::DTypeNumber;
use crate::handle::{create, free, get, pillion_client, pillion_tensor};
use crate::region::Region;
use crate::sanitizer;
use crate::status::{guard, pillion_status};

pub struct Tensor {
    pub dtype: DType,
    pub shape: Shape,
    lengths: SmallVec<[i64; 5]>,
    device: Option<(Device, CString)>,
    /// What requests lend to the daemon. A tensor of the library's own gets it at its first use.
    pub view: OnceLock<View>,
    pub memory: Memory,
    strings: OnceLock<Result<Vec<Range<usize>>>>,
}

pub enum Memory {
    Own(AnyTensor),
    InRegion { region: Arc<Region>, offset: usize },
    Imported(Arc<Imported>),
    OnDevice(DeviceTensor),
}

impl Tensor {
    pub fn new(
        dtype: DType,
        shape: &[usize],
        device: Option<Device>,
        view: Option<View>,
        memory: Memory,
    ) -> Arc<Self> {
        sanitizer::memory_taken();
        Arc::new(Self {
            dtype,
            shape: shape.into(),
            lengths: shape.iter().map(|&length| length as i64).collect(),
            device: device.map(|device| (device.clone(), c_string(&raw::device_name(&device)))),
            view: view.map_or_else(OnceLock::new, OnceLock::from),
            memory,
            strings: OnceLock::new(),
        })
    }

    pub fn own(tensor: AnyTensor) -> Arc<Self> {
        let shape = Shape::from(tensor.shape());
        Self::new(tensor.dtype(), &shape, None, None, Memory::Own(tensor))
    }

    pub fn on_device(tensor: DeviceTensor) -> Arc<Self> {
        let (device, view) = (Some(tensor.device()), Some(raw::device_view(&tensor)));
        Self::new(tensor.dtype(), tensor.shape(), device, view, Memory::OnDevice(tensor.clone()))
    }

    pub fn placement(&self) -> Result<Placement<'_>> {
        let pointer = match &self.memory {
            Memory::Own(tensor) => raw::pointer(tensor),
            Memory::InRegion { region, offset } => region.pointer()?.wrapping_add(*offset),
            Memory::Imported(imported) => imported.described.placement()?.pointer,
            Memory::OnDevice(tensor) => tensor.as_ptr().cast(),
        };
        let device = self.device.as_ref().map(|(device, _)| device);
        Ok(Placement { device, pointer, dtype: self.dtype, shape: &self.shape })
    }

    pub fn is_read_only(&self) -> bool {
        matches!(&self.memory, Memory::Imported(imported) if imported.is_read_only)
    }

    fn size(&self) -> Result<usize> {
        match &self.memory {
            Memory::Own(tensor) => Ok(raw::byte_len(tensor)),
            _ => raw::size_of(self.dtype, &self.shape),
        }
    }

    fn string(&self, index: usize) -> Result<&[u8]> {
        let (Memory::Own(tensor), DType::Bytes) = (&self.memory, self.dtype) else {
            fail!(InvalidRequest, "asked for a byte string, but the tensor holds {}", self.dtype);
        };
        let bytes = tensor.as_bytes();
        let range = |string: &[u8]| {
            let start = string.as_ptr().addr() - bytes.as_ptr().addr();
            start..start + string.len()
        };
        let ranges =
            self.strings.get_or_init(|| Ok(tensor.strings()?.into_iter().map(range).collect()));
        Ok(&bytes[item(ranges.as_ref().map_err(Clone::clone)?, index, "strings")?.clone()])
    }
}

/// A tensor of numbers in shared memory, which holds whatever this client last left there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_tensor_new(
    client: Option<&pillion_client>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    out: Option<&mut *mut pillion_tensor>,
) -> pillion_status {
    guard(|| {
        // SAFETY: the header's rule for arrays.
        let shape = unsafe { read_shape(shape, rank) }?;
        create(out, || raw::allocate(get(client)?, dtype.decode()?, &shape).map(Tensor::own))
    })
}

/// A tensor of byte strings in shared memory. `strings` and `sizes` have an entry for each element
/// of `shape`, in row-major order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_tensor_from_strings(
    client: Option<&pillion_client>,
    shape: *const i64,
    rank: usize,
    strings: *const *const c_char,
    sizes: *const usize,
    out: Option<&mut *mut pillion_tensor>,
) -> pillion_status {
    guard(|| {
        let (client, mut encoded) = (get::<Client>(client)?, Vec::new());
        // SAFETY: the header's rule for arrays.
        let shape = unsafe { read_shape(shape, rank) }?;
        // SAFETY: the same rule, for the lengths that this function's comment gives.
        for string in unsafe { read_strings(&shape, strings, sizes) }? {
            strings::push(&mut encoded, string)?;
        }
        create(out, || client.tensor_from_bytes(DType::Bytes, &shape, &encoded).map(Tensor::own))
    })
}

/// Its type, its shape, and its device, which is NULL for the host.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_describe(
    tensor: Option<&pillion_tensor>,
    dtype: Option<&mut DTypeNumber>,
    shape: Option<&mut *const i64>,
    rank: Option<&mut usize>,
    device: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| {
        let tensor = get::<Arc<Tensor>>(tensor)?;
        offer(dtype, DTypeNumber::of(Some(tensor.dtype)));
        offer(shape, tensor.lengths.as_ptr());
        offer(rank, tensor.lengths.len());
        offer(device, tensor.device.as_ref().map_or(ptr::null(), |(_, name)| name.as_ptr()));
        Ok(())
    })
}

/// Its elements' address on its device, and their size. It fails for a tensor that is not dense,
/// and for one in a region whose address the library was not told.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_data(
    tensor: Option<&pillion_tensor>,
    data: Option<&mut *mut c_void>,
    size: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        let tensor = get::<Arc<Tensor>>(tensor)?;
        let (pointer, bytes) = (tensor.placement()?.pointer, tensor.size()?);
        offer(data, pointer.cast());
        offer(size, bytes);
        Ok(())
    })
}

/// One element of a tensor of byte strings. It does not end in NUL.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_string(
    tensor: Option<&pillion_tensor>,
    index: usize,
    data: Option<&mut *const c_char>,
    size: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        let string = get::<Arc<Tensor>>(tensor)?.string(index)?;
        offer(data, string.as_ptr().cast());
        offer(size, string.len());
        Ok(())
    })
}

/// Whether the daemon may still read or write it. After a timeout or a cancel that lasts until the
/// daemon has let go, which any later wait or pillion_client_progress notices.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_is_busy(
    tensor: Option<&pillion_tensor>,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Arc<Tensor>>(tensor)?.view.get().is_some_and(View::is_busy))))
}

#[unsafe(no_mangle)]
pub extern "C" fn pillion_tensor_free(tensor: Option<Box<pillion_tensor>>) {
    free(tensor);
}
