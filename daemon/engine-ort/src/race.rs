//! Finds out which of a model's two graphs is quicker, for each size of batch.

use std::time::Duration;

use foldhash::HashMap;

/// Each graph gets half of a size's first runs. Its first is slow, and any may be interrupted.
const FIRST_RUNS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Graph {
    ForBatches,
    Original,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    /// Of all inputs.
    pub bytes: usize,
    pub threads: usize,
}

/// Sizes within a factor of two count as one, so there are few.
#[derive(Default)]
pub struct Races(HashMap<[u32; 3], Race>);

#[derive(Default)]
struct Race {
    runs: u32,
    /// For each graph, the most rows a second. One that only fails has none.
    best: [f64; 2],
}

impl Races {
    pub fn choose(&mut self, size: Size) -> Graph {
        let Race { runs, best: [for_batches, original] } = self.of(size);
        *runs = runs.wrapping_add(1);
        let takes_original = match *runs {
            ..=FIRST_RUNS => runs.is_multiple_of(2),
            // The loser gets a further chance, ever more rarely.
            _ => (original >= for_batches) != runs.is_power_of_two(),
        };
        if takes_original { Graph::Original } else { Graph::ForBatches }
    }

    pub fn note(&mut self, size: Size, graph: Graph, took: Duration) {
        let best = &mut self.of(size).best[graph as usize];
        *best = best.max(size.rows as f64 / took.as_secs_f64());
    }

    fn of(&mut self, Size { rows, bytes, threads }: Size) -> &mut Race {
        let key = [rows, bytes / rows.max(1), threads].map(|it| it.max(1).ilog2());
        self.0.entry(key).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1000 runs take the graph for batches. `micros` is `None` for a run that fails.
    fn count(races: &mut Races, rows: usize, micros: impl Fn(Graph, u32) -> Option<u64>) -> usize {
        let size = Size { rows, bytes: rows * 100, threads: 1 };
        let run = |&at: &u32| {
            let graph = races.choose(size);
            micros(graph, at).inspect(|&it| races.note(size, graph, Duration::from_micros(it)));
            graph == Graph::ForBatches
        };
        (0..1000).filter(run).count()
    }

    #[test]
    fn each_size_takes_its_quicker_graph_even_after_a_bad_start() {
        let races = &mut Races::default();
        let taking = |own| move |graph, _| if graph == Graph::Original { Some(20) } else { own };
        assert!(count(races, 2, taking(Some(30))) < 20);
        assert!(count(races, 32, taking(Some(10))) > 980);
        assert!(count(races, 8, taking(None)) < 20);
        let slow_at_first = |graph, at| taking(Some(if at < 20 { 90 } else { 10 }))(graph, at);
        assert!(count(races, 64, slow_at_first) > 950);
    }
}
