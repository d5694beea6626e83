//! Requests that are refused because they cannot meet their deadlines, and those that must not be.

use proptest::prelude::*;

use super::lone_engine::LoneEngine;
use super::lone_engine::Outcome::{FailedAfter, Took};
use super::*;
use crate::deadline::Refusal;

/// Gives the milliseconds that a refused request would need, and the rows ahead of it.
fn refusal(
    engine: &mut LoneEngine,
    client: u64,
    work: Work,
    timeout: u32,
) -> Option<(u128, usize)> {
    match engine.offer(client, work, Some(timeout * MS)).err()? {
        Refusal::TooLate { needed, rows_ahead, .. } => Some((needed.as_millis(), rows_ahead)),
        Refusal::Closed => unreachable!(),
    }
}

fn measured(policy: Policy) -> LoneEngine {
    let mut engine = LoneEngine::with(policy);
    engine.call(8, 20.0);
    engine
}

#[test]
fn a_request_is_refused_if_its_own_batches_take_too_long() {
    let policy = Policy::new(8);
    for (policy, work, timeout, expected) in [
        (policy, rows(1, 0), 10, Some((20, 0))),
        (policy, rows(1, 0), 19, None),
        // Nothing says that eight rows take longer than one.
        (policy, rows(8, 0), 21, None),
        (policy, rows(33, 0), 50, Some((100, 0))),
        (Policy { concurrency: 5, ..policy }, rows(33, 0), 21, None),
        (Policy { split: Split::Never, ..policy }, rows(33, 0), 21, None),
        (policy, Work::Whole { bytes: 4 }, 10, Some((20, 0))),
        (policy, Work::Whole { bytes: 400 }, 1, None),
        (policy, rows(0, 0), 1, None),
    ] {
        assert_eq!(refusal(&mut measured(policy), 1, work, timeout), expected, "{timeout}");
    }
}

#[test]
fn only_what_is_sure_to_go_first_counts_against_it() {
    let mut engine = measured(Policy::new(8));
    engine.send(1, 80, 1);
    assert_eq!(refusal(&mut engine, 1, rows(1, 0), 100), Some((220, 80)));
    assert_eq!(refusal(&mut engine, 1, rows(1, 1), 100), None);
    assert_eq!(refusal(&mut engine, 2, rows(1, 0), 100), None);

    // These were taken before anything was known, and most will expire.
    let mut engine = LoneEngine::new(1);
    (0..50).for_each(|_| engine.offer(1, rows(1, 0), Some(200 * MS)).unwrap());
    (0..8).for_each(|_| _ = engine.step(|_, _| Took(20.0)));
    assert_eq!(refusal(&mut engine, 1, rows(1, 0), 100), None);
}

#[test]
fn nothing_is_refused_on_few_runs_slow_outliers_failures_or_larger_batches() {
    let histories: [fn(&mut LoneEngine); 6] = [
        |_| (),
        |engine| (0..9).for_each(|_| engine.scheduler.learn(engine.queue, 4, 900 * MS)),
        |engine| engine.call(7, 20.0),
        |engine| [(1, 1.0), (31, 20.0)].into_iter().for_each(|(runs, ms)| engine.call(runs, ms)),
        |engine| {
            engine.send(1, 20, 8);
            while engine.step(|_, _| FailedAfter(90.0)).is_some() {}
        },
        |engine| {
            engine.send(1, 20, 8);
            engine.drain(|_| 90.0);
        },
    ];
    for (at, history) in histories.into_iter().enumerate() {
        let mut engine = LoneEngine::new(8);
        history(&mut engine);
        assert_eq!(refusal(&mut engine, 1, rows(1, 0), 2), None, "{at}");
    }
}

#[test]
fn refusals_end_by_themselves_and_hopeless_requests_get_little_of_the_device() {
    for time in [20.0, 500.0] {
        // A request each 10 ms. Gives whether each was run.
        let run = |engine: &mut LoneEngine, time: f64| {
            engine.now += 10 * MS;
            _ = engine.offer(1, rows(1, 0), Some(5 * MS));
            !engine.drain(|_| time).is_empty()
        };
        let mut engine = LoneEngine::new(8);
        let start = engine.now;
        let runs = (0..20_000).filter(|_| run(&mut engine, time)).count();
        let share = runs as f64 * time / 1e3 / (engine.now - start).as_secs_f64();
        assert!((0.05..0.21).contains(&share), "{share}");

        // The model has become quick, though not in its first runs after the pause.
        let changed = engine.now;
        while !run(&mut engine, time) {}
        assert!(engine.now - changed < (2100 * MS).max(MS.mul_f64(42.0 * time)));
        assert!((0..3).all(|_| run(&mut engine, time)));
        assert!((0..1000).all(|_| run(&mut engine, 1.0)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    /// The last request is timed with no deadline, and then sent with just that much time.
    #[test]
    fn a_request_that_would_have_been_in_time_is_never_refused(
        (fixed, each, has_buckets) in (0.1..20.0, 0.0..5.0, any::<bool>()),
        max_batch in 1..12_usize,
        split in prop::sample::select(&[Split::Never, Split::AtMaxBatch, Split::ByTime]),
        earlier in prop::collection::vec((1..3_u64, 1..20_usize), 10..30),
        queued in prop::collection::vec((1..3_u64, 1..20_usize, prop::option::of(1..300_u32)), 0..20),
        own_rows in 1..20_usize,
    ) {
        let time = |rows: usize| -> f64 {
            fixed + each * if has_buckets { rows.next_power_of_two() } else { rows } as f64
        };
        let prepare = || {
            let mut engine = LoneEngine::with(Policy { split, ..Policy::new(max_batch) });
            for &(client, count) in &earlier {
                engine.offer(client, rows(count, 0), None).unwrap();
                engine.drain(time);
            }
            for &(client, count, timeout) in &queued {
                _ = engine.offer(client, rows(count, 0), timeout.map(|timeout| timeout * MS));
            }
            engine
        };
        let mut engine = prepare();
        engine.offer(1, rows(own_rows, 0), None).unwrap();
        let (own, sent) = (earlier.len() + queued.len(), engine.now);
        let (mut has_own, mut answered) = (false, sent);
        while engine.step(|rows, ids| { has_own = ids.contains(&own); Took(time(rows)) }).is_some() {
            answered = if has_own { engine.now } else { answered };
        }
        prop_assert_eq!(prepare().offer(1, rows(own_rows, 0), Some(answered - sent)), Ok(()));
    }
}
