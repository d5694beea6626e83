//! The regions of shared memory that clients have registered, by whatever key a protocol has.
//!
//! A request holds spans of its own, so a region outlives its removal for as long as it is in use.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use pillion_memory::Span;
use pillion_protocol::shape::to_usize;
use pillion_protocol::{Error, Result, error, limits};

use crate::quota::{Account, Holding, Resource};

/// `Info` is what the protocol remembers of a region.
pub struct RegionTable<Key, Info = ()> {
    mapped: BTreeMap<Key, (Span, Info)>,
    /// Those that are being mapped, which on a GPU can take seconds, with their sizes.
    reserved: BTreeMap<Key, (usize, Holding)>,
    /// Of both.
    bytes: usize,
    max_regions: usize,
    max_bytes: usize,
}

/// Why a region cannot be registered. Each protocol has its own words for that.
pub enum Refusal {
    KeyIsTaken,
    /// It is empty, or larger than [`limits::REGION_BYTES`].
    Size,
    TableIsFull,
    Quota(Error),
}

impl<Key: Ord + Debug, Info> RegionTable<Key, Info> {
    /// These limits apply beside each account's quotas.
    pub fn new(max_regions: usize, max_bytes: usize) -> Self {
        let (mapped, reserved) = Default::default();
        Self { mapped, reserved, bytes: 0, max_regions, max_bytes }
    }

    /// Takes the key, and counts the bytes as `kind`. After success, [`Self::commit`] must follow.
    pub fn reserve(
        &mut self,
        key: Key,
        size: usize,
        kind: Resource,
        account: &Arc<Account>,
    ) -> Result<(), Refusal> {
        if self.mapped.contains_key(&key) || self.is_reserved(&key) {
            return Err(Refusal::KeyIsTaken);
        } else if !(1..=limits::REGION_BYTES).contains(&size) {
            return Err(Refusal::Size);
        } else if self.mapped.len() + self.reserved.len() >= self.max_regions
            || size > self.max_bytes.saturating_sub(self.bytes)
        {
            return Err(Refusal::TableIsFull);
        }
        let holding = account.hold(&[(Resource::Regions, 1), (kind, size)]);
        self.reserved.insert(key, (size, holding.map_err(Refusal::Quota)?));
        self.bytes += size;
        Ok(())
    }

    /// Ends a reservation with the outcome of mapping it, and passes a failure on.
    pub fn commit<E>(&mut self, key: Key, span: Result<Span, E>, info: Info) -> Result<(), E> {
        let (size, holding) = self.reserved.remove(&key).expect("it has been reserved");
        self.bytes -= size;
        let span = span?.guarded_by(holding);
        self.bytes += span.len();
        self.mapped.insert(key, (span, info));
        Ok(())
    }

    /// Gives whether it was there.
    pub fn remove(&mut self, key: &Key) -> bool {
        self.mapped.remove(key).inspect(|(span, _)| self.bytes -= span.len()).is_some()
    }

    pub fn remove_if(&mut self, is_chosen: impl Fn(&Info) -> bool) {
        let removed = self.mapped.extract_if(.., |_, (_, info)| is_chosen(info));
        self.bytes -= removed.map(|(_, (span, _))| span.len()).sum::<usize>();
    }

    /// Part of a region. `None` if there is no such region.
    pub fn resolve(&self, key: &Key, offset: u64, size: u64) -> Option<Result<Span>> {
        self.mapped.get(key).map(|(region, _)| slice(key, region, offset, size))
    }

    pub fn is_reserved(&self, key: &Key) -> bool {
        self.reserved.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Info> {
        self.mapped.values().map(|(_, info)| info)
    }

    /// How many regions there are, and their bytes.
    pub fn usage(&self) -> (usize, usize) {
        (self.mapped.len(), self.bytes)
    }
}

/// Checks a client's extent against the region that it calls `key`.
pub fn slice(key: &impl Debug, region: &Span, offset: u64, size: u64) -> Result<Span> {
    let span = region.slice(to_usize(offset), to_usize(size));
    span.map_err(|cause| error!(InvalidRequest, "region {key:?}: {cause}"))
}
