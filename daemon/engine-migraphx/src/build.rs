//! Parses, compiles, saves and loads MIGraphX programs.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use migraphx_sys as sys;
use pillion_engine::ModelFile;
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_onnx as onnx;
use pillion_protocol::{Result, error, fail};
use pillion_tensor::memory_error;
use rustix::fs::{MemfdFlags, memfd_create};

use super::library::{Library, Owned, call, check, make};
use super::mxr::Header;
use super::options::{Options, Precision};
use super::program::{Bindings, Program, output_shapes};
use super::row_major;

/// Also loads the HIP runtime that MIGraphX links.
pub fn check_gpu_target() -> Result<()> {
    let library = Library::get()?;
    target(library, c"gpu").map(drop).map_err(|_| {
        error!(
            ModelError,
            "MIGraphX cannot load its gpu target; `pillion doctor` says what is missing"
        )
    })
}

pub fn check_precision(precision: Precision, gpu: Option<Gpu>) -> Result<()> {
    let is_old = gpu.is_some_and(|gpu| gpu.description().runtime.0 < 7);
    if precision == Precision::Bf16 && (is_old || Library::get()?.api.quantize_bf16.is_none()) {
        fail!(InvalidRequest, "precision = \"bf16\" needs ROCm 7.0 or later; use \"fp16\"");
    }
    Ok(())
}

pub fn version() -> Result<&'static str> {
    Ok(&empty_program()?.made_by)
}

/// The library has no call for its version or its file format, but writes both into what it saves.
pub(super) fn empty_program() -> Result<&'static Header> {
    static HEADER: OnceLock<Header> = OnceLock::new();
    if let Some(header) = HEADER.get() {
        return Ok(header);
    }
    let library = Library::get()?;
    // SAFETY: the call only fills its first argument.
    let empty = unsafe { make!(library, program_create(), program_destroy) }?;
    let header = Header::read(&save_in_memory(&empty)?)?;
    Ok(HEADER.get_or_init(|| header))
}

/// `source` is an ONNX file or an uncompiled .mxr file, and `shapes` are its inputs'.
pub fn compile_to_file(
    source: &ModelFile,
    shapes: &[Vec<usize>],
    options: Options,
    gpu: Option<Gpu>,
    output: &File,
) -> Result<()> {
    let program = compile(source, shapes, options, gpu)?;
    save(&program, output)?;
    gpu.map_or(Ok(()), |gpu| warm_up(&Program::new(program)?, gpu))
}

/// Runs it on zeros. rocBLAS looks for its kernels only then, and aborts if it has none for the GPU.
fn warm_up(program: &Program, gpu: Gpu) -> Result<()> {
    let (_current, stream) =
        (gpu.enter().map_err(memory_error)?, Stream::new(gpu).map_err(memory_error)?);
    let buffers = program.parameters.iter().map(|parameter| gpu.allocate(parameter.bytes));
    // A full GPU is no fault of the program's.
    let Ok(buffers) = buffers.collect::<Result<Vec<_>, _>>() else { return Ok(()) };
    buffers.iter().try_for_each(|buffer| stream.zero(buffer)).map_err(memory_error)?;
    // SAFETY: this is its only run, and the buffers are made for its parameters.
    let results = unsafe { program.run(&mut Bindings::default(), &buffers, Some(&stream)) };
    gpu.wait_for_all().map_err(memory_error).and(results.map(drop))
}

pub(super) fn compile(
    source: &ModelFile,
    shapes: &[Vec<usize>],
    options: Options,
    gpu: Option<Gpu>,
) -> Result<Owned<sys::Program>> {
    let library = Library::get()?;
    let _current = gpu.map(Gpu::enter).transpose().map_err(memory_error)?;
    let read = || if source.is_mxr() { load(&source.file) } else { parse(library, source, shapes) };
    let program = read()?;
    check_precision(options.precision, gpu)?;
    let Some(ordered) = with_row_major_outputs(&program) else {
        return lower(program, options, gpu);
    };
    drop(program);
    // Copies put the outputs in order for a release that does not take the change.
    lower(ordered, options, gpu).or_else(|_| lower(read()?, options, gpu))
}

/// `None` if there is nothing to change, or no way to.
fn with_row_major_outputs(program: &Owned<sys::Program>) -> Option<Owned<sys::Program>> {
    let outputs = row_major::outputs_to_order(&output_shapes(program).ok()?);
    if outputs.is_empty() {
        return None;
    }
    let edited = row_major::order_outputs(&save_in_memory(program).ok()?.bytes, &outputs)?;
    let mut file = memory_file().ok()?;
    file.write_all(&edited).ok()?;
    drop(edited);
    load(&file).ok()
}

fn lower(
    program: Owned<sys::Program>,
    options: Options,
    gpu: Option<Gpu>,
) -> Result<Owned<sys::Program>> {
    let library = Library::get()?;
    let target = target(library, if gpu.is_some() { c"gpu" } else { c"ref" })?;
    // SAFETY: every handle is live.
    unsafe {
        match (options.precision, library.api.quantize_bf16) {
            (Precision::Fp16, _) => call!(library, quantize_fp16(program.raw))?,
            (Precision::Bf16, Some(quantize)) => check(quantize(program.raw), "quantize_bf16")?,
            _ => {}
        }
        let flags = make!(library, compile_options_create(), compile_options_destroy)?;
        call!(library, compile_options_set_offload_copy(flags.raw, false))?;
        call!(
            library,
            compile_options_set_exhaustive_tune_flag(flags.raw, options.exhaustive_tune)
        )?;
        call!(library, program_compile(program.raw, target.raw, flags.raw))?;
    }
    Ok(program)
}

/// A compiled program goes onto the calling thread's current GPU.
pub(super) fn load(file: &File) -> Result<Owned<sys::Program>> {
    let (library, path) = (Library::get()?, path_of(file)?);
    // SAFETY: the path and the options outlive the call.
    unsafe {
        let options = make!(library, file_options_create(), file_options_destroy)?;
        make!(library, load(path.as_ptr(), options.raw), program_destroy)
    }
}

fn save(program: &Owned<sys::Program>, file: &File) -> Result<()> {
    let (library, path) = (Library::get()?, path_of(file)?);
    // SAFETY: the program, the path and the options outlive the call.
    unsafe {
        let options = make!(library, file_options_create(), file_options_destroy)?;
        call!(library, save(program.raw, path.as_ptr(), options.raw))
    }
}

fn save_in_memory(program: &Owned<sys::Program>) -> Result<ModelFile> {
    let file = memory_file()?;
    save(program, &file)?;
    ModelFile::read("saved.mxr".as_ref(), file)
}

fn memory_file() -> Result<File> {
    let file = memfd_create("pillion", MemfdFlags::CLOEXEC).map(File::from);
    file.map_err(|cause| error!(Overloaded, "cannot make a file in memory: {cause}"))
}

fn parse(
    library: &Library,
    file: &ModelFile,
    shapes: &[Vec<usize>],
) -> Result<Owned<sys::Program>> {
    let facts = onnx::read(file.bytes.clone())?;
    let (ports, model) = (&facts.signature.inputs, crate::rewrites::apply(&facts)?);
    let folder = c_string(file.folder().as_os_str().as_bytes())?;
    // SAFETY: every handle is live, and each pointer comes with its true length.
    unsafe {
        let options = make!(library, onnx_options_create(), onnx_options_destroy)?;
        call!(library, onnx_options_set_external_data_path(options.raw, folder.as_ptr()))?;
        // An axis that is given no length silently becomes 1.
        for (port, shape) in ports.iter().zip(shapes) {
            let (name, mut shape) = (c_string(port.name.as_bytes())?, shape.clone());
            let (name, axes, rank) = (name.as_ptr(), shape.as_mut_ptr(), shape.len());
            call!(library, onnx_options_set_input_parameter_shape(options.raw, name, axes, rank))?;
        }
        let (bytes, len) = (model.as_ptr().cast(), model.len());
        make!(library, parse_onnx_buffer(bytes, len, options.raw), program_destroy)
    }
}

fn target(library: &Library, name: &CStr) -> Result<Owned<sys::Target>> {
    // SAFETY: the name outlives the call.
    unsafe { make!(library, target_create(name.as_ptr()), target_destroy) }
}

/// MIGraphX takes files by path only, and ours may have none.
fn path_of(file: &File) -> Result<CString> {
    c_string(format!("/proc/self/fd/{}", file.as_raw_fd()).as_bytes())
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| error!(InvalidRequest, "a name or path holds a NUL"))
}
