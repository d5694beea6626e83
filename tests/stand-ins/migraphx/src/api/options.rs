//! Targets, and the options for parsing, compiling and files.

use parking_lot::Mutex;

use super::{Array, Out, Text};
use crate::error::Error;
use crate::handle::Handle;
use crate::hip;
use crate::program::{CompileOptions, Target};
use crate::signature::OnnxOptions;

pub type Onnx = Handle<Mutex<OnnxOptions>>;
pub type Compile = Handle<Mutex<CompileOptions>>;
pub struct FileOptions;

export! {
    fn target_create(out: Out<Handle<Target>>, name: Text) {
        match name.read().as_str() {
            "ref" => out.set(Handle::new(Target::Ref)),
            "gpu" => hip::library().and_then(|_| out.set(Handle::new(Target::Gpu))),
            other => {
                let text = format!("Requested target '{other}' is not loaded or not supported");
                Err(Error::new("register_target.cpp", "make_target", text))
            }
        }
    }

    fn target_destroy(target: Handle<Target>) {
        target.destroy()
    }

    fn onnx_options_create(out: Out<Onnx>) {
        out.set(Handle::new(Mutex::default()))
    }

    fn onnx_options_set_input_parameter_shape(
        options: Onnx,
        name: Text,
        dims: Array<usize>,
        rank: usize,
    ) {
        options.get()?.lock().input_dims.insert(name.read(), dims.read(rank)?.into());
        Ok(())
    }

    fn onnx_options_set_default_dim_value(options: Onnx, value: usize) {
        options.get().map(|options| options.lock().default_dim = value)
    }

    fn onnx_options_set_external_data_path(options: Onnx, path: Text) {
        let folder = Some(path.read()).filter(|path| !path.is_empty()).map(Into::into);
        options.get().map(|options| options.lock().external_data_folder = folder)
    }

    fn onnx_options_destroy(options: Onnx) {
        options.destroy()
    }

    fn compile_options_create(out: Out<Compile>) {
        let options = CompileOptions { offload_copy: false, fast_math: true, exhaustive_tune: false };
        out.set(Handle::new(Mutex::new(options)))
    }

    fn compile_options_set_offload_copy(options: Compile, value: bool) {
        options.get().map(|options| options.lock().offload_copy = value)
    }

    fn compile_options_set_fast_math(options: Compile, value: bool) {
        options.get().map(|options| options.lock().fast_math = value)
    }

    fn compile_options_set_exhaustive_tune_flag(options: Compile, value: bool) {
        options.get().map(|options| options.lock().exhaustive_tune = value)
    }

    fn compile_options_destroy(options: Compile) {
        options.destroy()
    }

    fn file_options_create(out: Out<Handle<FileOptions>>) {
        out.set(Handle::new(FileOptions))
    }

    fn file_options_destroy(options: Handle<FileOptions>) {
        options.destroy()
    }
}
