//! Keeps a GPU fed without waiting for it: streams that signal the host, and captured graphs.
//!
//! It knows nothing of models. Devices and their memory are in `pillion-memory`, as clients need
//! those too.

mod cuda;
mod driver;
mod graph;
mod hip;
mod signal;
mod stream;

use pillion_memory::Error;
use pillion_memory::device::Gpu;

pub use self::graph::{CaptureError, Graph, exclude_captures};
pub use self::signal::{Mark, Signal};
pub use self::stream::Stream;

/// From now on, a thread that waits for `gpu` sleeps. By default the drivers spin.
pub fn sleep_in_waits(gpu: Gpu) -> Result<(), Error> {
    driver::with(gpu, |driver| driver.sleep_in_waits())
}
