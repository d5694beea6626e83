//! Every live tensor in shared memory, by address, and what becomes of them at a `fork`.
//!
//! The parent goes on to use that memory again, so the child gets a private copy in its place.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once, Weak};

use pillion_memory::sync::{Guard, Mutex};
use pillion_memory::{Snapshot, Span};

use crate::buffer::Buffer;

type Table = BTreeMap<usize, (usize, Weak<Buffer>)>;

static BUFFERS: Mutex<Table> = Mutex::new(BTreeMap::new());
static FORKS: AtomicU32 = AtomicU32::new(0);
static CHILDREN: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORKING: RefCell<Option<(Guard<'static, Table>, Option<Snapshot>)>> = const { RefCell::new(None) };
}

/// Tells the process in which something was made from its children.
#[derive(Clone, Copy)]
pub struct ForkEpoch(u32);

impl ForkEpoch {
    /// This process.
    pub fn now() -> Self {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handlers live as long as this library, with which glibc removes them.
            _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a child of `fork` of that process. If so, sockets are the parent's, and
    /// locks may be held by threads that are gone.
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// It changes whenever this process forks.
pub(crate) fn children() -> u32 {
    CHILDREN.load(Ordering::Relaxed)
}

pub(crate) fn insert(buffer: &Arc<Buffer>) {
    let span = &buffer.span;
    BUFFERS.lock().insert(span.as_ptr().expose_provenance(), (span.len(), Arc::downgrade(buffer)));
}

pub(crate) fn remove(span: &Span) {
    BUFFERS.lock().remove(&span.as_ptr().addr());
}

/// The buffer that holds these bytes, and their offset in it.
#[cfg(feature = "raw")]
pub(crate) fn find(address: usize, len: usize) -> Option<(Arc<Buffer>, usize)> {
    let table = BUFFERS.lock();
    let (start, (available, buffer)) = table.range(..=address).next_back()?;
    let offset = address - start;
    (offset.checked_add(len)? <= *available)
        .then(|| buffer.upgrade())?
        .map(|buffer| (buffer, offset))
}

extern "C" fn before() {
    CHILDREN.fetch_add(1, Ordering::Relaxed);
    let table = BUFFERS.lock();
    // SAFETY: a buffer leaves the table before its mapping can go, and the table is locked.
    let snapshot =
        unsafe { Snapshot::take(table.iter().map(|(&start, &(len, _))| start..start + len)) };
    let _ = FORKING.try_with(|forking| forking.replace(Some((table, snapshot))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some((mut table, snapshot))) = FORKING.try_with(RefCell::take) {
        // SAFETY: the table has been locked since the snapshot, and this is the only thread.
        snapshot.into_iter().for_each(|snapshot| unsafe { snapshot.install() });
        table.clear();
    }
}
