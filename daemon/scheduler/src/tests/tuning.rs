//! Batching with no settings, against every way to set it by hand.

use super::world::Habit::{Cameras, Flood, Polite};
use super::world::{Client, Habit, Model, World};
use super::*;

fn crowd(count: u64, habit: Habit) -> Vec<Client> {
    (1..=count).map(|id| Client::new([1, 1, id, id], 0, habit)).collect()
}

fn latencies(model: Model, clients: &[Client]) -> Vec<Duration> {
    let records = World::run(&[model], clients, false, 2).records;
    let mut all: Vec<_> = records.into_iter().flat_map(|record| record.latencies).collect();
    all.sort();
    all
}

fn by_hand(model: Model, max_batch: usize, max_wait: Duration) -> Model {
    Model { max_batch, max_wait: Some(max_wait), ..model }
}

#[test]
fn with_no_settings_throughput_is_within_a_tenth_of_the_best_set_by_hand() {
    for (fixed, each) in [(3.0, 0.05), (2.0, 0.5), (0.3, 1.0), (0.0, 1.0)] {
        for (count, pause) in [(2, MS / 10), (8, MS / 5), (8, 6 * MS), (20, MS / 20)] {
            let (model, clients) = (Model::new(fixed, each, 32), crowd(count, Polite(pause)));
            let settings = [1, count as usize, 32]
                .into_iter()
                .flat_map(|rows| [0, 1, 3].map(|wait| by_hand(model, rows, wait * MS / 2)));
            let best = settings.map(|model| latencies(model, &clients).len()).max().unwrap();
            let tuned = latencies(model, &clients).len();
            assert!(
                10 * tuned >= 9 * best,
                "{tuned} of {best}: {model:?}, {count} after {pause:?}"
            );
        }
    }
}

#[test]
fn nobody_waits_for_requests_that_are_not_coming() {
    let model = Model::new(3.0, 0.05, 32);
    let lone = World::run(&[model], &crowd(1, Polite(MS / 10)), false, 2);
    assert_eq!(lone.records[0].longest_wait, Duration::ZERO);

    let mut cameras = crowd(3, Cameras(30 * MS, 1));
    cameras.iter_mut().zip(0..).for_each(|(camera, at)| camera.start = at * 10 * MS);
    let world = World::run(&[model], &cameras, false, 2);
    assert!(world.records.iter().all(|record| record.longest_wait.is_zero()));
}

#[test]
fn a_model_that_gains_nothing_is_not_batched() {
    let world = World::run(&[Model::new(0.0, 1.0, 32)], &crowd(8, Flood(1)), false, 2);
    let answered: usize = world.records.iter().map(|record| record.answered).sum();
    assert!(10 * world.batches > 8 * answered, "{answered} in {}", world.batches);
}

#[test]
fn rows_are_padded_only_where_that_saves_time() {
    let mut clients = crowd(8, Polite(MS / 10));
    clients[0].length = 8;
    let gain = |model: Model| {
        let always = latencies(by_hand(model, 8, MS / 2), &clients).len();
        latencies(model, &clients).len() as f64 / always as f64
    };
    assert!(gain(Model::new(0.5, 0.1, 32)) > 2.0);
    assert!(gain(Model::new(3.0, 0.005, 32)) > 0.9);
}

#[test]
fn a_latency_target_bounds_batches_and_waits() {
    let model = Model::new(1.0, 0.1, 256);
    let large = Client { rows: 200, ..Client::new([1, 1, 1, 1], 0, Flood(1)) };
    let clients = [large, Client::new([2, 1, 1, 2], 0, Polite(MS))];
    let slowest = |model| {
        let records = World::run(&[model], &clients, false, 3).records;
        records[1].latencies.iter().copied().max().unwrap()
    };
    assert!(slowest(model) > 9 * MS);
    for max_wait in [None, Some(50 * MS)] {
        let slowest = slowest(Model { latency_target: Some(6 * MS), max_wait, ..model });
        // One row more in each, for the batch that finds out how many fit.
        assert!(slowest < 6 * MS + MS / 4, "{slowest:?}");
    }
}

#[test]
fn instances_get_equal_parts_of_a_burst() {
    let (mut scheduler, now) = (Scheduler::new(SLICE, 1, false), Instant::now());
    let policy = Policy { concurrency: 3, ..Policy::new(32) };
    let queue = scheduler.add_queue(policy, true);
    let owner = owner([1; 4]);
    let urgency = Urgency { owner, priority: 0, arrived: now, deadline: None, stream: None };
    (0..8).for_each(|request| scheduler.push(queue, request, rows(1, 0), &urgency, now).unwrap());
    let sizes = [(); 3].map(|()| {
        let mut parts = Vec::new();
        scheduler.next(queue, now, &mut parts);
        parts.len()
    });
    assert_eq!(sizes, [3, 3, 2]);
}
