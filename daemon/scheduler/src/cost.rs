//! What a model's batches take, learned from those that have run.

use std::time::Instant;

use super::deadline::RecentBatches;
use super::limit::{Limits, Room, sizes};
use super::trial::{Trial, Trials};

const CURVES: usize = 64;
const POINTS: usize = 64;
/// The most that a guess is scaled by, from rows of another size.
const FURTHEST_GUESS: f64 = 4.0;
/// Rows whose sizes differ by at most one part in this many share a curve.
const ALIKE: usize = 8;
/// A larger batch makes all of its requests wait for the last, so it must gain at least this.
const WORTHWHILE: f64 = 1.03;
/// The seconds around each batch that its own time leaves out.
const OVERHEAD: f64 = 1e-6;
/// A first run that took this many times as long as the next was cold.
const COLD: f64 = 1.25;
/// A trial has at most this many times the usual rows.
pub const LEAP: usize = 4;

/// By the bytes in a row, in rising order.
#[derive(Default)]
pub struct Costs(Vec<(usize, Curve)>);

struct Curve {
    /// Rows and their seconds, by rows in rising order. Never empty.
    points: Vec<(usize, f64)>,
    runs: usize,
    trials: Trials,
    recent: RecentBatches,
}

/// What one batch took.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub bytes_each: usize,
    pub rows: usize,
    pub seconds: f64,
    pub is_trial: bool,
    /// `None` for a run that says nothing of deadlines: a warm-up, or one on another device.
    pub ended: Option<Instant>,
}

impl Costs {
    /// In seconds. 0 until something has run.
    pub fn estimate(&self, bytes_each: usize, rows: usize) -> f64 {
        let Some(at) = nearest(&self.0, bytes_each) else { return 0.0 };
        let (known, curve) = &self.0[at];
        curve.estimate(rows) * scale(bytes_each, *known)
    }

    /// A first guess for an engine that takes `factor` times as long.
    pub fn scaled(&self, factor: f64) -> Self {
        let scaled = |(bytes_each, curve): &(usize, Curve)| {
            let points = curve.points.iter().map(|&(rows, seconds)| (rows, seconds * factor));
            (*bytes_each, Curve::new(points.collect()))
        };
        Self(self.0.iter().map(scaled).collect())
    }

    /// Whether rows of about this size have run.
    pub fn knows(&self, bytes_each: usize) -> bool {
        self.alike(bytes_each).is_some()
    }

    pub fn recent(&self, bytes_each: usize) -> Option<&RecentBatches> {
        self.curve(bytes_each).map(|curve| &curve.recent)
    }

    pub fn room(&self, bytes_each: usize, limits: &Limits) -> Room {
        let curve = std::iter::once_with(|| self.curve(bytes_each)).flatten();
        let measured = curve.flat_map(|curve| &curve.points).map(|&(rows, _)| rows);
        limits.room(&|rows| self.estimate(bytes_each, rows), measured)
    }

    pub fn is_due(&self, bytes_each: usize, trial: Trial) -> bool {
        self.curve(bytes_each).is_some_and(|curve| curve.is_due(trial))
    }

    pub fn note_trial(&mut self, bytes_each: usize, trial: Trial) {
        self.alike(bytes_each).into_iter().for_each(|at| self.0[at].1.trials.note_trial(trial));
    }

    /// The batch that tests whether `room` is right, if one is due.
    pub fn trial(&self, bytes_each: usize, limits: &Limits, room: &Room) -> Option<(Trial, usize)> {
        let usual = room.rows;
        if usual == limits.most && room.unstretched.is_none() {
            return None;
        }
        let curve = self.curve(bytes_each)?;
        if let Some(rows) = room.unstretched.filter(|_| curve.is_due(Trial::Smaller)) {
            return Some((Trial::Smaller, rows));
        }
        if usual == limits.most || !curve.is_due(Trial::Larger(usual)) {
            return None;
        }
        // What larger batches took may be wrong, so it goes by how the time has grown up to here.
        let time = |rows| self.estimate(bytes_each, rows);
        let smaller = [limits.fewest, (usual / 2).max(limits.fewest)].into_iter();
        let slopes = (smaller.filter(|&rows| rows < usual))
            .map(|rows| (time(usual) - time(rows)).max(0.0) / (usual - rows) as f64);
        let hoped_for = slopes.reduce(f64::max).map_or(0, |slope| {
            let hope =
                |rows: usize| time(rows.min(usual)) + slope * rows.saturating_sub(usual) as f64;
            let leap = if usual >= curve.most_rows() { LEAP } else { 2 };
            let most = limits.most.min(leap * usual);
            let rows = Limits { most, ..*limits }.room(&hope, std::iter::empty()).rows;
            // If batches are padded to buckets, the end of one is the best size near it.
            sizes(limits.most).filter(|&end| usual < end && end <= rows).last().unwrap_or(rows)
        });
        Some((Trial::Larger(usual), hoped_for.max(usual + limits.fewest).min(limits.most)))
    }

    /// The size of batch, up to `most`, that gets through `waiting` rows soonest, or all but. It
    /// may take `spare` seconds longer, if that answers them sooner on average.
    pub fn best_rows(&self, bytes_each: usize, waiting: usize, most: usize, spare: f64) -> usize {
        let most = most.min(waiting);
        let curve = self.curve(bytes_each);
        // Only trying a much larger batch can show what it gains.
        let Some(curve) = curve.filter(|curve| most < 2 * curve.most_rows()) else { return most };
        let batch = |rows| if rows == 0 { 0.0 } else { curve.estimate(rows) + OVERHEAD };
        let total = |rows: usize| (waiting / rows) as f64 * batch(rows) + batch(waiting % rows);
        let least = sizes(most).map(total).fold(f64::INFINITY, f64::min);
        let best = sizes(most).find(|&rows| total(rows) <= least * WORTHWHILE).unwrap_or(most);
        // Clients that are all answered at once would also all pause at once.
        let (half, rest) = (best.div_ceil(2), best / 2);
        let mean = batch(half) + batch(rest) * rest as f64 / best as f64;
        let is_halved = best == waiting
            && mean * WORTHWHILE < batch(best)
            && batch(half) + batch(rest) - batch(best) < spare;
        if is_halved { half } else { best }
    }

    /// The seconds that one batch saves over two, or may save if that is to be tried.
    pub fn fixed_part(&self, bytes_each: usize) -> f64 {
        let is_in_doubt =
            |curve: &Curve| curve.most_rows() == 1 || curve.trials.needs_a_second_row();
        let one = self.estimate(bytes_each, 1);
        match self.curve(bytes_each).is_some_and(is_in_doubt) {
            true => one,
            false => (2.0 * one - self.estimate(bytes_each, 2)).max(0.0),
        }
    }

    pub fn learn(
        &mut self,
        Measurement { bytes_each, rows, seconds, is_trial, ended }: Measurement,
    ) {
        let new = || Curve::new(vec![(rows, seconds)]);
        let at =
            self.alike(bytes_each).unwrap_or_else(|| place(&mut self.0, bytes_each, CURVES, new));
        let (known, curve) = &mut self.0[at];
        curve.learn(rows, seconds / scale(bytes_each, *known), is_trial);
        curve.trials.note_batch(rows);
        ended.into_iter().for_each(|ended| curve.recent.note(rows, seconds, ended));
    }

    fn curve(&self, bytes_each: usize) -> Option<&Curve> {
        self.alike(bytes_each).map(|at| &self.0[at].1)
    }

    fn alike(&self, bytes_each: usize) -> Option<usize> {
        nearest(&self.0, bytes_each)
            .filter(|&at| self.0[at].0.abs_diff(bytes_each) <= bytes_each / ALIKE)
    }
}

/// From the time of rows of `known` bytes to that of rows of `bytes_each`.
fn scale(bytes_each: usize, known: usize) -> f64 {
    if bytes_each == known {
        return 1.0;
    }
    (bytes_each.max(1) as f64 / known.max(1) as f64).clamp(FURTHEST_GUESS.recip(), FURTHEST_GUESS)
}

impl Curve {
    fn new(points: Vec<(usize, f64)>) -> Self {
        Self { points, runs: 0, trials: Trials::default(), recent: RecentBatches::default() }
    }

    fn most_rows(&self) -> usize {
        self.points.last().map_or(0, |&(rows, _)| rows)
    }

    fn is_due(&self, trial: Trial) -> bool {
        // With fewer rows than any so far, the usual batch has more to show.
        self.trials.is_due(trial)
            && !matches!(trial, Trial::Larger(usual) if usual < self.points[0].0)
    }

    fn estimate(&self, rows: usize) -> f64 {
        let at = self.points.partition_point(|&(known, _)| known < rows);
        let (fewer, low) = at.checked_sub(1).map_or((0, 0.0), |before| self.points[before]);
        match self.points.get(at) {
            Some(&(more, high)) => {
                low + (high - low) * (rows - fewer) as f64 / (more - fewer) as f64
            }
            None => low * rows as f64 / fewer as f64,
        }
    }

    fn learn(&mut self, rows: usize, seconds: f64, is_trial: bool) {
        // Kept, it would make any model look as if more rows cost nothing.
        if self.runs == 1 && self.points[0].0 <= rows && self.points[0].1 > COLD * seconds {
            self.points.clear();
        }
        self.runs = self.runs.saturating_add(1);
        let at = place(&mut self.points, rows, POINTS, || seconds);
        let known = self.points[at].1;
        // One run can be held up for any time, but none is quick by chance.
        let learned = match seconds / known {
            ..0.25 => seconds,
            ..1.0 if is_trial => seconds,
            ..1.0 => known.midpoint(seconds),
            _ => known + (seconds.min(2.0 * known) - known) / 4.0,
        };
        self.points[at].1 = learned;
        // Fewer rows take no longer, and more take no longer for each row of their bucket.
        for (other, seconds) in &mut self.points {
            let padded = if *other > rows { other.next_power_of_two() } else { rows };
            *seconds = seconds.min(learned * padded as f64 / rows as f64);
        }
    }
}

fn nearest<T>(sorted: &[(usize, T)], key: usize) -> Option<usize> {
    let at = sorted.partition_point(|&(known, _)| known < key);
    (at.saturating_sub(1)..sorted.len().min(at + 1)).min_by_key(|&at| sorted[at].0.abs_diff(key))
}

/// Finds `key`, or else adds it. With `most` keys there, it takes the place of the nearest.
fn place<T>(
    sorted: &mut Vec<(usize, T)>,
    key: usize,
    most: usize,
    new: impl FnOnce() -> T,
) -> usize {
    sorted.binary_search_by_key(&key, |&(known, _)| known).unwrap_or_else(|at| {
        match nearest(sorted, key).filter(|_| sorted.len() >= most) {
            Some(nearest) => {
                sorted[nearest] = (key, new());
                nearest
            }
            None => {
                sorted.insert(at, (key, new()));
                at
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learn(costs: &mut Costs, bytes_each: usize, rows: usize, seconds: f64) {
        costs.learn(Measurement { bytes_each, rows, seconds, is_trial: false, ended: None });
    }

    #[test]
    fn it_keeps_a_bounded_number_of_points() {
        let mut costs = Costs::default();
        for size in 1..1000 {
            learn(&mut costs, 1.2_f64.powi(size as i32 % 150) as usize, 1, 1.0);
            learn(&mut costs, 1, size, size as f64);
        }
        assert_eq!((costs.0.len(), costs.0[0].1.points.len()), (CURVES, POINTS));
    }
}
