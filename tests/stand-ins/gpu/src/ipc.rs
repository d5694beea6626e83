//! Sharing an allocation by a handle of 64 bytes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use stand_in_machine::Event;

use crate::allocation::{Allocation, Origin};
use crate::block::Block;
use crate::{Api, Error, Gpu, Result, is_set};

const LAZY_PEER_ACCESS: u32 = 1;

/// The first 32 bytes are the driver's. The rest lie where HIP has them, so a test can forge those.
#[repr(C, packed)]
#[derive(Clone, Copy)]
pub struct IpcHandle {
    /// The block's id, or in dma-buf mode only its address, which a later block may have too.
    name: u64,
    network: u64,
    mode: u64,
    host_pid: u64,
    pub bytes: usize,
    offset: usize,
    pid: u32,
    reserved: [u8; 12],
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Legacy = 1,
    DmaBuf,
    Cuda,
}

impl Gpu {
    pub fn ipc_handle(&self, address: usize) -> Result<IpcHandle> {
        let mode = self.ipc_mode();
        if mode == Mode::Legacy && is_set("STAND_IN_MAINLINE_KERNEL") {
            return Err(Error::InvalidValue);
        }
        let mut state = self.state.lock();
        let (base, _) = state.allocation_at(address).ok_or(Error::InvalidValue)?;
        let allocation = state.allocations.get_mut(&base).unwrap();
        let Origin::Allocated { leaks } = &mut allocation.origin else {
            return Err(Error::InvalidValue);
        };
        *leaks = mode == Mode::DmaBuf && !self.is_hip_before(7, 2);
        let mut name = allocation.block.entry.id;
        if mode == Mode::DmaBuf {
            // Others may be reading it.
            let record = self.record_of_export(process::id().into(), base as u64);
            let draft = record.with_extension("draft");
            let written =
                fs::write(&draft, name.to_string()).and_then(|()| fs::rename(draft, record));
            written.map_err(|_| Error::InvalidValue)?;
            name = base as u64;
        }
        Ok(IpcHandle {
            name,
            network: network(),
            mode: mode as u64,
            host_pid: process::id().into(),
            bytes: allocation.bytes,
            offset: address - base,
            pid: pid_in_container(),
            reserved: [0; 12],
        })
    }

    /// Returns the base of the allocation, whichever address the handle was made from.
    pub fn ipc_open(&self, handle: IpcHandle, flags: u32) -> Result<usize> {
        let (device, mode) = (self.current()?, self.ipc_mode());
        if flags != LAZY_PEER_ACCESS || handle.bytes == 0 {
            return Err(Error::InvalidValue);
        }
        let (is_own, failure) = match self.api {
            Api::Hip => (handle.pid == pid_in_container(), Error::InvalidDevicePointer),
            Api::Cuda => (handle.host_pid == u64::from(process::id()), Error::InvalidValue),
        };
        // The real call spends 10 s finding this out. A test can hold it for as long as it likes.
        let is_unreachable = mode == Mode::DmaBuf && !is_own && !handle.has_reachable_exporter();
        let detail = if is_unreachable { "unreachable" } else { "" };
        self.pass(
            Event::new("ipc_open").device(device).bytes(handle.bytes).detail(detail),
            failure,
        )?;
        if is_own {
            return Err(Error::InvalidContext);
        }
        if is_unreachable || handle.mode != mode as u64 {
            return Err(failure);
        }

        let key = (handle.host_pid, handle.name);
        let id = match mode {
            Mode::DmaBuf => fs::read_to_string(self.record_of_export(key.0, key.1))
                .ok()
                .and_then(|id| id.parse().ok())
                .ok_or(failure)?,
            _ => handle.name,
        };
        // Later releases know an open handle by its bytes, and do not ask the exporter again.
        let goes_by_bytes = !self.is_hip_before(7, 1);
        let mut state = self.state.lock();
        for (&base, allocation) in &mut state.allocations {
            if let Origin::Opened { times, handle_key, .. } = &mut allocation.origin
                && (allocation.block.entry.id == id || goes_by_bytes && *handle_key == key)
            {
                *times += 1;
                allocation.device = device;
                allocation.grants.insert(device, true);
                return Ok(base);
            }
        }
        let block = Block::with_id(&self.machine, id).ok_or(failure)?;
        let base = self.addresses.take(block.entry.bytes).ok_or(Error::OutOfMemory)?;
        let claimed_bytes = if self.api == Api::Hip { handle.bytes } else { block.entry.bytes };
        let origin = Origin::Opened { times: 1, claimed_bytes, handle_key: key };
        self.add_allocation(&mut state, base, Allocation::new(block, origin, device));
        Ok(base)
    }

    /// HIP waits for the device that was current at the last open. CUDA promises no wait.
    pub fn ipc_close(&self, base: usize, call: &str) -> Result {
        let not_open =
            || -> ! { self.machine.violation(format!("{call} of {base:#x}, which is not open")) };
        let (device, bytes) = match self.state.lock().allocations.get(&base) {
            Some(&Allocation { origin: Origin::Opened { .. }, device, bytes, .. }) => {
                (device, bytes)
            }
            _ => not_open(),
        };
        let event = Event::new("ipc_close").device(device).bytes(bytes).pointers([base]);
        self.pass(event, Error::InvalidValue)?;
        if self.api == Api::Hip {
            self.wait_for_device(device, call)?;
        }
        let mut state = self.state.lock();
        match state.allocations.get_mut(&base).map(|allocation| &mut allocation.origin) {
            Some(Origin::Opened { times: 1, .. }) => {
                drop(self.remove_allocation(&mut state, base, call))
            }
            Some(Origin::Opened { times, .. }) => *times -= 1,
            _ => not_open(),
        }
        Ok(())
    }

    /// The file that says which block a process last exported from an address.
    fn record_of_export(&self, pid: u64, address: u64) -> PathBuf {
        self.machine.folder().join(format!("export-{pid}-{address}"))
    }

    fn ipc_mode(&self) -> Mode {
        match env::var("HSA_ENABLE_IPC_MODE_LEGACY").as_deref() {
            _ if self.api == Api::Cuda => Mode::Cuda,
            _ if self.is_hip_before(6, 3) => Mode::Legacy,
            Ok("1") => Mode::Legacy,
            Ok("0") => Mode::DmaBuf,
            _ if self.is_hip_before(7, 2) => Mode::Legacy,
            _ => Mode::DmaBuf,
        }
    }
}

impl IpcHandle {
    /// Whether an abstract socket of the exporter's would answer.
    fn has_reachable_exporter(self) -> bool {
        self.mode == Mode::DmaBuf as u64
            && self.network == network()
            && Path::new(&format!("/proc/{}", { self.host_pid })).exists()
    }
}

fn pid_in_container() -> u32 {
    env::var("STAND_IN_PID").map_or(process::id(), |pid| pid.parse().unwrap())
}

fn network() -> u64 {
    let mut hasher = DefaultHasher::new();
    env::var_os("STAND_IN_NETWORK").hash(&mut hasher);
    hasher.finish()
}
