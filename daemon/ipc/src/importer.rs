//! Opens and allocates one connection's regions on a GPU. A driver can take many seconds for that,
//! so it happens on a thread that lives while the connection has such work.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_memory::device::Share;
use pillion_models::gpus;
use pillion_protocol::device::{Address, Shared, decode_share};
use pillion_protocol::shape::to_usize;
use pillion_protocol::{Builder, Result, body, error, fail, wire};
use pillion_runtime::quota::Resource;
use pillion_tensor::memory_error;

use super::peer::Peer;
use super::regions::Regions;

/// Each may hold a descriptor.
const WAITING: usize = 256;

/// Its references are weak, so that it keeps nothing of a client that has left.
#[derive(Clone)]
pub struct Importer {
    regions: Weak<Mutex<Regions>>,
    peer: Weak<Peer>,
    /// `None` while no thread runs.
    queue: Arc<Mutex<Option<VecDeque<Job>>>>,
}

struct Job {
    request: u64,
    region: u64,
    size: usize,
    device: Address,
    /// With the region's offset in it. `None` to allocate.
    share: Option<(Share, usize)>,
}

impl Importer {
    pub fn new(regions: &Arc<Mutex<Regions>>, peer: &Arc<Peer>) -> Self {
        Self { regions: Arc::downgrade(regions), peer: Arc::downgrade(peer), queue: Arc::default() }
    }

    /// After an error, the caller replies.
    pub fn register(
        &self,
        request: u64,
        message: wire::RegisterRegion<'_>,
        descriptor: Option<OwnedFd>,
    ) -> Result<()> {
        let (device, share) = decode_share(
            message.memory_as_ipc_memory(),
            message.memory_as_virtual_memory(),
            descriptor,
        )?;
        let share = Some((share, to_usize(message.offset())));
        let (region, size) = (message.region(), to_usize(message.size()));
        self.push(Job { request, region, size, device, share })
    }

    /// After an error, the caller replies.
    pub fn allocate(&self, request: u64, message: wire::AllocateRegion<'_>) -> Result<()> {
        let (region, size) = (message.region(), to_usize(message.size()));
        self.push(Job { request, region, size, device: message.device().decode()?, share: None })
    }

    fn push(&self, job: Job) -> Result<()> {
        let mut queue = self.queue.lock();
        if queue.is_none() {
            let this = self.clone();
            let thread =
                std::thread::Builder::new().name("importer".into()).spawn(move || this.run());
            thread.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        }
        let queue = queue.get_or_insert_default();
        if queue.len() >= WAITING {
            fail!(
                Overloaded,
                "{WAITING} regions on a GPU are being registered, which is the limit; wait for one"
            );
        }
        if let Some((regions, peer)) = self.regions.upgrade().zip(self.peer.upgrade()) {
            regions.lock().reserve(job.region, job.size, Resource::DeviceBytes, &peer)?;
        }
        queue.push_back(job);
        Ok(())
    }

    fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            let next = queue.as_mut().and_then(VecDeque::pop_front);
            let Some(job) = next.filter(|_| self.regions.strong_count() > 0) else {
                *queue = None;
                return;
            };
            drop(queue);
            self.serve(job);
        }
    }

    fn serve(&self, Job { request, region, size, device, share }: Job) {
        let pid = self.peer.upgrade().map_or(0, |peer| peer.pid);
        let mut allocated = None;
        let span = match share {
            Some((share, offset)) => gpus::import(&device, &share, pid)
                .and_then(|whole| whole.slice(offset, size).map_err(memory_error)),
            None => gpus::allocate(&device, size).map(|(gpu, span, share)| {
                allocated = Some((gpu, share));
                span
            }),
        };
        let (Some(regions), Some(peer)) = (self.regions.upgrade(), self.peer.upgrade()) else {
            return;
        };
        let outcome = regions.lock().commit(region, span, &peer);
        let Some((gpu, share)) = allocated else { return peer.reply_done(request, outcome) };
        let shared = Shared::of(&share);
        peer.reply_with(request, shared.descriptor(), |builder: &mut Builder| {
            let (memory_type, memory) = shared.encode(builder, gpu);
            let memory = Some(memory);
            body!(builder, AllocatedRegion, AllocatedRegionArgs { memory_type, memory })
        });
    }
}
