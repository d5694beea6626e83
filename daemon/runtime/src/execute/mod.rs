//! Runs one model: a queue at each place where it has an instance, and the threads that serve them.

mod callers;
mod chain;
mod device;
mod devices;
mod direct;
mod engine_threads;
mod executor;
mod fetch;
mod gather;
mod geometry;
mod gpu;
mod instance;
mod launch;
mod model_queue;
mod plan;
mod poll_group;
mod poller;
mod provider_queue;
mod ring_poller;
mod route;
mod runner;
mod scatter;
mod serve;
mod timer;
mod worker;

pub use self::devices::Devices;
pub use self::engine_threads::Reopen;
pub use self::executor::Executor;
pub use self::instance::{FallbackEngines, Instance, Label};
pub use self::plan::Plan;
pub use self::poll_group::PollGroup;
pub use self::poller::{EventSource, Poller};
pub use self::provider_queue::ProviderQueue;
pub use self::ring_poller::{CoresTaken, Polled, RingPoller, RingSource};
pub use self::runner::{Engines, Runner};
pub use self::worker::{Part, Worker};
