//! Who is quarantined for being present at crash after crash. It reads no clock.

use std::collections::BTreeSet;
use std::iter::repeat;
use std::time::{Duration, Instant};

use pillion_access::QuarantineList;
use pillion_runtime::crash_record::{Run, Sender};
use pillion_runtime::observe::Quarantine;

/// How long a crash is remembered, and how long a quarantine lasts.
const TERM: Duration = Duration::from_secs(10 * 60);
/// After this many crashes a client runs alone, which tells it from those who were only nearby.
const TO_SUSPECT: usize = 2;
const TO_QUARANTINE: usize = 3;
/// After this many, the model goes even if several clients were at them all.
const TO_GIVE_UP: usize = 5;
const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct CrashHistory {
    crashes: Vec<(Instant, Vec<Run>)>,
    quarantined: Vec<Entry>,
}

struct Entry {
    since: Instant,
    fingerprint: u64,
    /// The process's key, or else the model's fingerprint.
    key: u64,
    quarantine: Quarantine,
}

impl CrashHistory {
    pub fn record(&mut self, runs: &[Run], cause: &str, now: Instant) {
        self.expire(now);
        self.crashes.drain(..self.crashes.len().saturating_sub(REMEMBERED));
        // A call that is sent again counts once, and shows who was only nearby the first time.
        for sender in runs.iter().flat_map(|run| &run.senders).filter(|it| it.is_resent) {
            let own = self
                .crashes
                .iter()
                .rposition(|(_, runs)| runs.iter().any(with_process(sender.key)));
            let mut senders =
                own.iter().flat_map(|&at| &self.crashes[at].1).flat_map(|run| &run.senders);
            if !senders.any(|it| it.is_resent && it.key == sender.key) {
                own.map(|at| self.crashes.remove(at));
            }
        }
        self.crashes.push((now, runs.to_vec()));
        let mut regulars: Vec<(Sender, &Run)> = Vec::new();
        for (&sender, run) in runs.iter().flat_map(|run| run.senders.iter().zip(repeat(run))) {
            let is_new = regulars.iter().all(|(known, _)| known.key != sender.key);
            if is_new && self.count(with_process(sender.key)) >= TO_QUARANTINE {
                regulars.push((sender, run));
            }
        }
        if let [(sender, run)] = regulars[..] {
            // A model that crashes for a second client too is itself at fault.
            let is_first = self.quarantined.iter().all(|it| it.fingerprint != run.fingerprint);
            return self.quarantine(run, is_first.then_some(sender), cause, now);
        }
        let enough = if regulars.is_empty() { TO_QUARANTINE } else { TO_GIVE_UP };
        let is_at_fault = |run: &&Run| self.count(|it| it.fingerprint == run.fingerprint) >= enough;
        for run in Vec::from_iter(runs.iter().filter(is_at_fault)) {
            self.quarantine(run, None, cause, now);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.crashes.retain(|&(at, _)| now < at + TERM);
        self.quarantined.retain(|entry| now < entry.since + TERM);
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        let crashes = self.crashes.iter().map(|&(at, _)| at);
        Some(crashes.chain(self.quarantined.iter().map(|entry| entry.since)).min()? + TERM)
    }

    pub fn quarantine_list(&self) -> QuarantineList {
        let senders = self.crashes.iter().flat_map(|(_, runs)| runs).flat_map(|run| &run.senders);
        let keys = BTreeSet::from_iter(senders.map(|sender| sender.key));
        let suspects = keys.into_iter().filter(|&key| self.count(with_process(key)) >= TO_SUSPECT);
        let loads =
            self.crashes.iter().flat_map(|(_, runs)| runs).filter(|it| it.senders.is_empty());
        let loads = BTreeSet::from_iter(loads.map(|run| run.fingerprint)).into_iter();
        let suspects = suspects
            .chain(loads.filter(|&it| self.count(|run| run.fingerprint == it) >= TO_SUSPECT));
        let quarantined = self.quarantined.iter().map(|it| (it.key, it.quarantine.clone()));
        QuarantineList { suspects: suspects.collect(), quarantined: quarantined.collect() }
    }

    fn count(&self, matches: impl Fn(&Run) -> bool) -> usize {
        self.crashes.iter().filter(|(_, runs)| runs.iter().any(&matches)).count()
    }

    /// The sender, or else the model. The crashes that this explains are held against nobody else.
    fn quarantine(&mut self, run: &Run, sender: Option<Sender>, cause: &str, since: Instant) {
        let (model, fingerprint) = (run.model.clone(), run.fingerprint);
        let explains = |other: &Run| match sender {
            Some(sender) => with_process(sender.key)(other),
            None => other.fingerprint == fingerprint,
        };
        self.crashes.retain(|(_, runs)| !runs.iter().any(explains));
        self.quarantined.retain(|earlier| sender.is_some() || earlier.fingerprint != fingerprint);
        let who = match sender {
            Some(Sender { uid, pid, .. }) => format!(
                "process {pid} of user {uid} is quarantined, as its calls to model {model:?} were"
            ),
            None => format!("model {model:?} is quarantined, as it was"),
        };
        let minutes = TERM.as_secs() / 60;
        let reason = format!(
            "{who} running at crash after crash (the last: {cause}); that ends after {minutes} minutes, or with SIGHUP"
        );
        tracing::error!("{reason}");
        let (uid, pid) = sender.map(|sender| (sender.uid, sender.pid)).unzip();
        let quarantine = Quarantine { model, uid, pid, reason };
        let key = sender.map_or(fingerprint, |sender| sender.key);
        self.quarantined.push(Entry { since, fingerprint, key, quarantine });
    }
}

fn with_process(key: u64) -> impl Fn(&Run) -> bool {
    move |run| run.senders.iter().any(|sender| sender.key == key)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: u64 = 99;
    /// Marks a key.
    const RESENT: u64 = 128;

    /// After a crash of `MODEL` each minute with these processes in its batch: the suspects, and
    /// who is quarantined.
    fn after(crashes: &[&[u64]], minutes_apart: u32) -> (Vec<u64>, Vec<u64>) {
        let (mut history, start) = (CrashHistory::default(), Instant::now());
        for (at, keys) in (0..).zip(crashes) {
            let senders = keys
                .iter()
                .map(|&key| Sender { key: key & !RESENT, uid: 1, pid: 2, is_resent: key >= RESENT })
                .collect();
            let run = Run { model: "m".into(), fingerprint: MODEL, senders };
            let now = start + at * minutes_apart * Duration::from_secs(60);
            history.record(&[run], "a cause", now);
        }
        let QuarantineList { suspects, quarantined } = history.quarantine_list();
        (suspects, quarantined.into_iter().map(|(key, _)| key).collect())
    }

    #[test]
    fn the_one_client_that_is_at_every_crash_goes_and_its_neighbour_is_cleared() {
        assert_eq!(after(&[&[1, 2]], 1), (vec![], vec![]));
        assert_eq!(after(&[&[1, 2], &[1, 2, 3]], 1), (vec![1, 2], vec![]));
        assert_eq!(after(&[&[1, 2], &[1, 2, 3], &[1]], 1), (vec![], vec![1]));
    }

    #[test]
    fn a_model_goes_if_no_one_client_explains_its_crashes() {
        assert_eq!(after(&[&[1], &[2], &[3]], 1).1, [MODEL]);
        assert_eq!(after(&[&[], &[], &[]], 1).1, [MODEL]);
        assert_eq!(after(&[&[1], &[1], &[1], &[2], &[2], &[2]], 1).1, [MODEL]);
        assert_eq!(after(&[&[1_u64, 2][..]; 4], 1).1, [0; 0]);
        assert_eq!(after(&[&[1_u64, 2][..]; 5], 1).1, [MODEL]);
    }

    #[test]
    fn a_call_that_is_sent_again_counts_once_and_that_mark_excuses_nobody() {
        let call: [&[u64]; 2] = [&[1, 2], &[RESENT | 1]];
        assert_eq!(after(&call, 1), (vec![], vec![]));
        assert_eq!(after(&call.repeat(2), 1), (vec![1], vec![]));
        assert_eq!(after(&call.repeat(3)[..5], 1).1, [1]);
        assert_eq!(after(&[&[RESENT | 1][..]; 3], 1).1, [1]);
    }

    #[test]
    fn crashes_and_quarantines_are_forgotten() {
        assert_eq!(after(&[&[1_u64][..]; 9], 6).1, [0; 0]);
        let later: [&[u64]; 6] = [&[1], &[1], &[1], &[2], &[2], &[3]];
        assert_eq!(after(&later[..5], 4).1, [1]);
        assert_eq!(after(&later, 4).1, [MODEL]);
    }
}
