//! A copy on the GPU of a tensor that the daemon cannot use where it lies.

use std::sync::Arc;

use pillion_memory::Runs;
use pillion_protocol::Result;

use super::pool::Block;
use crate::Device;
use crate::errors::device_error;

pub(crate) struct Staging {
    block: Arc<Block>,
    /// From the program's memory to the block, by address.
    copies: Vec<Runs>,
}

impl Staging {
    /// A view of a new block. `copies` go from addresses to offsets in it.
    ///
    /// The program's memory must allow them for as long as the view is in use.
    #[cfg(feature = "raw")]
    #[cold]
    pub fn view(
        client: &crate::Client,
        device: &Device,
        dtype: crate::DType,
        shape: &[usize],
        mut copies: Vec<Runs>,
    ) -> Result<crate::View> {
        for runs in &copies {
            let last = runs.from.saturating_add((runs.count - 1).saturating_mul(runs.from_step));
            for address in [runs.from, last.saturating_add(runs.len - 1)] {
                if let Err(cause) = device.0.allocation_size(address) {
                    let gpu = device.0;
                    pillion_protocol::fail!(
                        InvalidRequest,
                        "{gpu} has no memory at {address:#x}: {cause}"
                    );
                }
            }
        }
        let size = copies.iter().map(Runs::bytes).sum();
        let block = super::Pool::allocate(&client.link, device, None, size)?;
        copies.iter_mut().for_each(|runs| runs.to += block.as_ptr().expose_provenance());
        Ok(block.view(dtype, shape)?.wrap(Box::new(()), Some(Arc::new(Self { block, copies }))))
    }

    pub fn device(&self) -> Device {
        self.block.device()
    }

    pub(super) fn size(&self) -> usize {
        self.copies.iter().map(Runs::bytes).sum()
    }

    /// Queues the copy from the program's memory.
    ///
    /// # Safety
    /// `stream` must be a live stream of its GPU, or 0, and its view must outlive the copy.
    pub(super) unsafe fn fill(&self, stream: usize) -> Result<()> {
        let gpu = self.device().0;
        // SAFETY: the caller's promise.
        let copy = |&runs| unsafe { gpu.copy_on(stream, runs) };
        self.copies.iter().try_for_each(copy).map_err(device_error)
    }

    /// Copies to the program's memory, and waits for that.
    pub(super) fn drain(&self) -> Result<()> {
        self.device().copy(&mut |stream| {
            let (gpu, stream) = (stream.gpu(), stream.as_ptr().expose_provenance());
            // SAFETY: the stream is live, and is waited for while the caller holds the view.
            self.copies.iter().try_for_each(|runs| unsafe { gpu.copy_on(stream, runs.reversed()) })
        })
    }
}
