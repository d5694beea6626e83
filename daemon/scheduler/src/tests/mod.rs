mod batching;
mod deadlines;
mod lone_engine;
mod long_runs;
mod sharing;
mod sizing;
mod threads;
mod tuning;
mod world;

use super::*;

const MS: Duration = Duration::from_millis(1);
const SLICE: Duration = Duration::from_millis(10);

/// By its user, and its numbers among that user's containers, processes and connections.
fn owner([user, container, process, connection]: [u64; 4]) -> Owner {
    let path = [
        user << 48,
        user << 48 | container << 32,
        user << 48 | container << 32 | process << 16,
        connection,
    ];
    Owner { path, user_weight: 1.0, weight: 1.0, is_suspect: false }
}

fn rows(count: usize, class: usize) -> Work {
    Work::Rows { count, bytes_each: 4, class: [class].into_iter().collect() }
}
