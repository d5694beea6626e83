//! The allocator of sessions on the CPU. ONNX Runtime's own arena never shrinks, and grows until the
//! kernel ends the process.

use std::cell::Cell;
use std::ffi::c_void;
use std::{mem, ptr};

use ort::AsPointer;
use ort::environment::Environment;
use ort::sys::{OrtAllocator, OrtMemoryInfo};
use pillion_protocol::{Error, Result};
use pillion_tensor::working_memory::{Block, SMALLEST_BLOCK};

use crate::status::call;

/// Its kernels need this, and may read as far past the end.
const ALIGNMENT: usize = 64;
/// Smaller blocks are kept whatever the session says, as `malloc` keeps them in process.
const ALWAYS_KEPT: usize = 32 << 20;

/// As `OrtAllocator::Alloc`, whose declaration leaves out that it throws.
type Allocate = unsafe extern "system-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;

#[repr(C)]
struct Allocator {
    functions: OrtAllocator,
    /// The library's plain one.
    default: *mut OrtAllocator,
}

/// Lies just in front of each allocation.
enum Header {
    Small(*mut c_void),
    Large { _block: Block },
}

const _: () = assert!(size_of::<Header>() <= ALIGNMENT);

thread_local! {
    static KEEPS_MEMORY: Cell<bool> = const { Cell::new(true) };
    static REFUSAL: Cell<Option<Error>> = const { Cell::new(None) };
}

/// For the sessions that ask for the environment's allocators.
pub fn register(environment: &Environment) -> Result<()> {
    let mut default = ptr::null_mut();
    // SAFETY: both allocators live for ever, and the two types of function differ only in whether
    // an exception may pass.
    unsafe {
        call!(GetAllocatorWithDefaultOptions(&mut default))?;
        let functions = OrtAllocator {
            Alloc: Some(mem::transmute::<Allocate, unsafe extern "system" fn(_, _) -> _>(allocate)),
            Reserve: Some(mem::transmute::<Allocate, unsafe extern "system" fn(_, _) -> _>(
                allocate,
            )),
            Free: Some(free),
            Info: Some(info),
            ..OrtAllocator::default()
        };
        let allocator = Box::into_raw(Box::new(Allocator { functions, default }));
        call!(RegisterAllocator(environment.ptr().cast_mut(), allocator.cast()))
    }
}

/// If `work` fails since memory was refused, this gives the reason.
pub fn with_memory<T>(keeps_memory: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
    KEEPS_MEMORY.set(keeps_memory);
    let (outcome, refusal) = (work(), REFUSAL.take());
    outcome.map_err(|error| refusal.unwrap_or(error))
}

unsafe extern "system-unwind" fn allocate(this: *mut OrtAllocator, len: usize) -> *mut c_void {
    let size = len.saturating_add(3 * ALIGNMENT);
    let place = if size < SMALLEST_BLOCK {
        // SAFETY: the call has no preconditions.
        let start = unsafe { libc::malloc(size) };
        (!start.is_null()).then_some((start, Header::Small(start)))
    } else {
        let is_kept = KEEPS_MEMORY.get() || size < ALWAYS_KEPT;
        let block = Block::take(size, is_kept).map_err(|it| REFUSAL.set(Some(it)));
        block.ok().map(|_block| (_block.start().as_ptr().cast(), Header::Large { _block }))
    };
    // SAFETY: `this` is our own. The place has room to align, for the header and for `len` bytes.
    unsafe {
        let Some((start, header)) = place else {
            // The library takes a null for memory. It expects an exception, which only it can throw.
            let default = (*this.cast::<Allocator>()).default;
            let throw = mem::transmute::<
                Option<unsafe extern "system" fn(_, _) -> _>,
                Option<Allocate>,
            >((*default).Alloc);
            return throw.map_or(ptr::null_mut(), |throw| throw(default, usize::MAX / 2));
        };
        let data = start.byte_add(start.cast::<u8>().align_offset(ALIGNMENT) + ALIGNMENT);
        data.byte_sub(ALIGNMENT).cast::<Header>().write(header);
        data
    }
}

unsafe extern "system" fn free(_: *mut OrtAllocator, data: *mut c_void) {
    // SAFETY: `allocate` gave it, and it is freed once.
    unsafe {
        if !data.is_null()
            && let Header::Small(start) = data.byte_sub(ALIGNMENT).cast::<Header>().read()
        {
            libc::free(start);
        }
    }
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: `this` is our own, and the library's lives for ever.
    unsafe {
        let default = (*this.cast::<Allocator>()).default;
        (*default).Info.map_or(ptr::null(), |info| info(default))
    }
}
