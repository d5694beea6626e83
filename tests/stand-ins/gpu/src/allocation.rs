//! Device memory at an address in this process.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use stand_in_machine::{Event, Place};

use crate::block::Block;
use crate::{Error, Gpu, Result, State, is_set};

pub struct Allocation {
    pub block: Arc<Block>,
    pub bytes: usize,
    pub origin: Origin,
    /// Whose streams are waited for when it is given up.
    pub device: usize,
    /// The devices that can reach it, and whether each may write.
    pub grants: BTreeMap<usize, bool>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    Allocated { leaks: bool },
    Opened { times: usize, claimed_bytes: usize, handle_key: (u64, u64) },
    Mapped,
}

impl Allocation {
    pub fn new(block: Block, origin: Origin, device: usize) -> Allocation {
        let grants = BTreeMap::from([(device, true)]);
        Allocation { bytes: block.entry.bytes, block: Arc::new(block), origin, device, grants }
    }

    /// The size that the runtime believes in.
    fn reported_bytes(&self) -> usize {
        match self.origin {
            Origin::Opened { claimed_bytes, .. } => claimed_bytes,
            _ => self.bytes,
        }
    }
}

impl State {
    /// The allocation that holds an address, and its base.
    pub fn allocation_at(&self, address: usize) -> Option<(usize, &Allocation)> {
        let (&base, allocation) = self.allocations.range(..=address).next_back()?;
        (address - base < allocation.bytes).then_some((base, allocation))
    }

    pub fn place_at(&self, address: usize) -> Option<Place> {
        let (base, allocation) = self.allocation_at(address)?;
        Some(allocation.block.entry.start().plus(address - base))
    }
}

impl Gpu {
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let device = self.current()?;
        self.state.lock().forbid_unsafe_call("allocate")?;
        self.pass(Event::new("allocate").device(device).bytes(bytes), Error::OutOfMemory)?;
        let block = Block::create(&self.machine, device, bytes).ok_or(Error::OutOfMemory)?;
        let freed = self.state.lock().freed.remove(&bytes);
        let base = freed.or_else(|| self.addresses.take(bytes)).ok_or(Error::OutOfMemory)?;
        let allocation = Allocation::new(block, Origin::Allocated { leaks: false }, device);
        self.add_allocation(&mut self.state.lock(), base, allocation);
        Ok(base)
    }

    pub fn free(&self, base: usize, call: &str) -> Result {
        let (device, bytes) = match self.state.lock().allocations.get(&base) {
            Some(&Allocation { origin: Origin::Allocated { .. }, device, bytes, .. }) => {
                (device, bytes)
            }
            _ => self.machine.violation(format!("{call} of {base:#x}, which is not allocated")),
        };
        self.state.lock().forbid_unsafe_call("free")?;
        let event = Event::new("free").device(device).bytes(bytes).pointers([base]);
        self.pass(event, Error::InvalidValue)?;
        self.wait_for_device(device, call)?;
        let allocation = self.remove_allocation(&mut self.state.lock(), base, call);
        if is_set("STAND_IN_REUSE_ADDRESSES") {
            self.state.lock().freed.insert(bytes, base);
        }
        if let Origin::Allocated { leaks: true } = allocation.origin {
            self.state.lock().kept_allocations.push(allocation);
        }
        Ok(())
    }

    /// The base and size of the allocation that holds an address.
    pub fn address_range(&self, address: usize) -> Result<(usize, usize)> {
        let state = self.state.lock();
        if let Some((base, allocation)) = state.allocation_at(address) {
            return Ok((base, allocation.reported_bytes()));
        }
        let (base, pinned) = state.pinned_at(address).ok_or(Error::NotFound)?;
        Ok((base, pinned.bytes))
    }

    /// Differs between any two allocations of a process.
    pub fn buffer_id(&self, address: usize) -> Result<u32> {
        let state = self.state.lock();
        Ok(state.allocation_at(address).ok_or(Error::InvalidValue)?.1.block.entry.id as u32)
    }

    /// Which device an address is on, if it is in device memory.
    pub fn ordinal_at(&self, address: usize) -> Option<c_int> {
        let device = self.state.lock().allocation_at(address)?.1.device;
        self.visible.iter().position(|&other| other == device).map(|ordinal| ordinal as c_int)
    }

    /// 1 for pinned memory and 2 for a device's, in both HIP and CUDA.
    pub fn memory_type(&self, address: usize) -> Result<u32> {
        let state = self.state.lock();
        if state.allocation_at(address).is_some() {
            return Ok(2);
        }
        let is_pinned = state.pinned_at(address).is_some() || state.behind_alias(address).is_some();
        if is_pinned { Ok(1) } else { Err(Error::InvalidValue) }
    }

    pub(crate) fn add_allocation(&self, state: &mut State, base: usize, allocation: Allocation) {
        self.machine.log_address(base, allocation.bytes, allocation.block.entry.start());
        state.allocations.insert(base, allocation);
    }

    pub(crate) fn remove_allocation(
        &self,
        state: &mut State,
        base: usize,
        call: &str,
    ) -> Allocation {
        self.check_unused(state, base, call);
        let allocation = state.allocations.remove(&base);
        allocation.unwrap_or_else(|| self.machine.violation(format!("{call} of {base:#x} twice")))
    }
}
