//! Clients that compete for a device.

use proptest::prelude::*;

use super::lone_engine::LoneEngine;
use super::world::Habit::{Cameras, Flood, Polite};
use super::world::{Client, Model, World};
use super::*;

/// 256 requests in flight over 16 connections of one process.
pub fn flood(user: u64, process: u64, model: usize) -> Vec<Client> {
    (0..16)
        .map(|at| {
            Client::new([user, 1, process, 1000 * user + 100 * process + at], model, Flood(16))
        })
        .collect()
}

pub fn weighted(clients: Vec<Client>, user_weight: f64, weight: f64) -> Vec<Client> {
    clients
        .into_iter()
        .map(|client| Client { owner: Owner { user_weight, weight, ..client.owner }, ..client })
        .collect()
}

#[track_caller]
pub fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.05, "expected {expected} within 5%, got {value}");
}

#[test]
fn beside_a_flood_a_polite_client_waits_only_for_what_is_on_the_device() {
    for (is_pipelined, engines) in [(false, 1), (true, 2)] {
        let models = [Model::new(2.0, 1.0, 32), Model::new(0.3, 0.2, 32)]
            .map(|model| Model { engines, ..model });
        // On the flood's model, on that model with another shape, and on another model.
        for (model, class) in [(0, 0), (0, 1), (1, 0)] {
            let polite = Client {
                class,
                start: 7 * MS,
                ..Client::new([1, 1, 2, 1], model, Polite(13 * MS))
            };
            let world =
                World::run(&models, &[vec![polite], flood(1, 1, 0)].concat(), is_pipelined, 10);
            let record = &world.records[0];
            assert!(record.answered > 200);
            assert_eq!(record.most_passed_by, 0, "{model} {class} {is_pipelined}");
            // One row more, for the batch that finds out how many fit.
            assert!(record.longest_wait < SLICE + 2 * MS, "{:?}", record.longest_wait);
            assert!(world.utilisation() > 0.98);
        }
    }
}

#[test]
fn floods_weighted_3_to_1_get_that_with_models_of_any_cost() {
    let (light, middling) = (Model::new(0.3, 0.15, 32), Model::new(2.0, 1.0, 32));
    let (heavy, unbatched) = (Model::new(5.0, 25.0, 32), Model::new(0.0, 0.7, 1));
    let (flat, nearly_flat) = (Model::new(20.0, 0.0, 8), Model::new(12.0, 0.5, 32));
    for (first, second, seconds) in [
        (light, middling, 2),
        (middling, light, 2),
        // The end may fall just after a batch, so the time must hold many of them.
        (heavy, light, 5),
        (unbatched, heavy, 5),
        (unbatched, light, 2),
        (flat, middling, 4),
        (middling, nearly_flat, 4),
    ] {
        for (is_pipelined, engines) in [(false, 1), (true, 2)] {
            let models = [first, second].map(|model| Model { engines, ..model });
            let users = [weighted(flood(1, 1, 0), 3.0, 1.0), flood(2, 1, 1)];
            let processes = [weighted(flood(1, 1, 0), 1.0, 3.0), flood(1, 2, 1)];
            let on_one_model = [weighted(flood(1, 1, 0), 3.0, 1.0), flood(2, 1, 0)];
            for floods in [users, processes, on_one_model] {
                let world = World::run(&models, &floods.concat(), is_pipelined, seconds);
                assert_near(world.share(0..16) / world.share(16..32), 3.0);
            }
        }
    }
}

#[test]
fn more_connections_processes_or_containers_gain_nothing() {
    let paths = [[1, 1, 1, 1], [2, 1, 1, 2], [2, 2, 1, 3], [2, 2, 2, 4], [2, 2, 2, 5]];
    let clients = paths.map(|path| Client::new(path, 0, Flood(64)));
    let world = World::run(&[Model::new(1.0, 1.0, 32)], &clients, false, 10);
    for (at, expected) in [0.5, 0.25, 0.125, 0.0625, 0.0625].into_iter().enumerate() {
        assert_near(world.share(at..at + 1), expected);
    }
}

#[test]
fn a_lone_client_has_whole_batches_and_competitors_have_a_slice() {
    let models = [Model { engines: 2, ..Model::new(1.0, 1.0, 32) }];
    let large = Client { rows: 100, ..Client::new([1, 1, 1, 1], 0, Flood(4)) };
    assert!(World::run(&models, &[large], true, 3).most_at_once > 33.0);
    let other = Client::new([2, 1, 1, 2], 0, Polite(500 * MS));
    let most = World::run(&models, &[large, other], true, 3).most_at_once;
    assert!(most <= 11.0, "{most}");
}

#[test]
fn idle_time_earns_nothing_and_time_alone_is_not_owed() {
    let late = Client { start: 5000 * MS, ..Client::new([2, 1, 1, 2], 0, Flood(64)) };
    let clients = [Client::new([1, 1, 1, 1], 0, Flood(64)), late];
    assert_near(World::run(&[Model::new(0.0, 1.0, 8)], &clients, false, 10).share(1..2), 0.25);
}

#[test]
fn riding_along_with_a_polite_client_gains_a_flood_nothing() {
    let models = [Model::new(0.0, 0.5, 128); 2];
    let polite = vec![Client::new([3, 1, 1, 1], 0, Polite(MS))];
    let world = World::run(
        &models,
        &[flood(1, 1, 0), weighted(flood(2, 1, 1), 3.0, 1.0), polite].concat(),
        false,
        5,
    );
    assert_near(world.share(16..32) / world.share(0..16), 3.0);
}

#[test]
fn riding_along_starves_no_other_request_of_the_rider_or_its_relatives() {
    let models = [Model::new(0.2, 0.01, 64); 3];
    // The same connection, and another of its process, container and user.
    for relative in [[1, 1, 1, 1], [1, 1, 1, 2], [1, 1, 2, 2], [1, 2, 1, 2]] {
        for (model, class) in [(0, 1), (1, 0)] {
            let polite =
                Client { class, start: 500 * MS, ..Client::new(relative, model, Polite(MS)) };
            let mut clients = vec![polite, Client::new([1, 1, 1, 1], 0, Flood(32))];
            for user in 2..10 {
                let model = if user < 8 { 0 } else { 2 };
                clients.push(Client::new([user, 1, 1, 10 + user], model, Flood(2)));
            }
            let record = &World::run(&models, &clients, false, 3).records[0];
            let (answered, wait) = (record.answered, record.longest_wait);
            assert!(
                answered > 10 && wait < 15 * SLICE,
                "{relative:?} {model}: {answered}, {wait:?}"
            );
        }
    }
}

#[test]
fn a_higher_priority_goes_first_and_the_lowest_still_gets_its_turn() {
    for low_model in [0, 1] {
        let high = Client { priority: 5, ..Client::new([1, 1, 1, 1], 0, Flood(64)) };
        let middle = Client { priority: 1, ..Client::new([2, 1, 1, 2], low_model, Flood(8)) };
        let low = Client { priority: -7, ..Client::new([3, 1, 1, 3], low_model, Flood(1)) };
        let world = World::run(&[Model::new(0.0, 1.0, 8); 2], &[high, middle, low], false, 10);
        assert_near(world.share(0..1), 0.9);
        assert!(world.records[2].answered > 50 && world.records[2].longest_wait < 250 * MS);
    }
}

#[test]
fn a_user_whose_urgent_calls_use_up_its_share_still_has_its_other_requests_answered() {
    let urgent = Client { priority: 1, ..Client::new([1, 1, 1, 1], 0, Flood(1)) };
    let clients =
        [urgent, Client::new([1, 1, 1, 2], 0, Flood(1)), Client::new([2, 1, 1, 3], 0, Flood(1))];
    assert!(World::run(&[Model::new(6.0, 0.0, 1)], &clients, false, 10).records[1].answered > 20);
}

#[test]
fn a_light_client_beside_floods_is_below_its_share_and_floods_and_lone_clients_are_not() {
    let models = [Model::new(2.0, 1.0, 32), Model::new(0.1, 0.05, 32)]
        .map(|model| Model { engines: 2, ..model });
    // Another user, and another container, process and connection of a flood's user.
    for path in [[9, 1, 1, 1], [1, 2, 1, 1], [1, 1, 2, 1], [1, 1, 1, 1]] {
        for model in [0, 1] {
            let light = Client::new(path, model, Polite(if model == 0 { 50 * MS } else { 5 * MS }));
            let floods = [(1, 3.0, Flood(64)), (2, 1.0, Flood(64)), (3, 1.0, Flood(1))].map(
                |(user, weight, habit)| {
                    let flood =
                        Client { rows: 8, ..Client::new([user, 1, 1, 10 + user], 0, habit) };
                    weighted(vec![flood], weight, 1.0)[0]
                },
            );
            let records = World::run(&models, &[&[light], &floods[..]].concat(), true, 90).records;
            for (at, record) in records.iter().enumerate() {
                assert!(record.was_below_share.len() > 100);
                assert!(record.was_below_share.iter().all(|&is| is == (at == 0)), "{path:?} {at}");
            }
        }
    }
    let lone = World::run(&models, &[Client::new([1; 4], 1, Polite(5 * MS))], true, 2);
    assert!(!lone.records[0].was_below_share.contains(&true));
}

#[test]
fn cameras_beside_a_flood_lose_no_frame_and_too_many_lose_equally() {
    let period = Duration::from_secs(1) / 30;
    let camera = |at: u64| Client {
        start: at as u32 * period / 16,
        ..Client::new([1, 2, at + 1, at + 1], 0, Cameras(period, 1))
    };
    let clients = [(0..16).map(camera).collect(), flood(1, 1, 0)].concat();
    let world = World::run(&[Model::new(1.0, 0.6, 32)], &clients, false, 10);
    assert!(
        world.records[..16].iter().all(|record| record.replaced == 0 && record.answered >= 298)
    );

    // A frame keeps the place of the one that it replaces, or the last streams would get nothing.
    let all = Client::new([1, 1, 1, 1], 0, Cameras(period, 16));
    let record = &World::run(&[Model::new(10.0, 0.0, 1)], &[all], false, 10).records[0];
    assert!(record.longest_wait <= period && record.replaced > 3000);
    assert!(
        record.answered_by_stream.iter().all(|count| (55..70).contains(count)),
        "{:?}",
        record.answered_by_stream
    );
}

#[test]
fn a_suspect_runs_with_nobody_beside_it() {
    let models = [Model { engines: 2, ..Model::new(0.2, 0.1, 8) }; 2];
    let mut clients = [0, 0, 1]
        .into_iter()
        .zip(1..)
        .map(|(model, id)| Client::new([id, 1, 1, id], model, Flood(3)))
        .collect::<Vec<_>>();
    clients[0].owner.is_suspect = true;
    let world = World::run(&models, &clients, false, 1);
    assert!(
        !world.did_suspect_have_company && world.records.iter().all(|record| record.answered > 100)
    );
}

#[test]
fn clients_that_have_left_are_forgotten() {
    let (mut scheduler, start) = (Scheduler::new(SLICE, 1, false), Instant::now());
    let queue = scheduler.add_queue(Policy::new(1), true);
    for id in 1..5000 {
        let arrived = start + id * 1000 * MS;
        let urgency = Urgency {
            owner: owner([1, 1, id.into(), id.into()]),
            priority: 0,
            arrived,
            deadline: None,
            stream: None,
        };
        scheduler.push(queue, id, rows(1, 0), &urgency, arrived).unwrap();
        let Step::Run(run, _) = scheduler.next(queue, arrived, &mut Vec::new()) else { panic!() };
        scheduler.finish(run, arrived);
    }
    assert!(scheduler.remembered() < 400);
}

fn any_model() -> impl Strategy<Value = Model> {
    (0.1..8.0, 0.05..3.0, 1..9_usize, 0..6_u32, 1..3_usize).prop_map(
        |(fixed, each, max_batch, wait, engines)| Model {
            max_wait: (wait < 3).then_some(wait * MS),
            latency_target: (wait % 3 == 2).then_some(6 * MS),
            engines,
            speedup: (wait > 3).then_some(1.0 + each),
            ..Model::new(fixed * fixed, each, max_batch)
        },
    )
}

fn any_client() -> impl Strategy<Value = Client> {
    let habit =
        prop_oneof![(1..6_usize).prop_map(Flood), (0..40_u32).prop_map(|pause| Polite(pause * MS))];
    (1..3_u64, 1..3_u64, 0..3_usize, -1..2, 1..4_usize, 0..2_usize, habit).prop_map(
        |(user, process, model, priority, rows, class, habit)| Client {
            priority,
            rows,
            class,
            ..Client::new([user, 1, process, 0], model, habit)
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    /// The world fails if work waits and no engine is due to wake.
    #[test]
    fn whatever_the_mix_no_wake_up_is_lost_and_nobody_starves(
        models in prop::array::uniform3(any_model()),
        mut clients in prop::collection::vec(any_client(), 1..6),
        cores in 1..4_usize,
        is_pipelined: bool,
    ) {
        clients.iter_mut().zip(1..).for_each(|(client, id)| client.owner.path[3] = id);
        // Unlike the daemon, the world adds no engine to a model that has use for one.
        let elastic = |it: Model| Model { engines: 16, ..it };
        let models = models.map(|it| match (is_pipelined, it.speedup) {
            (false, Some(_)) => elastic(it),
            _ => Model { speedup: None, ..it },
        });
        let cores = if is_pipelined { 1 } else { cores };
        let world = World::with_cores(cores, &models, &clients, is_pipelined, 20);
        prop_assert!(world.records.iter().all(|record| record.answered >= 2));
    }
}

#[test]
fn an_engine_is_reserved_only_for_a_client_that_is_alone_and_has_nothing_queued() {
    let mut engine = LoneEngine::new(8);
    let reserve = |it: &mut LoneEngine| it.scheduler.reserve(it.queue, it.now);
    engine.send(1, 1, 1);
    assert_eq!(reserve(&mut engine), None);
    engine.drain(|_| 1.0);
    let run = reserve(&mut engine).unwrap();
    assert_eq!((engine.scheduler.running().count(), reserve(&mut engine)), (1, None));
    engine.now += 5 * MS;
    engine.scheduler.release(run, 2 * MS, engine.now);
    assert!((engine.scheduler.busy_time(engine.now) - 0.003).abs() < 1e-9);

    engine.send(2, 2, 1);
    engine.drain(|_| 1.0);
    assert_eq!(reserve(&mut engine), None);
    engine.now += 3000 * MS;
    engine.call(1, 1.0);
    engine.scheduler.close(engine.queue);
    assert_eq!(reserve(&mut engine), None);
}

#[test]
fn a_closed_queue_runs_what_its_reserved_engine_had_accepted() {
    let mut engine = LoneEngine::new(8);
    engine.scheduler.close(engine.queue);
    assert!(engine.offer(1, rows(1, 0), None).is_err());
    let (owner, arrived) = (owner([1; 4]), engine.now);
    let urgency = Urgency { owner, priority: 0, arrived, deadline: None, stream: None };
    engine.scheduler.push_accepted(engine.queue, 0, rows(1, 0), &urgency, arrived);
    assert_eq!(engine.drain(|_| 1.0), [1]);
}
