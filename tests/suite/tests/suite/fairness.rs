//! Whose request runs next, and which never run. The scheduler's own tests have the shares.

use std::time::Duration;

use pillion::ErrorKind::{Cancelled, DeadlineExceeded};
use pillion::{Input, LoadOptions, Model, Pending};
use pillion_protocol::{body, wire};
use pillion_suite::{Daemon, HeldRun, Spy, assert_fails};

use crate::{floats, submit_row};
use pillion_suite::raw::{Infer, Raw, frame};

/// `double`, one request at a time, with its engine held in a run for the first client.
fn held(config: &str) -> (Daemon, Spy, Model, HeldRun) {
    let (daemon, mut spy) = Spy::start_configured(config);
    let (_, model) = daemon.load("double", LoadOptions::new().max_batch(1).instances(1));
    spy.hold_runs();
    std::mem::forget(submit_row(&model, &[0.]));
    let run = spy.next_run();
    (daemon, spy, model, run)
}

fn submit_at(model: &Model, priority: i32) -> Pending {
    model.request().input("x", Input::slice(&[1, 1], &[1_f32])).priority(priority).submit().unwrap()
}

#[track_caller]
fn assert_runs_next(spy: &Spy, pending: &Pending) {
    spy.next_run().finish();
    assert!(pending.wait_for(pillion_suite::PATIENCE).unwrap());
}

#[test]
fn a_polite_client_goes_before_all_of_a_floods_queue() {
    let (daemon, spy, flood, run) = held("");
    let _queued: Vec<_> = (0..100).map(|_| submit_row(&flood, &[1.])).collect();
    daemon.await_queued("double", 100);
    let polite = submit_row(&daemon.open("double").1, &[2.]);
    daemon.await_queued("double", 101);
    run.finish();
    assert_runs_next(&spy, &polite);
}

#[test]
fn a_priority_counts_up_to_the_clients_cap() {
    let (daemon, spy, _model, run) = held("clients.'greedy-*'.max_priority = 1");
    let open = |name| daemon.named_client(name).model("double").unwrap();
    let mut waiting = Vec::new();
    for (name, priority) in [("plain", 0), ("greedy-1", 100), ("urgent", 2)] {
        waiting.push(submit_at(&open(name), priority));
        daemon.await_queued("double", waiting.len());
    }
    run.finish();
    // A slow run would earn those who are passed over a turn, so only the first is sure.
    assert_runs_next(&spy, &waiting[2]);
}

#[test]
fn a_deadline_is_answered_while_the_engine_is_busy_and_what_is_withdrawn_never_runs() {
    let (daemon, spy, _model, first) = held("");
    let mut raw = Raw::greeted(&daemon);
    let call = |timeout_us| {
        Infer { shape: &[1, 1], data: Some(&[0; 4]), timeout_us, ..Infer::default() }.frame()
    };
    assert_fails(raw.call(&call(1000), &[]), DeadlineExceeded, &["queue"]);
    raw.send(&call(0), &[]);
    assert_fails(
        raw.call(
            &frame(0, |builder| body!(builder, Cancel, CancelArgs { request: 4, sequence: 0 })),
            &[],
        ),
        Cancelled,
        &[],
    );
    first.finish();
    assert_eq!(daemon.model_status("double")["batches"], 1);

    // The engine still has this one's memory, so the last reply comes only after the run.
    raw.send(&call(2_000_000), &[]);
    let run = spy.next_run();
    let mut next =
        || raw.receive(|reply| (reply.body_as_failure().unwrap().kind(), reply.more())).unwrap();
    assert_eq!(next(), (wire::ErrorKind::DeadlineExceeded, true));
    run.finish();
    assert_eq!(next(), (wire::ErrorKind::DeadlineExceeded, false));
}

#[test]
fn a_new_frame_replaces_only_the_queued_one_of_its_own_stream_and_connection() {
    let (daemon, mut spy, model, run) = held("");
    let (_neighbour, neighbours_model) = daemon.open("double");
    let frame = |model: &Model, key, value: f32| {
        model
            .request()
            .input("x", Input::slice(&[1, 1], &[value]))
            .latest_only(key)
            .submit()
            .unwrap()
    };
    let stale = frame(&model, "left", 1.);
    let kept = [
        frame(&model, "right", 2.),
        frame(&neighbours_model, "left", 3.),
        submit_row(&model, &[4.]),
        frame(&model, "left", 5.),
    ];
    assert_fails(stale.wait(), Cancelled, &["newer"]);
    spy.stop_holding();
    run.finish();
    assert_eq!(kept.map(|pending| floats(&pending.wait().unwrap(), "y")[0]), [4., 6., 8., 10.]);
}

#[test]
fn a_long_run_on_one_model_does_not_hold_up_small_work_on_another() {
    let (daemon, _spy, _model, _run) = held("");
    let noop = daemon.client().load("builtin:noop", &LoadOptions::new()).unwrap();
    let request = noop.request().input("input", Input::slice(&[1], &[0_u8]));
    request.timeout(Duration::from_secs(60)).infer().unwrap();
}

#[test]
fn status_says_why_a_model_is_not_batching() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let why = || daemon.model_status("double")["not_batching"].to_string();
    (0..8).for_each(|_| drop(submit_row(&model, &[1.]).wait()));
    assert!(why().contains("no other request was waiting"), "{}", why());

    spy.hold_runs();
    let all_shapes: Vec<_> = (1..20).map(|len| submit_row(&model, &vec![1.; len])).collect();
    let run = spy.next_run();
    daemon.await_queued("double", 18);
    spy.stop_holding();
    drop(run);
    all_shapes.into_iter().for_each(|pending| drop(pending.wait()));
    assert!(why().contains("had other shapes"), "{}", why());
}
