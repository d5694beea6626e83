//! Which connections have a handle to each model.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pillion_runtime::observe::HolderStatus;

/// By a model's name, and then by connection. No other lock is taken under it.
#[derive(Default)]
pub struct Holders(Mutex<BTreeMap<String, BTreeMap<u64, HolderStatus>>>);

impl Holders {
    pub fn add(&self, model: &str, holder: HolderStatus) {
        let mut all = self.0.lock();
        let known = all.entry(model.into()).or_default().entry(holder.id);
        known.and_modify(|it| it.is_session |= holder.is_session).or_insert(holder);
    }

    /// From one model, or from all. Gives whether any is left with no holder.
    pub fn remove(&self, connection: u64, model: Option<&str>) -> bool {
        let mut all = self.0.lock();
        let before = all.len();
        all.retain(|name, holders| {
            if model.is_none_or(|model| model == name) {
                holders.remove(&connection);
            }
            !holders.is_empty()
        });
        all.len() < before
    }

    pub fn of(&self, model: &str) -> Vec<HolderStatus> {
        self.0.lock().get(model).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    /// Takes out those whose handles no longer lead to that name.
    pub fn take(&self, model: &str, is_lost: impl Fn(&HolderStatus) -> bool) -> Vec<HolderStatus> {
        let mut all = self.0.lock();
        let Some(holders) = all.get_mut(model) else { return Vec::new() };
        let lost = holders.extract_if(.., |_, it| is_lost(it)).map(|(_, it)| it).collect();
        if holders.is_empty() {
            all.remove(model);
        }
        lost
    }
}
