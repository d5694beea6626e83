//! Loads that have not begun, and which of them may begin beside those that have.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

use pillion_protocol::{Result, fail};
use rustix::process::{Resource, getrlimit};

use crate::load_request::{Cause, LoadRequest};

/// Each has a thread, and perhaps a child process.
const AT_ONCE: usize = 32;
/// Of those that no client waits for.
const UNASKED_AT_ONCE: usize = 2;
/// A load has several copies of its file in memory. One that is not small waits while the files of
/// all would pass this.
const BYTES_AT_ONCE: u64 = 2 << 30;
const SMALL_BYTES: u64 = 64 << 20;
/// Loads leave one descriptor in four to clients, up to this many.
const DESCRIPTORS_FOR_CLIENTS: u64 = 1024;
const DESCRIPTORS_OF_A_LOAD: u64 = 16;

/// What a load needs for itself, as far as that is known before its file is read.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    inode: Option<(u64, u64)>,
    pub bytes: u64,
}

/// What loads have to do in turn: the second then finds the first one's model.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Name(&'a str),
    File((u64, u64), &'a str),
    /// After a restart, a client asks again for a model that it had loaded with no name.
    Restored(&'a OsStr),
}

#[derive(Default)]
pub struct Backlog(pub Vec<Waiting>);

pub struct Waiting {
    pub request: LoadRequest,
    pub footprint: Footprint,
    pub is_told: bool,
}

impl Footprint {
    pub fn of(request: &LoadRequest) -> Self {
        let origin = &request.origin;
        let found =
            origin.file.as_ref().map_or_else(|| origin.path().metadata(), |it| it.metadata());
        found.map_or(Self::default(), |it| Self {
            inode: Some((it.dev(), it.ino())),
            bytes: it.len(),
        })
    }

    fn keys<'a>(&self, request: &'a LoadRequest) -> impl Iterator<Item = Key<'a>> + use<'a> {
        let file = self.inode.map(|inode| Key::File(inode, &request.origin.settings));
        let name = request.name.as_deref().map(Key::Name);
        name.into_iter().chain(file).chain(is_start(request).then(|| restored(request)))
    }
}

impl Backlog {
    pub fn push(&mut self, request: LoadRequest) {
        self.0.push(Waiting { footprint: Footprint::of(&request), request, is_told: false });
    }

    /// The place of the first that `is_next`, of those that wait for no other of the same model.
    pub fn find<'a>(
        &'a self,
        running: impl Iterator<Item = (&'a LoadRequest, Footprint)>,
        mut is_next: impl FnMut(&Waiting) -> bool,
    ) -> Option<usize> {
        let mut taken: HashSet<_> = running.flat_map(|(request, it)| it.keys(request)).collect();
        self.0.iter().position(|waiting @ Waiting { request, footprint, .. }| {
            let own = || footprint.keys(request).filter(|key| !matches!(key, Key::Restored(_)));
            let mut awaited = own().chain(request.name.is_none().then(|| restored(request)));
            let is_free = request.is_wake() || !awaited.any(|key| taken.contains(&key));
            taken.extend(footprint.keys(request));
            is_free && is_next(waiting)
        })
    }

    /// The files of the loads with no name.
    pub fn unnamed_paths(&self) -> HashSet<&OsStr> {
        let unnamed = self.0.iter().filter(|it| it.request.name.is_none());
        unnamed.map(|it| &*it.request.origin.path).collect()
    }
}

/// Beside `running`.
pub fn has_room(running: &[Footprint], new: Footprint, is_awaited: bool) -> bool {
    let bytes: u64 = running.iter().map(|it| it.bytes).sum();
    running.is_empty()
        || (running.len() < if is_awaited { AT_ONCE } else { UNASKED_AT_ONCE }
            && (new.bytes <= SMALL_BYTES || bytes.saturating_add(new.bytes) <= BYTES_AT_ONCE))
}

/// For a further load, beside so many that are `running`.
pub fn check_descriptors(running: usize) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    let open = std::fs::read_dir("/proc/self/fd").map_or(limit, |all| all.count() as u64);
    let kept = DESCRIPTORS_FOR_CLIENTS.min(limit / 4);
    if open + DESCRIPTORS_OF_A_LOAD * (running as u64 + 1) + kept > limit {
        fail!(
            Overloaded,
            "the daemon has {open} of its {limit} descriptors open, and keeps {kept} for clients; \
             unload a model, or raise its limit, as with `ulimit -n`"
        );
    }
    Ok(())
}

fn is_start(request: &LoadRequest) -> bool {
    matches!(request.cause, Cause::Start)
}

fn restored(request: &LoadRequest) -> Key<'_> {
    Key::Restored(&request.origin.path)
}
