//! Finds the function that a caller would have reached without this library.
//!
//! The dynamic linker holds its lock while constructors call us, so nothing here runs under ours.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{env, mem};

/// Names the real library, for a program that opens this one by its path.
pub const VARIABLE: &str = "PILLION_ONNXRUNTIME";
const USUAL_NAMES: [&str; 2] = ["libonnxruntime.so", "libonnxruntime.so.1"];

/// `caller` is an address in the calling code. A process can have several ONNX Runtimes, each among
/// the dependencies of its own callers.
pub fn find(symbol: &CStr, caller: *const c_void) -> Option<*const c_void> {
    let foreign = |found: *mut c_void| {
        let is_own = is_same_object(found, find as *const c_void);
        (!found.is_null() && !is_own).then_some(found.cast_const())
    };
    // The handle of a library that has it stays open, so that it is never unloaded.
    let look_in = |path: &CStr, flags| {
        // SAFETY: both are C strings, and the library is loaded already or is ONNX Runtime.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags);
            let found = (!library.is_null()).then(|| libc::dlsym(library, symbol.as_ptr()))?;
            foreign(found).or_else(|| {
                libc::dlclose(library);
                None
            })
        }
    };
    let found = object_at(caller)
        // SAFETY: the name is that of a loaded object.
        .and_then(|object| look_in(unsafe { CStr::from_ptr(object.dli_fname) }, libc::RTLD_NOLOAD))
        // SAFETY: the symbol is a C string.
        .or_else(|| foreign(unsafe { libc::dlsym(libc::RTLD_NEXT, symbol.as_ptr()) }))
        .or_else(|| paths().iter().find_map(|path| look_in(path, 0)));
    // SAFETY: the call has no preconditions. The program must not see our failed attempts.
    unsafe { libc::dlerror() };
    found
}

pub fn is_same_object(one: *const c_void, other: *const c_void) -> bool {
    object_at(one)
        .zip(object_at(other))
        .is_some_and(|(one, other)| one.dli_fbase == other.dli_fbase)
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` takes any address.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &mut object) != 0 && !object.dli_fname.is_null()).then_some(object)
    }
}

/// A relative one is tried beside the program first, as Rust's `ort` does.
fn paths() -> Vec<CString> {
    let names = match env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => vec![PathBuf::from(path)],
        None => USUAL_NAMES.map(PathBuf::from).into(),
    };
    let program = env::current_exe().unwrap_or_default();
    let paths = names.into_iter().flat_map(|name| [program.with_file_name(&name), name]);
    paths.filter_map(|path| CString::new(path.into_os_string().into_vec()).ok()).collect()
}
