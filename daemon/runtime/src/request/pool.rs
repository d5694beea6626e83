//! Keeps answered requests, so that steady ones allocate nothing.

use std::sync::Arc;

use parking_lot::Mutex;

/// The most bytes of private copies that a request keeps between its runs.
pub const RENEWED_BYTES: usize = 64 << 10;
const SPARES: usize = 64;

pub struct Pool<T> {
    /// It keeps one request whole, to be run again, in place of many empty ones.
    pub(super) is_for_repeats: bool,
    spares: Mutex<Vec<T>>,
}

impl<T> Pool<T> {
    pub fn for_any() -> Arc<Self> {
        Arc::new(Self { is_for_repeats: false, spares: Mutex::default() })
    }

    pub fn for_repeats() -> Arc<Self> {
        Arc::new(Self { is_for_repeats: true, spares: Mutex::default() })
    }

    pub fn take(&self) -> Option<T> {
        self.spares.lock().pop()
    }

    pub(super) fn put(&self, spare: T) {
        let mut spares = self.spares.lock();
        if spares.len() < if self.is_for_repeats { 1 } else { SPARES } {
            spares.push(spare);
        }
    }
}
