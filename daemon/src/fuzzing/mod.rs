//! The targets of the fuzzers in tests/fuzz, which the property tests run too.

mod arrays;
mod command_line;
mod graphs;
mod onnx;
mod programs;
#[cfg(test)]
mod tests;

use pillion::raw::fuzzing as client;
pub use pillion_protocol::fuzzing::MESSAGES;
use pillion_protocol::fuzzing::Target;

use crate::cli::doctor::fuzzing as doctor;

pub const ONNX: Target = Target(&[onnx::FILE, onnx::GRAPH]);
pub const PROGRAMS: Target = Target(&[programs::MXR, programs::ARCHITECTURE, programs::CACHE]);
pub const ARRAYS: Target = Target(&[arrays::NPY, arrays::NPZ, arrays::LAYOUTS, client::DLPACK]);
pub const TEXT: Target = Target(&[
    command_line::SHAPES,
    command_line::DURATION,
    command_line::GPU,
    command_line::INPUT,
    doctor::HOST_FILES,
    doctor::LIBRARY_MAPS,
    doctor::PRIVACY,
    client::MAPS,
]);
