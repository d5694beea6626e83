//! IPC handles that wait to be closed.
//!
//! In dma-buf mode a handle names only a process and an address, so an allocation has the handle of
//! a freed one that lay there. While that is still open, HIP would answer with its memory.

use std::sync::{Condvar, PoisonError};

use super::IPC_HANDLE_BYTES;
use crate::sync::Mutex;

/// The part of a handle that HIP knows it by.
pub(super) type Key = [u8; 32];

static CLOSING: Mutex<Vec<Key>> = Mutex::new(Vec::new());
static CLOSED: Condvar = Condvar::new();

/// Drop it once the handle is closed.
pub(super) struct Closing(Key);

pub(super) fn key(handle: &[u8; IPC_HANDLE_BYTES]) -> Key {
    std::array::from_fn(|at| handle[at])
}

pub(super) fn wait_for(key: &Key) {
    let closed = CLOSED.wait_while(CLOSING.lock(), |all| all.contains(key));
    drop(closed.unwrap_or_else(PoisonError::into_inner));
}

impl Closing {
    pub fn new(key: Key) -> Self {
        CLOSING.lock().push(key);
        Self(key)
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        let mut all = CLOSING.lock();
        if let Some(at) = all.iter().position(|key| *key == self.0) {
            all.swap_remove(at);
        }
        CLOSED.notify_all();
    }
}
