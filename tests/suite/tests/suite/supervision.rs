//! The serving process crashes or hangs. tests/reconnect has the clients' side of that.

use std::process::Stdio;

use pillion::ErrorKind::{ModelError, NotFound, PermissionDenied, Unavailable};
use pillion::LoadOptions;
use pillion_suite::{Daemon, Spy, assert_fails, eventually, fixture};
use rustix::process::Signal;

use crate::{answer, submit_row};

/// Ends the serving process in the middle of the run that `start` causes.
fn crash_during<T>(daemon: &Daemon, spy: &mut Spy, signal: Signal, start: impl FnOnce() -> T) -> T {
    daemon.open("double");
    spy.hold_runs();
    let (started, _run) = (start(), spy.next_run());
    spy.stop_holding();
    daemon.crash(signal);
    started
}

#[test]
fn waiting_requests_fail_and_the_models_come_back_as_they_were() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("double", LoadOptions::new().max_batch(1));
    for arguments in
        [["load", "builtin:noop"], ["load", "builtin:identity"], ["unload", "identity"]]
    {
        assert!(daemon.command(&arguments).output().unwrap().status.success());
    }
    let waiting = crash_during(&daemon, &mut spy, Signal::ABORT, || {
        [1., 2.].map(|x| submit_row(&model, &[x]))
    });
    waiting.into_iter().for_each(|pending| assert_fails(pending.wait(), Unavailable, &[]));
    assert_eq!(answer(&model), Ok(2.));
    assert_eq!(client.model("double").unwrap().info().max_batch, Some(1));
    client.model("noop").unwrap();
    assert_fails(client.model("identity"), NotFound, &[]);
    let status = daemon.status();
    assert_eq!((&status["restarts"], &status["pid"]), (&1.into(), &daemon.supervisor_pid().into()));
    assert!(status["last_crash"].as_str().unwrap().contains("SIGABRT"));
}

#[test]
fn it_is_not_ready_until_its_models_are_back_and_says_why() {
    let (daemon, mut spy) = Spy::start_daemon();
    daemon.load("double", LoadOptions::new());
    let ready = || daemon.command(&["status", "--ready"]).output().unwrap();
    assert!(ready().status.success());
    spy.hold_runs();
    daemon.crash(Signal::KILL);
    let warm_up = spy.next_run();
    assert_eq!(warm_up.pid, daemon.pid(), "the model's sandbox load is not repeated");
    let reason = String::from_utf8(ready().stderr).unwrap();
    assert!(reason.contains("loading [\"double\"]") && reason.contains("killed"), "{reason}");
    spy.stop_holding();
    drop(warm_up);
    eventually("it is ready", || ready().status.success());
}

#[test]
fn a_hung_engine_costs_a_restart_and_its_clients_hear_why() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new().set("run_timeout", "'2s'"));
    spy.hold_runs();
    let (pending, _run) = (submit_row(&model, &[1.]), spy.next_run());
    spy.stop_holding();
    assert_fails(pending.wait(), Unavailable, &["\"double\"", "run_timeout"]);
    eventually("it serves again", || answer(&model) == Ok(2.));
}

#[test]
fn a_client_that_is_at_crash_after_crash_is_quarantined_until_sighup() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let mut crash = |signal| {
        assert_eq!(answer(&model), Ok(2.));
        assert_fails(
            crash_during(&daemon, &mut spy, signal, || submit_row(&model, &[1.])).wait(),
            Unavailable,
            &[],
        );
    };
    // Nobody is blamed for what an operator does.
    [Signal::KILL; 3].into_iter().chain([Signal::ABORT; 3]).for_each(&mut crash);
    assert_fails(answer(&model), PermissionDenied, &["quarantined", "SIGABRT"]);
    assert_eq!(daemon.status()["quarantined"][0]["pid"], std::process::id());
    let shown = String::from_utf8(daemon.command(&["status"]).output().unwrap().stdout).unwrap();
    assert!(shown.contains(&format!("process {} of user", std::process::id())), "{shown}");
    let neighbour =
        daemon.command(&["bench", "double", "--shape", "1,1", "--duration", "50ms"]).output();
    assert!(neighbour.unwrap().status.success());

    daemon.reconfigure("");
    eventually("it is let in again", || answer(&model) == Ok(2.));
}

#[test]
fn a_model_that_crashes_for_one_client_after_another_is_quarantined() {
    let (daemon, mut spy) = Spy::start_daemon();
    daemon.load("double", LoadOptions::new());
    for _ in 0..3 {
        let mut call = daemon.command(&["bench", "double", "--shape", "1,1"]);
        let start = || call.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut caller = crash_during(&daemon, &mut spy, Signal::ABORT, start);
        caller.kill().and_then(|()| caller.wait()).unwrap();
    }
    let client = daemon.client();
    assert_fails(client.model("double"), ModelError, &["quarantined"]);
    assert_fails(
        client.load(fixture("double"), &LoadOptions::new().name("alias")),
        ModelError,
        &["quarantined"],
    );
    assert_eq!(daemon.model_status("double")["state"], "quarantined");
    assert_eq!(daemon.status()["ready"], true);
    assert_eq!(answer(&client.load(fixture("echo"), &LoadOptions::new()).unwrap()), Ok(1.));

    daemon.reconfigure("slice = '1h'");
    eventually("it is loaded again", || {
        client.model("double").is_ok_and(|model| answer(&model) == Ok(2.))
    });
}
