//! A detector that is set up wrongly repeats its mistake many times a second.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::printable;

const PERIOD: Duration = Duration::from_secs(60);
const LINES: usize = 64;

/// Writes each line once in a period, and only so many.
#[derive(Default)]
pub struct ThrottledLog(Mutex<HashMap<String, Instant>>);

impl ThrottledLog {
    pub fn warn(&self, text: &str) {
        if self.admits(text, Instant::now()) {
            tracing::warn!("Frigate: {}", printable(text));
        }
    }

    fn admits(&self, text: &str, now: Instant) -> bool {
        let mut written = self.0.lock();
        written.retain(|_, at| now - *at < PERIOD);
        let is_new = written.len() < LINES && !written.contains_key(text);
        if is_new {
            written.insert(text.into(), now);
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_comes_once_in_a_period_and_a_flood_is_cut() {
        let (log, now) = (ThrottledLog::default(), Instant::now());
        assert!(log.admits("a", now) && !log.admits("a", now + PERIOD / 2));
        let flood = (0..1000).filter(|number| log.admits(&number.to_string(), now));
        assert_eq!(flood.count(), LINES - 1);
        assert!(log.admits("a", now + PERIOD));
    }
}
