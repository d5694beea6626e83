//! What names some device memory without keeping it, as a captured graph does.

use std::sync::Weak;

use crate::sync::Mutex;

pub trait Dependent: Send + Sync {
    /// The memory is about to be freed.
    fn invalidate(&self);
}

/// Dropping it invalidates them.
#[derive(Default)]
pub struct Dependents(Mutex<Vec<Weak<dyn Dependent>>>);

impl Dependents {
    pub fn add(&self, dependent: Weak<dyn Dependent>) {
        let mut all = self.0.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(dependent);
    }

    pub(super) fn invalidate(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().filter_map(Weak::upgrade).for_each(|dependent| dependent.invalidate());
    }
}

impl Drop for Dependents {
    fn drop(&mut self) {
        self.invalidate();
    }
}
