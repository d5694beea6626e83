//! One run of a shared model.

use std::borrow::Cow;
use std::ptr;

use pillion::{Device, Input, Model, Response, raw};
use smallvec::SmallVec;

use super::repeats::Places;
use crate::session::Session;
use crate::session::shared_model::{Loaded, SharedModel};
use crate::status::{Result, Status};
use crate::value::{self, Memory, Tensor, Value};

pub const UNFIT: &str = "a shared model takes only dense tensors of the usual types, on the host or \
                         in CUDA's or HIP's memory";

#[derive(Default)]
pub struct Call<'a> {
    pub inputs: SmallVec<[(Cow<'a, str>, Tensor); 4]>,
    pub outputs: SmallVec<[(Cow<'a, str>, Place); 4]>,
}

/// Where an output is to lie.
pub enum Place {
    New(Memory),
    Given(Tensor),
}

/// For each output, a new value unless its place was given.
pub type Values = SmallVec<[Option<Value>; 4]>;

impl Place {
    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self, Self::New(Memory::Gpu(..)) | Self::Given(Tensor { is_on_gpu: true, .. }))
    }
}

impl Call<'_> {
    /// The reason, if only ONNX Runtime takes it. That takes any shape for a scalar.
    pub fn obstacle(&self, session: &Session) -> Option<String> {
        for (name, Tensor { shape, .. }) in self.inputs.iter().filter(|it| !it.1.shape.is_empty()) {
            let scalar = session.scalars.iter().find(|(scalar, _)| scalar == name);
            if scalar.is_some_and(|&(_, may_have_an_axis)| !may_have_an_axis || shape[..] != [1]) {
                return Some(format!("it is given {shape:?} for the scalar {name:?}"));
            }
        }
        let names = || self.outputs.iter().map(|(name, _)| name);
        let twice = names().enumerate().find(|&(at, name)| names().take(at).any(|it| it == name));
        twice.map(|(_, name)| format!("it is asked for {name:?} twice"))
    }

    pub fn run(&self, session: &Session, model: &SharedModel) -> Result<Values> {
        if self.outputs.is_empty() {
            return Err(Status::invalid("At least one output should be requested."));
        }
        model.call(!self.may_overwrite_an_input(), |loaded, is_resent| {
            let mut repeats = loaded.repeats.try_lock().filter(|_| !is_resent);
            if let Some(repeats) = &mut repeats
                && let Some((response, places)) = repeats.run(self)?
            {
                return Ok(self.deliver(session, response, places));
            }
            let resending = is_resent.then(|| raw::resending(&loaded.model));
            let model = resending.as_ref().unwrap_or(&loaded.model);
            // Other threads may use the prepared call meanwhile.
            drop(repeats);
            let response = self.infer(session, loaded, model)?;
            if let Some(mut repeats) = loaded.repeats.try_lock() {
                repeats.note(self, loaded, &response);
            }
            Ok(self.deliver(session, response, &[]))
        })?
    }

    /// If so, a run that was interrupted cannot be sent again. Places on the host are filled later.
    fn may_overwrite_an_input(&self) -> bool {
        self.outputs.iter().any(|(_, place)| match place {
            Place::Given(place) if place.is_on_gpu => {
                self.inputs.iter().any(|(_, input)| input.overlaps(place))
            }
            _ => false,
        })
    }

    fn infer(
        &self,
        session: &Session,
        Loaded { client, .. }: &Loaded,
        model: &Model,
    ) -> pillion::Result<Response> {
        let (mut request, mut gpu) = (model.request(), None);
        for (name, tensor) in &self.inputs {
            let device = tensor.device()?;
            let input = match tensor.view(client, device.as_ref())? {
                Some(view) => Input::from(&view),
                None => tensor.input().map_err(|cause| raw::error!(InvalidRequest, "{cause}"))?,
            };
            (request, gpu) = (request.input(name, input), gpu.or(device));
        }
        for (name, place) in &self.outputs {
            let (device, view) = match place {
                Place::New(Memory::Gpu(memory, number)) => {
                    // ONNX Runtime calls an AMD GPU's memory "Cuda" too.
                    let is_amd = *memory == c"Hip" || model.info().engine == "migraphx";
                    let api = if is_amd { "hip" } else { "cuda" };
                    (Some(Device::open(&format!("{api}:{number}"))?), None)
                }
                Place::Given(tensor) if tensor.is_on_gpu => {
                    let device = tensor.device()?;
                    (device.clone(), tensor.view(client, device.as_ref())?)
                }
                _ => (None, None),
            };
            request = match (&device, &view) {
                (_, Some(view)) => request.output_into(name, view),
                (Some(device), None) => request.output_into(name, device),
                (None, None) => request.output(name),
            };
            gpu = gpu.or(device);
        }
        if let Some(gpu) = gpu {
            let stream = ptr::with_exposed_provenance_mut(session.gpu.stream);
            // SAFETY: it is null, or the stream that the program gave for this session's life.
            request = unsafe { request.after_stream(&gpu, stream) };
        }
        request.infer()
    }

    fn deliver(
        &self,
        session: &Session,
        mut response: Response,
        prepared: &Places,
    ) -> Result<Values> {
        session.check_device(response.stats());
        let on_device = raw::take_device_outputs(&mut response);
        let mut values = Values::new();
        for (at, (name, place)) in self.outputs.iter().enumerate() {
            let sent = || raw::outputs(&response).get(at)?.1.as_ref();
            let on_host = prepared.get(at).and_then(Option::as_ref).or_else(sent);
            let on_gpu = on_device.iter().find(|&&(index, _)| index == at);
            values.push(match (place, on_host, on_gpu) {
                (Place::New(memory), _, Some((_, output))) => {
                    Some(value::on_device(output.clone(), *memory)?)
                }
                (Place::New(_), Some(output), _) => Some(value::on_host(output)?),
                (Place::Given(tensor), Some(output), _) => {
                    tensor.write(name, output).map(|()| None)?
                }
                (Place::Given(tensor), None, None) if tensor.is_on_gpu => None,
                _ => return Err(Status::failed(format!("the daemon gave no output {name:?}"))),
            });
        }
        Ok(values)
    }
}
