//! An allocator for one value, whose only block is an output where the daemon left it.
//!
//! ONNX Runtime frees the block with the value's last reference, wherever that has gone. Its own
//! way to lend memory with a deleter came only with release 1.22.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use ort_sys::{OrtAllocator, OrtMemoryInfo};

use super::Memory;
use crate::real::{self, Owned};
use crate::status::Result;

#[repr(C)]
pub struct Lender {
    /// It is first, so that its address is ours.
    allocator: OrtAllocator,
    info: Owned<OrtMemoryInfo>,
    address: usize,
    size: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Lender {
    /// `owner` keeps the block.
    pub fn new(
        memory: Memory,
        block: *mut c_void,
        size: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let info = memory.describe()?;
        // SAFETY: the functions that must be there are set below.
        let defaults = unsafe { OrtAllocator::default() };
        let allocator = OrtAllocator {
            version: real::OLDEST_VERSION,
            Alloc: Some(lend),
            Free: Some(take_back),
            Info: Some(describe),
            ..defaults
        };
        let address = block.expose_provenance();
        Ok(Arc::new(Self { allocator, info, address, size, _owner: Box::new(owner) }))
    }

    pub fn as_allocator(self: &Arc<Self>) -> *mut OrtAllocator {
        Arc::as_ptr(self).cast_mut().cast()
    }
}

unsafe extern "system" fn lend(this: *mut OrtAllocator, size: usize) -> *mut c_void {
    let this = this.cast_const().cast::<Lender>();
    // SAFETY: it came from `as_allocator`, whose caller holds a reference meanwhile.
    unsafe {
        if size > (*this).size {
            return null_mut();
        }
        Arc::increment_strong_count(this);
        std::ptr::with_exposed_provenance_mut((*this).address)
    }
}

unsafe extern "system" fn take_back(this: *mut OrtAllocator, block: *mut c_void) {
    if !block.is_null() {
        // SAFETY: `lend` counted a reference for this block.
        unsafe { Arc::decrement_strong_count(this.cast_const().cast::<Lender>()) }
    }
}

unsafe extern "system" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: it came from `as_allocator`, and is live while its value is.
    unsafe { (*this.cast::<Lender>()).info.as_ptr() }
}
