//! Models and daemons come and go.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use pillion::ErrorKind::{NotFound, Unavailable};
use pillion::{BatchReason, Input, LoadOptions};
use pillion_protocol::body;
use pillion_suite::raw::{Raw, frame};
use pillion_suite::{Daemon, Spy, assert_fails, eventually, fixture, process};
use rustix::process::Signal;

use crate::{become_a_regular, floats, full_batches, submit_row};

#[test]
fn sigterm_answers_what_was_accepted_and_refuses_the_rest() {
    let (mut daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", full_batches(2));
    spy.hold_runs();
    let accepted = [1., 2., 3.].map(|value| submit_row(&model, &[value]));
    let run = spy.next_run();
    daemon.await_queued("double", 1);
    daemon.signal(Signal::TERM);
    eventually("the daemon is draining", || daemon.log().contains("stopping"));
    assert!(!daemon.socket().exists());
    assert_fails(submit_row(&model, &[4.]).wait(), Unavailable, &["stopping"]);

    spy.stop_holding();
    run.finish();
    assert!(daemon.await_exit().success());
    let answers = accepted.map(|pending| pending.wait().unwrap());
    assert_eq!(answers.each_ref().map(|answer| floats(answer, "y")[0]), [2., 4., 6.]);
    assert_eq!(answers[2].stats().batch_reason, BatchReason::Draining);
}

#[test]
fn a_second_signal_stops_a_daemon_whose_engine_hangs() {
    let (mut daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new());
    spy.hold_runs();
    let pending = submit_row(&model, &[1.]);
    let _run = spy.next_run();
    daemon.signal(Signal::TERM);
    eventually("the daemon is draining", || daemon.log().contains("stopping"));
    daemon.signal(Signal::INT);
    assert_eq!(daemon.await_exit().code(), Some(1));
    assert_fails(pending.wait(), Unavailable, &[]);
}

#[test]
fn unnamed_loads_share_by_content_and_replace_nothing() {
    let daemon = Daemon::start(&[]);
    let folder = tempfile::tempdir().unwrap();
    let load = |content: &str, file: &str, options: &LoadOptions| {
        let path = folder.path().join(file);
        fs::copy(fixture(content), &path).unwrap();
        daemon.client().load(path, options).unwrap().info().name.clone()
    };
    let plain = &LoadOptions::new();
    assert_eq!(load("double", "model.onnx", plain), "model");
    assert_eq!(load("double", "copy.onnx", plain), "model");
    assert_eq!(load("pair", "model.onnx", plain), "model-2");
    assert_eq!(load("double", "model.onnx", &LoadOptions::new().max_batch(2)), "model-3");
    assert_eq!(floats(&submit_row(&daemon.open("model").1, &[1.]).wait().unwrap(), "y"), [2.]);
}

#[test]
fn a_named_load_swaps_with_no_failed_request_and_a_broken_one_changes_nothing() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let (is_over, named) = (AtomicBool::new(false), &LoadOptions::new().name("double"));
    let (_caller, callers_model) = daemon.open("double");
    let answer = |model| floats(&submit_row(model, &[1.]).wait().unwrap(), "y")[0];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                assert!([1., 2.].contains(&answer(&callers_model)));
            }
        });
        let answers = ["echo", "double", "echo"]
            .map(|name| client.load(fixture(name), named).map(|_| answer(&model)));
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(answers, [Ok(1.), Ok(2.), Ok(1.)]);
    });
    assert!(client.load(fixture("external").with_extension("weights"), named).is_err());
    assert_eq!(answer(&model), 1.);
}

#[test]
fn unloading_answers_the_queue_first_and_the_connection_goes_on() {
    let daemon = Daemon::start(&["builtin:noop"]);
    let (client, model) = daemon.load("double", full_batches(2));
    become_a_regular(&model, 2);
    let queued = submit_row(&model, &[1.]);
    client.unload("double").unwrap();
    assert!(queued.is_done());
    assert_eq!(floats(&queued.wait().unwrap(), "y"), [2.]);
    assert_fails(submit_row(&model, &[1.]).wait(), NotFound, &["\"double\""]);
    assert_fails(client.unload("double"), NotFound, &["\"noop\""]);
    let response =
        client.model("noop").unwrap().request().input("input", Input::slice(&[1], &[0_u8])).infer();
    assert_eq!(response.unwrap().outputs().count(), 0);
}

#[test]
fn a_load_reports_progress_and_holds_up_only_those_who_need_it() {
    let (daemon, mut spy) = Spy::start_daemon();
    let client = daemon.client();
    let noop = client.load("builtin:noop", &LoadOptions::new()).unwrap();
    spy.hold_runs();
    std::thread::scope(|scope| {
        let loading = scope.spawn(|| {
            let mut stages = Vec::new();
            let options = LoadOptions::new().name("double");
            client
                .load_with_progress(fixture("double"), &options, |stage| {
                    stages.push(stage.to_owned())
                })
                .unwrap();
            stages
        });
        let probe = spy.next_run();
        let waiting = scope.spawn(|| daemon.open("double").1.info().max_batch);
        let is_shown =
            || daemon.model_status("double")["progress"].as_str().unwrap().contains("batch");
        eventually("status shows the stage", is_shown);
        assert_eq!(daemon.model_status("double")["state"], "loading");
        noop.request().input("input", Input::slice(&[1], &[0_u8])).infer().unwrap();
        spy.stop_holding();
        drop(probe);
        assert_eq!(waiting.join().unwrap(), Some(32));
        assert!(!loading.join().unwrap().is_empty());
    });
}

#[test]
fn an_idle_daemon_sleeps_between_heartbeats() {
    let daemon = Daemon::start(&["builtin:noop"]);
    let (_client, model) = daemon.open("noop");
    (0..20).for_each(|_| {
        drop(model.request().input("input", Input::slice(&[1], &[0_u8])).infer().unwrap())
    });
    eventually("a second passes in which no thread runs", || {
        let before = process::cpu_use(daemon.pid());
        std::thread::sleep(std::time::Duration::from_secs(1));
        process::cpu_use(daemon.pid()) == before
    });
}

#[test]
fn a_load_if_absent_yields_only_to_a_model_that_was_given_its_name() {
    let daemon = Daemon::start(&[]);
    let (client, mut raw) = (daemon.client(), Raw::greeted(&daemon));
    let path = fixture("double");
    for (options, expected) in [(LoadOptions::new(), 2.), (LoadOptions::new().name("echo"), 1.)] {
        let name = client.load(fixture("echo"), &options).unwrap().info().name.clone();
        let load = frame(5, |builder| {
            let [path, name] =
                [path.to_str().unwrap(), &name].map(|text| Some(builder.create_string(text)));
            body!(builder, Load, LoadArgs { path, name, if_absent: true, ..Default::default() })
        });
        raw.send(&load, &[]);
        while raw.receive(|reply| reply.more()).unwrap() {}
        assert_eq!(
            floats(&submit_row(&daemon.open(&name).1, &[1.]).wait().unwrap(), "y"),
            [expected]
        );
    }
}
