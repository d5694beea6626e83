//! What this library knows of ONNX Runtime's opaque objects, by their addresses.

use std::collections::BTreeMap;

use pillion_memory::sync::Mutex;

pub struct Registry<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, address: usize, known: T) {
        let _earlier = self.0.lock().insert(address, known);
    }

    pub fn get(&self, address: usize) -> Option<T> {
        self.0.lock().get(&address).cloned()
    }

    /// Does nothing for an unknown address.
    pub fn update(&self, address: usize, change: impl FnOnce(&mut T)) {
        self.0.lock().get_mut(&address).map(change);
    }

    /// It must come before the object's release, after which another can have its address.
    pub fn remove(&self, address: usize) -> Option<T> {
        self.0.lock().remove(&address)
    }
}
