//! MIGraphX's C API, with owned handles and checked statuses.

use std::ptr;
use std::sync::OnceLock;

use migraphx_sys::{self as sys, Api};
use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Result, error, fail};
use pillion_tensor::Layout;

use crate::installation;

/// `call!(library, function(arguments))` calls the API and checks its status.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $crate::library::check(($library.api.$function)($($argument),*), stringify!($function))
    };
}

/// `make!(library, function(arguments), destructor)` calls a function whose first argument
/// receives a new object.
macro_rules! make {
    ($library:expr, $function:ident($($argument:expr),*), $destroy:ident) => {{
        let mut raw = std::ptr::null_mut();
        call!($library, $function(&mut raw $(, $argument)*))
            .map(|()| $crate::library::Owned { raw, destroy: $library.api.$destroy })
    }};
}

pub(super) use {call, make};

/// In the order of `migraphx_shape_datatype_t` from bool on. The gaps are 8-bit floats.
const TYPES: [Option<DType>; 16] = [
    Some(DType::Bool),
    Some(DType::Float16),
    Some(DType::Float32),
    Some(DType::Float64),
    Some(DType::UInt8),
    Some(DType::Int8),
    Some(DType::UInt16),
    Some(DType::Int16),
    Some(DType::Int32),
    Some(DType::Int64),
    Some(DType::UInt32),
    Some(DType::UInt64),
    None,
    None,
    None,
    Some(DType::BFloat16),
];

pub struct Library {
    pub api: Api,
    /// The number of the bool type: 1 up to ROCm 7.0, and 2 from 7.1.
    first_type: sys::DataType,
}

pub struct Owned<T> {
    pub raw: *mut T,
    pub destroy: unsafe extern "C" fn(*mut T) -> sys::Status,
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `make!` paired the object with its destructor.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// A MIGraphX shape.
pub struct Strided {
    pub layout: Layout,
    /// In elements.
    pub strides: Shape,
    /// From its first element to the end of its last.
    pub bytes: usize,
}

impl Strided {
    pub fn is_row_major(&self) -> bool {
        let mut expected = 1;
        self.layout.shape.iter().zip(&self.strides).rev().all(|(&length, &stride)| {
            let fits = length == 1 || stride == expected;
            expected *= length;
            fits
        })
    }
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LIBRARY.get() {
            return Ok(library);
        }
        let mut library = Self { api: load()?, first_type: 1 };
        library.first_type = library.find_first_type()?;
        Ok(LIBRARY.get_or_init(|| library))
    }

    /// ROCm 7.1 put a new type in front of the others under the same soname, and so may a later
    /// release. Their sizes tell where they are.
    fn find_first_type(&self) -> Result<sys::DataType> {
        const FLOAT64: sys::DataType = 3;
        let size = |code| {
            let mut bytes = 0;
            // SAFETY: the calls check the code, and the shape outlives its use.
            unsafe {
                let shape = make!(self, shape_create_scalar(code), shape_destroy).ok()?;
                call!(self, shape_bytes(&mut bytes, shape.raw)).ok().map(|()| bytes)
            }
        };
        let have_their_sizes = |&first: &sys::DataType| {
            let mut known = TYPES.iter().map_while(|dtype| *dtype).zip(first..);
            known.all(|(dtype, code)| size(code) == dtype.size())
        };
        let first = (1..16).find(|first| size(first + FLOAT64) == Some(8));
        first.filter(have_their_sizes).ok_or_else(|| {
            error!(ModelError, "this MIGraphX numbers its types in a new way; update pillion")
        })
    }

    /// # Safety
    /// `shape` must be a live shape.
    pub unsafe fn describe(&self, shape: *const sys::Shape) -> Result<Strided> {
        let (mut is_dynamic, mut code, mut bytes, mut rank) = (false, 0, 0, 0);
        let mut numbers = ptr::null();
        // SAFETY: the shape is live, and each array that it gives has `rank` entries.
        unsafe {
            call!(self, shape_dynamic(&mut is_dynamic, shape))?;
            if is_dynamic {
                fail!(
                    ModelError,
                    "the program has dynamic shapes; give pillion the ONNX file instead"
                );
            }
            call!(self, shape_type(&mut code, shape))?;
            let known = code.checked_sub(self.first_type).and_then(|at| *TYPES.get(at as usize)?);
            let dtype =
                known.ok_or_else(|| error!(ModelError, "MIGraphX type {code} is not served"))?;
            let read = |numbers: *const usize, rank| (0..rank).map(|at| *numbers.add(at)).collect();
            call!(self, shape_bytes(&mut bytes, shape))?;
            call!(self, shape_lengths(&mut numbers, &mut rank, shape))?;
            let mut layout = Layout { dtype, shape: read(numbers, rank) };
            // A shape with no axes is empty here: a scalar has one axis, with a stride of 0.
            if rank == 0 {
                layout.shape.push(0);
            }
            call!(self, shape_strides(&mut numbers, &mut rank, shape))?;
            Ok(Strided { layout, strides: read(numbers, rank), bytes })
        }
    }
}

fn load() -> Result<Api> {
    let mut reason = String::new();
    for path in installation::candidates(&pillion_memory::device::rocm_folder()) {
        // SAFETY: that is the name of MIGraphX's C library.
        match unsafe { Api::load(path.as_os_str()) } {
            Ok(api) => return Ok(api),
            Err(cause) => reason = pillion_engine::with_causes(&cause),
        }
    }
    fail!(
        ModelError,
        "cannot load MIGraphX: {reason}; install it, and set ROCM_PATH or LD_LIBRARY_PATH if it is \
         not under /opt/rocm"
    )
}

pub fn check(status: sys::Status, function: &str) -> Result<()> {
    if status != sys::SUCCESS {
        fail!(ModelError, "migraphx_{function} failed with status {status}");
    }
    Ok(())
}
