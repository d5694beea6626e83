//! Memory that is made, shared as a descriptor, and mapped, each in a step of its own.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::{fs, slice};

use stand_in_machine::Event;

use crate::allocation::{Allocation, Origin};
use crate::block::Block;
use crate::pages::PAGE;
use crate::{Api, Error, Gpu, Result, State};

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const AS_DESCRIPTOR: u32 = 1;

/// These three structs are laid out alike in HIP and CUDA.
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub ordinal: c_int,
}

#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_type: u32,
    pub location: Location,
    pub reserved: [usize; 2],
}

#[repr(C)]
pub struct AccessGrant {
    pub location: Location,
    pub flags: u32,
}

pub struct Handle {
    block: Arc<Block>,
    /// For a handle that HIP imported, whichever device was current then.
    device: usize,
    is_exportable: bool,
    /// Releasing it gives nothing back, until the process ends.
    leaks: bool,
}

impl Gpu {
    pub fn granularity(&self, properties: Option<&AllocationProperties>) -> Result<usize> {
        let properties = properties.filter(|it| it.kind == PINNED).ok_or(Error::InvalidValue)?;
        self.located(&properties.location)?;
        Ok(self.granule())
    }

    pub fn create_handle(
        &self,
        bytes: usize,
        properties: Option<&AllocationProperties>,
        flags: u64,
    ) -> Result<usize> {
        let granule = self.granularity(properties)?;
        self.check_supported(Error::OutOfMemory)?;
        let properties = properties.unwrap();
        if bytes == 0 || !bytes.is_multiple_of(granule) || flags != 0 {
            return Err(Error::InvalidValue);
        }
        if properties.handle_type > AS_DESCRIPTOR {
            return Err(Error::NotSupported);
        }
        let device = self.located(&properties.location)?;
        let event = Event::new("allocate").device(device).bytes(bytes).detail("virtual");
        self.pass(event, Error::OutOfMemory)?;
        let block = Block::create(&self.machine, device, bytes).ok_or(Error::OutOfMemory)?;
        let is_exportable = properties.handle_type == AS_DESCRIPTOR;
        let leaks = self.api == Api::Hip
            && matches!(self.machine.spec().release(), (6, ..=2, _) | (6, 4, ..=1));
        Ok(self.add_handle(Handle { block: Arc::new(block), device, is_exportable, leaks }))
    }

    /// The memory lives on while it is mapped, or a descriptor of it is open.
    pub fn release_handle(&self, handle: usize) -> Result {
        let mut state = self.state.lock();
        let released = self.handle(&state, handle);
        let event = Event::new("release").device(released.device).bytes(released.block.entry.bytes);
        self.machine.log(event);
        let kept = state.handles.remove(&handle).filter(|handle| handle.leaks);
        state.kept_handles.extend(kept);
        Ok(())
    }

    pub fn export_handle(&self, handle: usize, handle_type: u32, flags: u64) -> Result<c_int> {
        let state = self.state.lock();
        let handle = self.handle(&state, handle);
        if !handle.is_exportable || handle_type != AS_DESCRIPTOR || flags != 0 {
            return Err(Error::InvalidValue);
        }
        Ok(handle.block.entry.share().ok_or(Error::OutOfMemory)?.into_raw_fd())
    }

    /// The descriptor stays the caller's.
    pub fn import_handle(&self, descriptor: usize, handle_type: u32) -> Result<usize> {
        self.check_supported(Error::InvalidValue)?;
        let file = fs::metadata(format!("/proc/self/fd/{descriptor}")).ok();
        let block = file.and_then(|file| Block::in_file(&self.machine, &file));
        let block = block.filter(|_| handle_type == AS_DESCRIPTOR).ok_or(Error::InvalidValue)?;
        let device = if self.api == Api::Hip { self.current()? } else { block.entry.device };
        self.pass(
            Event::new("import").device(device).bytes(block.entry.bytes),
            Error::InvalidValue,
        )?;
        let leaks = self.is_hip_before(7, 1);
        Ok(self.add_handle(Handle { block: Arc::new(block), device, is_exportable: false, leaks }))
    }

    pub fn reserve(&self, bytes: usize, alignment: usize, flags: u64) -> Result<usize> {
        self.check_supported(Error::OutOfMemory)?;
        let is_aligned = alignment == 0 || alignment.is_power_of_two();
        if !bytes.is_multiple_of(self.granule()) || bytes == 0 || !is_aligned || flags != 0 {
            let is_hip_bad_size = self.api == Api::Hip && flags == 0;
            return Err(if is_hip_bad_size { Error::OutOfMemory } else { Error::InvalidValue });
        }
        let start =
            self.addresses.take(bytes.saturating_add(alignment)).ok_or(Error::OutOfMemory)?;
        let base = start.next_multiple_of(alignment.max(1));
        self.state.lock().reservations.insert(base, bytes);
        Ok(base)
    }

    pub fn unreserve(&self, base: usize, bytes: usize) -> Result {
        let mut state = self.state.lock();
        if state.reservations.remove(&base) != Some(bytes) {
            self.machine.violation(format!("{bytes} bytes at {base:#x} are not a reserved range"));
        }
        if state.allocations.range(base..base + bytes).next().is_some() {
            self.machine.violation(format!("the range at {base:#x} was freed while still mapped"));
        }
        Ok(())
    }

    pub fn map(
        &self,
        base: usize,
        bytes: usize,
        offset: usize,
        handle: usize,
        flags: u64,
    ) -> Result {
        if base == 0 || bytes == 0 || offset != 0 || flags != 0 {
            return Err(Error::InvalidValue);
        }
        let outcome = self.try_map(base, bytes, handle);
        // HIP keeps a failure to itself.
        if self.api == Api::Hip { Ok(()) } else { outcome }
    }

    /// # Safety
    /// `grants` is null, or has `count` elements.
    pub unsafe fn set_access(
        &self,
        base: usize,
        bytes: usize,
        grants: *const AccessGrant,
        count: usize,
    ) -> Result {
        if grants.is_null() || count == 0 {
            return Err(Error::InvalidValue);
        }
        let mut state = self.state.lock();
        let mapping = mapping(&mut state, base, bytes).ok_or(Error::InvalidValue)?;
        // SAFETY: as the caller says.
        for grant in unsafe { slice::from_raw_parts(grants, count) } {
            let device = self.located(&grant.location)?;
            match grant.flags {
                0 => mapping.grants.remove(&device),
                1 => mapping.grants.insert(device, false),
                3 => mapping.grants.insert(device, true),
                _ => return Err(Error::InvalidValue),
            };
        }
        Ok(())
    }

    /// Waits for no stream.
    pub fn unmap(&self, base: usize, bytes: usize, call: &str) -> Result {
        let Some(device) = mapping(&mut self.state.lock(), base, bytes).map(|it| it.device) else {
            if self.is_hip_before(6, 3) {
                self.machine
                    .violation(format!("{call} of {base:#x}, which is not mapped, crashes"));
            }
            return Err(Error::InvalidValue);
        };
        self.pass(
            Event::new("unmap").device(device).bytes(bytes).pointers([base]),
            Error::InvalidValue,
        )?;
        self.remove_allocation(&mut self.state.lock(), base, call);
        Ok(())
    }

    fn try_map(&self, base: usize, bytes: usize, handle: usize) -> Result {
        let granule = self.granule();
        let device = self.handle(&self.state.lock(), handle).device;
        self.pass(
            Event::new("map").device(device).bytes(bytes).pointers([base]),
            Error::OutOfMemory,
        )?;
        let mut state = self.state.lock();
        let block = self.handle(&state, handle).block.clone();
        let end = base.saturating_add(bytes);
        let reservation = state.reservations.range(..=base).next_back();
        let below = state.allocations.range(..end).next_back();
        if reservation.is_none_or(|(start, length)| end > start + length)
            || below.is_some_and(|(start, other)| start + other.bytes > base)
            || !(base | bytes).is_multiple_of(granule)
            || bytes > block.entry.bytes
        {
            return Err(Error::InvalidValue);
        }
        if self.api == Api::Cuda && bytes < block.entry.bytes {
            return Err(Error::NotSupported);
        }
        let mapping =
            Allocation { block, bytes, origin: Origin::Mapped, device, grants: BTreeMap::new() };
        self.add_allocation(&mut state, base, mapping);
        Ok(())
    }

    fn granule(&self) -> usize {
        if self.api == Api::Hip { PAGE } else { 2 << 20 }
    }

    /// HIP never looks, and reports the refusal from below as it would any other.
    fn check_supported(&self, from_hip: Error) -> Result {
        let error = if self.api == Api::Hip { from_hip } else { Error::NotSupported };
        self.machine.spec().has_virtual_memory.then_some(()).ok_or(error)
    }

    fn located(&self, location: &Location) -> Result<usize> {
        let device = self.device(location.ordinal).ok();
        device.filter(|_| location.kind == ON_DEVICE).ok_or(Error::InvalidValue)
    }

    fn add_handle(&self, handle: Handle) -> usize {
        let mut state = self.state.lock();
        let name = state.new_name();
        state.handles.insert(name, handle);
        name
    }

    fn handle<'a>(&self, state: &'a State, handle: usize) -> &'a Handle {
        state.handles.get(&handle).unwrap_or_else(|| {
            self.machine.violation(format!("handle {handle:#x} was released, or never made"))
        })
    }
}

fn mapping(state: &mut State, base: usize, bytes: usize) -> Option<&mut Allocation> {
    let allocation = state.allocations.get_mut(&base);
    allocation.filter(|it| matches!(it.origin, Origin::Mapped) && it.bytes == bytes)
}
