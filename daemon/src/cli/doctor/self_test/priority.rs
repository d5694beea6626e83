//! Whether work of high priority passes other streams' work, as the daemon's urgent lane must.

use std::time::{Duration, Instant};

use anyhow::Result;
use pillion_gpu::{IGNORE_PRIORITIES, Priority, Stream};
use pillion_memory::device::Gpu;

use super::super::finding::Finding;
use super::step::Step;

/// One for each of ROCm's hardware queues.
const BUSY_STREAMS: usize = 4;
const LARGEST_FILL: usize = 32 << 20;
const ROUNDS: usize = 9;
/// A round this long has not ended too soon to be passed.
const LONG_ENOUGH: Duration = Duration::from_millis(100);

/// Each round has more work than the last, since a fast GPU may be done with a little too soon.
pub fn check(gpu: Gpu) -> Result<Finding> {
    let subject = Step::Priorities.subject();
    for round in 0..ROUNDS {
        let (has_passed, time) = race(gpu, 2 << round, LARGEST_FILL.min(1 << 20 << round))?;
        if has_passed {
            return Ok(subject.ok(format!("urgent work passed {BUSY_STREAMS} busy streams")));
        }
        if time >= LONG_ENOUGH {
            break;
        }
    }
    Ok(subject.warning(
        "urgent work waited for a busy stream, so a light client may wait behind a heavy one",
        format!("unset {IGNORE_PRIORITIES}, and stop other programs that use this GPU"),
    ))
}

/// Whether urgent work, queued last, ended before any other stream's, and how long all of it took.
fn race(gpu: Gpu, fills: usize, bytes: usize) -> Result<(bool, Duration)> {
    let busy = (0..BUSY_STREAMS).map(|_| Ok((Stream::new(gpu)?, gpu.allocate(bytes)?)));
    let busy = busy.collect::<Result<Vec<_>>>()?;
    let (urgent, word) = (Stream::with_priority(gpu, Priority::Highest)?, gpu.allocate(4)?);
    // A stream's first work is slow to start.
    urgent.zero(&word).and_then(|()| urgent.wait())?;

    let started = Instant::now();
    for (stream, memory) in busy.iter().cycle().take(fills * BUSY_STREAMS) {
        stream.zero(memory)?;
    }
    urgent.zero(&word).and_then(|()| urgent.wait())?;
    let mut has_passed = true;
    for (stream, _) in &busy {
        // SAFETY: the stream is this GPU's, and is live.
        has_passed &= !unsafe { gpu.is_idle(stream.as_ptr().expose_provenance()) }?;
    }
    busy.iter().try_for_each(|(stream, _)| stream.wait())?;
    Ok((has_passed, started.elapsed()))
}
