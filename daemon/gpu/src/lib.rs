//! Keeps a GPU fed without waiting for it: streams that signal the host, and captured graphs.
//!
//! It may touch the HIP and CUDA drivers, and knows nothing of models. Devices and their memory are
//! in `pillion-memory`, as clients need those too.

mod cuda;
mod dispatch;
mod driver;
mod graph;
mod hip;
mod priority;
mod signal;
mod stream;

pub use self::dispatch::sleep_in_waits;
pub use self::graph::{CaptureError, Graph, exclude_captures};
pub use self::priority::{IGNORE_PRIORITIES, Priority, keep_priorities};
pub use self::signal::{Mark, Signal};
pub use self::stream::Stream;
