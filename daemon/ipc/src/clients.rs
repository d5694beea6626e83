//! Who is connected, and what those who have left had done.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_runtime::execute::EventSource;
use pillion_runtime::observe::{ClientStatus, NameStatus, Names};

use super::peer::Peer;

pub struct Clients(Mutex<State>);

struct State {
    /// Each with its reading side, which pollers only refer to weakly.
    connected: BTreeMap<u64, (Arc<Peer>, Arc<dyn EventSource>)>,
    names: Names,
    last_departure: Instant,
}

impl Default for Clients {
    fn default() -> Self {
        let (connected, names) = Default::default();
        Self(Mutex::new(State { connected, names, last_departure: Instant::now() }))
    }
}

impl Clients {
    /// With `others`, which stand for other protocols' callers.
    pub fn status(&self, others: Vec<ClientStatus>) -> (Vec<ClientStatus>, Vec<NameStatus>) {
        let State { connected, names, .. } = &mut *self.0.lock();
        others.iter().for_each(|other| names.arrive(other.uid, &other.name));
        let all: Vec<_> = connected.values().map(|(peer, _)| peer.status()).chain(others).collect();
        let sums = names.sums(&all);
        (all, sums)
    }

    pub(crate) fn add(&self, peer: Arc<Peer>, session: Arc<dyn EventSource>) {
        self.0.lock().connected.insert(peer.id, (peer, session));
    }

    pub(crate) fn note_name(&self, uid: u32, name: &str) {
        self.0.lock().names.arrive(uid, name);
    }

    pub(crate) fn remove(&self, peer: &Peer, has_name: bool) {
        let mut state = self.0.lock();
        state.last_departure = Instant::now();
        if has_name {
            state.names.leave(&peer.status());
        }
        let _session = state.connected.remove(&peer.id);
        drop(state);
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().connected.len()
    }

    pub(crate) fn peers(&self) -> Vec<Arc<Peer>> {
        self.0.lock().connected.values().map(|(peer, _)| peer.clone()).collect()
    }

    /// For how long there has been none.
    pub(crate) fn idle_time(&self) -> Duration {
        let state = self.0.lock();
        if state.connected.is_empty() { state.last_departure.elapsed() } else { Duration::ZERO }
    }
}
