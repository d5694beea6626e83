//! The targets of the fuzzers in tests/fuzz, which the property tests run too.

mod arrays;
mod command_line;
mod config;
mod graphs;
mod onnx;
mod programs;
mod repository;
mod requests;
#[cfg(test)]
mod tests;

use pillion::raw::fuzzing as client;
use pillion_frigate::fuzzing as frigate;
use pillion_kserve::fuzzing as gateway;
use pillion_protocol::fuzzing::{self as protocol, Target};

use crate::cli::doctor::fuzzing as doctor;
use crate::supervise::fuzzing as supervisor;

pub const MESSAGES: Target = Target(&[
    protocol::STREAM,
    protocol::MESSAGE,
    protocol::BYTE_STRINGS,
    client::REPLY,
    supervisor::CHANNEL,
    supervisor::CRASH_RECORD,
]);
pub const RING: Target = Target(&[protocol::RING]);
pub const REQUEST: Target = Target(&[requests::DRAFT]);
pub const CONFIG: Target = Target(&[config::FILE, config::SETTINGS, config::TIME]);
pub const REPOSITORY: Target = Target(&[repository::PROTOBUF_TEXT, repository::TOML]);
pub const GATEWAY: Target = Target(&[gateway::JSON, gateway::PROTOBUF, frigate::REQUEST]);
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
