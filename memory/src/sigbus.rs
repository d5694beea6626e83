//! Survives a peer that shrinks a file while we have it mapped.
//!
//! Touching a page past a file's end raises SIGBUS. Inside a guarded mapping, the handler puts
//! zero pages in place of the whole mapping and marks it, and the access goes on.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use crate::sync::Mutex;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Error;
use crate::mapping::Mapping;

/// Half of the kernel's default `vm.max_map_count`.
const CAPACITY: usize = 32_768;

struct Slot {
    /// Odd while the slot holds a mapping, and raised at each change. The handler cannot take a
    /// lock, so it reads this before and after the range.
    generation: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
    tripped: AtomicBool,
}

static SLOTS: [Slot; CAPACITY] = [const {
    Slot {
        generation: AtomicUsize::new(0),
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        tripped: AtomicBool::new(false),
    }
}; CAPACITY];
static SLOTS_EVER_USED: AtomicUsize = AtomicUsize::new(0);
static FREE_SLOTS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Must be dropped before its mapping.
pub(crate) struct Guard(usize);

impl Guard {
    pub fn new(mapping: &Mapping) -> Result<Self, Error> {
        PREVIOUS_HANDLER.get_or_init(install_handler);
        let mut free = FREE_SLOTS.lock();
        let index = match free.pop() {
            Some(index) => index,
            None if SLOTS_EVER_USED.load(SeqCst) < CAPACITY => SLOTS_EVER_USED.fetch_add(1, SeqCst),
            None => return Err(Error::TooManyRegions(CAPACITY)),
        };
        let slot = &SLOTS[index];
        slot.start.store(mapping.start.as_ptr().expose_provenance(), SeqCst);
        slot.len.store(mapping.len, SeqCst);
        slot.tripped.store(false, SeqCst);
        slot.generation.fetch_add(1, SeqCst);
        Ok(Self(index))
    }

    pub fn has_tripped(&self) -> bool {
        SLOTS[self.0].tripped.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        SLOTS[self.0].generation.fetch_add(1, SeqCst);
        FREE_SLOTS.lock().push(self.0);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the form that `SA_SIGINFO`
    // asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_sigbus as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        let mut previous = mem::zeroed();
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for SIGBUS holds an address.
    let address = unsafe { (*info).si_addr() }.addr();
    if SLOTS[..SLOTS_EVER_USED.load(SeqCst)].iter().any(|slot| slot.absorbs(address)) {
        return;
    }
    // The fault is not a peer's doing. It repeats on return, under the previous handler.
    // SAFETY: both calls are async-signal-safe, and get valid arguments.
    unsafe {
        match PREVIOUS_HANDLER.get() {
            Some(previous) => _ = libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()),
            None => _ = libc::signal(libc::SIGBUS, libc::SIG_DFL),
        }
    }
}

impl Slot {
    fn absorbs(&self, address: usize) -> bool {
        let generation = self.generation.load(SeqCst);
        let (start, len) = (self.start.load(SeqCst), self.len.load(SeqCst));
        let is_live = generation % 2 == 1 && generation == self.generation.load(SeqCst);
        if !is_live || address.wrapping_sub(start) >= len {
            return false;
        }
        self.tripped.store(true, SeqCst);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is one whole mapping, which the faulting thread's span keeps alive
        // and to which no reference exists. The system call is async-signal-safe.
        unsafe { mm::mmap_anonymous(ptr::with_exposed_provenance_mut(start), len, access, flags) }
            .is_ok()
    }
}
