//! Work that is captured once, and then launched with one call.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use pillion_memory::device::{Cause, Dependent, Dependents, Failure, Gpu, Raw};
use pillion_memory::{Error, Span};

use crate::dispatch::{release, with_driver};
use crate::stream::Stream;

/// About what the driver keeps for each node.
const NODE_BYTES: usize = 8 << 10;

/// A capture takes it for writing, and never waits for it.
static CAPTURES: RwLock<()> = RwLock::new(());

/// It has the addresses that the work had when it was captured.
pub struct Graph {
    executable: Arc<Executable>,
    nodes: usize,
    held: Vec<Span>,
}

/// Memory that the graph names refers to this too. A weak reference to the graph could not wait for
/// one that another thread is dropping.
struct Executable {
    gpu: Gpu,
    /// `None` once some of that memory has gone.
    raw: Mutex<Option<Raw>>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("the GPU is busy with a load or another capture")]
    Busy,
    #[error("the run needs the host in between its kernels, which a replay would leave out")]
    NeedsHost,
    #[error("the capture failed: {0}")]
    Failed(#[from] Error),
}

/// For code that waits for a whole GPU, as loading a model does. That would spoil any capture.
pub fn exclude_captures() -> impl Sized {
    CAPTURES.read()
}

impl Stream {
    /// Records what `work` adds to this stream, and runs none of it. No other thread may use the
    /// stream meanwhile. The graph keeps the memory that the stream was given, except any in
    /// `borrowed`: when that is freed, the graph is destroyed first.
    pub fn capture(
        &self,
        borrowed: &[Span],
        work: impl FnOnce(),
    ) -> Result<Arc<Graph>, CaptureError> {
        /// Even a panic must not leave the stream capturing.
        struct Capture<'a>(&'a Stream);
        impl Drop for Capture<'_> {
            fn drop(&mut self) {
                let _ = self.0.end_capture().map(|graph| self.0.destroy(graph));
            }
        }

        self.wait()?;
        let alone = CAPTURES.try_write().ok_or(CaptureError::Busy)?;
        let mut state = self.state.lock();
        // SAFETY: the stream is ours.
        with_driver(self.gpu, |driver| unsafe { driver.begin_capture(self.raw) })?;
        state.is_capturing = true;
        drop(state);
        let capture = Capture(self);
        work();
        std::mem::forget(capture);
        let captured = self.end_capture();
        let mut held = self.state.lock().queue.take_held();
        drop(alone);

        let captured = captured?;
        let instantiated = self.instantiate(captured);
        self.destroy(captured);
        let (executable, nodes) = instantiated?;
        held.retain(|span| !borrowed.iter().any(|other| other.overlaps(span)));
        let executable = Arc::new(Executable { gpu: self.gpu, raw: Mutex::new(Some(executable)) });
        let graph = Arc::new(Graph { executable, nodes, held });
        for span in borrowed {
            match span.dependents() {
                Some(dependents) => graph.depend_on(dependents),
                None => graph.invalidate(),
            }
        }
        Ok(graph)
    }

    /// The caller keeps the graph, and what it has borrowed, until the stream has run it.
    pub fn launch(&self, graph: &Graph) -> Result<(), Error> {
        let executable = graph.executable.raw.lock();
        let name = || "memory that has been freed".into();
        let gone = || Failure { call: "a graph's launch", name: name(), cause: Cause::Other };
        // SAFETY: both handles are live, and so is the graph's memory while it has its handle.
        with_driver(self.gpu, |driver| unsafe {
            driver.launch(executable.ok_or_else(gone)?, self.raw)
        })
    }

    fn end_capture(&self) -> Result<Raw, Error> {
        let mut state = self.state.lock();
        state.is_capturing = false;
        // SAFETY: the stream is ours, and so is the empty graph.
        with_driver(self.gpu, |driver| unsafe {
            driver.end_capture(self.raw).inspect_err(|_| {
                // Up to ROCm 7.2, the stream would refuse all work until a capture has succeeded.
                // If a failed run has left the old one open, asking ends that.
                let _ = self.gpu.is_idle(self.raw);
                let empty =
                    driver.begin_capture(self.raw).and_then(|()| driver.end_capture(self.raw));
                let _ = empty.map(|graph| driver.destroy_graph(graph));
            })
        })
    }

    /// Gives the executable graph, and its number of nodes.
    fn instantiate(&self, captured: Raw) -> Result<(Raw, usize), CaptureError> {
        // SAFETY: the graph is live, and so are its nodes.
        let made = with_driver(self.gpu, |driver| unsafe {
            let nodes = driver.nodes(captured)?;
            for &node in &nodes {
                if driver.needs_host(node)? {
                    return Ok(None);
                }
            }
            Ok(Some((driver.instantiate(captured)?, nodes.len())))
        });
        made?.ok_or(CaptureError::NeedsHost)
    }

    fn destroy(&self, captured: Raw) {
        // SAFETY: the graph is ours, and an executable one does not need it.
        let _ = with_driver(self.gpu, |driver| unsafe { driver.destroy_graph(captured) });
    }
}

impl Graph {
    /// For memory that a library's kernels use, and no stream was told of.
    pub fn depend_on(&self, memory: &Dependents) {
        memory.add(self.executable.clone());
    }

    pub fn is_valid(&self) -> bool {
        self.executable.is_valid()
    }

    /// It is never launched again.
    pub fn invalidate(&self) {
        self.executable.invalidate();
    }

    /// About what it takes of its GPU, with the memory that it keeps.
    pub fn bytes(&self) -> usize {
        let is_first = |&(at, span): &(usize, &Span)| {
            !self.held[..at].iter().any(|earlier| earlier.overlaps(span))
        };
        let distinct = self.held.iter().enumerate().filter(is_first);
        self.nodes * NODE_BYTES + distinct.map(|(_, span)| span.len()).sum::<usize>()
    }
}

impl Dependent for Executable {
    fn is_valid(&self) -> bool {
        self.raw.lock().is_some()
    }

    fn invalidate(&self) {
        if let Some(executable) = self.raw.lock().take() {
            // SAFETY: the handle is ours, and is not used again.
            release(self.gpu, move |driver| unsafe { driver.destroy_executable(executable) });
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.invalidate();
    }
}
