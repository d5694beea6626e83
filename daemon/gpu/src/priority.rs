//! Streams' priorities. ROCm has four hardware queues for each priority on a GPU, and streams beyond
//! those share a queue, in which their work takes turns.

/// From ROCm 10.1 it is on by default, and all streams then share one set of queues.
pub const IGNORE_PRIORITIES: &str = "DEBUG_HIP_IGNORE_STREAM_PRIORITY";

/// Every other stream, ours or a library's, has the default priority.
#[derive(Clone, Copy)]
pub enum Priority {
    /// For CUDA, this is the default one.
    Lowest,
    Highest,
}

impl Priority {
    pub(crate) fn among(self, lowest: i32, highest: i32) -> i32 {
        match self {
            Self::Lowest => lowest,
            Self::Highest => highest,
        }
    }
}

/// Has HIP honour priorities, unless the user has chosen. Call it before HIP is loaded.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn keep_priorities() {
    if std::env::var_os(IGNORE_PRIORITIES).is_none() {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(IGNORE_PRIORITIES, "0") };
    }
}
