//! Launching kernels: the tests' host functions, and the real MIGraphX's code objects.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::Mutex;

use stand_in_gpu::{Arguments, Error, HostKernel, Out, Status, put, status};
use stand_in_machine::{Buffer, Kernel};

use crate::call;
use crate::fat_binary::{FatBinary, argument_sizes};

/// By the address of the name for a module's function, and of the host's stub for one linked in.
static FUNCTIONS: Mutex<BTreeMap<usize, Function>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct Function {
    name: &'static CStr,
    /// Only for one that is linked in.
    code: Option<&'static [u8]>,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Dimensions([u32; 3]);

thread_local!(static CONFIGURATION: Cell<(Dimensions, Dimensions, usize, usize)> = Cell::default());

fn find(function: usize) -> Result<Function, Error> {
    FUNCTIONS.lock().unwrap().get(&function).copied().ok_or(Error::InvalidHandle)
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
    let kernel = unsafe { HostKernel::new(name, buffers, count, run, context) };
    call(|gpu| gpu.launch(stream, kernel))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipModuleLoadData(module: Out<usize>, image: usize) -> Status {
    call(|_| put(module, image))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipModuleLoad(module: Out<usize>, path: usize) -> Status {
    call(|_| put(module, path))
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
    FUNCTIONS.lock().unwrap().insert(name.as_ptr() as usize, Function { name, code: None });
    call(|_| put(function, name.as_ptr() as usize))
}

macro_rules! module_launcher {
    ($(#[$attribute:meta])* $name:ident, $form:path) => {
        $(#[$attribute])*
        pub unsafe extern "C" fn $name(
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
                let Some(&[1, bytes, 2, size, 3]) = extra else { return Err(Error::NotSupported) };
                let (bytes, size) = (bytes as *const u8, size as *const usize);
                // SAFETY: those tags say that the two words point to a buffer and to its size.
                let bytes = unsafe { slice::from_raw_parts(bytes, *size) };
                let record = |event| match event {
                    0 => Ok(()),
                    _ => gpu.record_event(event, stream),
                };
                record(start)?;
                gpu.launch_code(stream, &find(function)?.name.to_string_lossy(), $form(bytes))?;
                record(stop)
            })
        }
    };
}

module_launcher! {
    /// The BLAS libraries call this one.
    #[unsafe(no_mangle)]
    hipExtModuleLaunchKernel, Arguments::Padded
}

module_launcher! {
    /// MIGraphX declares the function itself, and so gets C++'s name for it.
    #[unsafe(export_name = "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j")]
    launch_for_migraphx, Arguments::Packed
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipLaunchKernel(
    stub: usize,
    _grid: Dimensions,
    _block: Dimensions,
    arguments: *const *const u8,
    _shared_bytes: usize,
    stream: usize,
) -> Status {
    call(|gpu| {
        let Function { name, code } = find(stub)?;
        let sizes = code.and_then(|code| argument_sizes(code, name.to_bytes()));
        let mut bytes = vec![];
        for (index, size) in sizes.unwrap_or_default().into_iter().enumerate() {
            // SAFETY: the caller passes the address of each argument that the kernel takes.
            bytes.extend(unsafe { slice::from_raw_parts(*arguments.add(index), size) });
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        gpu.launch_code(stream, &name.to_string_lossy(), Arguments::Padded(&bytes))
    })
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
pub unsafe extern "C" fn __hipRegisterFunction(
    binary: &FatBinary,
    stub: usize,
    name: *const c_char,
) {
    // SAFETY: both are constants of the library that holds the stub.
    let function = unsafe { Function { name: CStr::from_ptr(name), code: binary.code() } };
    FUNCTIONS.lock().unwrap().insert(stub, function);
}
