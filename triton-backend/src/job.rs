//! One request's tensors, on their way from Triton to the daemon and back.

use std::time::Duration;

use pillion::raw::{self, error};
use pillion::{AnyTensor, Input, Result};

use crate::config::Port;
use crate::memory::{Bytes, Copier, Place, SharedBuffer, total_size};
use crate::model::Served;
use crate::staging::Staging;
use crate::triton;

/// The client library sends a tensor of up to this size inside its message.
const SMALL_BYTES: usize = 1024;

pub struct Job<'a> {
    inputs: Vec<(&'a Port, Value)>,
    /// Those with no buffer come back in the host's memory.
    outputs: Vec<(&'a Port, Option<Staged>)>,
    timeout: Option<Duration>,
    /// `None` if the model has no batch axis.
    pub rows: Option<usize>,
}

enum Value {
    Private { shape: Vec<usize>, bytes: Vec<u8> },
    Shared(AnyTensor),
    Staged(Staged),
}

/// A tensor on a GPU.
struct Staged {
    buffer: SharedBuffer,
    shape: Vec<usize>,
    size: usize,
}

impl<'a> Job<'a> {
    /// Copies the inputs to where the daemon can read them.
    pub fn gather(
        served: &'a Served,
        request: &triton::Request,
        copier: &mut Copier,
        staging: &mut Staging,
    ) -> Result<Self> {
        let Served { client, model, signature } = served;
        let mut stage = |port: &Port, shape: &[usize], place| {
            // Byte strings have no size that follows from their shape.
            let size = raw::size_of(port.dtype, shape).ok()?;
            Some(Staged { buffer: staging.take(client, place, size)?, shape: shape.into(), size })
        };

        let (mut inputs, mut rows, mut preferred) = (Vec::new(), None, Place::Host);
        for triton::Input { name, dtype, shape, parts } in request.inputs()? {
            let port = find(&signature.inputs, &name)?;
            rows = shape.first().copied().filter(|_| signature.has_batch_axis);
            let shape = if port.is_scalar { Vec::new() } else { shape };
            let place = parts.first().map_or(Place::Host, Bytes::place);
            let value = if let Some(mut staged) = stage(port, &shape, place) {
                preferred = place;
                copier
                    .fill(staged.buffer.bytes_mut(staged.size), &parts)
                    .map(|()| Value::Staged(staged))
            } else if dtype.size().is_some() && total_size(&parts) > SMALL_BYTES {
                copier.share(client, dtype, &shape, &parts).map(Value::Shared)
            } else {
                copier.join(&parts).map(|bytes| Value::Private { shape, bytes })
            };
            let named = |cause: pillion::Error| {
                pillion::Error::new(cause.kind(), format!("input {name:?}: {}", cause.message()))
            };
            inputs.push((port, value.map_err(named)?));
        }

        let mut outputs = Vec::new();
        for name in request.output_names()? {
            let port = find(&signature.outputs, &name)?;
            let shape = port.fixed_shape(rows).filter(|_| !model.info().streams);
            let staged =
                shape.and_then(|shape| stage(port, &shape, request.output_place(&name, preferred)));
            outputs.push((port, staged));
        }
        Ok(Self { inputs, outputs, timeout: request.timeout()?, rows })
    }

    pub fn request<'b>(&'b self, model: &'b pillion::Model) -> Result<pillion::Request<'b>> {
        let view = |port: &Port, staged: &Staged| {
            staged.buffer.buffer().view(0, port.dtype, &staged.shape)
        };
        let mut request = model.request();
        for (port, value) in &self.inputs {
            let input = match value {
                Value::Private { shape, bytes } => Input::bytes(port.dtype, shape, bytes),
                Value::Shared(tensor) => tensor.into(),
                Value::Staged(staged) => (&view(port, staged)?).into(),
            };
            request = request.input(&port.name, input);
        }
        for (port, staged) in &self.outputs {
            request = match staged {
                Some(staged) => request.output_into(&port.name, &view(port, staged)?),
                None => request.output(&port.name),
            };
        }
        Ok(match self.timeout {
            Some(timeout) => request.timeout(timeout),
            None => request,
        })
    }

    /// Copies the outputs into Triton's memory.
    pub fn scatter(
        &self,
        answer: &pillion::Response,
        response: &mut triton::Response,
        copier: &mut Copier,
    ) -> Result<()> {
        for (port, staged) in &self.outputs {
            let (dtype, shape, bytes) = match staged {
                Some(Staged { buffer, shape, size }) => {
                    (port.dtype, &shape[..], buffer.bytes(*size))
                }
                None => {
                    let tensor = answer.get_any(&port.name)?;
                    (tensor.dtype(), tensor.shape(), Bytes::of(tensor.as_bytes()))
                }
            };
            let shape = port.check_output(dtype, shape)?;
            let target = response.output(&port.name, dtype, shape, bytes.size(), bytes.place())?;
            copier.fill(target, &[bytes])?;
        }
        response.set_parameter(c"pillion_batch_size", answer.stats().batch_size.into())
    }

    pub fn into_buffers(self) -> impl Iterator<Item = SharedBuffer> {
        let inputs = self.inputs.into_iter().filter_map(|(_, value)| match value {
            Value::Staged(staged) => Some(staged),
            _ => None,
        });
        inputs
            .chain(self.outputs.into_iter().filter_map(|(_, staged)| staged))
            .map(|staged| staged.buffer)
    }
}

fn find<'a>(ports: &'a [Port], name: &str) -> Result<&'a Port> {
    let port = ports.iter().find(|port| port.name == name);
    port.ok_or_else(|| error!(InvalidRequest, "the configuration has no tensor {name:?}"))
}
