//! What each user, container and process holds of the daemon's, against its limits.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use bytesize::ByteSize;
use parking_lot::Mutex;
use pillion_memory::{QuotaGuard, Span};
use pillion_protocol::{Result, fail};
use pillion_tensor::memory_error;
use smallvec::SmallVec;

const KIB: usize = 1 << 10;
const GIB: usize = 1 << 30;
const LEVELS: [&str; 3] = ["user", "container", "process"];

#[derive(Clone, Copy)]
pub enum Resource {
    Requests,
    Connections,
    Regions,
    MappedBytes,
    PinnedBytes,
    DeviceBytes,
    HeldBytes,
    Models,
    Loads,
}

/// For each resource: its key, what it counts, and its defaults for a user or container and for a
/// process.
const RESOURCES: [(&str, &str, usize, usize); 9] = [
    ("requests", "requests in flight", 64 * KIB, 8 * KIB),
    ("connections", "connections", 3 * KIB, 2 * KIB),
    ("regions", "regions", 16 * KIB, 4 * KIB),
    ("mapped_bytes", "in regions", 16 * KIB * GIB, KIB * GIB),
    ("pinned_bytes", "pinned", 4 * GIB, 2 * GIB),
    ("device_bytes", "on GPUs", 256 * GIB, 32 * GIB),
    ("held_bytes", "of copies and room for outputs", 256 * GIB, 64 * GIB),
    ("models", "models", 512, 128),
    ("loads", "loads and unloads waiting", KIB, 128),
];

/// By [`Resource`]. `None` is the default.
pub type Quota = [Option<usize>; RESOURCES.len()];

#[derive(Default)]
struct Node {
    used: [AtomicUsize; RESOURCES.len()],
    limits: [AtomicUsize; RESOURCES.len()],
}

#[derive(Default)]
pub struct Ledger(Mutex<HashMap<u64, Weak<Node>>>);

/// A user, and perhaps a container and a process of its.
pub struct Account(SmallVec<[Arc<Node>; 3]>);

/// Gives its amount back when dropped.
pub struct Claim {
    account: Arc<Account>,
    resource: Resource,
    amount: usize,
}

/// The claims of a region, which last until it is unmapped.
pub struct Holding {
    account: Arc<Account>,
    _claims: Vec<Claim>,
    pinned: OnceLock<Claim>,
}

impl Ledger {
    pub fn open(&self, keys: &[u64], quotas: &[Quota; 3]) -> Arc<Account> {
        let mut nodes = self.0.lock();
        if nodes.len() + keys.len() > nodes.capacity() {
            nodes.retain(|_, node| node.strong_count() > 0);
            let room = nodes.len();
            nodes.reserve(room);
        }
        let open = |(level, &key): (usize, &u64)| {
            let node: Arc<Node> = nodes.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            nodes.insert(key, Arc::downgrade(&node));
            for (at, &(.., wide, narrow)) in RESOURCES.iter().enumerate() {
                let default = if LEVELS[level] == "process" { narrow } else { wide };
                node.limits[at].store(quotas[level][at].unwrap_or(default), Relaxed);
            }
            node
        };
        Arc::new(Account(keys.iter().enumerate().map(open).collect()))
    }
}

impl Account {
    /// After success, [`Account::give_back`] must follow.
    fn take(&self, resource: Resource, amount: usize) -> Result<()> {
        if amount == 0 {
            return Ok(());
        }
        let at = resource as usize;
        for (level, node) in self.0.iter().enumerate().rev() {
            let limit = node.limits[at].load(Relaxed);
            let add = |used: usize| used.checked_add(amount).filter(|&total| total <= limit);
            let Err(used) = node.used[at].fetch_update(Relaxed, Relaxed, add) else { continue };
            self.0[level + 1..]
                .iter()
                .for_each(|node| _ = node.used[at].fetch_sub(amount, Relaxed));
            let ((key, what, ..), level) = (RESOURCES[at], LEVELS[level]);
            let [used, amount, limit] =
                [used, amount, limit].map(|number| match key.ends_with("bytes") {
                    true => ByteSize(number as u64).to_string(),
                    false => number.to_string(),
                });
            fail!(
                Overloaded,
                "this {level} has {used} {what}, and {amount} more would pass its quota of {limit}; \
                 use less, or raise quotas.{level}.{key} in pillion.toml"
            );
        }
        Ok(())
    }

    fn give_back(&self, resource: Resource, amount: usize) {
        for node in self.0.iter().filter(|_| amount > 0) {
            node.used[resource as usize].fetch_sub(amount, Relaxed);
        }
    }

    /// For a request that holds so many bytes of copies. [`Account::release`] must follow.
    pub fn admit(&self, private_bytes: usize) -> Result<()> {
        self.take(Resource::Requests, 1)?;
        self.take(Resource::HeldBytes, private_bytes)
            .inspect_err(|_| self.give_back(Resource::Requests, 1))
    }

    pub fn release(&self, private_bytes: usize) {
        self.give_back(Resource::Requests, 1);
        self.give_back(Resource::HeldBytes, private_bytes);
    }

    pub fn claim(self: &Arc<Self>, resource: Resource, amount: usize) -> Result<Claim> {
        self.take(resource, amount)?;
        Ok(Claim { account: self.clone(), resource, amount })
    }

    pub fn hold(self: &Arc<Self>, amounts: &[(Resource, usize)]) -> Result<Holding> {
        let claims = amounts.iter().map(|&(resource, amount)| self.claim(resource, amount));
        Ok(Holding {
            account: self.clone(),
            _claims: claims.collect::<Result<_>>()?,
            pinned: OnceLock::new(),
        })
    }

    /// The daemon's own memory, which counts against `held_bytes` for as long as it lives.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Span> {
        let holding = self.hold(&[(Resource::HeldBytes, len)])?;
        Ok(Span::private(len).map_err(memory_error)?.guarded_by(holding))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.account.give_back(self.resource, self.amount);
    }
}

impl QuotaGuard for Holding {
    fn may_pin(&self, len: usize) -> bool {
        let claim = || self.account.claim(Resource::PinnedBytes, len);
        self.pinned.get().is_some()
            || claim().map(|claim| self.pinned.get_or_init(|| claim)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_at_any_level_takes_nothing_and_dead_accounts_are_forgotten() {
        let (ledger, mut quotas) = (Ledger::default(), [Quota::default(); 3]);
        quotas[0][Resource::Regions as usize] = Some(3);
        quotas[2][Resource::Regions as usize] = Some(2);
        let [first, second] = [3, 4].map(|process| ledger.open(&[1, 2, process], &quotas));
        let refusal = |account: &Arc<Account>, amount| {
            account.claim(Resource::Regions, amount).err().unwrap()
        };
        let held = first.claim(Resource::Regions, 2).unwrap();
        assert!(refusal(&first, 1).message().contains("quotas.process.regions"));
        assert!(refusal(&second, 2).message().contains("quotas.user.regions"));
        drop(held);
        assert!(second.claim(Resource::Regions, 2).is_ok());

        (5..5000).for_each(|process| drop(ledger.open(&[1, 2, process], &quotas)));
        assert!(ledger.0.lock().len() < 50);
    }
}
