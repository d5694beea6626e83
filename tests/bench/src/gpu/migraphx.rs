//! A MIGraphX program in this process, with its parameters bound once.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use migraphx_sys::{self as sys, Api};
use pillion_memory::Span;
use pillion_memory::device::{Current, Gpu, Stream, rocm_folder};

use super::hip_graph::Graph;
use super::peer::{Engine, Plan};

static API: LazyLock<Api> = LazyLock::new(|| {
    let in_rocm = rocm_folder().join("lib").join(sys::SONAME);
    let path = if in_rocm.exists() { &in_rocm } else { Path::new(sys::SONAME) };
    // SAFETY: that is the name of MIGraphX's C library.
    unsafe { Api::load(path.as_os_str()) }.expect("cannot load MIGraphX; set ROCM_PATH")
});

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        ensure!((API.$function)($($argument),*) == sys::SUCCESS, "migraphx_{} failed", stringify!($function))
    };
}

/// For a function whose first argument receives a new object.
macro_rules! make {
    ($function:ident($($argument:expr),*), $destroy:ident) => {{
        let mut raw = null_mut();
        call!($function(&mut raw $(, $argument)*));
        Owned(raw, API.$destroy)
    }};
}

struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> sys::Status);

pub struct Bound {
    graph: Option<Graph>,
    parameters: Owned<sys::ProgramParameters>,
    program: Owned<sys::Program>,
    tensors: Vec<Span>,
    _current: Current,
}

/// Call it before HIP is opened: the runtime must be the one that MIGraphX links.
pub fn load_runtime() -> Result<()> {
    // SAFETY: the name is static.
    drop(unsafe { make!(target_create(c"gpu".as_ptr()), target_destroy) });
    Ok(())
}

/// With MIGraphX's default options, which are the daemon's too.
pub fn compile(plan: Plan<'_>, gpu: Gpu) -> Result<()> {
    let (onnx, _current) = (std::fs::read(plan.subject.model())?, gpu.enter()?);
    // SAFETY: every handle is live, and each name and array outlives the call that copies it.
    unsafe {
        let options = make!(onnx_options_create(), onnx_options_destroy);
        for input in plan.subject.inputs() {
            let (name, mut shape) = (CString::new(&*input.name)?, input.shape(plan.rows));
            let (name, axes, rank) = (name.as_ptr(), shape.as_mut_ptr(), shape.len());
            call!(onnx_options_set_input_parameter_shape(options.0, name, axes, rank));
        }
        let program =
            make!(parse_onnx_buffer(onnx.as_ptr().cast(), onnx.len(), options.0), program_destroy);
        let target = make!(target_create(c"gpu".as_ptr()), target_destroy);
        let options = make!(compile_options_create(), compile_options_destroy);
        call!(program_compile(program.0, target.0, options.0));
        let options = make!(file_options_create(), file_options_destroy);
        call!(save(program.0, path_of(plan)?.as_ptr(), options.0));
    }
    Ok(())
}

fn path_of(plan: Plan<'_>) -> Result<CString> {
    Ok(CString::new(plan.program().as_os_str().as_bytes())?)
}

impl Bound {
    pub fn new(
        plan: Plan<'_>,
        tensors: &[Span],
        stream: &mut Stream,
        replays: bool,
    ) -> Result<Self> {
        let (mut count, _current) = (0, stream.gpu().enter()?);
        // SAFETY: every handle is live, `names` has room for all, and each buffer is checked to
        // have its parameter's size. An argument copies its shape.
        let mut bound = unsafe {
            let options = make!(file_options_create(), file_options_destroy);
            let program = make!(load(path_of(plan)?.as_ptr(), options.0), program_destroy);
            let shapes =
                make!(program_get_parameter_shapes(program.0), program_parameter_shapes_destroy);
            call!(program_parameter_shapes_size(&mut count, shapes.0));
            let mut names = vec![null(); count];
            call!(program_parameter_shapes_names(names.as_mut_ptr(), shapes.0));

            let parameters = make!(program_parameters_create(), program_parameters_destroy);
            for name in names {
                let (text, mut shape, mut bytes) = (CStr::from_ptr(name).to_str()?, null(), 0);
                let input = plan.subject.inputs().iter().position(|input| input.name == text);
                let output = text.contains("#output").then_some(tensors.len() - 1);
                let span =
                    &tensors[input.or(output).with_context(|| format!("nothing is {text}"))?];
                call!(program_parameter_shapes_get(&mut shape, shapes.0, name));
                call!(shape_bytes(&mut bytes, shape));
                ensure!(bytes == span.len(), "{text} takes {bytes} bytes, not {}", span.len());
                let argument =
                    make!(argument_create(shape, span.as_ptr().cast()), argument_destroy);
                call!(program_parameters_add(parameters.0, name, argument.0));
            }
            Self { graph: None, parameters, program, tensors: tensors.to_vec(), _current }
        };
        if replays {
            // A first run allocates, which a capture forbids.
            bound.run(stream)?;
            stream.wait()?;
            bound.graph = Some(Graph::capture(stream, || bound.queue(stream))?);
        }
        Ok(bound)
    }

    fn queue(&self, stream: &Stream) -> Result<()> {
        let (program, parameters, kind) = (self.program.0, self.parameters.0, c"ihipStream_t");
        // SAFETY: every handle is live, and the work is either captured or its memory held by `run`.
        drop(unsafe {
            make!(
                program_run_async(program, parameters, stream.as_ptr(), kind.as_ptr()),
                arguments_destroy
            )
        });
        Ok(())
    }
}

impl Engine for Bound {
    fn run(&mut self, stream: &mut Stream) -> Result<()> {
        self.tensors.iter().for_each(|tensor| stream.hold(tensor));
        match &self.graph {
            // SAFETY: the stream holds the tensors, and every caller waits while the program lives.
            Some(graph) => unsafe { graph.launch(stream) },
            None => self.queue(stream),
        }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `make!` paired the object with its destructor.
        unsafe { (self.1)(self.0) };
    }
}
