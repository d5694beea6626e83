//! Who is quarantined for being present at crash after crash. It reads no clock.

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
pub(super) struct Blame {
    crashes: Vec<(Instant, Vec<Run>)>,
    sentences: Vec<Sentence>,
}

struct Sentence {
    since: Instant,
    fingerprint: u64,
    /// `None` for the model itself.
    process: Option<u64>,
    quarantine: Quarantine,
}

impl Blame {
    pub fn record(&mut self, runs: Vec<Run>, cause: &str, now: Instant) {
        self.expire(now);
        self.crashes.drain(..self.crashes.len().saturating_sub(REMEMBERED));
        self.crashes.push((now, runs.clone()));
        let mut regulars: Vec<(Sender, &Run)> = Vec::new();
        for (sender, run) in
            runs.iter().flat_map(|run| run.senders.iter().map(move |&sender| (sender, run)))
        {
            if self.count(with_process(sender.key)) >= TO_QUARANTINE
                && regulars.iter().all(|(known, _)| known.key != sender.key)
            {
                regulars.push((sender, run));
            }
        }
        match regulars[..] {
            // A model that crashes for a second client too is itself at fault.
            [(_, run)]
                if self.sentences.iter().any(|earlier| earlier.fingerprint == run.fingerprint) =>
            {
                self.sentence(run, None, cause, now)
            }
            [(sender, run)] => self.sentence(run, Some(sender), cause, now),
            _ => {
                let enough = if regulars.is_empty() { TO_QUARANTINE } else { TO_GIVE_UP };
                let guilty: Vec<_> = runs
                    .iter()
                    .filter(|run| self.count(with_model(run.fingerprint)) >= enough)
                    .collect();
                guilty.into_iter().for_each(|run| self.sentence(run, None, cause, now));
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.crashes.retain(|&(at, _)| now < at + TERM);
        self.sentences.retain(|sentence| now < sentence.since + TERM);
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        let crashes = self.crashes.iter().map(|&(at, _)| at);
        Some(crashes.chain(self.sentences.iter().map(|sentence| sentence.since)).min()? + TERM)
    }

    pub fn verdicts(&self) -> QuarantineList {
        let senders = self.crashes.iter().flat_map(|(_, runs)| runs).flat_map(|run| &run.senders);
        let mut suspects: Vec<_> = senders.map(|sender| sender.key).collect();
        suspects.sort_unstable();
        suspects.dedup();
        suspects.retain(|&key| self.count(with_process(key)) >= TO_SUSPECT);
        let entry = |sentence: &Sentence| {
            (sentence.process.unwrap_or(sentence.fingerprint), sentence.quarantine.clone())
        };
        QuarantineList { suspects, quarantined: self.sentences.iter().map(entry).collect() }
    }

    fn count(&self, matches: impl Fn(&Run) -> bool) -> usize {
        self.crashes.iter().filter(|(_, runs)| runs.iter().any(&matches)).count()
    }

    /// The crashes that it explains are then held against nobody else.
    fn sentence(&mut self, run: &Run, sender: Option<Sender>, cause: &str, now: Instant) {
        let Run { model, fingerprint, .. } = run;
        let explains = |other: &Run| match sender {
            Some(sender) => with_process(sender.key)(other),
            None => other.fingerprint == *fingerprint,
        };
        self.crashes.retain(|(_, runs)| !runs.iter().any(explains));
        self.sentences.retain(|earlier| sender.is_some() || earlier.fingerprint != *fingerprint);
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
        let (uid, pid) = (sender.map(|sender| sender.uid), sender.map(|sender| sender.pid));
        let quarantine = Quarantine { model: model.clone(), uid, pid, reason };
        self.sentences.push(Sentence {
            since: now,
            fingerprint: *fingerprint,
            process: sender.map(|sender| sender.key),
            quarantine,
        });
    }
}

fn with_process(key: u64) -> impl Fn(&Run) -> bool {
    move |run| run.senders.iter().any(|sender| sender.key == key)
}

fn with_model(fingerprint: u64) -> impl Fn(&Run) -> bool {
    move |run| run.fingerprint == fingerprint
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: u64 = 99;

    /// After a crash of `MODEL` each minute with these processes in its batch: the suspects, and
    /// who is quarantined.
    fn after(crashes: &[&[u64]], minutes_apart: u32) -> (Vec<u64>, Vec<u64>) {
        let (mut blame, start) = (Blame::default(), Instant::now());
        for (at, keys) in (0..).zip(crashes) {
            let senders = keys.iter().map(|&key| Sender { key, uid: 1, pid: 2 }).collect();
            let run = Run { model: "m".into(), fingerprint: MODEL, senders };
            blame.record(
                vec![run],
                "a cause",
                start + at * minutes_apart * Duration::from_secs(60),
            );
        }
        let QuarantineList { suspects, quarantined } = blame.verdicts();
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
    fn crashes_and_quarantines_are_forgotten() {
        assert_eq!(after(&[&[1_u64][..]; 9], 6).1, [0; 0]);
        let later: [&[u64]; 6] = [&[1], &[1], &[1], &[2], &[2], &[3]];
        assert_eq!(after(&later[..5], 4).1, [1]);
        assert_eq!(after(&later, 4).1, [MODEL]);
    }
}
