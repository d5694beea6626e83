//! What a load's settings change in a file's graph.

use bytes::Bytes;
use pillion_protocol::Result;
use serde::{Deserialize, Serialize};

use crate::facts::{Facts, read};
use crate::frames::{self, FrameSteps};
use crate::optional;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edits {
    /// They go in front of it.
    pub steps: Option<FrameSteps>,
    /// The initializers that become inputs.
    pub optional_inputs: Vec<String>,
}

impl Edits {
    pub fn apply(&self, facts: &Facts) -> Result<Bytes> {
        let Some(steps) = &self.steps else { return optional::free(facts, &self.optional_inputs) };
        let bytes = frames::prepend(facts, steps)?;
        if self.optional_inputs.is_empty() {
            return Ok(bytes);
        }
        optional::free(&read(bytes)?, &self.optional_inputs)
    }
}
