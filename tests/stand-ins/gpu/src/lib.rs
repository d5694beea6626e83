//! Simulated GPUs, as one process sees them. The stand-ins for HIP and CUDA are C faces on this.
//!
//! Whatever a real GPU would punish only now and then is a violation here, and ends the process:
//!
//! - Device memory starts as junk, and faults when the host touches it.
//! - A stream's work runs on another thread, and only once something waits for it or a signal follows.
//! - Two streams must not touch the same bytes in no order. Memory must not be freed, unmapped or
//!   misaligned under a kernel or a replay.
//! - A capture records addresses, and none of the host's work. Waiting, allocating or freeing on its
//!   thread spoils it, and so does a wait for its stream or device on any thread. Up to ROCm 7.2, the
//!   stream then refuses all work until another capture has ended on it.
//!
//! These variables shape one process:
//!
//! | variable | effect |
//! | --- | --- |
//! | `ROCR_VISIBLE_DEVICES`, `HIP_VISIBLE_DEVICES`, `CUDA_VISIBLE_DEVICES` | as in the real ones, by number |
//! | `HSA_ENABLE_IPC_MODE_LEGACY`, `GPU_MAX_HW_QUEUES`, `DEBUG_HIP_IGNORE_STREAM_PRIORITY` | as in the real ones |
//! | `STAND_IN_SHARE_QUEUES=1` | streams on one hardware queue take turns, which hides their races |
//! | `STAND_IN_PID` | the PID that HIP sees, as inside a container |
//! | `STAND_IN_NETWORK` | names the network namespace |
//! | `STAND_IN_MAINLINE_KERNEL=1` | HIP's legacy IPC mode does not work |
//! | `STAND_IN_FORBID_PAGEABLE=1` | a copy that blocks its caller is a violation |
//! | `STAND_IN_ALLOW_RACES=1` | unordered streams may touch the same bytes |
//! | `STAND_IN_REUSE_ADDRESSES=1` | an allocation gets the address of the last freed one of its size |
//!
//! Each call that queues or waits is logged, and obeys a test's rules. A wait is logged when it ends.
//!
//! | point | when it runs | detail |
//! | --- | --- | --- |
//! | `launch`, `fill` | `kernel`, `fill_runs` | the kernel's name |
//! | `copy` | `copy_runs` | `h2d`, `d2h`, `d2d`, `h2h` or `peer`, and perhaps `pageable` |
//! | `signal` | `signal_runs` | the value |
//! | `graph_launch` | `replay_node`, then the node's own point | the nodes: `copy h2d, kernel migraphx` |
//! | `begin_capture`, `end_capture` | | the mode; `ok`, or why not |
//! | `graph_instantiate`, `graph_destroy` | | the nodes; `graph` or `exec` |
//! | `event_record`, `stream_wait_event`, `event_wait`, `event_query` | | |
//! | `stream_create` | | its hardware queue, for HIP |
//! | `stream_wait`, `stream_query` | | |
//! | `spin` | | the wait that HIP spends spinning, for want of `blocking_sync` |
//! | `device_sync` | | the call that waits for the whole device |
//! | `device_flags` | | `blocking_sync`, or the number |
//! | `graph_outlives_memory` | | the call that gave up memory which an instantiated graph uses |
//!
//! Failing a point of the second column is a fault, except that `replay_node` only skips its node.

mod access;
mod allocation;
mod block;
mod c;
mod capture;
mod clock;
mod copy;
mod device;
mod event;
mod graph;
mod hardware_queue;
mod ipc;
mod kernel;
mod operation;
mod pages;
mod pinned;
mod stream;
mod virtual_memory;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};
use stand_in_machine::{Event, Machine};

pub use access::Rows;
pub use c::{Error, Out, Result, Status, put, put_text, status};
pub use ipc::IpcHandle;
pub use kernel::{Arguments, HostKernel};
pub use virtual_memory::{AccessGrant, AllocationProperties, Location};

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Hip,
    Cuda,
}

/// Addresses are `usize` throughout, as most of them lead nowhere on the host. A `device` is an
/// index into the machine's GPUs, and an `ordinal` is the number that the process knows one by.
pub struct Gpu {
    api: Api,
    machine: Machine,
    visible: Vec<usize>,
    addresses: pages::DeviceAddresses,
    state: Mutex<State>,
    /// Signalled when work is demanded or finished.
    progress: Condvar,
    has_faulted: AtomicBool,
}

#[derive(Default)]
struct State {
    /// By device address.
    allocations: BTreeMap<usize, allocation::Allocation>,
    /// For each size, the address that the next allocation of that size gets again.
    freed: BTreeMap<usize, usize>,
    /// By host address.
    pinned: BTreeMap<usize, pinned::Pinned>,
    /// The size of each reserved range, by device address.
    reservations: BTreeMap<usize, usize>,
    handles: BTreeMap<usize, virtual_memory::Handle>,
    /// What the program has released, and this version of HIP keeps until the process ends.
    kept_handles: Vec<virtual_memory::Handle>,
    kept_allocations: Vec<allocation::Allocation>,
    streams: BTreeMap<usize, stream::Stream>,
    /// The end of each queue's work, if streams take turns there.
    hardware_queues: BTreeMap<hardware_queue::HardwareQueue, clock::Clock>,
    /// The devices for which a thread waits asleep.
    blocking_sync: BTreeSet<usize>,
    events: BTreeMap<usize, event::Marker>,
    captures: BTreeMap<usize, capture::Capture>,
    graphs: BTreeMap<usize, graph::Graph>,
    objects_made: usize,
}

impl State {
    /// Names any object but memory. No name is used twice, so a stale one is always caught.
    fn new_name(&mut self) -> usize {
        self.objects_made += 1;
        0x1000 + 16 * self.objects_made
    }
}

impl Gpu {
    pub fn new(api: Api) -> Gpu {
        let machine = Machine::current();
        Gpu {
            api,
            visible: device::visible(api, machine.spec().gpus.len()),
            machine,
            addresses: pages::DeviceAddresses::reserve(),
            state: Mutex::default(),
            progress: Condvar::new(),
            has_faulted: AtomicBool::new(false),
        }
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The checks that every call starts with.
    pub fn enter(&self) -> Result {
        if worker::is_this_thread() {
            self.machine.violation("the runtime was called from a stream's callback or kernel");
        }
        if self.visible.is_empty() {
            return Err(Error::NoDevice);
        }
        self.health()
    }

    pub fn is_hip_before(&self, major: u32, minor: u32) -> bool {
        self.api == Api::Hip && self.machine.spec().release() < (major, minor, 0)
    }

    fn health(&self) -> Result {
        if self.has_faulted.load(Ordering::SeqCst) { Err(Error::IllegalAddress) } else { Ok(()) }
    }

    /// A test may hold this up, so the state must not be locked.
    fn pass(&self, event: Event, if_failed: Error) -> Result {
        self.machine.pass(event).map_err(|_| if_failed)
    }
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| value == "1")
}
