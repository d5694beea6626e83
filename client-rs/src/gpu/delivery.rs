//! What the client does on a GPU for one run of a request.

use std::sync::Arc;

use pillion_protocol::Result;

use super::Room;
use crate::Response;
use crate::input::Held;
use crate::loan::Loan;
use crate::region::Window;

/// What is left to do when the caller takes the answer. Whoever reads the reply holds locks that a
/// stream's callback needs, and so must not wait for the GPU.
pub(crate) struct Delivery {
    staged_outputs: Vec<Arc<Window>>,
    staged_bytes: usize,
    rooms: Vec<Room>,
}

impl Delivery {
    /// Queues the copies of staged inputs.
    ///
    /// # Safety
    /// `stream` must be a live stream of their GPU, or 0, and the loan must outlive the copies.
    pub unsafe fn begin(loan: &Loan, rooms: Vec<Room>, stream: usize) -> Result<Option<Box<Self>>> {
        if !loan.is_staged && rooms.is_empty() {
            return Ok(None);
        }
        for staging in loan.inputs.iter().filter_map(Held::staging) {
            // SAFETY: the caller's promise.
            unsafe { staging.fill(stream) }?;
        }
        let mut staged_outputs = Vec::new();
        for held in loan.destinations.iter().flatten() {
            if let (Held::View(window), Some(_)) = (held, held.staging()) {
                staged_outputs.push(window.clone());
            }
        }
        let staged_bytes = loan.held().filter_map(Held::staging).map(|it| it.size()).sum();
        Ok(Some(Box::new(Self { staged_outputs, staged_bytes, rooms })))
    }

    #[cold]
    fn finish(&self, mut response: Response) -> Result<Response> {
        for staging in self.staged_outputs.iter().flat_map(|window| &window.staging) {
            staging.drain()?;
        }
        response.stats.bytes_copied += self.staged_bytes as u64;
        self.rooms.iter().try_for_each(|room| room.settle(&mut response))?;
        Ok(response)
    }
}

pub(crate) fn deliver(delivery: &Option<Box<Delivery>>, response: Response) -> Result<Response> {
    match delivery {
        Some(delivery) => delivery.finish(response),
        None => Ok(response),
    }
}
