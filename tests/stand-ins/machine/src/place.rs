//! Device memory, named so that every process agrees: each sees it at another address.

use serde::{Deserialize, Serialize};

use crate::{Event, Machine};

const POINT: &str = "addressed";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The process that allocated the memory.
    pub owner: u32,
    /// Differs for each allocation on the machine.
    pub block: u64,
    pub offset: usize,
}

impl Place {
    pub fn plus(self, bytes: usize) -> Place {
        Place { offset: self.offset + bytes, ..self }
    }
}

impl Machine {
    /// Logs that this process now sees so many bytes from `start` at `address`.
    pub fn log_address(&self, address: usize, bytes: usize, start: Place) {
        self.log(Event::new(POINT).bytes(bytes).pointers([address]).places([Some(start)]));
    }

    /// The device memory that a process has, or last had, at an address.
    pub fn place_of(&self, pid: u32, address: usize) -> Option<Place> {
        self.events_at(POINT).into_iter().rev().find_map(|event| {
            let offset = address.wrapping_sub(event.pointers[0]);
            let start = event.places[0].filter(|_| event.pid == pid && offset < event.bytes)?;
            Some(start.plus(offset))
        })
    }
}
