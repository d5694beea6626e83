//! Whether a plain run may free memory that graphs of other shapes name.
//!
//! Such a graph could go on matching for a while, so no comparison would catch it in time.

use pillion_tensor::{Few, Layout};

/// Forgetting some only costs captures.
const REMEMBERED: usize = 64;

/// What the plain runs so far have done to an engine's scratch memory.
#[derive(Default)]
pub struct ScratchHistory {
    /// No run has been longer on any axis than one of these.
    largest: Vec<Few<Layout>>,
    /// The last two different ones, the latest first.
    recent: [Option<Few<Layout>>; 2],
    /// A graph has been right after a run of other shapes, so only growth moves memory.
    pub is_stable: bool,
}

impl ScratchHistory {
    pub fn would_move(&self, inputs: &[Layout]) -> bool {
        let has_changed = self.recent[0].as_deref() != Some(inputs);
        has_changed && !(self.is_stable && self.has_covered(inputs))
    }

    /// For a run that has succeeded.
    pub fn note_run(&mut self, inputs: &[Layout]) {
        if self.recent[0].as_deref() == Some(inputs) {
            return;
        }
        let inputs: Few<_> = inputs.iter().cloned().collect();
        if !self.has_covered(&inputs) {
            self.largest.retain(|smaller| !covers(&inputs, smaller));
            self.largest.truncate(REMEMBERED - 1);
            self.largest.push(inputs.clone());
        }
        self.recent[1] = self.recent[0].replace(inputs);
    }

    /// Shapes that have run, for the proof that would show it to be stable.
    pub fn untried_beside(&self, inputs: &[Layout]) -> Option<&[Layout]> {
        let mut recent = self.recent.iter().flatten().map(|other| &other[..]);
        recent.find(|&other| !self.is_stable && other != inputs)
    }

    fn has_covered(&self, inputs: &[Layout]) -> bool {
        self.largest.iter().any(|larger| covers(larger, inputs))
    }
}

fn covers(larger: &[Layout], smaller: &[Layout]) -> bool {
    larger.iter().zip(smaller).all(|(a, b)| {
        a.shape.len() == b.shape.len() && a.shape.iter().zip(&b.shape).all(|(a, b)| a >= b)
    })
}
