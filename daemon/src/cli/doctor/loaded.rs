//! Asks the libraries that this process has loaded where they lie and which versions they are.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

/// One function of such a library, which is never unloaded.
struct Function(NonNull<c_void>);

/// The file, and HIP's packed version number. Neither needs a GPU.
pub fn hip() -> Option<(String, Option<u32>)> {
    let find = |soname| Function::find(OsStr::new(soname), c"hipRuntimeGetVersion");
    let function = hip_sys::SONAMES.into_iter().find_map(find)?;
    let mut version = 0;
    // SAFETY: that is the function's type in every release, and the result goes to a valid place.
    let status = unsafe {
        let call: unsafe extern "C" fn(*mut c_int) -> c_int = mem::transmute(function.0);
        call(&mut version)
    };
    Some((function.file()?, (status == 0).then_some(version.unsigned_abs())))
}

pub fn migraphx_file() -> Option<String> {
    Function::find(OsStr::new(migraphx_sys::SONAME), c"migraphx_target_create")?.file()
}

/// What the loader says of MIGraphX's GPU library. MIGraphX itself tries several names, and
/// reports only that the last one does not exist.
pub fn migraphx_gpu_error() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let path = CString::new(gpu_library(&maps)?).ok()?;
    // SAFETY: it is the library that MIGraphX loads too, and the text is copied at once.
    unsafe {
        let has_failed = libc::dlopen(path.as_ptr(), libc::RTLD_NOW).is_null();
        let text = NonNull::new(libc::dlerror()).filter(|_| has_failed)?;
        Some(CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
    }
}

/// It lies beside the core library, whose path is among this process's `maps`.
pub fn gpu_library(maps: &str) -> Option<String> {
    let core = maps.lines().find(|line| line.contains("/libmigraphx.so"))?;
    Some(core[core.find('/')?..].replace("/libmigraphx.so", "/libmigraphx_gpu.so"))
}

/// The file and the version of the library that was loaded as `name`.
pub fn onnxruntime(name: &OsStr) -> Option<(String, String)> {
    let function = Function::find(name, c"OrtGetApiBase")?;
    // SAFETY: that is the function's type, and it gives a static table and that a static string.
    let version = unsafe {
        let call: unsafe extern "C" fn() -> *const ort::sys::OrtApiBase =
            mem::transmute(function.0);
        CStr::from_ptr((call().as_ref()?.GetVersionString)())
    };
    Some((function.file()?, version.to_string_lossy().into_owned()))
}

impl Function {
    fn find(library: &OsStr, name: &CStr) -> Option<Self> {
        let library = CString::new(library.as_bytes()).ok()?;
        // SAFETY: both names end in NUL, and with RTLD_NOLOAD none of the library's code runs.
        unsafe {
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            NonNull::new(libc::dlsym(NonNull::new(handle)?.as_ptr(), name.as_ptr())).map(Self)
        }
    }

    fn file(&self) -> Option<String> {
        // SAFETY: zeros are a valid `Dl_info`, and the name lives as long as the library.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            let is_known =
                libc::dladdr(self.0.as_ptr(), &mut info) != 0 && !info.dli_fname.is_null();
            is_known.then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
        }
    }
}
