//! A call that is put together once, and sent any number of times.

use std::borrow::Cow;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, ptr};

use pillion::raw::{self, fail};
use pillion::{Client, Destination, Device, Input, Result};
use smallvec::SmallVec;

use crate::arguments::{
    Text, array, duration, open_device, optional_device, optional_text, read_shape, text,
};
use crate::dtype::DTypeNumber;
use crate::handle::{
    change, create, free, get, pillion_model, pillion_pending, pillion_prepared, pillion_request,
    pillion_result, pillion_sequence, pillion_stream, pillion_tensor,
};
use crate::model::Model;
use crate::pending::Pending;
use crate::prepared::Prepared;
use crate::result::{Answer, Sent};
use crate::status::{guard, pillion_status};
use crate::stream::Stream;
use crate::tensor::{Memory, Tensor};

pub struct Request {
    model: pillion::Model,
    inputs: Vec<(String, Bound)>,
    outputs: Vec<(String, Place)>,
    timeout: Option<Duration>,
    priority: i32,
    /// The stream key of a `latest_only` request.
    latest_of: Option<String>,
    /// A device, and the address of one of its streams.
    after: Option<(Device, usize)>,
}

/// With neither, an output comes back on the host.
struct Place {
    tensor: Option<Arc<Tensor>>,
    device: Option<Device>,
}

struct Bound {
    tensor: Arc<Tensor>,
    /// Whether it goes by its view.
    is_lent: bool,
    /// A copy that the next call's `bytes_copied` must count.
    uncounted: usize,
}

fn set<T>(entries: &mut Vec<(String, T)>, name: &str, value: T) {
    match entries.iter_mut().find(|(known, _)| known == name) {
        Some(entry) => entry.1 = value,
        None => entries.push((name.to_owned(), value)),
    }
}

impl Request {
    pub fn new(model: pillion::Model) -> Self {
        let (inputs, outputs, timeout, priority, latest_of, after) = Default::default();
        Self { model, inputs, outputs, timeout, priority, latest_of, after }
    }

    fn client(&self) -> Client {
        raw::client_of(&self.model)
    }

    /// If so, the tensor has a view from now on.
    fn can_lend(&self, tensor: &Tensor) -> bool {
        match &tensor.memory {
            Memory::Own(own) => {
                raw::view(&self.client(), own).map(|view| tensor.view.set(view)).is_some()
            }
            _ => tensor.view.get().is_some(),
        }
    }

    fn bind(&mut self, name: &str, tensor: Arc<Tensor>, uncounted: usize) {
        let bound = Bound { is_lent: self.can_lend(&tensor), tensor, uncounted };
        set(&mut self.inputs, name, bound);
    }

    fn send<T>(&mut self, go: impl Fn(pillion::Request) -> Result<T>) -> Result<(T, Sent)> {
        let mut call = None;
        let sent = self.assemble(&mut |request| go(request).map(|made| call = Some(made)))?;
        Ok((call.expect("a success has made it"), sent))
    }

    /// Not generic, so that the library has one copy of it.
    fn assemble(&mut self, go: &mut dyn FnMut(pillion::Request) -> Result<()>) -> Result<Sent> {
        let mut bytes_copied: usize =
            self.inputs.iter_mut().map(|(_, bound)| mem::take(&mut bound.uncounted)).sum();
        // Declared first, as the request borrows from it.
        let mut private = SmallVec::<[_; 1]>::new();
        let mut request = self.model.request().priority(self.priority);
        for (name, Bound { tensor, is_lent, .. }) in &self.inputs {
            match (tensor.view.get().filter(|_| *is_lent), &tensor.memory) {
                (Some(view), _) => request = request.input(name, view),
                (None, Memory::Own(own)) => request = request.input(name, own),
                (None, Memory::Imported(other)) => private.push((name, tensor, other.bytes()?)),
                (None, _) => unreachable!("any other tensor has a view"),
            }
        }
        for (name, tensor, bytes) in &private {
            bytes_copied += if let Cow::Owned(packed) = bytes { packed.len() } else { 0 };
            request = request.input(name, Input::bytes(tensor.dtype, &tensor.shape, bytes));
        }
        for (name, place) in &self.outputs {
            let view = place.tensor.as_ref().and_then(|tensor| tensor.view.get());
            request = match view.map(Destination::from).or(place.device.as_ref().map(Into::into)) {
                Some(destination) => request.output_into(name, destination),
                None => request.output(name),
            };
        }
        if let Some(timeout) = self.timeout {
            request = request.timeout(timeout);
        }
        if let Some(stream_key) = &self.latest_of {
            request = request.latest_only(stream_key);
        }
        if let Some((device, stream)) = &self.after {
            // SAFETY: the promise made to `pillion_request_after_stream`.
            request =
                unsafe { request.after_stream(device, ptr::with_exposed_provenance_mut(*stream)) };
        }
        let places = self.outputs.iter().map(|(_, place)| place.tensor.clone()).collect();
        go(request).map(|()| Sent { places, bytes_copied })
    }
}

/// A request with no inputs, which asks for every output. It keeps all that is set on it, so it can
/// be sent again and again, and changed while earlier calls are in flight.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_new(
    model: Option<&pillion_model>,
    out: Option<&mut *mut pillion_request>,
) -> pillion_status {
    guard(|| {
        let model = get::<Model>(model)?.inner.clone();
        create(out, || Ok(Mutex::new(Request::new(model))))
    })
}

/// Sets an input, in place of any of that name. Each call reads what the tensor holds then.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_input(
    request: Option<&pillion_request>,
    name: Option<&Text>,
    tensor: Option<&pillion_tensor>,
) -> pillion_status {
    change::<Request>(request, |request| {
        request.bind(text(name, "name")?, get::<Arc<Tensor>>(tensor)?.clone(), 0);
        Ok(())
    })
}

/// Sets an input from ordinary memory, which is copied once, now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_request_input_data(
    request: Option<&pillion_request>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    data: *const c_void,
    size: usize,
) -> pillion_status {
    change::<Request>(request, |request| {
        let (name, dtype) = (text(name, "name")?, dtype.decode()?);
        // SAFETY: the header's rule for arrays.
        let (shape, bytes) =
            unsafe { (read_shape(shape, rank)?, array(data.cast(), size, "data")?) };
        let tensor = request.client().tensor_from_bytes(dtype, &shape, bytes)?;
        request.bind(name, Tensor::own(tensor), size);
        Ok(())
    })
}

/// Asks for an output. Once any is named, only those named come back. `place` is NULL, or the
/// tensor that it must land in, of its exact type and shape.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_output(
    request: Option<&pillion_request>,
    name: Option<&Text>,
    place: Option<&pillion_tensor>,
) -> pillion_status {
    change::<Request>(request, |request| {
        let name = text(name, "name")?;
        let place = place.map(|place| get::<Arc<Tensor>>(Some(place))).transpose()?;
        if place.is_some_and(|place| place.is_read_only()) {
            fail!(InvalidRequest, "output {name:?}: its place is read-only");
        }
        if place.is_some_and(|place| !request.can_lend(place)) {
            fail!(
                InvalidRequest,
                "output {name:?}: its place must be numbers in memory that this client shares, \
                 such as from pillion_tensor_new or a region"
            );
        }
        set(&mut request.outputs, name, Place { tensor: place.cloned(), device: None });
        Ok(())
    })
}

/// Asks for an output that stays on a GPU, for pillion_result_tensor. Its memory is used again once
/// that tensor is gone and the request's stream has done the work that it has then. That is the
/// default stream, or the one given to pillion_request_after_stream. Sending blocks whenever the
/// client must first get more memory there, and the request cannot be prepared.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_output_on(
    request: Option<&pillion_request>,
    name: Option<&Text>,
    device: Option<&Text>,
) -> pillion_status {
    change::<Request>(request, |request| {
        let (name, device) = (text(name, "name")?, open_device(device)?);
        set(&mut request.outputs, name, Place { tensor: None, device: Some(device) });
        Ok(())
    })
}

/// Fails each call with PILLION_DEADLINE_EXCEEDED if it has no answer this long after it is sent.
/// By default PILLION_FOREVER.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_timeout(
    request: Option<&pillion_request>,
    seconds: f64,
) -> pillion_status {
    change::<Request>(request, |request| duration(seconds).map(|timeout| request.timeout = timeout))
}

/// Among the requests that wait for a device, whatever their model, higher goes first. By default
/// 0. The daemon's configuration may cap it.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_priority(
    request: Option<&pillion_request>,
    priority: i32,
) -> pillion_status {
    change::<Request>(request, |request| {
        request.priority = priority;
        Ok(())
    })
}

/// Each call takes the place of this client's queued call to the same model with the same
/// `stream_key`, which fails with PILLION_CANCELLED. The key may be empty, and has at most 1,024
/// bytes. NULL, the default, turns this off.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_latest_only(
    request: Option<&pillion_request>,
    stream_key: Option<&Text>,
) -> pillion_status {
    change::<Request>(request, |request| {
        request.latest_of = optional_text(stream_key, "stream_key")?.map(str::to_owned);
        Ok(())
    })
}

/// Holds each call back until the work that is in `stream` when it is sent is done. No thread
/// blocks for this. `stream` is a hipStream_t or CUstream that is live at each send, or NULL for
/// the default stream. A NULL `device` turns this off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_request_after_stream(
    request: Option<&pillion_request>,
    device: Option<&Text>,
    stream: *mut c_void,
) -> pillion_status {
    change::<Request>(request, |request| {
        request.after = optional_device(device)?.map(|device| (device, stream.expose_provenance()));
        Ok(())
    })
}

/// Sends the request, and waits for its answer.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_infer(
    request: Option<&pillion_request>,
    out: Option<&mut *mut pillion_result>,
) -> pillion_status {
    change::<Request>(request, |request| {
        create(out, || {
            let (response, sent) = request.send(|request| request.infer())?;
            Answer::new(response, &sent)
        })
    })
}

/// Sends the request, and never blocks. It fails if an earlier call may still write one of its
/// tensors.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_submit(
    request: Option<&pillion_request>,
    out: Option<&mut *mut pillion_pending>,
) -> pillion_status {
    change::<Request>(request, |request| {
        create(out, || {
            let (call, sent) = request.send(|request| request.submit())?;
            Ok(Pending { call, sent })
        })
    })
}

/// Sends a request that gives any number of parts, and never blocks. The model works ahead of the
/// reader by at most `prefetch` of them, from 1 to 1,024. A model that does not stream gives one.
/// The timeout is for the whole stream.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_stream(
    request: Option<&pillion_request>,
    prefetch: usize,
    out: Option<&mut *mut pillion_stream>,
) -> pillion_status {
    change::<Request>(request, |request| {
        create(out, || {
            let (parts, sent) = request.send(|request| request.stream(prefetch))?;
            Ok(Stream::new(parts, sent))
        })
    })
}

/// Fixes the request as it is now, so that each run costs the least that a call can. Its inputs must
/// lie in memory that this client shares. The request may then be changed or freed.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_prepare(
    request: Option<&pillion_request>,
    out: Option<&mut *mut pillion_prepared>,
) -> pillion_status {
    change::<Request>(request, |request| {
        create(out, || {
            let is_copied = |Bound { tensor, is_lent, .. }: &Bound| {
                !is_lent && tensor.dtype.size().is_some() && !tensor.shape.contains(&0)
            };
            if let Some((name, _)) = request.inputs.iter().find(|(_, bound)| is_copied(bound)) {
                fail!(
                    InvalidRequest,
                    "input {name:?}: a prepared call reads it where it lies, so it must be in memory \
                     that this client shares, such as from pillion_tensor_new or a region"
                );
            }
            let (call, sent) = request.send(|request| request.prepare())?;
            Ok(Prepared { call, sent: Sent { bytes_copied: 0, ..sent } })
        })
    })
}

/// As pillion_model_sequence. The request runs nothing: its inputs are first values of the state, in
/// host memory, and any state that it leaves out starts as zeros.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_start_sequence(
    request: Option<&pillion_request>,
    out: Option<&mut *mut pillion_sequence>,
) -> pillion_status {
    change::<Request>(request, |request| {
        create(out, || Ok(request.send(|request| request.start_sequence())?.0))
    })
}

/// Calls in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_request_free(request: Option<Box<pillion_request>>) {
    free(request);
}
