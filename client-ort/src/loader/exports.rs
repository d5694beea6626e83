//! The symbols of `libonnxruntime.so`.
//!
//! They have no version, so they satisfy a program that was linked against any release's.

use std::arch::naked_asm;
use std::ffi::{CStr, CString, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use ort_sys::{OrtApi, OrtApiBase, OrtSessionOptions, OrtStatusPtr};

use super::{locate, table};
use crate::options::{self, Provider};
use crate::status::{self, Status};
use crate::{real, summary};

/// Those of the first ONNX Runtime that the program asks for, and what it gets in their place.
static BASES: OnceLock<(&OrtApiBase, OrtApiBase)> = OnceLock::new();

/// Adds the return address as an argument.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "system" fn OrtGetApiBase() -> *const OrtApiBase {
    naked_asm!("mov rdi, [rsp]", "jmp {}", sym get_api_base)
}

extern "system" fn get_api_base(caller: *const c_void) -> *const OrtApiBase {
    let Some(function) = locate::find(c"OrtGetApiBase", caller) else {
        return BASES.get().map_or_else(not_found, |(_, ours)| ours);
    };
    // SAFETY: this is the symbol's type, and what it gives lives as long as its library.
    let (own, release) = unsafe {
        let own = &*mem::transmute::<*const c_void, extern "system" fn() -> *const OrtApiBase>(
            function,
        )();
        (own, real::text((own.GetVersionString)()))
    };
    // ONNX Runtime calls itself, to give its table to custom operators.
    if locate::is_same_object(caller, function) {
        return own;
    }
    let left_alone = |reason: &str| {
        summary::not_shared(&format!("each model of ONNX Runtime {release}"), reason);
        ptr::from_ref(own)
    };
    let version = release.strip_prefix("1.").and_then(|it| it.split('.').next()?.parse().ok());
    let Some(version) = version.filter(|&version| version >= real::OLDEST_VERSION) else {
        return left_alone(&format!("pillion needs a 1.x from 1.{} on", real::OLDEST_VERSION));
    };
    let (first, ours) = BASES.get_or_init(|| {
        // SAFETY: it has this version, and gives the same table for every one.
        let table = unsafe { (own.GetApi)(real::OLDEST_VERSION) };
        real::VERSION.store(version, Ordering::Relaxed);
        real::TABLE.store(table.cast_mut(), Ordering::Release);
        (own, OrtApiBase { GetApi: get_api, GetVersionString: own.GetVersionString })
    });
    match ptr::eq(*first, own) {
        true => ours,
        false => left_alone("this process used another ONNX Runtime first"),
    }
}

fn not_found() -> *const OrtApiBase {
    let variable = locate::VARIABLE;
    summary::warn(format!("cannot load this program's ONNX Runtime; set {variable} to its path"));
    ptr::null()
}

extern "system" fn get_api(version: u32) -> *const OrtApi {
    // SAFETY: it takes any number, and says itself which it lacks.
    let has_it = BASES.get().is_some_and(|(own, _)| !unsafe { (own.GetApi)(version) }.is_null());
    if has_it { table::ours() } else { ptr::null() }
}

/// The functions that add a provider without the table. Each has the options and at most one more
/// parameter, and is given its name and the return address after those.
macro_rules! provider_functions {
    ($($symbol:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $symbol(_: *mut OrtSessionOptions, _: usize) -> OrtStatusPtr {
            unsafe extern "system" fn named(
                options: *mut OrtSessionOptions,
                argument: usize,
                caller: *const c_void,
            ) -> OrtStatusPtr {
                // SAFETY: the function's contract.
                unsafe { append_provider(stringify!($symbol), options, argument, caller) }
            }
            naked_asm!("mov rdx, [rsp]", "jmp {}", sym named)
        }
    )*};
}

provider_functions! {
    OrtSessionOptionsAppendExecutionProvider_ACL
    OrtSessionOptionsAppendExecutionProvider_ArmNN
    OrtSessionOptionsAppendExecutionProvider_CPU
    OrtSessionOptionsAppendExecutionProvider_CUDA
    OrtSessionOptionsAppendExecutionProvider_Dnnl
    OrtSessionOptionsAppendExecutionProvider_MIGraphX
    OrtSessionOptionsAppendExecutionProvider_OpenVINO
    OrtSessionOptionsAppendExecutionProvider_ROCM
    OrtSessionOptionsAppendExecutionProvider_Tensorrt
    OrtSessionOptionsAppendExecutionProvider_Tvm
}

unsafe fn append_provider(
    symbol: &str,
    options: *mut OrtSessionOptions,
    argument: usize,
    caller: *const c_void,
) -> OrtStatusPtr {
    type Append = unsafe extern "system" fn(*mut OrtSessionOptions, usize) -> OrtStatusPtr;
    let find = |symbol: &CStr| {
        // Options that we know are of the library that we stand in for.
        let is_known = options::SESSIONS.get(options.addr()).is_some();
        let own = BASES.get().filter(|_| is_known).map(|(own, _)| own.GetApi as *const c_void);
        locate::find(symbol, own.unwrap_or(caller))
    };
    let Some(function) = CString::new(symbol).ok().and_then(|symbol| find(&symbol)) else {
        if BASES.get().is_none() {
            // Only ONNX Runtime can make a status. The dynamic linker would have ended it too.
            not_found();
            std::process::abort();
        }
        return status::catching(|| Err(Status::failed(format!("ONNX Runtime has no {symbol}"))));
    };
    // SAFETY: the caller's promise, with the symbol's type.
    let status = unsafe { mem::transmute::<*const c_void, Append>(function)(options, argument) };
    if status.0.is_null() {
        let name = symbol.rsplit('_').next().unwrap_or_default();
        options::SESSIONS.update(options.addr(), |asked| match name {
            // Their argument is no device's number or arena's switch, and may change answers.
            "ACL" | "OpenVINO" | "Tvm" => asked.set(symbol, 1),
            _ => asked.providers.push(Provider::new(name, [])),
        });
    }
    status
}
