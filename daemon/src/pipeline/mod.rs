//! Graphs of models behind one name. Each step is a request like any client's, so it knows nothing
//! of what runs it. docs/pipelines.md gives the rules.

mod bind;
pub mod draw;
mod flow;
mod graph;
mod outline;
mod run;
mod tally;
mod tensors;
#[cfg(test)]
mod tests;
mod types;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use pillion_protocol::ModelInfo;

pub use self::bind::bind;
pub use self::graph::{Graph, Interface};
pub use self::outline::{check_nesting, in_step};
use self::run::Run;
use self::tensors::Scratch;
use crate::cache::Cache;
use crate::config::Definition;
use crate::directory::Directory;
use crate::execute::Devices;
use crate::observe::Meter;
use crate::request::Shared;

pub struct Pipeline {
    pub info: ModelInfo,
    pub definition: Arc<Definition>,
    pub meter: Arc<Meter>,
    bound: Arc<Bound>,
}

/// What its requests in flight share, and keep if it is replaced.
struct Bound {
    graph: Arc<Graph>,
    directory: Arc<dyn Directory>,
    devices: Arc<Devices>,
    /// By step.
    caches: Vec<Option<Arc<Cache>>>,
    /// By step: what sets its `latest_only` requests apart from others to the same model.
    salts: Vec<u64>,
    scratch: Scratch,
}

impl Pipeline {
    pub fn new(
        name: &str,
        definition: Arc<Definition>,
        graph: Graph,
        directory: Arc<dyn Directory>,
        devices: &Arc<Devices>,
    ) -> Self {
        let mut info = graph.signature.describe(name, "pipeline", &format!("{definition:?}"));
        info.streams = graph.streamed.is_some();
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let bound = Bound {
            caches: graph.steps.iter().map(|step| Cache::new(step.cache, devices)).collect(),
            salts: graph.steps.iter().map(|step| hasher.hash_one((name, &step.name))).collect(),
            graph: Arc::new(graph),
            directory,
            devices: devices.clone(),
            scratch: Scratch::default(),
        };
        let meter = Meter::new(name, info.engine.clone());
        Self { info, definition, meter, bound: Arc::new(bound) }
    }

    pub fn graph(&self) -> &Graph {
        &self.bound.graph
    }

    /// What its steps' caches hold.
    pub fn cached_bytes(&self) -> usize {
        self.bound.caches.iter().flatten().map(|cache| cache.bytes()).sum()
    }

    pub fn submit(&self, request: Shared) {
        request.count_in(&self.meter);
        Run::start(&self.bound, request);
    }
}
