//! The C library. cbindgen turns the doc comments of its exports into pillion.h, whose conventions
//! (in cbindgen.toml) are the safety contract of every function here.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

#[cfg(panic = "abort")]
compile_error!("a panic must unwind, so that the boundary can turn it into a status");

mod arguments;
mod handle;
mod sanitizer;

// In the order of the header.
mod status;

mod dtype;

mod connect;

mod client;

mod model;

mod tensor;

mod prepared;
mod region;

mod dlpack;

mod request;

mod sequence;

mod pending;

mod stream;

mod result;

mod offer;

mod provider;

mod batch;
