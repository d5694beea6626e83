//! Runs checked requests: batches on engines, providers, pipelines, sequences and the response cache.
//!
//! It touches threads, devices and tensors. It knows no client's protocol, no configuration file
//! and no async runtime: a request comes in by [`endpoint::Endpoint::submit`], and its answer
//! leaves by a [`request::ResponseSink`].

pub mod alarm;
pub mod cache;
pub mod completions;
pub mod crash_record;
pub mod endpoint;
pub mod execute;
pub mod fatal;
pub mod gpu_load;
pub mod observe;
pub mod pipeline;
pub mod programs;
pub mod provider;
pub mod quota;
pub mod regions;
pub mod request;
pub mod sequence;
pub mod tail;
