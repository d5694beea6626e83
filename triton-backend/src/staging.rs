//! Buffers on a GPU that the daemon shares, kept between requests as they are slow to make.
//!
//! The daemon never gets Triton's own memory. That holds other models' tensors too, and Triton
//! uses it again as soon as a request has failed, when the daemon may not have let go of it yet.

use std::collections::VecDeque;

use pillion::Client;

use crate::memory::{Place, SharedBuffer};
use crate::triton;

const SMALLEST_BYTES: usize = 64 << 10;
// What one instance keeps while it is idle.
const KEPT_BUFFERS: usize = 128;
const KEPT_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Staging {
    /// The last used first.
    idle: VecDeque<SharedBuffer>,
    has_warned: bool,
}

impl Staging {
    /// `None` if the tensor has to go through the host's memory.
    pub fn take(&mut self, client: &Client, place: Place, size: usize) -> Option<SharedBuffer> {
        let (Place::Gpu(ordinal), 1..) = (place, size) else { return None };
        let size = size.max(SMALLEST_BYTES).checked_next_power_of_two()?;
        let fits = |idle: &SharedBuffer| idle.place() == place && idle.buffer().size() == size;
        if let Some(at) = self.idle.iter().position(fits) {
            return self.idle.remove(at);
        }
        let allocated = SharedBuffer::allocate(client, ordinal, size);
        if let (Err(error), false) = (&allocated, self.has_warned) {
            self.has_warned = true;
            triton::warn(&format!(
                "tensors on GPU {ordinal} go by way of the host: {}",
                error.message()
            ));
        }
        allocated.ok()
    }

    /// Only for the buffers of a request that succeeded: the daemon may still use any other's.
    pub fn give_back(&mut self, buffer: SharedBuffer) {
        self.idle.push_front(buffer);
        self.idle.truncate(KEPT_BUFFERS);
        while self.idle.iter().map(|idle| idle.buffer().size()).sum::<usize>() > KEPT_BYTES {
            self.idle.pop_back();
        }
    }

    pub fn clear(&mut self) {
        self.idle.clear();
    }
}
