//! How long a batch may take, and how many rows that is.

/// Past the slice, a batch's throughput must grow by this much more than its time does.
const WORTH_THE_WAIT: f64 = 1.25;
/// Times that differ by less than this count as equal.
const NOISE: f64 = 1.1;

#[derive(Clone, Copy)]
pub struct Limits {
    /// In seconds. `None` unless clients compete.
    pub slice: Option<f64>,
    /// In seconds, from the model's latency target.
    pub budget: Option<f64>,
    /// The rows that cannot be cut: one, or a request that must stay whole.
    pub fewest: usize,
    pub most: usize,
}

#[derive(Clone, Copy)]
pub struct Room {
    pub rows: usize,
    pub seconds: Option<f64>,
    /// Present if `rows` pass the slice for what they gain: the rows that it would be otherwise.
    pub unstretched: Option<usize>,
}

impl Limits {
    /// `time` gives a batch's seconds by its rows, and `measured` the rows that it is sure of.
    pub fn room(
        &self,
        time: &impl Fn(usize) -> f64,
        measured: impl Iterator<Item = usize>,
    ) -> Room {
        let fitting = self.slice.map_or(self.most, |slice| self.rows_within(slice, time));
        let stretched = self.stretch(fitting, time, measured);
        let slice = self.slice.map(|it| stretched.map_or(it, |rows| it.max(time(rows) * NOISE)));
        // No cut makes a batch quicker than its smallest.
        let budget = self.budget.map(|budget| budget.max(time(self.fewest) * NOISE));
        let seconds = slice.into_iter().chain(budget).reduce(f64::min);
        let changed = seconds.filter(|_| seconds != self.slice);
        let rows = changed.map_or(fitting, |seconds| self.rows_within(seconds, time));
        Room { rows, seconds, unstretched: (fitting < rows).then_some(fitting) }
    }

    /// A batch of more than the `fitting` rows that is worth its longer wait, if any is.
    ///
    /// That is the batch of the greatest power, which is throughput over delay. Where a batch takes
    /// a fixed time and some more for each row, it takes twice the fixed time.
    fn stretch(
        &self,
        fitting: usize,
        time: &impl Fn(usize) -> f64,
        measured: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        if fitting == self.most {
            return None;
        }
        let power = |rows: usize| rows as f64 / time(rows).powi(2);
        let larger =
            sizes(self.most).chain(measured).filter(|&rows| fitting < rows && rows <= self.most);
        let (rows, best) =
            larger.map(|rows| (rows, power(rows))).max_by(|a, b| a.1.total_cmp(&b.1))?;
        (best >= power(fitting) * WORTH_THE_WAIT).then_some(rows)
    }

    pub fn rows_within(&self, seconds: f64, time: &impl Fn(usize) -> f64) -> usize {
        let (mut fits, mut too_many, mut rows) = (self.fewest, self.most + 1, self.most);
        while too_many - fits > 1 {
            *if time(rows) <= seconds { &mut fits } else { &mut too_many } = rows;
            rows = fits.midpoint(too_many);
        }
        fits
    }
}

/// The powers of two below `most`, and `most`.
pub fn sizes(most: usize) -> impl Iterator<Item = usize> {
    (0..).map(|power| 1 << power).take_while(move |&rows| rows < most).chain([most])
}
