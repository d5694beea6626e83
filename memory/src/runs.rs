use crate::{Error, Span, check_range};

/// What a copy moves: `count` runs of `len` bytes, each a step after the last.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    pub to: usize,
    pub from: usize,
    pub len: usize,
    pub count: usize,
    pub to_step: usize,
    pub from_step: usize,
}

impl Runs {
    pub fn one(to: usize, from: usize, len: usize) -> Self {
        Self { to, from, len, count: 1, to_step: len, from_step: len }
    }

    pub fn bytes(&self) -> usize {
        self.len * self.count
    }

    /// The copy back.
    pub fn reversed(self) -> Self {
        let Self { to, from, to_step, from_step, .. } = self;
        Self { to: from, from: to, to_step: from_step, from_step: to_step, ..self }
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |at| {
            Self::one(self.to + at * self.to_step, self.from + at * self.from_step, self.len)
        })
    }

    pub(crate) fn check(&self, to: &Span, from: &Span) -> Result<(), Error> {
        let reach = |step: usize| {
            step.saturating_mul(self.count.saturating_sub(1)).saturating_add(self.len)
        };
        check_range(self.to, reach(self.to_step), to.len())?;
        check_range(self.from, reach(self.from_step), from.len())
    }
}
