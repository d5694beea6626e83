//! Client of the pillion inference daemon.
//!
//! Tensors live in memory that the daemon maps too, so a call sends a few hundred bytes whatever
//! their size, and requests from many processes share batches.
//!
//! ```no_run
//! # fn main() -> pillion::Result<()> {
//! let client = pillion::Client::connect()?;
//! let model = client.model("classifier")?;
//! let mut image = client.empty::<f32>(&[1, 3, 48, 192])?;
//! image.fill(0.5);
//! let response = model.request().input("x", image).infer()?;
//! println!("{:?}", &response.get::<f32>("scores")?[..]);
//! # Ok(()) }
//! ```
//!
//! The library starts no thread. Features: `tokio` for calls that can be awaited, and `ndarray`
//! for array views.
#![warn(missing_docs)]

#[cfg(feature = "ndarray")]
mod array;
mod buffer;
mod call;
mod client;
mod connect;
mod device;
mod element;
mod errors;
mod event_fd;
mod gpu;
mod input;
mod link;
mod live_buffers;
mod load;
mod loan;
mod memory;
mod message;
mod model;
mod named;
mod pending;
mod prepared;
mod provider;
#[cfg(feature = "raw")]
#[doc(hidden)]
pub mod raw;
#[cfg(feature = "tokio")]
mod reactor;
mod region;
mod request;
mod response;
mod sequence;
mod stream;
mod tensor;

pub use client::Client;
pub use connect::ConnectOptions;
pub use device::{Device, DeviceBuffer};
pub use element::Element;
pub use gpu::DeviceTensor;
pub use half::{bf16, f16};
pub use input::{Destination, Input};
pub use load::LoadOptions;
pub use model::Model;
pub use pending::Pending;
pub use pillion_protocol::{
    BatchReason, DType, Error, ErrorKind, Fallback, ModelInfo, Replay, Result, Stats, StepStats,
    TensorSpec,
};
pub use prepared::Prepared;
pub use provider::{Batch, BatchTensor, Offer, Outcome, Provider};
pub use region::{Region, View};
pub use request::Request;
pub use response::Response;
pub use sequence::Sequence;
pub use stream::Stream;
pub use tensor::{AnyTensor, Tensor, TensorMut};

/// Compiles the manual's examples with the doctests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
