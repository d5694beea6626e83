//! What one check found.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    Ok,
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
    pub cure: String,
}

/// What a check looks at.
#[derive(Clone, Copy)]
pub struct Subject<'a>(pub &'a str);

impl Subject<'_> {
    pub fn ok(self, found: impl Into<String>) -> Finding {
        self.finding(Level::Ok, found, "")
    }

    pub fn warning(self, found: impl Into<String>, cure: impl Into<String>) -> Finding {
        self.finding(Level::Warning, found, cure)
    }

    pub fn problem(self, found: impl Into<String>, cure: impl Into<String>) -> Finding {
        self.finding(Level::Problem, found, cure)
    }

    pub fn finding(
        self,
        level: Level,
        found: impl Into<String>,
        cure: impl Into<String>,
    ) -> Finding {
        Finding { level, subject: self.0.into(), found: found.into(), cure: cure.into() }
    }
}

#[cfg(test)]
impl Finding {
    #[track_caller]
    pub fn assert(&self, level: Level, words: &[&str]) {
        let text = format!("{} {}", self.found, self.cure);
        assert!(self.level == level && words.iter().all(|word| text.contains(word)), "{self:?}");
        assert_eq!(self.cure.is_empty(), level == Level::Ok, "{self:?}");
    }
}
