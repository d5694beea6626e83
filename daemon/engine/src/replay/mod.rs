//! Runs that repeat, captured as graphs and proven against plain runs.
//!
//! A capture can succeed and be wrong, since it freezes addresses and leaves out the host's work.
//! So a graph on buffers of its own must match a plain run on made-up values that it has not seen,
//! and then on the next real batch. A graph on a client's tensors needs such a graph for the same
//! shapes, and must match on the client's next call.

mod captured;
mod context;
mod graphs;
mod proof;
mod scratch;

use pillion_gpu::CaptureError;
use pillion_protocol::{Error, ErrorKind};
use pillion_tensor::{Few, Layout, Tensor};

pub use self::captured::Captured;
pub use self::context::Replaying;
pub use self::graphs::{Choice, Graphs, Summary};

/// What a run is on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shapes {
    pub inputs: Few<Layout>,
    /// Into the signature's outputs, in rising order.
    pub outputs: Few<usize>,
}

/// For each input and then each output, the client's tensor that is used where it lies, if any.
/// Empty if none is.
pub type Borrowed = Few<Option<Tensor>>;

/// A run that has no graph yet.
pub struct Candidate {
    key: Key,
    borrowed: Borrowed,
    /// The layouts of its outputs, once it has run. `None` if the host had to make one.
    results: Option<Few<Layout>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    shapes: Shapes,
    /// Those of [`Borrowed`].
    addresses: Few<Option<usize>>,
    /// A second set of buffers, which is filled while the first computes.
    is_spare: bool,
}

/// Why a run got no graph.
pub enum CaptureFailure {
    /// Nothing was tried.
    Busy,
    NoRoom,
    /// Another attempt may succeed.
    Failed(String),
    Impossible(String),
    Mismatch(String),
}

impl From<Error> for CaptureFailure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Overloaded => Self::NoRoom,
            _ => Self::Failed(error.message().to_owned()),
        }
    }
}

impl From<CaptureError> for CaptureFailure {
    fn from(error: CaptureError) -> Self {
        match error {
            CaptureError::Busy => Self::Busy,
            CaptureError::NeedsHost => Self::Impossible(error.to_string()),
            CaptureError::Failed(_) => Self::Failed(format!(
                "{error}, as it does when a node runs on the CPU or a shape depends on values"
            )),
        }
    }
}
