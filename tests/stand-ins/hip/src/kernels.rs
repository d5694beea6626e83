//! Launching kernels: the tests' host functions, and the real MIGraphX's code objects.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::Mutex;

use stand_in_gpu::{Error, Out, Status, put, status};
use stand_in_machine::{Buffer, Kernel};

use crate::call;

/// By the address of the name for a module's function, and of the host's stub for one linked in.
static NAMES: Mutex<BTreeMap<usize, &CStr>> = Mutex::new(BTreeMap::new());

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Dimensions([u32; 3]);

thread_local!(static CONFIGURATION: Cell<(Dimensions, Dimensions, usize, usize)> = Cell::default());

fn name_of(function: usize) -> Result<String, Error> {
    let name = *NAMES.lock().unwrap().get(&function).ok_or(Error::InvalidHandle)?;
    Ok(name.to_string_lossy().into_owned())
}

/// See [`stand_in_machine::Launch`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_launch(
    stream: usize,
    name: *const c_char,
    buffers: *const Buffer,
    count: usize,
    run: Kernel,
    context: usize,
) -> Status {
    // SAFETY: the caller passes a C string, and an array of the length that it says.
    call(|gpu| unsafe { gpu.launch(stream, name, buffers, count, run, context) })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipModuleLoadData(module: Out<usize>, image: usize) -> Status {
    call(|_| put(module, image))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipModuleUnload(_module: usize) -> Status {
    call(|_| Ok(()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleGetFunction(
    function: Out<usize>,
    _module: usize,
    name: *const c_char,
) -> Status {
    // SAFETY: the caller passes a C string.
    let name: &CStr = Box::leak(unsafe { CStr::from_ptr(name) }.into());
    NAMES.lock().unwrap().insert(name.as_ptr() as usize, name);
    call(|_| put(function, name.as_ptr() as usize))
}

/// MIGraphX declares `hipExtModuleLaunchKernel` itself, and so gets C++'s name for it.
#[unsafe(export_name = "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j")]
pub unsafe extern "C" fn launch_module_kernel(
    function: usize,
    _global_x: u32,
    _global_y: u32,
    _global_z: u32,
    _local_x: u32,
    _local_y: u32,
    _local_z: u32,
    _shared_bytes: usize,
    stream: usize,
    _parameters: usize,
    extra: Option<&[usize; 5]>,
    start: usize,
    stop: usize,
    _flags: u32,
) -> Status {
    call(|gpu| {
        // The list is tagged: 1 for the arguments, 2 for their size, and 3 for the end.
        let Some(&[1, arguments, 2, size, 3]) = extra else { return Err(Error::NotSupported) };
        // SAFETY: those tags say that the two words point to a buffer and to its size.
        let arguments =
            unsafe { slice::from_raw_parts(arguments as *const u8, *(size as *const usize)) };
        let record = |event| if event == 0 { Ok(()) } else { gpu.record_event(event, stream) };
        record(start)?;
        gpu.launch_code(stream, &name_of(function)?, arguments)?;
        record(stop)
    })
}

/// Only the code object knows the sizes of these arguments, so no pointers are reported.
#[unsafe(no_mangle)]
pub extern "C" fn hipLaunchKernel(
    stub: usize,
    _grid: Dimensions,
    _block: Dimensions,
    _arguments: usize,
    _shared_bytes: usize,
    stream: usize,
) -> Status {
    call(|gpu| gpu.launch_code(stream, &name_of(stub)?, &[]))
}

#[unsafe(no_mangle)]
pub extern "C" fn __hipPushCallConfiguration(
    grid: Dimensions,
    block: Dimensions,
    shared_bytes: usize,
    stream: usize,
) -> Status {
    CONFIGURATION.set((grid, block, shared_bytes, stream));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn __hipPopCallConfiguration(
    grid: Out<Dimensions>,
    block: Out<Dimensions>,
    shared_bytes: Out<usize>,
    stream: Out<usize>,
) -> Status {
    let pushed = CONFIGURATION.get();
    let shape = put(grid, pushed.0).and(put(block, pushed.1));
    status(shape.and(put(shared_bytes, pushed.2)).and(put(stream, pushed.3)))
}

#[unsafe(no_mangle)]
pub extern "C" fn __hipRegisterFatBinary(binary: usize) -> usize {
    binary
}

#[unsafe(no_mangle)]
pub extern "C" fn __hipUnregisterFatBinary(_binary: usize) {}

/// The real one has more parameters, which C's calling convention lets us leave out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __hipRegisterFunction(_binary: usize, stub: usize, name: *const c_char) {
    // SAFETY: the name is a constant of the library that holds the stub.
    NAMES.lock().unwrap().insert(stub, unsafe { CStr::from_ptr(name) });
}
