//! Batches that pass the slice for what they gain, and a tuner that recovers from what misled it.

use proptest::prelude::*;

use super::lone_engine::LoneEngine;
use super::lone_engine::Outcome::{FailedAfter, Took};
use super::world::Habit::{Flood, Polite};
use super::world::{Client, Habit, Model, World};
use super::*;

/// Planning, a second plain run, the capture and the proof.
const GPU_START: &[f64] = &[100.0, 5.0, 20.0, 6.0];

fn crowd(count: u64, habit: Habit) -> Vec<Client> {
    (1..=count).map(|id| Client::new([1, 1, id, id], 0, habit)).collect()
}

fn count(sizes: &[usize], matches: impl Fn(usize) -> bool) -> usize {
    sizes.iter().filter(|&&rows| matches(rows)).count()
}

#[test]
fn a_model_that_takes_20_ms_for_any_batch_is_batched_for_two_clients_as_for_one() {
    for (clients, expected) in [(1, &[8, 8, 8, 8, 8, 7][..]), (2, &[2, 8, 8, 8, 8, 8, 5])] {
        let mut engine = LoneEngine::new(8);
        engine.call(1, 20.0);
        engine.send(clients, 47, 1);
        assert_eq!(engine.drain(|_| 20.0), expected);
    }
}

#[test]
fn requests_of_any_size_share_its_batches_whether_or_not_they_can_be_split() {
    for (splits, rows_each) in (1..=8).flat_map(|rows| [(true, rows), (false, rows)]) {
        let split = if splits { Split::AtMaxBatch } else { Split::Never };
        let mut engine = LoneEngine::with(Policy { split, ..Policy::new(32) });
        engine.call(usize::from(splits), 20.0);
        engine.send(2, 2000 / rows_each as u64, rows_each);
        let sizes = engine.drain(|_| 20.0);
        assert!(sizes.len() <= 2000 / (32 - 32 % rows_each) + 8, "{splits} {rows_each} {sizes:?}");
    }
}

#[test]
fn clients_that_each_wait_for_their_answer_come_to_share_its_batches() {
    for (clients, cold) in [(2, &[][..]), (2, GPU_START), (6, &[]), (6, GPU_START)] {
        let model = Model { cold, ..Model::new(20.0, 0.0, 8) };
        let mut crowd = crowd(clients as u64, Polite(MS / 5));
        crowd[0].start = 7 * MS;
        let share = World::run(&[model], &crowd, false, 30).settled_share(0, clients..);
        assert!(share > 0.95, "{clients} {cold:?}: {share}");
    }
}

#[test]
fn a_batch_passes_the_slice_only_as_far_as_its_throughput_grows_faster_than_its_time() {
    for (fixed, each, rows) in [
        (20.0, 0.0, 64..=64),
        (20.0, 1.0, 20..=25),
        (9.0, 1.0, 8..=11),
        (6.0, 0.3, 13..=13),
        (2.0, 0.9, 8..=8),
        (5.0, 25.0, 1..=1),
        (0.0, 9.0, 1..=1),
    ] {
        let world = World::run(&[Model::new(fixed, each, 64)], &crowd(2, Flood(99)), false, 20);
        let share = world.settled_share(0, rows);
        assert!(share > 0.98, "{fixed} + {each}: {share} {:?}", &world.sizes[0][..40]);
    }
}

#[test]
fn its_batches_are_full_beside_another_models_flood_and_a_neighbour_waits_for_one() {
    for (is_pipelined, engines) in [(false, 1), (true, 2)] {
        let models = [Model::new(20.0, 0.0, 8), Model::new(0.3, 0.2, 32)]
            .map(|model| Model { engines, ..model });
        let mut clients = crowd(2, Flood(24));
        clients.push(Client::new([2, 1, 1, 3], 1, Flood(64)));
        clients.push(Client::new([3, 1, 1, 4], 1, Polite(13 * MS)));
        let world = World::run(&models, &clients, is_pipelined, 10);
        assert!(world.settled_share(0, 8..) > 0.98, "{:?}", world.sizes[0]);
        assert!(world.records[3].longest_wait <= 21 * MS, "{:?}", world.records[3].longest_wait);
    }
}

#[test]
fn a_latency_target_still_cuts_a_batch_but_not_rows_that_cost_nothing() {
    for (each, rows) in [(0.0, 32..=32), (1.0, 1..=3)] {
        let model = Model { latency_target: Some(30 * MS), ..Model::new(20.0, each, 32) };
        for clients in [1, 2] {
            let world = World::run(&[model], &crowd(clients, Flood(64)), false, 20);
            assert!(world.settled_share(0, rows.clone()) > 0.98, "{:?}", world.sizes[0]);
        }
    }
}

#[test]
fn a_failed_batch_and_its_retries_teach_nothing() {
    // It fails after a run and a retry of each request, or at once.
    for time in [180.0, 0.01] {
        let mut engine = LoneEngine::new(8);
        engine.call(1, 20.0);
        engine.send(1, 23, 1);
        let run = |_, ids: &[usize]| if ids.contains(&5) { FailedAfter(time) } else { Took(20.0) };
        assert_eq!([(); 3].map(|()| engine.step(run).unwrap()), [8, 8, 7]);
    }

    // Nor does a quick failure make a slow model look as if all of its rows fit the slice.
    let mut engine = LoneEngine::new(8);
    engine.call(1, 9.0);
    engine.send(1, 8, 1);
    assert_eq!(engine.step(|_, _| FailedAfter(0.01)), Some(8));
    engine.send(2, 40, 1);
    assert_eq!(engine.drain(|rows| 9.0 * rows as f64).into_iter().max(), Some(2));
}

#[test]
fn trials_go_on_for_ever_and_are_rare() {
    let mut engine = LoneEngine::new(8);
    engine.call(1, 25.0);
    engine.send(2, 3000, 1);
    let sizes = engine.drain(|rows| 25.0 * rows as f64);
    assert_eq!(sizes.iter().max(), Some(&2));
    assert!(count(&sizes, |rows| rows > 1) <= 8 + sizes.len() / 256);

    // The same model, once its rows have come to cost nothing.
    engine.send(2, 3000, 1);
    let sizes = engine.drain(|_| 25.0);
    assert!(count(&sizes, |rows| rows < 8) <= 256 + 4, "{sizes:?}");
}

#[test]
fn slow_first_runs_of_one_row_do_not_lift_the_slice_for_long() {
    // After one, nothing of it is believed. After more, the first trial of one row corrects it.
    for (cold_runs, most_long_batches) in [(1, 10), (2, 26)] {
        let mut engine = LoneEngine::new(32);
        engine.call(cold_runs, 900.0);
        engine.send(2, 600, 1);
        let sizes = engine.drain(|rows| 25.0 * rows as f64);
        assert!(count(&sizes, |rows| rows > 1) <= most_long_batches, "{sizes:?}");
        assert!(cold_runs > 1 || sizes.iter().all(|&rows| rows <= 2), "{sizes:?}");
    }
}

#[test]
fn a_large_request_is_cut_where_a_bucket_ends() {
    let model = Model { has_buckets: true, cold: GPU_START, ..Model::new(1.0, 0.4, 64) };
    let clients: Vec<_> =
        crowd(2, Flood(2)).into_iter().map(|it| Client { rows: 640, ..it }).collect();
    let world = World::run(&[model], &clients, true, 12);
    assert!(world.settled_share(0, 16..=16) > 0.95, "{:?}", world.sizes[0]);
}

#[test]
fn one_run_that_is_held_up_changes_nothing() {
    for clients in [1, 2] {
        let mut engine = LoneEngine::new(8);
        engine.call(1, 20.0);
        engine.send(clients, 90, 1);
        let mut times = [20.0, 20.0, 20.0, 5000.0].into_iter();
        let sizes = engine.drain(|_| times.next().unwrap_or(20.0));
        assert_eq!(sizes[1..11], [8; 10]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn on_a_gpu_it_finds_the_best_bucket_in_spite_of_slow_first_runs(
        fixed in prop_oneof![1.0..4.0, 12.0..30.0],
        rows_to_double in 40.0..400.0,
        noise in 0.0..0.1,
        clients in 1..4_u64,
    ) {
        let model = Model::new(fixed, fixed / rows_to_double, 32);
        let model = Model { has_buckets: true, cold: GPU_START, noise, engines: 2, ..model };
        let world = World::run(&[model], &crowd(clients, Flood(96)), true, 2 * fixed as u64 + 1);
        let share = world.settled_share(0, 32..);
        prop_assert!(share > 0.95, "{share} {:?}", world.sizes[0]);
    }

    #[test]
    fn noise_and_buckets_do_not_lift_the_slice_of_a_model_whose_time_grows_with_its_rows(
        fixed in 0.0..2.0,
        each in 0.5..8.0,
        noise in 0.0..0.2,
        has_buckets: bool,
    ) {
        let model = Model { has_buckets, cold: GPU_START, noise, ..Model::new(fixed, each, 32) };
        let world = World::run(&[model], &crowd(2, Flood(64)), false, 25);
        let fitting = ((10.0 - fixed) / each) as usize;
        let share = world.settled_share(0, ..=fitting.max(1));
        prop_assert!(share > 0.98, "{share} {:?}", world.sizes[0]);
    }
}
