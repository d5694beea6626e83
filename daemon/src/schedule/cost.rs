//! What a model's batches take, learned from those that have run.

const CURVES: usize = 64;
const POINTS: usize = 64;
/// The most that a guess is scaled by, from rows of another size.
const FURTHEST_GUESS: f64 = 4.0;
/// Each batch takes this off the next larger one, so a size that was slow once is tried again.
const FORGIVEN: f64 = 0.001;
/// Rows whose sizes differ by at most one part in this many share a curve.
const ALIKE: usize = 8;
/// A larger batch makes all of its requests wait for the last, so it must gain at least this.
const WORTHWHILE: f64 = 1.03;
/// The seconds around each batch that its own time leaves out.
const OVERHEAD: f64 = 1e-6;

/// By the bytes in a row, in rising order.
#[derive(Default)]
pub struct Costs(Vec<(usize, Curve)>);

/// By rows, in rising order. Never empty.
struct Curve(Vec<(usize, Point)>);

#[derive(Clone, Copy)]
struct Point {
    seconds: f64,
    /// The same, with nothing forgiven.
    measured: f64,
}

impl Costs {
    /// In seconds. 0 until something has run.
    pub fn estimate(&self, bytes_each: usize, rows: usize) -> f64 {
        let Some(at) = nearest(&self.0, bytes_each) else { return 0.0 };
        let (known, curve) = &self.0[at];
        curve.estimate(rows) * scale(bytes_each, *known)
    }

    /// Whether rows of about this size have run.
    pub fn knows(&self, bytes_each: usize) -> bool {
        self.alike(bytes_each).is_some()
    }

    /// The most rows, from 1 to `most`, that take at most `seconds`.
    pub fn rows_within(&self, bytes_each: usize, most: usize, seconds: f64) -> usize {
        let (mut fits, mut too_many, mut rows) = (1, most + 1, most);
        while too_many - fits > 1 {
            *if self.estimate(bytes_each, rows) <= seconds { &mut fits } else { &mut too_many } =
                rows;
            rows = fits.midpoint(too_many);
        }
        fits
    }

    /// The size of batch, up to `most`, that gets through `waiting` rows soonest, or all but. It
    /// may take `spare` seconds longer, if that answers them sooner on average.
    pub fn best_rows(&self, bytes_each: usize, waiting: usize, most: usize, spare: f64) -> usize {
        let most = most.min(waiting);
        let curve = self.alike(bytes_each).map(|at| &self.0[at].1);
        // Only trying a much larger batch can show what it gains.
        let Some(curve) = curve.filter(|curve| most < 2 * curve.most_rows()) else { return most };
        let batch = |rows| if rows == 0 { 0.0 } else { curve.estimate(rows) + OVERHEAD };
        let total = |rows: usize| (waiting / rows) as f64 * batch(rows) + batch(waiting % rows);
        let sizes = || (0..).map(|power| 1 << power).take_while(|&rows| rows < most).chain([most]);
        let least = sizes().map(total).fold(f64::INFINITY, f64::min);
        let best = sizes().find(|&rows| total(rows) <= least * WORTHWHILE).unwrap_or(most);
        // Clients that are all answered at once would also all pause at once.
        let (half, rest) = (best.div_ceil(2), best / 2);
        let mean = batch(half) + batch(rest) * rest as f64 / best as f64;
        let is_halved = best == waiting
            && mean * WORTHWHILE < batch(best)
            && batch(half) + batch(rest) - batch(best) < spare;
        if is_halved { half } else { best }
    }

    /// The seconds that one batch saves over two.
    pub fn fixed_part(&self, bytes_each: usize) -> f64 {
        (2.0 * self.estimate(bytes_each, 1) - self.estimate(bytes_each, 2)).max(0.0)
    }

    pub fn learn(&mut self, bytes_each: usize, rows: usize, seconds: f64) {
        let new = || Curve(vec![(rows, Point::new(seconds))]);
        let at =
            self.alike(bytes_each).unwrap_or_else(|| place(&mut self.0, bytes_each, CURVES, new));
        let (known, curve) = &mut self.0[at];
        curve.learn(rows, seconds / scale(bytes_each, *known));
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
    fn most_rows(&self) -> usize {
        self.0.last().map_or(0, |&(rows, _)| rows)
    }

    fn estimate(&self, rows: usize) -> f64 {
        let at = self.0.partition_point(|&(known, _)| known < rows);
        let (fewer, Point { seconds: low, measured }) =
            at.checked_sub(1).map_or((0, Point::new(0.0)), |before| self.0[before]);
        match self.0.get(at) {
            Some(&(more, high)) => {
                low + (high.seconds - low) * (rows - fewer) as f64 / (more - fewer) as f64
            }
            // Most of the time may be fixed, which only a larger batch can show.
            None if rows == fewer + 1 && low == measured => low,
            None => low * rows as f64 / fewer as f64,
        }
    }

    fn learn(&mut self, rows: usize, seconds: f64) {
        let at = place(&mut self.0, rows, POINTS, || Point::new(seconds));
        let Point { seconds: hoped, measured } = self.0[at].1;
        let known = hoped.max(seconds.min(measured));
        // One run can be held up for any time, but none is quick by chance.
        let learned = match seconds / known {
            ..0.25 => seconds,
            ..1.0 => known.midpoint(seconds),
            _ => known + (seconds.min(2.0 * known) - known) / 4.0,
        };
        self.0[at].1 = Point::new(learned);
        // Fewer rows take no longer, and more take no longer for each.
        for (other, point) in &mut self.0 {
            let most = learned * (*other as f64 / rows as f64).max(1.0);
            (point.seconds, point.measured) = (point.seconds.min(most), point.measured.min(most));
        }
        if let Some((_, larger)) = self.0.get_mut(at + 1) {
            larger.seconds *= 1.0 - FORGIVEN;
        }
    }
}

impl Point {
    fn new(seconds: f64) -> Self {
        Self { seconds, measured: seconds }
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

    /// The sizes of successive batches that each try to take 10.
    fn sizes(costs: &mut Costs, count: usize, cost: impl Fn(f64) -> f64) -> Vec<usize> {
        let run = |_| {
            let rows = costs.rows_within(4, 64, 10.0);
            costs.learn(4, rows, cost(rows as f64));
            rows
        };
        (0..count).map(run).collect()
    }

    #[test]
    fn batches_grow_to_the_slice_even_where_two_rows_look_too_many() {
        let mut costs = Costs::default();
        costs.learn(4, 1, 6.3);
        assert_eq!(sizes(&mut costs, 30, |rows| 6.0 + 0.3 * rows)[20..], [13; 10]);
    }

    #[test]
    fn a_size_that_is_too_slow_is_tried_once_and_one_slow_run_is_soon_forgotten() {
        let mut costs = Costs::default();
        costs.learn(4, 1, 9.0);
        assert_eq!(sizes(&mut costs, 100, |rows| 9.0 * rows).iter().sum::<usize>(), 101);

        let mut costs = Costs::default();
        costs.learn(4, 1, 1000.0);
        assert_eq!(sizes(&mut costs, 3, |rows| 0.1 * rows), [1, 64, 64]);
        costs.learn(4, 64, 1000.0);
        assert_eq!(costs.rows_within(4, 64, 10.0), 64);
    }

    #[test]
    fn it_keeps_a_bounded_number_of_points() {
        let mut costs = Costs::default();
        for size in 1..1000 {
            costs.learn(1.2_f64.powi(size as i32 % 150) as usize, 1, 1.0);
            costs.learn(1, size, size as f64);
        }
        assert_eq!((costs.0.len(), costs.0[0].1.0.len()), (CURVES, POINTS));
    }
}
