//! The memory that a piece of work touches, and the checks on it.

use std::ops::Range;
use std::sync::Arc;

use crate::block::Block;
use crate::clock::Clock;
use crate::{Gpu, State, is_set};

/// `height` rows of `width` bytes, each `pitch` bytes after the last. Neither count is zero.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: usize,
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
}

impl Rows {
    pub fn one(start: usize, bytes: usize) -> Rows {
        Rows { start, pitch: bytes, width: bytes, height: 1 }
    }

    pub(crate) fn extent(&self) -> Range<usize> {
        let last_row = self.start.saturating_add(self.pitch.saturating_mul(self.height - 1));
        self.start..last_row.saturating_add(self.width)
    }

    pub(crate) fn each(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.height).map(|row| self.start + row * self.pitch);
        starts.map(|start| start..start + self.width)
    }

    fn overlaps(&self, other: &Rows) -> bool {
        let meet = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
        meet(self.extent(), other.extent())
            && self.each().any(|row| other.each().any(|other_row| meet(row.clone(), other_row)))
    }
}

#[derive(Clone)]
pub struct Access {
    /// At host addresses.
    pub rows: Rows,
    pub is_written: bool,
    pub place: Place,
    /// The key of its allocation or pinned range; 0 for pageable memory.
    pub base: usize,
}

#[derive(Clone)]
pub enum Place {
    /// `is_reachable` if the stream's device has been granted this access.
    Device {
        block: Arc<Block>,
        is_reachable: bool,
    },
    /// `is_reachable` if it was given by the address at which the stream's device sees it.
    Pinned {
        is_reachable: bool,
    },
    Pageable,
}

impl Gpu {
    /// Finds what a stream on `device` would touch at an address.
    pub(crate) fn resolve(
        &self,
        state: &State,
        device: usize,
        rows: Rows,
        is_written: bool,
    ) -> Access {
        let bytes = rows.extent().len();
        let refuse = |why: &str| -> ! {
            self.machine
                .violation(format!("work touches {bytes} bytes at {:#x}, {why}", rows.start))
        };
        let access =
            |start, base, place| Access { rows: Rows { start, ..rows }, is_written, place, base };

        if let Some((base, allocation)) = state.allocation_at(rows.start) {
            let offset = rows.start - base;
            if bytes > allocation.bytes - offset {
                refuse("past the end of their allocation");
            }
            let allows = |&may_write: &bool| may_write || !is_written;
            if !allocation.grants.values().any(allows) {
                refuse("with no such access granted");
            }
            let is_reachable = allocation.grants.get(&device).is_some_and(allows);
            let block = allocation.block.clone();
            return access(
                block.host_address() + offset,
                base,
                Place::Device { block, is_reachable },
            );
        }

        let (start, alias_for) = match self.addresses.contains(rows.start) {
            false => (rows.start, None),
            true => match state.behind_alias(rows.start) {
                Some((start, device)) => (start, Some(device)),
                None => refuse("in no live allocation"),
            },
        };
        match state.pinned_in(start, bytes) {
            Some((base, pinned)) if start < base || bytes > pinned.bytes - (start - base) => {
                refuse("of which only some are in one pinned range")
            }
            Some((_, pinned)) if is_written && !pinned.is_writable => refuse("pinned as read-only"),
            Some((base, pinned)) if pinned.is_portable || pinned.device == device => {
                let is_reachable = pinned.aliases.is_empty() || alias_for == Some(device);
                access(start, base, Place::Pinned { is_reachable })
            }
            _ => access(start, 0, Place::Pageable),
        }
    }

    /// Call before giving up the allocation or pinned range at `base`.
    pub(crate) fn check_unused(&self, state: &State, base: usize, call: &str) {
        let mut queued = state.streams.values().flat_map(|stream| &stream.queue);
        if let Some(work) =
            queued.find(|work| work.accesses.iter().any(|access| access.base == base))
        {
            self.machine.violation(format!("{call} of {base:#x}, which queued {} uses", work.name));
        }
        self.log_graphs_that_use(state, base, call);
    }

    /// New work must come `after` all unfinished work that it conflicts with.
    pub(crate) fn check_ordered(
        &self,
        state: &State,
        name: &str,
        accesses: &[Access],
        after: &Clock,
    ) {
        for (&stream_name, stream) in &state.streams {
            let ordered = after.count(stream_name).saturating_sub(stream.finished);
            for work in stream.queue.iter().skip(ordered) {
                self.check_no_race(name, accesses, &work.name, &work.accesses);
            }
        }
    }

    /// For two pieces of work that nothing orders.
    pub(crate) fn check_no_race(&self, name: &str, new: &[Access], old_name: &str, old: &[Access]) {
        let conflicts = |old: &Access| {
            new.iter().any(|new| (old.is_written || new.is_written) && old.rows.overlaps(&new.rows))
        };
        if old.iter().any(conflicts) && !is_set("STAND_IN_ALLOW_RACES") {
            self.machine.violation(format!("{name} races with {old_name} on another stream"));
        }
    }
}
