//! Frigate's external detector: ZeroMQ requests that upload a model, and then send it pictures.
//! docs/frigate.md has its settings, and `detector.rs` the protocol's quirks.
//!
//! It loads what is uploaded, and submits to that `Endpoint`. It knows no engine and no other
//! protocol.

mod client;
mod decode;
mod detector;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod infer;
mod listen;
mod log;
mod message;
mod service;
mod uploads;
mod zmtp;

pub use self::client::FIRST_CONNECTION;
pub use self::listen::Frigate;
