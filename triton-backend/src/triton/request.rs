//! Triton's requests and their responses.

use std::ffi::CStr;
use std::time::Duration;
use std::{ptr, slice};

use pillion::raw::error;
use pillion::{DType, Error, Result};

use super::{c_string, datatype, status_of, sys, warn_of};
use crate::memory::{Bytes, BytesMut, Place};

/// One that we own. Dropping it gives it back to Triton, with an error if it lacks a last answer.
pub struct Request {
    pub(super) raw: *mut sys::Request,
    is_answered: bool,
}

/// With the batch axis, and after any `reshape`.
pub struct Input<'a> {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub parts: Vec<Bytes<'a>>,
}

/// One that has not been sent yet.
pub struct Response(*mut sys::Response);

impl Request {
    /// # Safety
    /// Triton must have given the request away, and nothing else may own it.
    pub(super) unsafe fn own(raw: *mut sys::Request) -> Self {
        Self { raw, is_answered: false }
    }

    pub fn timeout(&self) -> Result<Option<Duration>> {
        let mut micros = 0;
        // SAFETY: the request is ours.
        unsafe { sys::InferenceRequestTimeoutMicroseconds(self.raw, &mut micros) }?;
        Ok((micros > 0).then(|| Duration::from_micros(micros)))
    }

    pub fn is_cancelled(&self) -> bool {
        let mut is_cancelled = false;
        // SAFETY: the request is ours.
        let asked = unsafe { sys::RequestIsCancelled(self.raw, &mut is_cancelled) };
        asked.is_ok() && is_cancelled
    }

    pub fn inputs(&self) -> Result<Vec<Input<'_>>> {
        let mut count = 0;
        // SAFETY: the request is ours.
        unsafe { sys::RequestInputCount(self.raw, &mut count) }?;
        (0..count).map(|index| self.input(index)).collect()
    }

    fn input(&self, index: u32) -> Result<Input<'_>> {
        let (mut input, mut name, mut shape) = (ptr::null_mut(), ptr::null(), ptr::null());
        let (mut number, mut rank, mut size, mut count) = (0, 0, 0, 0);
        // SAFETY: the request is ours, and owns the input, its name and its shape.
        let (name, shape) = unsafe {
            sys::RequestInputByIndex(self.raw, index, &mut input)?;
            let (number, count) = (&mut number, &mut count);
            sys::InputProperties(
                input, &mut name, number, &mut shape, &mut rank, &mut size, count,
            )?;
            let shape = if rank == 0 { &[] } else { slice::from_raw_parts(shape, rank as usize) };
            (sys::string(name), shape)
        };
        let part = |index| {
            let (mut start, mut size, mut kind, mut id) = (ptr::null(), 0, sys::MEMORY_CPU, 0);
            // SAFETY: the buffer lives until the request is released.
            unsafe {
                sys::InputBuffer(input, index, &mut start, &mut size, &mut kind, &mut id)?;
                Ok(Bytes::from_raw(start.cast(), size as usize, decode_place(kind, id)))
            }
        };
        let lengths: Option<_> = shape.iter().map(|&length| length.try_into().ok()).collect();
        Ok(Input {
            dtype: datatype::from_number(number).ok_or_else(|| {
                error!(InvalidRequest, "input {name:?} has unknown type {number}")
            })?,
            shape: lengths
                .ok_or_else(|| error!(InvalidRequest, "input {name:?} has shape {shape:?}"))?,
            parts: (0..count).map(part).collect::<Result<_>>()?,
            name,
        })
    }

    /// Those that the caller named, or else all in the configuration.
    pub fn output_names(&self) -> Result<Vec<String>> {
        let mut count = 0;
        // SAFETY: the request is ours.
        unsafe { sys::RequestOutputCount(self.raw, &mut count) }?;
        let name = |index| {
            let mut name = ptr::null();
            // SAFETY: the request is ours, and owns the string.
            unsafe {
                sys::RequestOutputName(self.raw, index, &mut name).map(|()| sys::string(name))
            }
        };
        (0..count).map(name).collect()
    }

    /// Where Triton expects to put this output, if we would like it in `preferred`.
    pub fn output_place(&self, name: &str, preferred: Place) -> Place {
        let (name, (mut kind, mut id)) = (c_string(name), encode_place(preferred));
        let (name, size) = (name.as_ptr(), ptr::null_mut());
        // SAFETY: the request is ours, and the size may be null.
        let asked =
            unsafe { sys::RequestOutputBufferProperties(self.raw, name, size, &mut kind, &mut id) };
        // Not every caller of Triton can tell.
        asked.map_or(preferred, |()| decode_place(kind, id))
    }

    /// Sends what `fill` puts in a response. Its error is sent instead, and is the last answer.
    pub fn respond(
        &mut self,
        is_last: bool,
        fill: impl FnOnce(&mut Response) -> Result<()>,
    ) -> Result<()> {
        let mut response = Response(ptr::null_mut());
        // SAFETY: the request is ours.
        unsafe { sys::ResponseNew(&mut response.0, self.raw) }?;
        let filled = fill(&mut response);
        self.is_answered = is_last || filled.is_err();
        let flags = if self.is_answered { sys::RESPONSE_FINAL } else { 0 };
        let status = status_of(filled.as_ref().copied());
        // SAFETY: sending takes the response, and leaves the error to us.
        unsafe {
            let sent = sys::ResponseSend(response.0, flags, status);
            if !status.is_null() {
                sys::TRITONSERVER_ErrorDelete(status);
            }
            filled.and(sent)
        }
    }

    /// Does nothing after the last answer.
    pub fn fail(&mut self, error: Error) {
        if !self.is_answered {
            _ = self.respond(true, |_| Err(error));
        }
    }

    /// Says that no further response follows.
    pub fn end_stream(&mut self) -> Result<()> {
        let mut factory = ptr::null_mut();
        // SAFETY: the request is ours, and so is the factory.
        unsafe {
            sys::ResponseFactoryNew(&mut factory, self.raw)?;
            self.is_answered = true;
            let sent = sys::ResponseFactorySendFlags(factory, sys::RESPONSE_FINAL);
            sys::ResponseFactoryDelete(factory).and(sent)
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_answered {
            self.fail(error!(ModelError, "the backend failed; Triton's log has the cause"));
        }
        // SAFETY: the request is ours, and is not used again.
        warn_of(unsafe { sys::RequestRelease(self.raw, sys::RELEASE_ALL) });
    }
}

impl Response {
    /// Adds an output of `size` bytes. Triton has the last word on its place.
    pub fn output(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        size: usize,
        preferred: Place,
    ) -> Result<BytesMut<'_>> {
        let shape: Vec<_> = shape.iter().map(|&length| length as i64).collect();
        let (name, number, rank) = (c_string(name), datatype::number(dtype), shape.len() as u32);
        let (mut output, mut start) = (ptr::null_mut(), ptr::null_mut());
        let (mut kind, mut id) = encode_place(preferred);
        // SAFETY: the response is ours, and its buffer is ours to write until it is sent.
        unsafe {
            sys::ResponseOutput(self.0, &mut output, name.as_ptr(), number, shape.as_ptr(), rank)?;
            sys::OutputBuffer(output, &mut start, size as u64, &mut kind, &mut id)?;
            Ok(BytesMut::from_raw(start.cast(), size, decode_place(kind, id)))
        }
    }

    pub fn set_parameter(&mut self, name: &CStr, value: i64) -> Result<()> {
        // SAFETY: the response is ours, and copies the name.
        unsafe { sys::ResponseSetIntParameter(self.0, name.as_ptr(), value) }
    }
}

fn decode_place(kind: u32, id: i64) -> Place {
    if kind == sys::MEMORY_GPU { Place::Gpu(id as usize) } else { Place::Host }
}

fn encode_place(place: Place) -> (u32, i64) {
    match place {
        Place::Host => (sys::MEMORY_CPU, 0),
        Place::Gpu(ordinal) => (sys::MEMORY_GPU, ordinal as i64),
    }
}
