//! Runs an answered request again, with no check repeated but that of its values.

use std::sync::Arc;

use pillion_memory::Runs;
use pillion_protocol::{DType, Result};
use pillion_scheduler::Urgency;
use pillion_tensor::memory_error;
use pillion_tensor::signature::Signature;

use super::values::Checked;
use super::{Request, RequestPool, Shared, Spare, Ticket, builder};

/// The most bytes of private copies that a request keeps between its runs.
pub const RENEWED_BYTES: usize = 64 << 10;

impl Request {
    pub(super) fn is_renewable(&self) -> bool {
        self.ticket.private_bytes <= RENEWED_BYTES
            && self.inputs.iter().all(|input| input.layout.dtype != DType::Bytes)
    }
}

impl Spare {
    /// Whether it was checked against this very model.
    pub fn is_for(&self, signature: &Arc<Signature>) -> bool {
        Arc::ptr_eq(&self.0.signature, signature)
    }

    /// It must come from a berth for repeats. After success, its caller is owed an answer.
    pub fn renew(mut self, id: u64, urgency: Urgency, berth: &Arc<RequestPool>) -> Result<Shared> {
        let request = Arc::get_mut(&mut self.0).expect("nothing else refers to a spare");
        for (index, source) in &request.sources {
            let copy = &request.inputs[*index].data;
            copy.copy_from(source, Runs::one(0, 0, source.len())).map_err(memory_error)?;
            source.is_intact().then_some(()).ok_or_else(builder::shrunk)?;
        }
        request.checked = Checked::unless_on_a_gpu(&request.signature, &request.inputs)?;
        request.begin(Ticket { id, ..request.ticket }, urgency, Some(berth))?;
        Ok(Shared::new(self.0))
    }
}
