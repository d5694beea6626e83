//! One MIGraphX program: a model compiled for one set of input shapes.

use std::ffi::{CStr, CString};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use migraphx_sys as sys;
use pillion_memory::{Backing, Span};
use pillion_protocol::{Result, error, fail};

use super::library::{Library, Owned, Strided, call, make};
use crate::engine::ModelFile;
use crate::tensor::copy::pack;
use crate::tensor::signature::Port;
use crate::tensor::{Layout, Tensor};

pub struct Program {
    library: &'static Library,
    raw: Owned<sys::Program>,
    /// Owns the shapes that `parameters` point to.
    _shapes: Owned<sys::ProgramParameterShapes>,
    pub parameters: Vec<Parameter>,
}

pub struct Parameter {
    pub name: CString,
    pub shape: Strided,
    raw: *const sys::Shape,
}

/// What a run returned. It shares ownership of all its memory except the inputs.
struct Results {
    arguments: Owned<sys::Arguments>,
    _inputs: Vec<Span>,
}

// SAFETY: arguments are plain memory under a thread-safe reference count.
unsafe impl Send for Results {}
// SAFETY: once shared as a `Backing`, it is only dropped.
unsafe impl Sync for Results {}

impl Backing for Results {}

impl Program {
    pub fn compile(file: &ModelFile, ports: &[Port], layouts: &[Layout]) -> Result<Self> {
        let library = Library::get()?;
        // SAFETY: every handle is live, and each pointer comes with its true length.
        let raw = unsafe {
            let options = make!(library, onnx_options_create(), onnx_options_destroy)?;
            let folder = c_string(file.folder().as_os_str().as_bytes())?;
            call!(library, onnx_options_set_external_data_path(options.raw, folder.as_ptr()))?;
            // An axis that is given no length silently becomes 1.
            for (port, layout) in ports.iter().zip(layouts) {
                let (name, mut shape) = (c_string(port.name.as_bytes())?, layout.shape.to_vec());
                let (name, axes, rank) = (name.as_ptr(), shape.as_mut_ptr(), shape.len());
                call!(
                    library,
                    onnx_options_set_input_parameter_shape(options.raw, name, axes, rank)
                )?;
            }
            let (bytes, len) = (file.bytes.as_ptr().cast(), file.bytes.len());
            make!(library, parse_onnx_buffer(bytes, len, options.raw), program_destroy)?
        };
        Self::finish(library, raw, true)
    }

    pub fn load(file: &ModelFile, needs_compiling: bool) -> Result<Self> {
        let library = Library::get()?;
        // MIGraphX loads by path only, and the client's path may not be ours.
        let path = c_string(format!("/proc/self/fd/{}", file.file.as_raw_fd()).as_bytes())?;
        // SAFETY: the path and the options outlive the call.
        let raw = unsafe {
            let options = make!(library, file_options_create(), file_options_destroy)?;
            make!(library, load(path.as_ptr(), options.raw), program_destroy)?
        };
        Self::finish(library, raw, needs_compiling)
    }

    fn finish(library: &'static Library, raw: Owned<sys::Program>, compile: bool) -> Result<Self> {
        // SAFETY: every handle is live, `names` has room for all of them, and the names and
        // shapes that come back live as long as `shapes`.
        unsafe {
            if compile {
                let target = make!(library, target_create(c"ref".as_ptr()), target_destroy)?;
                let options = make!(library, compile_options_create(), compile_options_destroy)?;
                call!(library, program_compile(raw.raw, target.raw, options.raw))?;
            }
            let shapes = make!(
                library,
                program_get_parameter_shapes(raw.raw),
                program_parameter_shapes_destroy
            )?;
            let mut count = 0;
            call!(library, program_parameter_shapes_size(&mut count, shapes.raw))?;
            let mut names = vec![ptr::null(); count];
            call!(library, program_parameter_shapes_names(names.as_mut_ptr(), shapes.raw))?;
            let mut parameters = Vec::new();
            for name in names {
                let mut shape = ptr::null();
                call!(library, program_parameter_shapes_get(&mut shape, shapes.raw, name))?;
                let name = CStr::from_ptr(name).to_owned();
                parameters.push(Parameter { name, shape: library.describe(shape)?, raw: shape });
            }
            // They come in hash order.
            parameters.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(Self { library, raw, _shapes: shapes, parameters })
        }
    }

    pub fn output_shapes(&self) -> Result<Vec<Strided>> {
        let library = self.library;
        // SAFETY: the program is live, and each shape is read while `shapes` is.
        unsafe {
            let shapes = make!(library, program_get_output_shapes(self.raw.raw), shapes_destroy)?;
            let (mut count, mut shape) = (0, ptr::null());
            call!(library, shapes_size(&mut count, shapes.raw))?;
            let describe = |index| {
                call!(library, shapes_get(&mut shape, shapes.raw, index))?;
                library.describe(shape)
            };
            (0..count).map(describe).collect()
        }
    }

    /// `inputs` are in the order of `parameters`. Gives every output.
    pub fn run(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let library = self.library;
        // SAFETY: every handle is live. Each buffer is checked to be of its parameter's type and
        // size, and `Results` keeps it alive for outputs that are views of it.
        unsafe {
            let bound = make!(library, program_parameters_create(), program_parameters_destroy)?;
            for (parameter, input) in self.parameters.iter().zip(inputs) {
                parameter.check(input)?;
                let buffer = input.data.as_ptr().cast();
                let argument =
                    make!(library, argument_create(parameter.raw, buffer), argument_destroy)?;
                call!(
                    library,
                    program_parameters_add(bound.raw, parameter.name.as_ptr(), argument.raw)
                )?;
            }
            let arguments =
                make!(library, program_run(self.raw.raw, bound.raw), arguments_destroy)?;
            let _inputs = inputs.iter().map(|input| input.data.clone()).collect();
            let results = Arc::new(Results { arguments, _inputs });
            let mut count = 0;
            call!(library, arguments_size(&mut count, results.arguments.raw))?;
            (0..count).map(|index| output(library, &results, index)).collect()
        }
    }
}

impl Parameter {
    fn check(&self, input: &Tensor) -> Result<()> {
        let Strided { layout, bytes, .. } = &self.shape;
        if !self.shape.is_row_major() {
            fail!(ModelError, "the program takes {:?} in an order other than row-major", self.name);
        }
        if layout.dtype != input.layout.dtype || *bytes != input.data.len() {
            fail!(
                ModelError,
                "the program takes {:?} as {layout}, got {}",
                self.name,
                input.layout
            );
        }
        Ok(())
    }
}

fn output(library: &Library, results: &Arc<Results>, index: usize) -> Result<Tensor> {
    let (mut argument, mut shape, mut buffer) = (ptr::null(), ptr::null(), ptr::null_mut());
    // SAFETY: the calls check `index`, and what they give lives as long as `results`.
    let shape = unsafe {
        call!(library, arguments_get(&mut argument, results.arguments.raw, index))?;
        call!(library, argument_shape(&mut shape, argument))?;
        library.describe(shape)?
    };
    if shape.layout.size()? == 0 {
        return Tensor::zeros(shape.layout);
    }
    // SAFETY: the argument is live, and not empty.
    unsafe { call!(library, argument_buffer(&mut buffer, argument)) }?;
    let start =
        NonNull::new(buffer.cast()).ok_or_else(|| error!(ModelError, "an output has no memory"))?;
    // SAFETY: an argument's buffer has as many bytes as its shape says, while `results` lives.
    let data = unsafe { Span::from_raw(start, shape.bytes, results.clone()) };
    if shape.is_row_major() {
        return Ok(Tensor { layout: shape.layout, data });
    }
    let element = shape.layout.dtype.size().unwrap_or(1);
    let packed = pack(&data.to_vec(), &shape.layout.shape, &shape.strides, element);
    Tensor::from_bytes(shape.layout, &packed.unwrap_or_default())
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| error!(InvalidRequest, "a name or path holds a NUL"))
}
