//! A model's threads and engines, tuned on several cores.

use super::lone_engine::LoneEngine;
use super::sharing::{assert_near, flood, weighted};
use super::world::Habit::{Cameras, Polite};
use super::world::{Client, Model, World};
use super::*;
use crate::queue::Queue;
use crate::threads::{Outcome, Width};

const CORES: usize = 4;

fn tuned(model: Model, speedup: f64) -> Model {
    Model { speedup: Some(speedup), engines: CORES + 1, noise: 0.1, ..model }
}

#[test]
fn each_load_settles_on_the_threads_that_get_it_most() {
    let (small, large) = (Model::new(0.2, 0.0, 1), Model::new(30.0, 0.0, 1));
    let wide_batches = Model::new(8.0, 0.05, 32);
    for (model, speedup, callers, threads) in [
        (small, 1.0, 1, 1),
        (small, 2.0, 1, CORES),
        (large, 2.5, 1, CORES),
        (large, 2.5, 8, 1),
        (large, 3.5, 2, CORES),
        (wide_batches, 3.0, 8, CORES),
    ] {
        let caller = |id| Client::new([1, 1, id, id], 0, Polite(MS / 20));
        let clients: Vec<_> = (1..=callers).map(caller).collect();
        let all =
            &World::with_cores(CORES, &[tuned(model, speedup)], &clients, false, 20).threads[0];
        let share = all.iter().filter(|&&it| it == threads).count() as f64 / all.len() as f64;
        assert!(share > 0.9, "{model:?} at {speedup}x for {callers}: {share}");
    }
}

#[test]
fn a_long_run_leaves_one_of_two_cores_to_many_short_calls_but_not_to_a_few() {
    let models = [tuned(Model::new(400.0, 0.0, 1), 1.6), tuned(Model::new(0.2, 0.0, 1), 1.0)];
    for (cores, period, threads) in [(2, 3, 1), (2, 50, 2), (CORES, 3, CORES)] {
        let speaker = Client::new([1, 1, 1, 1], 0, Polite(MS / 20));
        let stream = Client::new([1, 1, 2, 2], 1, Cameras(period * MS, 1));
        let all = &World::with_cores(cores, &models, &[speaker, stream], false, 20).threads[0];
        assert_eq!(all[all.len() - 10..], [threads; 10], "{cores} cores, every {period} ms");
    }
}

#[test]
fn paced_streams_do_without_the_threads_that_would_spin_between_their_calls() {
    let model = tuned(Model::new(0.3, 0.0, 1), 1.5);
    for (streams, threads) in [(1, CORES), (16, 1)] {
        let stream = |at: u64| Client {
            start: at as u32 * 2 * MS,
            ..Client::new([1, 1, at, at], 0, Cameras(2 * streams as u32 * MS, 1))
        };
        let clients: Vec<_> = (1..=streams).map(stream).collect();
        let all = &World::with_cores(CORES, &[model], &clients, false, 60).threads[0];
        let share = all.iter().filter(|&&it| it == threads).count() as f64 / all.len() as f64;
        assert!(share > 0.85, "{streams} streams: {share}");
    }
}

#[test]
fn light_requests_leave_half_of_the_cores_to_their_clients_where_that_answers_more() {
    for (millis_each, gain_of_half, side_by_side) in
        [(0.03, 1.3, CORES / 2), (0.03, 1.0, CORES), (0.03, 0.7, CORES), (0.5, 1.3, CORES)]
    {
        let policy = Policy { threads: 1, is_elastic: true, ..Policy::new(32) };
        let (mut queue, mut ended) = (Queue::<()>::new(policy), Instant::now());
        let (seconds, mut right) = (16.0 * millis_each / 1e3, 0);
        for batch in 0..40_000 {
            let engines = queue.concurrency(CORES);
            right += usize::from(engines == side_by_side);
            let gain = if engines < CORES { gain_of_half } else { 1.0 };
            let pause = if batch % 1000 == 0 { 1.0 } else { 0.0 };
            ended += Duration::from_secs_f64(seconds / gain + pause);
            queue.tuner.learn(&Outcome {
                width: Width::All,
                bytes: 1,
                seconds,
                charged: seconds,
                served: 16,
                requests: 64,
                passed_by: 0,
                has_neighbours: true,
                ended,
            });
        }
        assert!(right > 36_000, "{millis_each} ms each, at {gain_of_half}x: {right}");
    }
}

#[test]
fn weights_hold_whatever_threads_the_models_take() {
    for speedups in [[1.5, 1.5], [4.0, 4.0]] {
        let models = [Model::new(0.3, 0.5, 32), Model::new(0.0, 3.0, 1)];
        let models = [0, 1].map(|at| tuned(models[at], speedups[at]));
        let floods = [weighted(flood(1, 1, 0), 3.0, 1.0), flood(2, 1, 1)];
        let world = World::with_cores(CORES, &models, &floods.concat(), false, 6);
        assert_near(world.share(0..16) / world.share(16..32), 3.0);
    }
}

#[test]
fn the_weights_are_opened_twice_only_while_both_ways_are_used() {
    let policy = Policy { threads: CORES, tunes_threads: true, ..Policy::new(1) };
    let mut engine = LoneEngine::with(policy);
    engine.call(200, 20.0);
    assert_eq!(engine.scheduler.take_threads_to_open(engine.queue), None);
    engine.call(300, 0.5);
    let queue = engine.queue;
    assert_eq!([(); 2].map(|()| engine.scheduler.take_threads_to_open(queue)), [Some(1), None]);
    assert_eq!(engine.scheduler.threads(queue).0, CORES);
    engine.scheduler.note_opened(queue, 1, engine.now);
    engine.call(300, 0.5);
    assert_eq!(engine.scheduler.threads(queue).0, 1);
    assert_eq!(engine.scheduler.take_threads_to_close(queue, engine.now), None);
    assert_eq!(
        engine.scheduler.take_threads_to_close(queue, engine.now + 60_000 * MS),
        Some(CORES)
    );
    assert!(!engine.scheduler.has_threads_to_spare(queue));
}

#[test]
fn weights_hold_where_batches_side_by_side_cost_half_their_estimate() {
    let models = [tuned(Model::new(2.0, 1.5, 32), 1.2), tuned(Model::new(0.2, 1.2, 32), 1.2)];
    for gold in [0, 1] {
        let floods = [weighted(flood(1, 1, gold), 3.0, 1.0), flood(2, 1, 1 - gold)];
        let world = World::with_cores(2, &models, &floods.concat(), false, 10);
        let ratio = world.share(0..16) / world.share(16..32);
        assert!((ratio / 3.0 - 1.0).abs() < 0.035, "{ratio}");
    }
}
