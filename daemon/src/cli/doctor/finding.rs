//! What one check found.

use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Ok,
    /// A step of the self-test that was not run, and so has shown nothing.
    Skipped,
    /// Models run on the GPU, but some feature may not work.
    Warning,
    Problem,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub found: String,
    /// Empty where all is well.
    pub fix: String,
}

/// What a check looks at.
#[derive(Clone, Copy)]
pub struct Subject<'a>(pub &'a str);

impl Subject<'_> {
    pub fn ok(self, found: impl Into<String>) -> Finding {
        self.finding(Level::Ok, found, "")
    }

    pub fn skipped(self, why: impl Into<String>) -> Finding {
        self.finding(Level::Skipped, why, "")
    }

    pub fn warning(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Level::Warning, found, fix)
    }

    pub fn problem(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Level::Problem, found, fix)
    }

    fn finding(self, level: Level, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level, subject: self.0.into(), found: found.into(), fix: fix.into() }
    }
}

#[cfg(test)]
impl Finding {
    #[track_caller]
    pub fn assert(&self, level: Level, words: &[&str]) {
        let text = format!("{} {}", self.found, self.fix);
        assert!(self.level == level && words.iter().all(|word| text.contains(word)), "{self:?}");
        assert_eq!(self.fix.is_empty(), level == Level::Ok, "{self:?}");
    }
}
