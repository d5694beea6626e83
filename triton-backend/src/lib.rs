//! A backend for Triton Inference Server that forwards requests to the pillion daemon.
//!
//! It may touch Triton's C interface and the daemon's client library, and nothing inside the daemon.
//! `triton` wraps that interface and `memory` its buffers. The rest is safe code.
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
