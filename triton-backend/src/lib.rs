//! A backend for Triton Inference Server that forwards requests to the pillion daemon.
//!
//! `triton` wraps Triton's C interface and `memory` its buffers. The rest is safe code.
#![deny(unsafe_code)]

mod config;
mod instance;
mod job;
#[allow(unsafe_code)]
mod memory;
mod model;
mod parameters;
mod staging;
#[allow(unsafe_code)]
mod triton;
