//! Sums by client name. Clients choose their names, so only so many are told apart.

use std::collections::BTreeMap;

use super::{ClientStatus, NameStatus, Tally};

const NAMES: usize = 256;
/// So that one user cannot take all the places.
const NAMES_OF_A_USER: usize = 128;
const OTHERS: &str = "(others)";

type Key = (Option<u32>, String);

/// What the clients that have left came to.
#[derive(Default)]
pub struct Names(BTreeMap<Key, Tally>);

impl Names {
    pub fn arrive(&mut self, uid: u32, name: &str) {
        let own = || self.0.keys().filter(|key| key.0 == Some(uid)).count();
        if self.0.len() < NAMES && own() < NAMES_OF_A_USER {
            self.0.entry((Some(uid), name.to_owned())).or_default();
        }
    }

    pub fn leave(&mut self, client: &ClientStatus) {
        let sum = self.0.entry(self.key(client)).or_default();
        *sum = sum.plus(1, client.tally);
    }

    pub fn sums(&self, connected: &[ClientStatus]) -> Vec<NameStatus> {
        let new =
            |(uid, name): Key, tally| NameStatus { name, uid, tally, ..NameStatus::default() };
        let mut sums: BTreeMap<_, _> =
            self.0.iter().map(|(key, &tally)| (key.clone(), new(key.clone(), tally))).collect();
        for client in connected {
            let sum = sums
                .entry(self.key(client))
                .or_insert_with_key(|key| new(key.clone(), Tally::default()));
            sum.connections += 1;
            sum.in_flight += client.in_flight;
            sum.mapped_bytes += client.mapped_bytes;
            sum.open_sequences += client.sequences.open;
            sum.tally = sum.tally.plus(1, client.tally);
        }
        sums.into_values().collect()
    }

    fn key(&self, client: &ClientStatus) -> Key {
        let own = (Some(client.uid), client.name.clone());
        if self.0.contains_key(&own) { own } else { (None, OTHERS.into()) }
    }
}
