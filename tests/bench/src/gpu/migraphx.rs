//! A saved MIGraphX program in this process, with its parameters bound once.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::ensure;
use migraphx_sys::{self as sys, Api};
use pillion_memory::Span;
use pillion_memory::device::{Stream, rocm_folder};
use pillion_suite::OnDevice;

use super::InProcess;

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
    parameters: Owned<sys::ProgramParameters>,
    program: Owned<sys::Program>,
    buffers: [Span; 2],
}

/// Call it before HIP is opened: the runtime must be the one that MIGraphX links.
pub fn load_runtime() -> anyhow::Result<()> {
    // SAFETY: the name is static.
    drop(unsafe { make!(target_create(c"gpu".as_ptr()), target_destroy) });
    Ok(())
}

impl Bound {
    pub fn new(saved: &Path, input: &OnDevice, output: &OnDevice) -> anyhow::Result<Self> {
        let (path, _current) = (CString::new(saved.as_os_str().as_bytes())?, input.gpu.enter()?);
        let (mut count, mut names) = (0, [null(); 2]);
        // SAFETY: every handle is live, `names` is checked to have room, and each buffer is checked
        // to have its parameter's size. An argument copies its shape.
        unsafe {
            let options = make!(file_options_create(), file_options_destroy);
            let program = make!(load(path.as_ptr(), options.0), program_destroy);
            let shapes =
                make!(program_get_parameter_shapes(program.0), program_parameter_shapes_destroy);
            call!(program_parameter_shapes_size(&mut count, shapes.0));
            ensure!(
                count == names.len(),
                "expected an input and an output, got {count} parameters"
            );
            call!(program_parameter_shapes_names(names.as_mut_ptr(), shapes.0));

            let parameters = make!(program_parameters_create(), program_parameters_destroy);
            for name in names {
                let (text, mut shape, mut bytes) = (CStr::from_ptr(name).to_str()?, null(), 0);
                let span = if text.contains("#output") { &output.span } else { &input.span };
                call!(program_parameter_shapes_get(&mut shape, shapes.0, name));
                call!(shape_bytes(&mut bytes, shape));
                ensure!(bytes == span.len(), "{text} takes {bytes} bytes, not {}", span.len());
                let argument =
                    make!(argument_create(shape, span.as_ptr().cast()), argument_destroy);
                call!(program_parameters_add(parameters.0, name, argument.0));
            }
            Ok(Self { parameters, program, buffers: [input.span.clone(), output.span.clone()] })
        }
    }
}

impl InProcess for Bound {
    fn run(&mut self, stream: &mut Stream) -> anyhow::Result<()> {
        self.buffers.iter().for_each(|buffer| stream.hold(buffer));
        let (program, parameters, kind) = (self.program.0, self.parameters.0, c"ihipStream_t");
        // SAFETY: every handle is live, and the stream holds the memory that the run uses.
        drop(unsafe {
            make!(
                program_run_async(program, parameters, stream.as_ptr(), kind.as_ptr()),
                arguments_destroy
            )
        });
        Ok(())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `make!` paired the object with its destructor.
        unsafe { (self.1)(self.0) };
    }
}
