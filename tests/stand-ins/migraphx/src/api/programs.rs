//! Making, running and destroying programs.

use std::ffi::CString;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use stand_in_machine::Event;

use super::arguments::Arguments;
use super::options::{Compile, FileOptions, Onnx};
use super::shapes::{ParameterShapes, Shapes};
use super::{Array, Out, Text};
use crate::context::{Context, Queue};
use crate::element::Precision;
use crate::error::{Error, Result, pass};
use crate::handle::Handle;
use crate::program::{Guarded, Plan, Program, Target};
use crate::run::{Parameters, run};
use crate::runtime::Model;
use crate::signature::{OnnxOptions, Signature, parse};
use crate::{MACHINE, mxr, release};

type Bound = Handle<Mutex<Parameters>>;

/// Nothing can destroy this handle, and it shares the program's device memory. So a program whose
/// context was ever asked for never gives that memory back.
struct SharedContext(Option<Arc<Context>>);

export! {
    fn program_create(out: Out<Handle<Guarded>>) {
        give(out, Program::parsed(Signature::default(), Model::share(Vec::new()))?)
    }

    fn parse_onnx_buffer(out: Out<Handle<Guarded>>, data: Array<u8>, size: usize, options: Onnx) {
        give_parsed(out, data.read(size)?, &options.get()?.lock().clone())
    }

    fn parse_onnx(out: Out<Handle<Guarded>>, path: Text, options: Onnx) {
        let (path, mut options) = (path.read(), options.get()?.lock().clone());
        let file = fs::read(&path).map_err(|_| {
            let text = format!("PARSE_FROM: Failed reading onnx file: {path}");
            Error::new("onnx/onnx_parser.cpp", "parse_from", text)
        })?;
        let beside = Path::new(&path).parent().map(Path::to_owned);
        options.external_data_folder = options.external_data_folder.or(beside);
        give_parsed(out, &file, &options)
    }

    fn load(out: Out<Handle<Guarded>>, path: Text, options: Handle<FileOptions>) {
        options.get()?;
        give(out, mxr::load(&path.read())?)
    }

    fn save(program: Handle<Guarded>, path: Text, options: Handle<FileOptions>) {
        options.get()?;
        mxr::save(&program.get()?.read(), &path.read())
    }

    fn quantize_fp16(program: Handle<Guarded>) {
        quantize(program, Precision::Fp16)
    }

    fn quantize_bf16(program: Handle<Guarded>) {
        if release() < (7, 0, 0) {
            MACHINE.violation("migraphx_quantize_bf16 does not exist before ROCm 7.0");
        }
        quantize(program, Precision::Bf16)
    }

    fn program_compile(program: Handle<Guarded>, target: Handle<Target>, options: Compile) {
        let (target, options) = (*target.get()?, *options.get()?.lock());
        program.get()?.change(|plan, model| Program::new(plan.compile(target, options)?, model))
    }

    fn program_get_parameter_shapes(out: Out<Handle<ParameterShapes>>, program: Handle<Guarded>) {
        let parameters = program.get()?.read().plan.parameters_in_hash_order().into_iter();
        let entry = |(name, shape)| (CString::new(name).unwrap_or_default(), Arc::new(shape));
        out.set(Handle::new(parameters.map(entry).collect()))
    }

    fn program_get_output_shapes(out: Out<Handle<Shapes>>, program: Handle<Guarded>) {
        let results = &program.get()?.read().plan.layout.results;
        out.set(Handle::new(results.iter().map(|it| Arc::new(it.shape.clone())).collect()))
    }

    fn program_run(out: Out<Handle<Arguments>>, program: Handle<Guarded>, parameters: Bound) {
        out.set(start(program, parameters, None)?)
    }

    fn program_run_async(
        out: Out<Handle<Arguments>>,
        program: Handle<Guarded>,
        parameters: Bound,
        stream: usize,
        type_name: Text,
    ) {
        out.set(start(program, parameters, Some(Queue { stream, type_name: type_name.read() }))?)
    }

    fn program_experimental_get_context(out: Out<Handle<SharedContext>>, program: Handle<Guarded>) {
        let program = program.get()?.read();
        if program.plan.target.is_none() {
            MACHINE.violation("a program has no context until it is compiled");
        }
        pass(program.event("get_context"))?;
        out.set(Handle::new(SharedContext(program.context)))
    }

    fn context_finish(context: Handle<SharedContext>) {
        let Some(context) = &context.get()?.0 else { return Ok(()) };
        pass(Event::new("context_finish").device(context.device.index))?;
        context.finish()
    }

    fn program_destroy(program: Handle<Guarded>) {
        let Ok(guarded) = program.get() else { return Ok(()) };
        let _caller = guarded.enter();
        pass(guarded.read().event("program_destroy"))?;
        program.destroy()
    }
}

fn give(out: Out<Handle<Guarded>>, program: Program) -> Result {
    out.set(Handle::new(Guarded::new(program)))
}

fn give_parsed(out: Out<Handle<Guarded>>, file: &[u8], options: &OnnxOptions) -> Result {
    let (signature, model) = parse(file, options)?;
    give(out, Program::parsed(signature, model)?)
}

fn quantize(program: Handle<Guarded>, precision: Precision) -> Result {
    program.get()?.change(|plan, model| Program::new(Plan { precision, ..plan }, model))
}

fn start(
    program: Handle<Guarded>,
    parameters: Bound,
    queue: Option<Queue>,
) -> Result<Handle<Arguments>> {
    let (program, parameters) = (program.get()?, parameters.get()?.lock().clone());
    let _caller = program.enter();
    // SAFETY: `migraphx_argument_create` asks for a buffer of the shape's size.
    let results = unsafe { run(&program.read(), &parameters, queue) }?;
    Ok(Handle::new(results.into_iter().map(Arc::new).collect()))
}
