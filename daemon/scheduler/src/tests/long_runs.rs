//! Runs that no slice can cut, and those who meet them.

use super::lone_engine::LoneEngine;
use super::sharing::{assert_near, flood, weighted};
use super::world::Habit::{Cameras, Flood, Polite};
use super::world::{Client, Model, World};
use super::*;

#[test]
fn streams_of_short_calls_never_wait_for_a_long_run() {
    let models = [Model::new(700.0, 0.0, 1), Model::new(0.2, 0.0, 1)];
    // Each in a process of its own, and all in one.
    for (processes, is_pipelined) in [(16, false), (1, false), (16, true)] {
        let stream = |at: u64| Client {
            start: at as u32 / 4 * 8 * MS,
            ..Client::new([1, 1, 2 + at % processes, 2 + at], 1, Cameras(32 * MS, 1))
        };
        let speaker = Client::new([1, 1, 1, 1], 0, Flood(1));
        let clients: Vec<_> = (0..16).map(stream).chain([speaker]).collect();
        let records = World::run(&models, &clients, is_pipelined, 10).records;
        assert!(records[..16].iter().all(|it| it.replaced == 0 && it.longest_wait < 2 * MS));
        assert!(records[16].answered >= 12, "{}", records[16].answered);
    }
}

#[test]
fn a_short_call_of_a_light_client_does_not_wait_for_a_floods_slice() {
    let models = [Model::new(2.0, 1.0, 32), Model::new(0.1, 0.0, 1)];
    let light = Client { start: 200 * MS, ..Client::new([1, 1, 2, 1], 1, Polite(7 * MS)) };
    let world = World::run(&models, &[vec![light], flood(1, 1, 0)].concat(), false, 5);
    assert!(world.records[0].longest_wait < MS, "{:?}", world.records[0].longest_wait);
}

#[test]
fn a_long_run_is_charged_and_its_neighbours_pause_only_briefly_for_its_share() {
    let models = [Model::new(900.0, 0.0, 1), Model::new(1.0, 0.5, 32)];
    for (weight, is_pipelined) in [(3.0, false), (1.0 / 3.0, false), (3.0, true)] {
        let long = weighted(vec![Client::new([2, 1, 1, 1], 0, Flood(2))], weight, 1.0);
        let other = Client::new([1, 1, 1, 2], 1, Flood(20));
        let world = World::run(&models, &[long[0], other], is_pipelined, 120);
        assert_near(world.share(0..1) / world.share(1..2), weight);
        assert!(world.records[1].longest_wait < 12 * SLICE, "{:?}", world.records[1].longest_wait);
    }
}

#[test]
fn priorities_hold_beside_long_runs() {
    let models = [Model::new(900.0, 0.0, 1), Model::new(1.0, 0.5, 32)];
    let long = Client { priority: 1, ..Client::new([2, 1, 1, 1], 0, Flood(2)) };
    let other = Client::new([1, 1, 1, 2], 1, Flood(20));
    assert!(World::run(&models, &[long, other], false, 30).share(0..1) > 0.8);
    let records = World::run(&models, &[long, Client { priority: 2, ..other }], false, 30).records;
    assert!(records[1].longest_wait < 6 * SLICE && records[0].answered > 1);
}

#[test]
fn a_run_that_turns_out_long_holds_up_no_backlog_and_is_still_charged() {
    for is_pipelined in [false, true] {
        let (mut scheduler, start) = (Scheduler::new(SLICE, 1, is_pipelined), Instant::now());
        let policy = Policy::new(1);
        let [endless, other] = [(); 2].map(|()| scheduler.add_queue(policy, true));
        for (queue, user) in [(endless, 1), (other, 2)] {
            scheduler.learn(queue, 4, MS);
            let (owner, arrived) = (owner([user, 1, 1, user]), start);
            let urgency = Urgency { owner, priority: 0, arrived, deadline: None, stream: None };
            (0..50).for_each(|_| scheduler.push(queue, (), rows(1, 0), &urgency, start).unwrap());
        }
        let Step::Run(stuck, _) = scheduler.next(endless, start, &mut Vec::new()) else { panic!() };
        let Step::Wait(Some(mut now)) = scheduler.next(other, start, &mut Vec::new()) else {
            panic!()
        };
        assert_eq!(now, start + 2 * SLICE);
        assert_eq!(scheduler.startable(Some(endless), start).collect::<Vec<_>>(), [(other, now)]);
        for _ in 0..50 {
            let Step::Run(run, _) = scheduler.next(other, now, &mut Vec::new()) else { panic!() };
            now += MS;
            scheduler.finish(run, now);
        }
        // All of the first 20 ms, and half of the 50 that it shared.
        assert_near(scheduler.finish(stuck, now).as_secs_f64(), 0.045);
    }
}

#[test]
fn a_run_that_overruns_holds_up_no_other_caller_of_its_own_model() {
    let mut engine = LoneEngine::with(Policy { is_elastic: true, ..Policy::new(1) });
    engine.call(20, 1.0);
    engine.send(2, 2, 1);
    let (LoneEngine { scheduler, queue, now, .. }, parts) = (&mut engine, &mut Vec::new());
    assert!(matches!(scheduler.next(*queue, *now, parts), Step::Run(..)));
    assert_eq!(scheduler.needs_engine_at(*queue, 1), Some(*now + SLICE));
    assert_eq!(scheduler.needs_engine_at(*queue, 2), None);
    let Step::Wait(Some(later)) = scheduler.next(*queue, *now, &mut Vec::new()) else { panic!() };
    assert_eq!(later, *now + 4 * SLICE);
    assert!(matches!(scheduler.next(*queue, later, &mut Vec::new()), Step::Run(..)));
}

#[test]
fn a_large_request_is_cut_by_time_unless_max_batch_is_a_limit() {
    let pieces = |split, neighbours: u64, each: f64| {
        let mut engine = LoneEngine::with(Policy { split, ..Policy::new(32) });
        engine.send(1 + neighbours, 2, 1);
        engine.drain(|_| 0.005);
        let mut last = Vec::new();
        for _ in 0..2 {
            engine.send(1, 1, 200_000);
            last = engine.drain(|rows| 0.005 + each * rows as f64);
        }
        last
    };
    assert_eq!(pieces(Split::ByTime, 0, 1e-5), [200_000]);
    assert_eq!(pieces(Split::AtMaxBatch, 0, 1e-5), [32; 6250]);
    let in_buckets = pieces(Split::ByTimeInBuckets, 0, 1e-5);
    assert_eq!(in_buckets, [131_072, 65_536, 2048, 1024, 256, 64]);
    // 100 ms when alone, and the slice beside others.
    assert!((90_000..=100_000).contains(&pieces(Split::ByTime, 0, 1e-3)[0]));
    assert!((9_000..=10_000).contains(&pieces(Split::ByTime, 1, 1e-3)[0]));
}
