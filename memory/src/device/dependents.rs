//! What names some device memory without keeping it, as a captured graph does.

use std::sync::Arc;

use crate::sync::Mutex;

pub trait Dependent: Send + Sync {
    /// The memory is about to be freed.
    fn invalidate(&self);

    /// False once it has been invalidated, by anyone.
    fn is_valid(&self) -> bool;
}

/// Dropping it invalidates them.
#[derive(Default)]
pub struct Dependents(Mutex<Vec<Arc<dyn Dependent>>>);

impl Dependents {
    pub fn add(&self, dependent: Arc<dyn Dependent>) {
        let mut all = self.0.lock();
        all.retain(|other| other.is_valid());
        all.push(dependent);
    }

    pub fn invalidate(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().for_each(|dependent| dependent.invalidate());
    }
}

impl Drop for Dependents {
    fn drop(&mut self) {
        self.invalidate();
    }
}
