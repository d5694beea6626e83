//! When to run a batch of another size than seems best, since only that can show it to be better.

/// In the long run, one batch in this many is a trial of each kind.
const RAREST: u32 = 256;
/// The first trial of a smaller batch comes after this many batches.
const FIRST_SMALLER: u32 = 16;
/// After this many batches of one row, a trial is worth a wait for a second.
const LONE_BATCHES: u32 = 16;

#[derive(Clone, Copy)]
pub enum Trial {
    /// More rows than the usual ones, which it gives.
    Larger(usize),
    /// The rows that fit the slice, for a model whose batches pass it.
    Smaller,
}

/// Counts batches, so that trials cost a bounded share of them.
pub struct Trials {
    /// By the logarithm of the usual rows, how many larger batches have been tried. The first runs
    /// of a size can be far slower than the rest, so each failure only doubles the gap to the next.
    tries: [u8; usize::BITS as usize],
    since_larger: u32,
    until_smaller: u32,
    lone_batches: u32,
}

impl Default for Trials {
    fn default() -> Self {
        Self { tries: [0; _], since_larger: 0, until_smaller: FIRST_SMALLER, lone_batches: 0 }
    }
}

impl Trials {
    pub fn is_due(&self, trial: Trial) -> bool {
        match trial {
            Trial::Larger(usual) => {
                let tries = self.tries[usual.ilog2() as usize];
                self.since_larger >= 2_u32.saturating_pow(tries.into()).min(RAREST)
            }
            Trial::Smaller => self.until_smaller == 0,
        }
    }

    /// Clients that take turns never have two requests waiting, unless one is waited for.
    pub fn needs_a_second_row(&self) -> bool {
        self.lone_batches >= LONE_BATCHES && self.is_due(Trial::Larger(1))
    }

    /// At its start, so that it counts even if it fails.
    pub fn note_trial(&mut self, trial: Trial) {
        match trial {
            Trial::Larger(usual) => {
                let tries = &mut self.tries[usual.ilog2() as usize];
                (*tries, self.since_larger) = (tries.saturating_add(1), 0);
            }
            Trial::Smaller => self.until_smaller = RAREST,
        }
    }

    pub fn note_batch(&mut self, rows: usize) {
        self.since_larger = self.since_larger.saturating_add(1);
        self.until_smaller = self.until_smaller.saturating_sub(1);
        self.lone_batches = if rows == 1 { self.lone_batches.saturating_add(1) } else { 0 };
    }
}
