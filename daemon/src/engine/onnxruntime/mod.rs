//! ONNX Runtime on the CPU or on an NVIDIA GPU, with inputs and outputs bound where they lie.

mod cuda;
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
use pillion_memory::device::Gpu;
use pillion_protocol::{DType, Error, Result, error};

pub use self::library::{check_library, set_threads, threads};
use self::shapes::OutputShapes;
use self::value::{Memory, Value};
use super::source::OnnxModel;
use super::{Engine, Finished, Job, Opened, Wanted, can_bind};
use crate::tensor::signature::{Port, Signature};
use crate::tensor::{Few, Layout, Pool, Tensor};

/// Its engines share the session, and with it the weights.
struct Model {
    session: Session,
    gpu: Option<Gpu>,
    signature: Signature,
    input_names: Vec<CString>,
    output_names: Vec<CString>,
}

struct Instance {
    model: Arc<Model>,
    host: Memory,
    device: Option<Memory>,
    pool: Pool,
    shapes: OutputShapes,
    finished: Finished,
}

pub fn open(model: &OnnxModel, gpu: Option<Gpu>, keeps_memory: bool) -> Result<Arc<dyn Opened>> {
    let refused = |cause: ort::Error| error!(ModelError, "ONNX Runtime refused the model: {cause}");
    let mut builder = Session::builder(library::environment()?).map_err(refused)?;
    if !keeps_memory {
        // SAFETY: the options are live.
        unsafe {
            check((ort::api().DisableCpuMemArena)(builder.ptr_mut()))?;
            check((ort::api().DisableMemPattern)(builder.ptr_mut()))?;
        }
    }
    gpu.map(|gpu| cuda::add_provider(&mut builder, gpu)).transpose()?;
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
    Ok(Arc::new(Model {
        session: session.map_err(refused)?,
        gpu,
        signature,
        input_names,
        output_names,
    }))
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

    fn has_roaming_engines(&self) -> bool {
        self.gpu.is_none()
    }

    fn engine(self: Arc<Self>) -> Result<Box<dyn Engine>> {
        let (host, device) = (Memory::host()?, self.gpu.map(Memory::cuda).transpose()?);
        let (pool, shapes, finished) = Default::default();
        Ok(Box::new(Instance { model: self, host, device, pool, shapes, finished }))
    }
}

impl Engine for Instance {
    fn memory(&self) -> Option<Gpu> {
        self.model.gpu
    }

    fn can_bind(&self, tensor: &Tensor) -> bool {
        let is_for_host = tensor.layout.dtype == DType::Bytes || tensor.data.is_empty();
        can_bind(self.model.gpu.filter(|_| !is_for_host), tensor)
    }

    fn predict(&self, inputs: &[Tensor], output: usize) -> Option<Layout> {
        self.shapes.predict(&self.model.signature, inputs, output)
    }

    fn submit(&mut self, job: &mut Job) -> Result<()> {
        if self.model.gpu.is_some() {
            self.offer_device_memory(job)?;
        }
        let mut outputs = self.run(job);
        // An offer of the wrong shape fails the whole run.
        if outputs.is_err() && job.outputs.iter().any(|wanted| wanted.offer.is_some()) {
            job.outputs.iter_mut().for_each(|wanted| wanted.offer = None);
            outputs = self.run(job);
        }
        let outputs = outputs?;
        self.shapes.learn(job, &outputs);
        self.finished.push(outputs.into_iter().map(Ok))
    }

    fn complete(&mut self, outputs: &mut Vec<Tensor>) -> Result<()> {
        self.finished.pop(outputs)
    }
}

impl Instance {
    /// An output that is given no place is copied to the host.
    fn offer_device_memory(&mut self, job: &mut Job) -> Result<()> {
        let ports = &self.model.signature.outputs;
        for wanted in job
            .outputs
            .iter_mut()
            .filter(|wanted| wanted.offer.is_none() && !ports[wanted.index].private)
        {
            let layout = self.predict(&job.inputs, wanted.index);
            if let Some(layout) = layout.filter(|layout| layout.size().is_ok_and(|size| size > 0)) {
                wanted.offer = Some(self.pool.tensor(self.model.gpu, layout)?);
            }
        }
        Ok(())
    }

    fn run(&self, job: &Job) -> Result<Few<Tensor>> {
        let Model { session, input_names, output_names, .. } = &*self.model;
        let bind = |tensor: &Tensor| {
            Value::of(tensor, tensor.data.gpu().and(self.device.as_ref()).unwrap_or(&self.host))
        };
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
        // each value. A session may run on several threads at once, and waits for its GPU.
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
        let made = offers.iter().zip(output_values);
        let made: Few<_> =
            made.map(|(offer, value)| offer.is_none().then(|| adopt(value))).collect();
        let result = |(wanted, made): (&Wanted, Option<Value>)| match made {
            Some(value) => Some(value.into_tensor()),
            None => wanted.offer.clone().map(Ok),
        };
        job.outputs.iter().zip(made).filter_map(result).collect()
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
