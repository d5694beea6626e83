//! Faults that a test injects. Each rule is a file, so it reaches every process at once.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{process, thread};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{Event, Machine};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// The call returns an error.
    Fail,
    /// The process aborts.
    Abort,
    /// The call waits until the rule is dropped, then carries on.
    Hold,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    point: String,
    action: Action,
    containing: String,
    times: Option<u64>,
}

impl Rule {
    pub fn new(point: &str, action: Action) -> Rule {
        Rule { point: point.to_owned(), action, containing: String::new(), times: None }
    }

    /// Only events with this text in their detail.
    pub fn containing(self, text: &str) -> Rule {
        Rule { containing: text.to_owned(), ..self }
    }

    /// Only the first so many events, counted over all processes.
    pub fn times(self, times: u64) -> Rule {
        Rule { times: Some(times), ..self }
    }

    fn claims(&self, event: &Event, path: &Path) -> bool {
        // Appending is atomic, so the position after it numbers this use.
        let count_use = || {
            let mut uses = File::options().append(true).open(path.with_extension("uses")).ok()?;
            uses.write_all(b".").ok()?;
            uses.stream_position().ok()
        };
        event.point == self.point
            && event.detail.contains(&self.containing)
            && self.times.is_none_or(|times| count_use().is_some_and(|uses| uses <= times))
    }
}

#[must_use = "a rule ends when this is dropped"]
pub struct ActiveRule(PathBuf);

impl Drop for ActiveRule {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
        let _ = fs::remove_file(self.0.with_extension("uses"));
    }
}

/// The call is to fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Injected;

impl Machine {
    pub fn inject(&self, rule: Rule) -> ActiveRule {
        let now = clock_gettime(ClockId::Monotonic);
        let name = format!("rules/{:012}{:09}-{}.rule", now.tv_sec, now.tv_nsec, process::id());
        let path = self.folder.join(name);
        let draft = path.with_extension("draft");
        fs::write(path.with_extension("uses"), "").unwrap();
        fs::write(&draft, serde_json::to_vec(&rule).unwrap()).unwrap();
        fs::rename(draft, &path).unwrap();
        ActiveRule(path)
    }

    /// Logs the event, and obeys each rule that matches it, oldest first.
    pub fn pass(&self, event: Event) -> Result<(), Injected> {
        // Matching comes first: once a test sees the event, its fate is settled.
        let mut rules = self.rules();
        rules.retain(|(path, rule)| rule.claims(&event, path));
        self.log(event);
        let mut outcome = Ok(());
        for (path, rule) in rules {
            match rule.action {
                Action::Fail => outcome = Err(Injected),
                Action::Abort => process::abort(),
                Action::Hold => {
                    while path.exists() {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
            }
        }
        outcome
    }

    fn rules(&self) -> Vec<(PathBuf, Rule)> {
        let entries = fs::read_dir(self.folder.join("rules")).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "rule"));
        paths.sort();
        let read = |path: PathBuf| {
            let rule = serde_json::from_slice(&fs::read(&path).ok()?).unwrap();
            Some((path, rule))
        };
        paths.into_iter().filter_map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    fn machine() -> Machine {
        Machine::create(&Spec::new("7.1.1", 1), Path::new("nothing-built"))
    }

    #[test]
    fn a_rule_fails_only_as_many_matching_events_as_it_says() {
        let machine = machine();
        let _rule = machine.inject(Rule::new("copy", Action::Fail).containing("h2d").times(2));
        let fails = |point, detail| machine.pass(Event::new(point).detail(detail)).is_err();
        assert!(!fails("copy", "d2h") && !fails("launch", "h2d"));
        assert!(fails("copy", "h2d") && fails("copy", "h2d pageable") && !fails("copy", "h2d"));
        assert_eq!(machine.events_at("copy").len(), 4);
    }

    #[test]
    fn a_hold_lasts_until_its_rule_is_dropped() {
        let machine = machine();
        let rule = machine.inject(Rule::new("kernel", Action::Hold));
        thread::scope(|scope| {
            let held = scope.spawn(|| machine.pass(Event::new("kernel")));
            while machine.events().is_empty() {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(20));
            assert!(!held.is_finished());
            drop(rule);
            assert_eq!(held.join().unwrap(), Ok(()));
        });
    }
}
