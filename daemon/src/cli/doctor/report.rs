//! Prints findings as they come, and counts them.

use anyhow::Result;

use super::finding::{Finding, Level};
use super::privacy::Privacy;
use crate::cli::output::say;

const LEVEL_WIDTH: usize = 8;
const SUBJECT_WIDTH: usize = 22;

pub struct Report {
    privacy: Privacy,
    skipped: usize,
    warnings: usize,
    problems: usize,
}

impl Report {
    pub fn new() -> Self {
        Self { privacy: Privacy::of_this_user(), skipped: 0, warnings: 0, problems: 0 }
    }

    /// All output passes here, since much of it is the words of drivers and of other processes.
    pub fn line(&self, text: &str) -> Result<()> {
        say!("{}", self.privacy.hide(text))
    }

    pub fn heading(&self, text: &str) -> Result<()> {
        self.line("").and_then(|()| self.line(text))
    }

    pub fn add(&mut self, Finding { level, subject, found, fix }: &Finding) -> Result<()> {
        self.skipped += usize::from(*level == Level::Skipped);
        self.warnings += usize::from(*level == Level::Warning);
        self.problems += usize::from(*level == Level::Problem);
        self.line(&format!("{level:LEVEL_WIDTH$} {subject:SUBJECT_WIDTH$} {found}"))?;
        if !fix.is_empty() {
            self.line(&format!("{:LEVEL_WIDTH$} fix: {fix}", ""))?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let count = |number, noun| match number {
            0 => format!("no {noun}s"),
            1 => format!("1 {noun}"),
            _ => format!("{number} {noun}s"),
        };
        let (problems, warnings) =
            (count(self.problems, "problem"), count(self.warnings, "warning"));
        let skipped = match self.skipped {
            0 => String::new(),
            steps => format!(", {} skipped", count(steps, "step")),
        };
        self.heading(&format!("{problems}, {warnings}{skipped}"))?;
        anyhow::ensure!(self.problems == 0, "the report says how to fix each problem");
        Ok(())
    }
}
