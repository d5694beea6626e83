//! Captured graphs, and their replay on the addresses that were recorded.

use std::sync::Arc;

use stand_in_machine::Event;

use crate::access::{Access, Place, Rows};
use crate::clock::Clock;
use crate::operation::{Action, Operation};
use crate::{Api, Error, Gpu, Result, State, pages};

#[derive(Clone)]
pub struct Graph {
    device: usize,
    /// In the order of their recording, which is one that their dependencies allow.
    nodes: Arc<[Node]>,
    is_instantiated: bool,
    /// CUDA starts a launch only after the one before it, on whichever stream. HIP does not say.
    last_launch: Clock,
}

pub struct Node {
    operation: Operation,
    /// The allocation or pinned range behind each access, when it was recorded.
    bases: Vec<usize>,
}

impl Node {
    pub fn new(operation: Operation, accesses: &[Access]) -> Node {
        Node { operation, bases: accesses.iter().map(|access| access.base).collect() }
    }
}

/// A node's handle is its graph's, with the node's number above these bits.
const GRAPH_BITS: u32 = 40;

impl State {
    pub fn add_graph(&mut self, device: usize, nodes: Arc<[Node]>) -> usize {
        let name = self.new_name();
        let graph = Graph { device, nodes, is_instantiated: false, last_launch: Clock::default() };
        self.graphs.insert(name, graph);
        name
    }
}

impl Gpu {
    /// # Safety
    /// `nodes` is null, or has room for `count` handles.
    pub unsafe fn list_nodes(
        &self,
        graph: usize,
        nodes: *mut usize,
        count: Option<&mut usize>,
    ) -> Result {
        let count = count.ok_or(Error::InvalidValue)?;
        let length = self.graph(&self.state.lock(), graph, false).nodes.len();
        if nodes.is_null() {
            *count = length;
            return Ok(());
        }
        for index in 0..*count {
            let handle = if index < length { (index + 1) << GRAPH_BITS | graph } else { 0 };
            // SAFETY: as the caller says.
            unsafe { nodes.add(index).write(handle) };
        }
        *count = length.min(*count);
        Ok(())
    }

    /// By the numbers that HIP and CUDA share.
    pub fn node_type(&self, node: usize) -> Result<u32> {
        Ok(match self.node(node)?.action {
            Action::Kernel(_) => 0,
            Action::Copy => 1,
            Action::Fill(_) => 2,
            // Only CUDA records one, as a batch of memory operations.
            Action::Signal(_) => 12,
        })
    }

    /// The destination, then the source.
    pub fn copy_of_node(&self, node: usize) -> Result<[Rows; 2]> {
        match self.node(node)? {
            Operation { action: Action::Copy, uses, .. } => Ok([uses[0].0, uses[1].0]),
            _ => Err(Error::InvalidValue),
        }
    }

    pub fn instantiate(&self, graph: usize, flags: u64) -> Result<usize> {
        let graph = self.graph(&self.state.lock(), graph, false).clone();
        if flags > 1 {
            return Err(Error::NotSupported);
        }
        let event = Event::new("graph_instantiate").device(graph.device).detail(graph.describe());
        self.pass(event, Error::OutOfMemory)?;
        let mut state = self.state.lock();
        let name = state.new_name();
        state.graphs.insert(name, Graph { is_instantiated: true, ..graph });
        Ok(name)
    }

    pub fn launch_graph(&'static self, executable: usize, stream: usize) -> Result {
        self.pass_on(stream, Error::InvalidValue, |state, stream| {
            let graph = self.graph(state, executable, true);
            let uses = graph.nodes.iter().flat_map(|node| &node.operation.uses);
            let pointers = uses.map(|(rows, _)| rows.start);
            let places = pointers.clone().map(|pointer| state.place_at(pointer));
            let event = state.event_on(stream, "graph_launch").detail(graph.describe());
            event.pointers(pointers).places(places)
        })?;
        let mut state = self.state.lock();
        let stream = self.find_stream_for_work(&mut state, stream)?;
        state.forbid_in_capture(stream, "a graph's launch", Error::CaptureUnsupported)?;
        let graph = self.graph(&state, executable, true).clone();
        if graph.device != state.stream(stream).device {
            self.machine.violation("a graph is launched on another device's stream");
        }
        if self.api == Api::Cuda {
            state.stream(stream).clock.join(&graph.last_launch);
        }
        for Node { operation, bases } in graph.nodes.iter() {
            let accesses = self.accesses(&state, stream, operation);
            for (access, &base) in accesses.iter().zip(bases) {
                let extent = access.rows.extent();
                if matches!(access.place, Place::Pageable)
                    && (base != 0 || pages::populate(extent.start, extent.len(), false).is_err())
                {
                    let start = extent.start;
                    self.machine.violation(format!("a graph uses {start:#x}, which was given up"));
                }
            }
            self.queue_operation(&mut state, stream, operation.clone(), accesses, true);
        }
        let end = state.stream(stream).clock.clone();
        state.graphs.get_mut(&executable).unwrap().last_launch = end;
        Ok(())
    }

    /// Launches that are under way still finish.
    pub fn destroy_graph(&self, graph: usize, is_instantiated: bool) -> Result {
        if graph == 0 {
            return Err(Error::InvalidValue);
        }
        let device = self.graph(&self.state.lock(), graph, is_instantiated).device;
        let detail = if is_instantiated { "exec" } else { "graph" };
        self.pass(Event::new("graph_destroy").device(device).detail(detail), Error::InvalidValue)?;
        // Its kernels are released once the state is unlocked.
        let _graph = self.state.lock().graphs.remove(&graph);
        Ok(())
    }

    /// Giving memory up under a graph is legal, as long as that graph is never launched again.
    pub(crate) fn log_graphs_that_use(&self, state: &State, base: usize, call: &str) {
        for graph in state.graphs.values().filter(|graph| graph.is_instantiated) {
            if graph.nodes.iter().any(|node| node.bases.contains(&base)) {
                let event = Event::new("graph_outlives_memory").device(graph.device).detail(call);
                self.machine.log(event.pointers([base]).places([state.place_at(base)]));
            }
        }
    }

    fn graph<'a>(&self, state: &'a State, name: usize, is_instantiated: bool) -> &'a Graph {
        let graph = state.graphs.get(&name).filter(|it| it.is_instantiated == is_instantiated);
        graph.unwrap_or_else(|| {
            self.machine.violation(format!("graph {name:#x} was destroyed, or never made"))
        })
    }

    fn node(&self, handle: usize) -> Result<Operation> {
        let index = (handle >> GRAPH_BITS).checked_sub(1).ok_or(Error::InvalidValue)?;
        let state = self.state.lock();
        let node = self.graph(&state, handle % (1 << GRAPH_BITS), false).nodes.get(index);
        Ok(node.ok_or(Error::InvalidValue)?.operation.clone())
    }
}

impl Graph {
    fn describe(&self) -> String {
        self.nodes.iter().map(|node| node.operation.name()).collect::<Vec<_>>().join(", ")
    }
}
