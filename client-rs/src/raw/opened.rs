//! The program's allocations on GPUs that the daemon has open, though nobody registered them.
//!
//! An open handle keeps freed memory from the driver, and no driver tells of a free. So while there
//! are any, a thread looks whether they are still there.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use pillion_memory::device::{Gpu, Share};
use pillion_memory::sync::Mutex;

use crate::link::Link;
use crate::live_buffers::ForkEpoch;
use crate::memory::{Memory, SharedMemory};
use crate::{Client, Device, ErrorKind, Region, Result};

const KEPT_OPEN: usize = 32;
const SWEEP_EVERY: Duration = Duration::from_millis(100);

/// Held during a sweep, since a driver must not be called while its destructors run.
static IS_EXITING: Mutex<bool> = Mutex::new(false);
static FIRST_SWEEPER: OnceLock<ForkEpoch> = OnceLock::new();
/// The connections that have had any open.
static OPENERS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct Opened(Mutex<State>);

#[derive(Default)]
struct State {
    /// The last used last.
    allocations: Vec<Allocation>,
    has_sweeper: bool,
    /// How many have been found freed, and of how many the daemon is known to have heard.
    freed: u64,
    confirmed: u64,
    /// The daemon could not open a handle, as from another container. Each try can take seconds.
    is_refused: bool,
}

struct Allocation {
    gpu: Gpu,
    id: u64,
    start: usize,
    region: Region,
}

impl Opened {
    /// The region that holds these bytes and their offset in it, unless they cannot be shared.
    pub fn find(
        self: &Arc<Self>,
        client: &Client,
        &Device(gpu): &Device,
        address: usize,
        size: usize,
    ) -> Result<Option<(Region, usize)>> {
        let Ok(id) = gpu.allocation_id(address) else { return Ok(None) };
        let mut state = self.0.lock();
        if let Some(at) = state.allocations.iter().position(|it| (it.gpu, it.id) == (gpu, id)) {
            let known = state.allocations.remove(at);
            let found = (known.region.clone(), address.wrapping_sub(known.start));
            state.allocations.push(known);
            return Ok(Some(found));
        }
        // One that lay at this address is closed before its successor is opened.
        state.sweep();
        if state.is_refused {
            return Ok(None);
        }
        drop(state);
        self.open(client, gpu, id, address, size)
    }

    pub fn clear(&self) {
        self.0.lock().allocations.clear();
    }

    #[cold]
    fn open(
        self: &Arc<Self>,
        client: &Client,
        gpu: Gpu,
        id: u64,
        address: usize,
        size: usize,
    ) -> Result<Option<(Region, usize)>> {
        let (Ok((handle, offset)), Ok(len)) =
            (gpu.export(address, size), gpu.allocation_size(address))
        else {
            return Ok(None);
        };
        close_freed_elsewhere(&client.link);
        let whole = SharedMemory::new(Memory::Device(gpu, Share::Ipc(handle)), 0, len);
        // Only its next use shows that it has not been freed.
        let region = Region::register(&client.link, SharedMemory { is_eager: false, ..whole });
        let mut state = self.0.lock();
        let region = match region {
            // A copy may fit in a quota that the whole allocation does not.
            Err(error) if error.kind() == ErrorKind::Overloaded => return Ok(None),
            Err(error) if error.kind() == ErrorKind::InvalidRequest => {
                state.is_refused = true;
                return Ok(None);
            }
            region => region?,
        };
        state.has_sweeper = state.has_sweeper || start_sweeper(Arc::downgrade(self));
        if state.has_sweeper {
            if state.allocations.len() == KEPT_OPEN {
                state.allocations.remove(0);
            }
            let start = address - offset;
            state.allocations.push(Allocation { gpu, id, start, region: region.clone() });
        }
        Ok(Some((region, offset)))
    }
}

impl State {
    #[cold]
    fn sweep(&mut self) {
        let before = self.allocations.len();
        self.allocations.retain(|it| it.gpu.allocation_id(it.start).is_ok_and(|id| id == it.id));
        self.freed += (before - self.allocations.len()) as u64;
    }
}

/// In dma-buf mode a new allocation has the handle of a freed one at its address, and the daemon
/// would get the old memory while another of this process's connections has that open.
#[cold]
fn close_freed_elsewhere(own: &Arc<Link>) {
    let mut openers = OPENERS.lock();
    openers.retain(|link| link.strong_count() > 0 && link.as_ptr() != Arc::as_ptr(own));
    let others: Vec<_> = openers.iter().filter_map(Link::if_own).collect();
    openers.push(Arc::downgrade(own));
    drop(openers);
    for link in others {
        let other = Client { link };
        let state = || other.link.directory.opened.0.lock();
        state().sweep();
        let freed = state().freed;
        // Any answer comes after what was sent before its request.
        if freed > state().confirmed {
            let _ = other.status_json();
            state().confirmed = freed;
        }
    }
}

/// Gives whether it has started. It ends with the last allocation.
#[cold]
fn start_sweeper(opened: Weak<Opened>) -> bool {
    FIRST_SWEEPER.get_or_init(|| {
        // SAFETY: the handler lives as long as this library. The driver is loaded, so its
        // destructors run later.
        unsafe { libc::atexit(stop_sweepers) };
        ForkEpoch::now()
    });
    let sweep = move || {
        loop {
            std::thread::sleep(SWEEP_EVERY);
            let is_exiting = IS_EXITING.lock();
            let Some(opened) = opened.upgrade().filter(|_| !*is_exiting) else { return };
            let mut state = opened.0.lock();
            state.sweep();
            if state.allocations.is_empty() {
                state.has_sweeper = false;
                return;
            }
        }
    };
    pillion_memory::device::spawn("pillion-sweeper", Box::new(sweep))
}

extern "C" fn stop_sweepers() {
    // After a fork, a thread that is gone may hold the lock.
    if FIRST_SWEEPER.get().is_some_and(|epoch| !epoch.is_inherited()) {
        *IS_EXITING.lock() = true;
    }
}
