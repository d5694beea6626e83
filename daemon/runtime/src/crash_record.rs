//! Shared memory in which the child notes what each engine is running, for the supervisor to read
//! after a crash. Noting a batch takes no system call.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pillion_memory::{Error, Region, Span};
use rustix::fs::{self, MemfdFlags, SealFlags};
use slab::Slab;

const SLOTS: usize = 4096;
/// A slot is words: its senders' count plus 1, or 0 between runs; the model's fingerprint; the
/// length of its name; the name; and two for each sender.
pub const SLOT_BYTES: usize = 4096;
const NAME_AT: usize = 24;
const SENDERS_AT: usize = 256;
pub const SENDERS: usize = (SLOT_BYTES - SENDERS_AT) / 16;
/// No process id has this bit.
const RESENT: u64 = 1 << 31;

static CRASH_RECORD: OnceLock<(Span, Mutex<Slab<()>>)> = OnceLock::new();

/// A client process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    pub key: u64,
    pub uid: u32,
    pub pid: u32,
    /// Its request had been at the crash before.
    pub is_resent: bool,
}

/// A model that was running or loading, and whose requests it had.
#[derive(Clone, Debug)]
pub struct Run {
    pub model: String,
    pub fingerprint: u64,
    pub senders: Vec<Sender>,
}

/// One thread's slot. It has none if all are taken, or if there is no supervisor.
pub struct Recorder(Option<(usize, Span)>);

pub fn create() -> std::io::Result<File> {
    let file =
        fs::memfd_create("pillion-crash-record", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, (SLOTS * SLOT_BYTES) as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file.into())
}

/// The child may have written anything there as it crashed.
pub fn read(crash_record: &File) -> Vec<Run> {
    let run = |at: usize| {
        let (mut count, mut slot, start) = ([0; 8], [0; SLOT_BYTES], (at * SLOT_BYTES) as u64);
        crash_record.read_exact_at(&mut count, start).ok()?;
        (count != [0; 8]).then(|| crash_record.read_exact_at(&mut slot, start))?.ok()?;
        run_in(&slot)
    };
    (0..SLOTS).filter_map(run).collect()
}

pub fn run_in(slot: &[u8; SLOT_BYTES]) -> Option<Run> {
    let words: Vec<_> = slot.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let count = words[0].checked_sub(1)?;
    let name = slot[NAME_AT..SENDERS_AT].get(..words[2] as usize)?;
    let senders = words[SENDERS_AT / 8..].as_chunks().0.get(..count as usize)?.iter();
    Some(Run {
        model: String::from_utf8_lossy(name).into_owned(),
        fingerprint: words[1],
        senders: senders
            .map(|&[key, ids]| Sender {
                key,
                uid: (ids >> 32) as u32,
                pid: (ids & !RESENT) as u32,
                is_resent: ids & RESENT != 0,
            })
            .collect(),
    })
}

impl Recorder {
    /// The child's side, before any model starts.
    pub fn install(crash_record: BorrowedFd<'_>) -> Result<(), Error> {
        let span = Region::map_trusted(crash_record, SLOTS * SLOT_BYTES)?;
        CRASH_RECORD.get_or_init(|| (span, Mutex::default()));
        Ok(())
    }

    pub fn new(model: &str, fingerprint: u64) -> Self {
        let slot = CRASH_RECORD.get().and_then(|(all, taken)| {
            let taken = &mut taken.lock();
            let slot = all.slice(taken.vacant_key() * SLOT_BYTES, SLOT_BYTES).ok()?;
            Some((taken.insert(()), slot))
        });
        let (recorder, name) =
            (Self(slot), &model[..model.floor_char_boundary(SENDERS_AT - NAME_AT)]);
        recorder.write(8, [fingerprint, name.len() as u64].map(u64::to_le_bytes).as_flattened());
        recorder.write(NAME_AT, name.as_bytes());
        recorder
    }

    pub fn begin(&self, senders: impl Iterator<Item = Sender>) {
        let (mut count, mut last) = (0, None);
        for Sender { key, uid, pid, is_resent } in
            senders.filter(|sender| last.replace(sender.key) != Some(sender.key)).take(SENDERS)
        {
            let words =
                [key, u64::from(uid) << 32 | u64::from(pid) | if is_resent { RESENT } else { 0 }];
            self.write(SENDERS_AT + 16 * count, words.map(u64::to_le_bytes).as_flattened());
            count += 1;
        }
        self.write(0, &(count as u64 + 1).to_le_bytes());
    }

    pub fn end(&self) {
        self.write(0, &[0; 8]);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.0.as_ref().map(|(_, slot)| slot.write(offset, bytes));
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end();
        if let (Some((at, _)), Some((_, taken))) = (&self.0, CRASH_RECORD.get()) {
            taken.lock().remove(*at);
        }
    }
}
