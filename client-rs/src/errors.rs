//! Failures of the layers below, in the terms that a caller acts on.

use std::fmt::{Arguments, Display};
use std::io;

use pillion_memory::Error as MemoryError;
use pillion_memory::device::Cause;
use pillion_protocol::{Error, error};

pub(crate) fn out_of_memory(cause: MemoryError) -> Error {
    error!(Overloaded, "no memory for a tensor: {cause}")
}

pub(crate) fn device_error(cause: MemoryError) -> Error {
    match &cause {
        MemoryError::OutOfRange { .. } => error!(InvalidRequest, "{cause}"),
        MemoryError::NoGpu { .. } => error!(NotFound, "{cause}"),
        MemoryError::Device(failure) if failure.cause == Cause::OutOfMemory => {
            error!(Overloaded, "{cause}")
        }
        _ => error!(Unavailable, "the GPU of this process: {cause}"),
    }
}

pub(crate) fn broken(cause: impl Display) -> Error {
    error!(Unavailable, "the connection to the daemon broke: {cause}")
}

pub(crate) fn cannot_poll(cause: io::Error) -> Error {
    error!(Overloaded, "cannot make a descriptor to poll: {cause}")
}

/// `error`, with `subject` before its message.
#[cold]
pub(crate) fn about(subject: Arguments<'_>, error: &Error) -> Error {
    Error::formatted(error.kind(), format_args!("{subject}: {}", error.message()))
}
