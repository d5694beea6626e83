//! Keeps ThreadSanitizer truthful in a program that uses it. It cannot see this library's locks,
//! but does see its calls to libc, and the tensors that pass between threads under those locks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

type Mark = extern "C" fn(file: *const c_char, line: c_int);

struct Hooks {
    ignore_begin: Mark,
    ignore_end: Mark,
    acquire: extern "C" fn(*const c_void),
    release: extern "C" fn(*const c_void),
    read_range: extern "C" fn(*const c_void, usize),
}

static HOOKS: OnceLock<Option<Hooks>> = OnceLock::new();

/// While it lives, what this thread does through libc is not checked.
pub struct Unobserved(Option<&'static Hooks>);

impl Unobserved {
    #[inline(never)] // Every export calls it.
    pub fn begin() -> Self {
        Self(hooks().inspect(|hooks| (hooks.ignore_begin)(ptr::null(), 0)))
    }
}

impl Drop for Unobserved {
    fn drop(&mut self) {
        self.0.inspect(|hooks| (hooks.ignore_end)(ptr::null(), 0));
    }
}

/// Has the program's own code checked after all. The thread must be [`Unobserved`].
pub fn observed<T>(call: impl FnOnce() -> T) -> T {
    let hooks = hooks().inspect(|hooks| (hooks.ignore_end)(ptr::null(), 0));
    let outcome = call();
    hooks.inspect(|hooks| (hooks.ignore_begin)(ptr::null(), 0));
    outcome
}

/// Likewise for a read of the caller's own memory.
pub fn report_read<T>(values: &[T]) {
    if let Some(hooks) = hooks() {
        observed(|| (hooks.read_range)(values.as_ptr().cast(), size_of_val(values)));
    }
}

/// This thread has let go of memory that another may be given.
pub fn memory_returned() {
    hooks().inspect(|hooks| (hooks.release)(ptr::from_ref(*hooks).cast()));
}

/// This thread has been given memory that another may have had.
pub fn memory_taken() {
    hooks().inspect(|hooks| (hooks.acquire)(ptr::from_ref(*hooks).cast()));
}

fn hooks() -> Option<&'static Hooks> {
    // SAFETY: each field has the signature of the sanitizer's function.
    let find_all = || unsafe {
        Some(Hooks {
            acquire: find(c"__tsan_acquire")?,
            release: find(c"__tsan_release")?,
            read_range: find(c"__tsan_read_range")?,
            ignore_begin: find(c"AnnotateIgnoreWritesBegin")?,
            ignore_end: find(c"AnnotateIgnoreWritesEnd")?,
        })
    };
    HOOKS.get_or_init(find_all).as_ref()
}

/// # Safety
/// `F` must be a pointer to a function of that name's signature.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise. `dlerror` clears a failure that the program did not cause.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}
