//! What the client does on a GPU for one run of a request.

use std::sync::Arc;

use pillion_protocol::Result;

use super::OutputSlot;
use crate::Response;
use crate::input::Held;
use crate::loan::Loan;
use crate::region::ViewState;

/// What is left to do when the caller takes the answer. Whoever reads the reply holds locks that a
/// stream's callback needs, and so must not wait for the GPU.
pub(crate) struct Delivery {
    staged_outputs: Vec<Arc<ViewState>>,
    staged_bytes: usize,
    slots: Vec<OutputSlot>,
}

impl Delivery {
    /// Queues the copies of staged inputs.
    ///
    /// # Safety
    /// `stream` must be a live stream of their GPU, or 0, and the loan must outlive the copies.
    pub unsafe fn begin(
        loan: &Loan,
        slots: Vec<OutputSlot>,
        stream: usize,
    ) -> Result<Option<Box<Self>>> {
        if !loan.is_staged && slots.is_empty() {
            return Ok(None);
        }
        for staging in loan.inputs.iter().filter_map(Held::staging) {
            // SAFETY: the caller's promise.
            unsafe { staging.fill(stream) }?;
        }
        let mut staged_outputs = Vec::new();
        for held in loan.destinations.iter().flatten() {
            if let (Held::View(view), Some(_)) = (held, held.staging()) {
                staged_outputs.push(view.clone());
            }
        }
        let staged_bytes = loan.held().filter_map(Held::staging).map(|it| it.size()).sum();
        Ok(Some(Box::new(Self { staged_outputs, staged_bytes, slots })))
    }

    #[cold]
    fn finish(&self, mut response: Response) -> Result<Response> {
        for staging in self.staged_outputs.iter().flat_map(|view| &view.staging) {
            staging.drain()?;
        }
        response.stats.bytes_copied += self.staged_bytes as u64;
        self.slots.iter().try_for_each(|slot| slot.settle(&mut response))?;
        Ok(response)
    }
}

pub(crate) fn deliver(delivery: &Option<Box<Delivery>>, response: Response) -> Result<Response> {
    match delivery {
        Some(delivery) => delivery.finish(response),
        None => Ok(response),
    }
}
