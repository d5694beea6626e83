//! One MIGraphX program: its parameters, and a run with given buffers.

use std::ffi::{CStr, CString};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use foldhash::HashMap;
use migraphx_sys as sys;
use pillion_gpu::Stream;
use pillion_memory::device::Gpu;
use pillion_memory::{Backing, Span};
use pillion_protocol::{Result, error};
use pillion_tensor::Few;

use super::library::{Library, Owned, Strided, call, make};

/// Then comes the output's index. From ROCm 7.2.3, one of 10 or more reads `:00010`.
const OUTPUT_PREFIX: &str = "main:#output_";
const KEPT_BINDINGS: usize = 64;

pub struct Program {
    library: &'static Library,
    raw: Owned<sys::Program>,
    /// Owns the shapes that `parameters` point to.
    _shapes: Owned<sys::ProgramParameterShapes>,
    pub parameters: Vec<Parameter>,
    pub outputs: Vec<Strided>,
}

// SAFETY: a program has no tie to a thread, and its shapes never change. `run` asks its caller for
// exclusive use.
unsafe impl Send for Program {}
// SAFETY: as for `Send`.
unsafe impl Sync for Program {}

pub struct Parameter {
    pub name: CString,
    /// The output whose result lies somewhere in it. `None` for an input.
    pub output: Option<usize>,
    /// `None` for one that holds several tensors.
    pub shape: Option<Strided>,
    pub bytes: usize,
    raw: *const sys::Shape,
}

/// What a program's runs have been bound to, by the buffers' addresses. It keeps no memory.
#[derive(Default)]
pub struct Bindings(HashMap<Few<usize>, Owned<sys::ProgramParameters>>);

// SAFETY: parameters are plain data, with no tie to a thread.
unsafe impl Send for Bindings {}

/// What a run returned. It keeps alive any memory that the run allocated.
pub struct Results {
    arguments: Owned<sys::Arguments>,
    /// Where the outputs lie.
    gpu: Option<Gpu>,
}

// SAFETY: arguments are plain memory under a thread-safe reference count.
unsafe impl Send for Results {}
// SAFETY: a shared reference only reads them.
unsafe impl Sync for Results {}

impl Backing for Results {
    fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }
}

impl Program {
    pub fn new(raw: Owned<sys::Program>) -> Result<Self> {
        let library = Library::get()?;
        let (mut count, mut shape) = (0, ptr::null());
        // SAFETY: every handle is live, `names` has room for all of them, and the names and
        // shapes that come back live as long as the collection that gave them.
        unsafe {
            let shapes = make!(
                library,
                program_get_parameter_shapes(raw.raw),
                program_parameter_shapes_destroy
            )?;
            call!(library, program_parameter_shapes_size(&mut count, shapes.raw))?;
            let mut names = vec![ptr::null(); count];
            call!(library, program_parameter_shapes_names(names.as_mut_ptr(), shapes.raw))?;
            let mut parameters = Vec::new();
            for name in names {
                call!(library, program_parameter_shapes_get(&mut shape, shapes.raw, name))?;
                let name = CStr::from_ptr(name).to_owned();
                let digits = name.to_str().ok().and_then(|name| name.strip_prefix(OUTPUT_PREFIX));
                let output = digits.and_then(|digits| digits.trim_start_matches(':').parse().ok());
                let described = match library.describe(shape) {
                    Err(_) if output.is_some() => None,
                    described => Some(described?),
                };
                let mut bytes = 0;
                call!(library, shape_bytes(&mut bytes, shape))?;
                parameters.push(Parameter { name, output, shape: described, bytes, raw: shape });
            }
            // They come in hash order.
            parameters.sort_by(|a, b| a.name.cmp(&b.name));

            let outputs = output_shapes(&raw)?;
            Ok(Self { library, raw, _shapes: shapes, parameters, outputs })
        }
    }

    /// With a stream, it returns before the work is done. After an error, work may be left in a
    /// stream of the library's own.
    ///
    /// # Safety
    /// `bindings` must be this program's only ones, and all of its runs must use one stream.
    /// `buffers` must have the order and sizes of `parameters`, and lie where the program expects
    /// them.
    pub unsafe fn run(
        &self,
        bindings: &mut Bindings,
        buffers: &[Span],
        stream: Option<&Stream>,
    ) -> Result<Arc<Results>> {
        let (library, program, bound) = (self.library, self.raw.raw, self.bind(bindings, buffers)?);
        // SAFETY: every handle is live, the stream goes on to hold the buffers, and the rest is the
        // caller's promise.
        let arguments = unsafe {
            match stream {
                Some(stream) => make!(
                    library,
                    program_run_async(program, bound, stream.as_ptr(), c"ihipStream_t".as_ptr()),
                    arguments_destroy
                ),
                None => make!(library, program_run(program, bound), arguments_destroy),
            }
        };
        stream.inspect(|stream| stream.hold(buffers));
        Ok(Arc::new(Results { arguments: arguments?, gpu: stream.map(Stream::gpu) }))
    }

    fn bind(
        &self,
        Bindings(known): &mut Bindings,
        buffers: &[Span],
    ) -> Result<*mut sys::ProgramParameters> {
        let addresses: Few<_> = buffers.iter().map(|buffer| buffer.as_ptr().addr()).collect();
        if let Some(bound) = known.get(&addresses) {
            return Ok(bound.raw);
        }
        if known.len() >= KEPT_BINDINGS {
            known.clear();
        }
        let library = self.library;
        // SAFETY: every handle is live, and the calls only note the addresses.
        unsafe {
            let bound = make!(library, program_parameters_create(), program_parameters_destroy)?;
            for (Parameter { name, raw, .. }, buffer) in self.parameters.iter().zip(buffers) {
                let argument = make!(
                    library,
                    argument_create(*raw, buffer.as_ptr().cast()),
                    argument_destroy
                )?;
                call!(library, program_parameters_add(bound.raw, name.as_ptr(), argument.raw))?;
            }
            Ok(known.entry(addresses).or_insert(bound).raw)
        }
    }
}

pub fn output_shapes(program: &Owned<sys::Program>) -> Result<Vec<Strided>> {
    let (library, mut count, mut shape) = (Library::get()?, 0, ptr::null());
    // SAFETY: every handle is live, and a shape lives as long as the collection that gave it.
    unsafe {
        let shapes = make!(library, program_get_output_shapes(program.raw), shapes_destroy)?;
        call!(library, shapes_size(&mut count, shapes.raw))?;
        let describe = |index| {
            call!(library, shapes_get(&mut shape, shapes.raw, index))?;
            library.describe(shape)
        };
        (0..count).map(describe).collect()
    }
}

impl Results {
    /// An output's shape and memory, and whether that is in one of the run's `buffers`.
    pub fn output(
        self: &Arc<Self>,
        index: usize,
        buffers: &[Span],
    ) -> Result<(Strided, Span, bool)> {
        let library = Library::get()?;
        let (mut argument, mut shape, mut buffer) = (ptr::null(), ptr::null(), ptr::null_mut());
        // SAFETY: the calls check `index`, and what they give lives as long as `self`.
        let shape = unsafe {
            call!(library, arguments_get(&mut argument, self.arguments.raw, index))?;
            call!(library, argument_shape(&mut shape, argument))?;
            library.describe(shape)?
        };
        if shape.layout.size()? == 0 {
            return Ok((shape, Span::private(0).map_err(pillion_tensor::memory_error)?, true));
        }
        // SAFETY: the argument is live, and not empty.
        unsafe { call!(library, argument_buffer(&mut buffer, argument)) }?;
        let inside = |span: &Span| {
            span.slice(buffer.addr().checked_sub(span.as_ptr().addr())?, shape.bytes).ok()
        };
        if let Some(span) = buffers.iter().find_map(inside) {
            return Ok((shape, span, true));
        }
        let start = NonNull::new(buffer.cast())
            .ok_or_else(|| error!(ModelError, "an output has no memory"))?;
        // SAFETY: an argument's buffer has as many bytes as its shape says. On a GPU, the caller
        // copies from it before the program runs again or goes.
        let span = unsafe { Span::from_raw(start, shape.bytes, self.clone()) };
        Ok((shape, span, false))
    }
}
