//! Physical device memory. A block is a sparse file in the machine's folder, and each holder has a
//! shared lock on it. So the kernel does the reference counting, for killed processes too.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{process, thread};

use stand_in_machine::{Machine, Place};

use crate::pages::{JUNK, Mapping, PAGE};

/// Junk is written a chunk at a time, on first use, so that a test can fill a GPU at no cost.
const CHUNK: usize = 64 << 10;
const UNTOUCHED: u8 = 0;
const FILLING: u8 = 1;
const FILLED: u8 = 2;

pub struct Block {
    pub entry: Entry,
    contents: Mapping,
    /// One byte of state for each chunk.
    chunks: Mapping,
    lock: File,
}

/// What a block's file name says.
#[derive(Clone)]
pub struct Entry {
    pub id: u64,
    pub owner: u32,
    pub device: usize,
    pub bytes: usize,
    path: PathBuf,
}

impl Block {
    /// `None` if the device has too little room.
    pub fn create(machine: &Machine, device: usize, bytes: usize) -> Option<Block> {
        let ledger = Ledger::of(machine)?;
        let room = || machine.spec().gpus[device].memory - ledger.bytes_listed(device);
        if bytes > room() {
            ledger.sweep();
        }
        if bytes.checked_next_multiple_of(PAGE)? > room() {
            return None;
        }
        let (id, owner) = (RandomState::new().hash_one(()), process::id());
        let path = ledger.folder.join(format!("{id}-{owner}-{device}-{bytes}"));
        File::create(&path).ok()?.set_len(bytes as u64).ok()?;
        File::create(path.with_extension("chunks"))
            .ok()?
            .set_len(bytes.div_ceil(CHUNK) as u64)
            .ok()?;
        Block::hold(Entry { id, owner, device, bytes, path })
    }

    /// `None` once its last holder has let go.
    pub fn with_id(machine: &Machine, id: u64) -> Option<Block> {
        Block::find(machine, |entry| entry.id == id)
    }

    pub fn in_file(machine: &Machine, file: &Metadata) -> Option<Block> {
        let is_it = |other: Metadata| (other.dev(), other.ino()) == (file.dev(), file.ino());
        Block::find(machine, |entry| entry.path.metadata().is_ok_and(is_it))
    }

    fn find(machine: &Machine, is_wanted: impl FnMut(&Entry) -> bool) -> Option<Block> {
        let ledger = Ledger::of(machine)?;
        Block::hold(ledger.entries().find(is_wanted).filter(Entry::is_held)?)
    }

    fn hold(entry: Entry) -> Option<Block> {
        let open = |path: &Path| File::options().read(true).write(true).open(path).ok();
        let contents = Mapping::of_file(&open(&entry.path)?, entry.bytes);
        let chunk_count = entry.bytes.div_ceil(CHUNK);
        let chunks = Mapping::of_file(&open(&entry.path.with_extension("chunks"))?, chunk_count);
        Some(Block { lock: entry.share()?, entry, contents, chunks })
    }

    pub fn host_address(&self) -> usize {
        self.contents.address
    }

    /// Call before touching these host addresses.
    pub fn fill_if_fresh(&self, addresses: Range<usize>) {
        let base = self.host_address();
        assert!(addresses.end - base <= self.entry.bytes);
        for chunk in (addresses.start - base) / CHUNK..(addresses.end - base).div_ceil(CHUNK) {
            // SAFETY: `chunks` has a byte for each chunk, and every process treats it as an atomic.
            let state = unsafe { AtomicU8::from_ptr((self.chunks.address + chunk) as *mut u8) };
            if state
                .compare_exchange(UNTOUCHED, FILLING, Ordering::SeqCst, Ordering::SeqCst)
                .is_ok()
            {
                let bytes = CHUNK.min(self.entry.bytes - chunk * CHUNK);
                // SAFETY: the chunk lies in `contents`, and others keep off until it is filled.
                unsafe { ((base + chunk * CHUNK) as *mut u8).write_bytes(JUNK, bytes) };
                state.store(FILLED, Ordering::SeqCst);
            }
            // Whoever is filling it may have been killed.
            let patience = Instant::now() + Duration::from_secs(5);
            while state.load(Ordering::SeqCst) != FILLED && Instant::now() < patience {
                thread::yield_now();
            }
            state.store(FILLED, Ordering::SeqCst);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
        if let Some(_ledger) = self.entry.path.parent().and_then(Ledger::in_folder) {
            self.entry.remove_unless_held();
        }
    }
}

impl Entry {
    pub fn start(&self) -> Place {
        Place { owner: self.owner, block: self.id, offset: 0 }
    }

    /// A descriptor that keeps the block alive, in whichever process it ends up.
    pub fn share(&self) -> Option<File> {
        File::open(&self.path).ok().filter(|file| file.lock_shared().is_ok())
    }

    fn parse(path: PathBuf) -> Option<Entry> {
        let mut parts = path.file_name()?.to_str()?.split('-').map(str::parse::<usize>);
        let mut next = || parts.next()?.ok();
        Some(Entry {
            id: next()? as u64,
            owner: next()? as u32,
            device: next()?,
            bytes: next()?,
            path,
        })
    }

    fn is_held(&self) -> bool {
        let take = |file: File| file.try_lock().is_ok() && file.unlock().is_ok();
        !File::open(&self.path).is_ok_and(take)
    }

    fn remove_unless_held(&self) {
        if !self.is_held() {
            let _ = fs::remove_file(&self.path);
            let _ = fs::remove_file(self.path.with_extension("chunks"));
        }
    }
}

pub fn bytes_in_use(machine: &Machine, device: usize) -> usize {
    Ledger::of(machine).map_or(0, |ledger| {
        ledger.sweep();
        ledger.bytes_listed(device)
    })
}

/// The folder of blocks, locked against every other thread and process.
struct Ledger {
    folder: PathBuf,
    _lock: File,
}

impl Ledger {
    fn of(machine: &Machine) -> Option<Ledger> {
        let folder = machine.folder().join("memory");
        let _ = fs::create_dir(&folder);
        Ledger::in_folder(&folder)
    }

    fn in_folder(folder: &Path) -> Option<Ledger> {
        let lock = File::open(folder).ok()?;
        while lock.lock().is_err() {}
        Some(Ledger { folder: folder.to_owned(), _lock: lock })
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        files.filter_map(|file| Entry::parse(file.path()))
    }

    fn bytes_listed(&self, device: usize) -> usize {
        let on_device = self.entries().filter(|entry| entry.device == device);
        on_device.map(|entry| entry.bytes.next_multiple_of(PAGE)).sum()
    }

    /// Takes back what dead processes and closed descriptors held.
    fn sweep(&self) {
        self.entries().for_each(|entry| entry.remove_unless_held());
    }
}
