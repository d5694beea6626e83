//! Graphs of models behind one name. Each step is a request like any client's, so it knows nothing
//! of what runs it. docs/pipelines.md gives the rules.

pub mod flow;
pub mod graph;
mod refit;
mod run;
mod tally;
mod tensors;
pub mod types;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use pillion_protocol::ModelInfo;

pub use self::graph::{Graph, Interface, in_step};
pub use self::refit::Refit;
use self::run::{Bound, Run};
use self::tensors::Scratch;
use crate::cache::Cache;
use crate::completions::Completions;
use crate::endpoint::Directory;
use crate::execute::Devices;
use crate::observe::Meter;
use crate::request::Shared;
use crate::sequence::StateMap;

pub struct Pipeline {
    pub info: ModelInfo,
    pub meter: Arc<Meter>,
    pub state: Option<Arc<StateMap>>,
    bound: Arc<Bound>,
}

impl Pipeline {
    /// Its fingerprint is made from `identity`.
    pub fn new(
        name: &str,
        identity: &str,
        graph: Graph,
        directory: Arc<dyn Directory>,
        devices: &Arc<Devices>,
    ) -> Self {
        let mut info = graph.signature.describe(name, "pipeline", identity);
        info.streams = graph.streamed.is_some();
        let state = StateMap::of(&graph.signature, &graph.state).expect("binding has checked it");
        info.state = graph.interface().state;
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
        Self { info, meter, state, bound: Arc::new(bound) }
    }

    pub fn graph(&self) -> &Graph {
        &self.bound.graph
    }

    /// What its steps' caches hold.
    pub fn cached_bytes(&self) -> usize {
        self.bound.caches.iter().flatten().map(|cache| cache.bytes()).sum()
    }

    pub fn submit(&self, request: Shared, done: &mut Completions) {
        request.count_in(&self.meter);
        Run::start(&self.bound, request, done);
    }
}
