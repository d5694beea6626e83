//! ONNX Runtime on the CPU, with inputs and outputs bound where they lie.

mod library;
mod shapes;
mod value;

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;

use bytes::Bytes;
use ort::AsPointer;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use pillion_protocol::{Error, Result, error};
use smallvec::SmallVec;

pub use self::library::set_threads;
use self::shapes::OutputShapes;
use self::value::{Memory, Value};
use super::source::OnnxModel;
use super::{Engine, Finished, Job, Opened};
use crate::tensor::signature::{Port, Signature};
use crate::tensor::{Layout, Tensor};

/// Instances share the session, and with it the weights.
struct Model {
    session: Session,
    signature: Signature,
    input_names: Vec<CString>,
    output_names: Vec<CString>,
}

struct Instance {
    model: Arc<Model>,
    memory: Memory,
    shapes: OutputShapes,
    finished: Finished,
}

pub fn open(model: &OnnxModel) -> Result<Arc<dyn Opened>> {
    let refused = |cause: ort::Error| error!(ModelError, "ONNX Runtime refused the model: {cause}");
    let mut builder = Session::builder(library::environment()?).map_err(refused)?;
    let session = if model.facts.external.has_nested_tensors {
        // ONNX Runtime takes these from files only.
        builder.commit_from_file(&model.file.path)
    } else {
        // Left to itself it would map the files, and crash when someone saves over them.
        let _weights = lend_external_files(&mut builder, model)?;
        builder.commit_from_memory(&model.file.bytes)
    };
    let signature = model.facts.signature.clone();
    let names = |ports: &[Port]| {
        ports.iter().map(|port| CString::new(&*port.name).unwrap_or_default()).collect()
    };
    let (input_names, output_names) = (names(&signature.inputs), names(&signature.outputs));
    Ok(Arc::new(Model { session: session.map_err(refused)?, signature, input_names, output_names }))
}

/// The result must live until the session is made, which copies what it needs.
fn lend_external_files(builder: &mut SessionBuilder, model: &OnnxModel) -> Result<Vec<Bytes>> {
    let contents = model.read_external_files()?;
    for (name, bytes) in model.facts.external.files.keys().zip(&contents) {
        let name = CString::new(name.as_os_str().as_encoded_bytes()).unwrap_or_default();
        let (name, start, len) = (name.as_ptr(), bytes.as_ptr().cast_mut().cast(), bytes.len());
        let add = ort::api().AddExternalInitializersFromMemory;
        // SAFETY: each array has one entry, the name is copied, and the bytes are only read.
        check(unsafe { add(builder.ptr_mut(), &name, &start, &len, 1) })?;
    }
    Ok(contents)
}

impl Opened for Model {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn instance(self: Arc<Self>) -> Result<Box<dyn Engine>> {
        let (memory, shapes) = (Memory::new()?, OutputShapes::default());
        Ok(Box::new(Instance { model: self, memory, shapes, finished: Finished::default() }))
    }
}

impl Engine for Instance {
    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        self.shapes.predict(&self.model.signature, inputs, output)
    }

    fn submit(&mut self, mut job: Job) -> Result<()> {
        let mut outputs = self.run(&job);
        // An offer of the wrong shape fails the whole run.
        if outputs.is_err() && job.outputs.iter().any(|wanted| wanted.offer.is_some()) {
            job.outputs.iter_mut().for_each(|wanted| wanted.offer = None);
            outputs = self.run(&job);
        }
        let outputs = outputs?;
        self.shapes.learn(&job, &outputs);
        self.finished.push(outputs)
    }

    fn complete(&mut self) -> Result<Vec<Tensor>> {
        self.finished.pop()
    }
}

impl Instance {
    fn run(&self, job: &Job) -> Result<Vec<Tensor>> {
        type Few<T> = SmallVec<[T; 4]>;
        let Model { session, input_names, output_names, .. } = &*self.model;
        let bind = |tensor| Value::of(tensor, &self.memory);
        let inputs: Few<Value> = job.inputs.iter().map(bind).collect::<Result<_>>()?;
        let offers = job.outputs.iter().map(|wanted| wanted.offer.as_ref().map(bind).transpose());
        let offers: Few<Option<Value>> = offers.collect::<Result<_>>()?;

        let input_names: Few<*const c_char> =
            input_names.iter().map(|name| name.as_ptr()).collect();
        let input_values: Few<_> = inputs.iter().map(|value| value.as_ptr().cast_const()).collect();
        let output_names: Few<*const c_char> =
            job.outputs.iter().map(|wanted| output_names[wanted.index].as_ptr()).collect();
        let mut output_values: Few<_> = offers
            .iter()
            .map(|offer| offer.as_ref().map_or(ptr::null_mut(), Value::as_ptr))
            .collect();
        // SAFETY: each array has the length given and outlives the call, as does the memory under
        // each value. A session may run on several threads at once.
        check(unsafe {
            (ort::api().Run)(
                session.ptr().cast_mut(),
                ptr::null(),
                input_names.as_ptr(),
                input_values.as_ptr(),
                input_values.len().min(input_names.len()),
                output_names.as_ptr(),
                output_names.len(),
                output_values.as_mut_ptr(),
            )
        })?;

        // SAFETY: the run succeeded, so it put a new value wherever it found a null.
        let adopt = |value| unsafe { Value::adopt(value, &job.inputs, self.model.clone()) };
        let made = offers.into_iter().zip(output_values);
        let values: Few<Value> =
            made.map(|(offer, value)| offer.unwrap_or_else(|| adopt(value))).collect();
        values.into_iter().map(Value::into_tensor).collect()
    }
}

fn check(status: ort::sys::OrtStatusPtr) -> Result<()> {
    // SAFETY: every status passed here has just come from the API, and is used only once.
    unsafe { ort::Error::result_from_status(status) }.map_err(|cause| run_error(&cause))
}

fn run_error(cause: &ort::Error) -> Error {
    match cause.code() {
        ort::ErrorCode::InvalidArgument => error!(InvalidRequest, "ONNX Runtime: {cause}"),
        _ => error!(ModelError, "ONNX Runtime: {cause}"),
    }
}
