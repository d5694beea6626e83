//! Host memory that devices can reach.

use stand_in_machine::Event;

use crate::pages::{self, Mapping, PAGE};
use crate::{Api, Error, Gpu, Result, State};

const PORTABLE: u32 = 1;
const READ_ONLY: u32 = 8;

pub struct Pinned {
    pub bytes: usize,
    /// Current when it was pinned. Only this device's streams are waited for when it is given up.
    pub device: usize,
    pub is_portable: bool,
    pub is_writable: bool,
    /// Where each device sees it. Empty if that is its host address.
    pub aliases: Vec<usize>,
    origin: Origin,
}

enum Origin {
    Allocated { _pages: Mapping },
    Registered { inode: u64 },
}

impl State {
    /// The pinned range that holds a host address, and its base.
    pub fn pinned_at(&self, address: usize) -> Option<(usize, &Pinned)> {
        self.pinned_in(address, 1)
    }

    /// The last pinned range that overlaps these bytes, and its base.
    pub fn pinned_in(&self, address: usize, bytes: usize) -> Option<(usize, &Pinned)> {
        let (&base, pinned) = self.pinned.range(..address.saturating_add(bytes)).next_back()?;
        (base + pinned.bytes > address).then_some((base, pinned))
    }

    /// The host address behind an alias, and the device that the alias is for.
    pub fn behind_alias(&self, address: usize) -> Option<(usize, usize)> {
        self.pinned.iter().find_map(|(base, pinned)| {
            let holds_it = |&alias| address.wrapping_sub(alias) < pinned.bytes;
            let device = pinned.aliases.iter().position(holds_it)?;
            Some((base + (address - pinned.aliases[device]), device))
        })
    }
}

impl Gpu {
    pub fn allocate_host(&self, bytes: usize) -> Result<usize> {
        let device = self.current()?;
        self.state.lock().forbid_unsafe_call("allocate_host")?;
        self.pass(Event::new("allocate_host").device(device).bytes(bytes), Error::OutOfMemory)?;
        let pages = Mapping::of_junk(bytes).ok_or(Error::OutOfMemory)?;
        let (base, origin) = (pages.address, Origin::Allocated { _pages: pages });
        let pinned =
            Pinned { bytes, device, is_portable: true, is_writable: true, aliases: vec![], origin };
        if self.state.lock().pinned.insert(base, pinned).is_some() {
            self.machine.violation(format!("{base:#x} was unmapped while it was pinned"));
        }
        Ok(base)
    }

    pub fn free_host(&self, base: usize, call: &str) -> Result {
        let (device, bytes) = match self.state.lock().pinned.get(&base) {
            Some(&Pinned { origin: Origin::Allocated { .. }, device, bytes, .. }) => {
                (device, bytes)
            }
            _ => self.machine.violation(format!("{call} of {base:#x}, which is not allocated")),
        };
        self.remove_pinned(base, Event::new("free_host").bytes(bytes), device, call)
    }

    pub fn pin(&self, base: usize, bytes: usize, flags: u32) -> Result {
        let device = self.current()?;
        if base == 0 || bytes == 0 || flags > 15 {
            return Err(Error::InvalidValue);
        }
        self.state.lock().forbid_unsafe_call("pin")?;
        let event = Event::new("pin").device(device).bytes(bytes).pointers([base]);
        self.pass(event, Error::InvalidValue)?;
        // HIP accepts the read-only flag, but asks the kernel for the same pages without it.
        let is_writable = flags & READ_ONLY == 0;
        let for_writing = is_writable || self.api == Api::Hip;
        pages::populate(base, bytes, for_writing).map_err(|_| Error::InvalidValue)?;

        let alias = |_| self.addresses.take(bytes + PAGE).map(|page| page + base % PAGE);
        let aliases = match self.api {
            Api::Hip => self.machine.spec().gpus.iter().map(alias).collect::<Option<_>>(),
            Api::Cuda => Some(vec![]),
        };
        let aliases = aliases.ok_or(Error::OutOfMemory)?;
        let is_portable = self.api == Api::Hip || flags & PORTABLE != 0;
        let origin = Origin::Registered { inode: pages::inode_at(base).unwrap_or(0) };
        let mut state = self.state.lock();
        if let Some((other_base, other)) = state.pinned_in(base, bytes) {
            self.check_still_mapped(other_base, other);
            return Err(Error::AlreadyRegistered);
        }
        state
            .pinned
            .insert(base, Pinned { bytes, device, is_portable, is_writable, aliases, origin });
        Ok(())
    }

    pub fn unpin(&self, base: usize, call: &str) -> Result {
        let (device, bytes) = match self.state.lock().pinned.get(&base) {
            Some(pinned @ Pinned { origin: Origin::Registered { .. }, .. }) => {
                self.check_still_mapped(base, pinned);
                (pinned.device, pinned.bytes)
            }
            _ => return Err(Error::NotRegistered),
        };
        self.remove_pinned(base, Event::new("unpin").bytes(bytes), device, call)
    }

    /// Where the current device sees pinned memory.
    pub fn device_address_of(&self, address: usize) -> Result<usize> {
        let device = self.current()?;
        let state = self.state.lock();
        let (base, pinned) = state.pinned_at(address).ok_or(Error::InvalidValue)?;
        Ok(pinned.aliases.get(device).unwrap_or(&base) + (address - base))
    }

    pub fn is_pinned(&self, address: usize) -> bool {
        self.state.lock().pinned_at(address).is_some()
    }

    fn remove_pinned(&self, base: usize, event: Event, device: usize, call: &str) -> Result {
        self.state.lock().forbid_unsafe_call(&event.point)?;
        self.pass(event.device(device).pointers([base]), Error::InvalidValue)?;
        self.wait_for_device(device, call)?;
        let mut state = self.state.lock();
        self.check_unused(&state, base, call);
        state.pinned.remove(&base).map(drop).ok_or(Error::NotRegistered)
    }

    /// Anonymous pages are let off: MIGraphX frees its heap memory just before it unpins it, and a
    /// SIGBUS handler may put them in the place of a file that shrank.
    fn check_still_mapped(&self, base: usize, pinned: &Pinned) {
        if let Origin::Registered { inode: inode @ 1.. } = pinned.origin
            && !pages::inode_at(base).is_some_and(|now| now == inode || now == 0)
        {
            self.machine.violation(format!("{base:#x} was unmapped while it was pinned"));
        }
    }
}
