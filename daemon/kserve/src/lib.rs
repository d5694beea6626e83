//! The gateway: KServe v2 over HTTP and gRPC, with what Triton and AMD Inference Server add.
//! docs/gateway.md gives its settings, and where we differ.
//!
//! It finds an `Endpoint` by name and submits to it. It knows no engine and no other protocol.

mod amd;
mod arriving;
mod call;
mod catalog;
mod classify;
mod client;
mod control;
mod fault;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gateway;
mod grpc;
mod hosts;
mod http;
mod listen;
mod parameters;
mod policy;
mod regions;
mod responses;
mod spin;
mod statistics;
mod submit;

mod proto {
    #![allow(clippy::enum_variant_names, reason = "the names are KServe's")]
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}

pub use self::client::FIRST_CONNECTION;
pub use self::gateway::Gateway;
pub use self::listen::listen;
