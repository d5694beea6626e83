//! `SIGHUP`, the memory budget and the warm-up.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use pillion::ErrorKind::{ModelError, NotFound};
use pillion::{Input, LoadOptions, Model};
use pillion_suite::{Daemon, Spy, assert_fails, eventually, fixture, process};
use rustix::process::Signal;

use crate::{answer, floats, submit_row};

fn table(name: &str, file: &str) -> String {
    format!("[models.{name}]\npath = {:?}\n", fixture(file))
}

fn call_heavy(model: &Model) {
    assert_eq!(floats(&submit_row(model, &[3.; 1024]).wait().unwrap(), "y")[..1024], [3.; 1024]);
}

#[test]
fn sighup_swaps_adds_and_removes_models_with_no_failed_request() {
    let daemon = Daemon::configured(&(table("m", "double") + &table("leaving", "double")));
    let ((client, model), is_over) = (daemon.open("m"), AtomicBool::new(false));
    client.load(fixture("pair"), &LoadOptions::new()).unwrap();
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                assert!([1., 2.].contains(&answer(&model).unwrap()));
            }
        });
        daemon.reconfigure(&(table("m", "echo") + &table("coming", "double") + "max_batch = 3"));
        eventually("the new version answers", || caller.is_finished() || answer(&model) == Ok(1.));
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(client.model("coming").unwrap().info().max_batch, Some(3));
    assert_fails(client.model("leaving"), NotFound, &[]);
    client.model("pair").unwrap();
}

#[test]
fn a_bad_configuration_changes_nothing_even_after_a_crash() {
    let daemon = Daemon::configured(&format!("clients.c.weight = 3\n{}", table("m", "double")));
    daemon.open("m");
    let bad = [
        ("clients.c.wieght = 5".to_owned(), "did you mean `weight`"),
        ("clients.c.weight = 5\n[models.m]\npath = 'nowhere.onnx'".to_owned(), "nowhere.onnx"),
        ("[users.nobody-has-this-name]".to_owned(), "no user is called"),
    ];
    for (text, words) in bad {
        assert!(!daemon.reconfigure(&text) && daemon.log().contains(words), "{text}");
    }
    daemon.crash(Signal::KILL);
    let client = daemon.named_client("c");
    assert!(client.status_json().unwrap().contains("\"weight\":3"));
    assert_eq!(answer(&client.model("m").unwrap()), Ok(2.));
}

#[test]
fn a_new_version_that_does_not_load_leaves_the_old_one_even_after_a_crash() {
    let folder = tempfile::tempdir().unwrap();
    let (path, next) = (folder.path().join("m.onnx"), folder.path().join("next"));
    fs::copy(fixture("double"), &path).unwrap();
    let config = format!("threads = 1\nmodels.m.path = {path:?}");
    let daemon = Daemon::configured(&config);
    daemon.open("m");
    fs::write(&next, "no model").and_then(|()| fs::rename(&next, &path)).unwrap();
    assert!(daemon.reconfigure(&config.replace("threads = 1", "threads = 2")));
    eventually("status has the error", || daemon.model_status("m")["error"].is_string());
    assert!(daemon.log().contains("`threads` has changed"));
    assert_eq!(answer(&daemon.open("m").1), Ok(2.));
    daemon.crash(Signal::KILL);
    assert_eq!(answer(&daemon.open("m").1), Ok(2.));
}

#[test]
fn idle_models_sleep_least_recently_used_first_and_wake_for_a_request() {
    // Each takes 16 MiB.
    let daemon = Daemon::configured("model_memory = '40 MiB'");
    let client = daemon.client();
    let load = |name| client.load(fixture("heavy"), &LoadOptions::new().name(name)).unwrap();
    let states = || {
        ["a", "b", "c"].map(|name| daemon.model_status(name)["state"].as_str().unwrap().to_owned())
    };
    let (a, b) = (load("a"), load("b"));
    call_heavy(&a);
    let resident = process::resident_kib(daemon.pid());
    let c = load("c");
    assert_eq!(states(), ["ready", "asleep", "ready"]);
    eventually("its memory is given back", || {
        process::resident_kib(daemon.pid()) < resident + (8 << 10)
    });
    call_heavy(&b);
    assert_eq!(states(), ["asleep", "ready", "ready"]);

    std::thread::scope(|scope| {
        for model in [&a, &b, &c] {
            scope.spawn(|| (0..10).for_each(|_| call_heavy(model)));
        }
    });
    eventually("they fit again", || states().contains(&"asleep".to_owned()));
}

#[test]
fn a_model_that_cannot_wake_fails_its_requests_and_can_still_be_replaced() {
    let daemon = Daemon::configured("model_memory = 0");
    let (client, folder) = (daemon.client(), tempfile::tempdir().unwrap());
    let path = folder.path().join("m.onnx");
    fs::copy(fixture("double"), &path).unwrap();
    let pinned = client.load(&path, &LoadOptions::new()).unwrap();
    let (by_name, _other) = (client.model("m").unwrap(), daemon.load("echo", LoadOptions::new()));
    fs::write(&path, "no model").unwrap();
    assert_fails(answer(&by_name), ModelError, &[]);
    fs::write(&path, fs::read(fixture("echo")).unwrap()).unwrap();
    for model in [&pinned, &by_name] {
        assert_fails(answer(model), NotFound, &["m.onnx", "changed on disk"]);
    }
    assert_eq!(answer(&client.load(fixture("double"), &LoadOptions::new()).unwrap()), Ok(2.));
    client.load(&path, &LoadOptions::new().name("m")).unwrap();
    assert_fails(answer(&pinned), NotFound, &["replaced"]);
    assert_eq!(answer(&by_name), Ok(1.));
}

#[test]
fn a_file_that_changes_during_its_load_is_not_served() {
    for changed in ["external.onnx", "external.weights"] {
        let (daemon, mut spy) = Spy::start_daemon();
        for name in ["external.onnx", "external.weights"] {
            fs::copy(fixture("external").with_file_name(name), daemon.folder().join(name)).unwrap();
        }
        let [model, changed] = ["external.onnx", changed].map(|name| daemon.folder().join(name));
        spy.hold_runs();
        std::thread::scope(|scope| {
            let loading = scope.spawn(|| daemon.client().load(&model, &LoadOptions::new()));
            let probe = spy.next_run();
            fs::write(changed, [0; 24]).unwrap();
            spy.stop_holding();
            drop(probe);
            assert_fails(loading.join().unwrap(), ModelError, &["during the load"]);
        });
    }
}

#[test]
fn each_engine_has_run_before_the_model_is_ready() {
    for (warm_up, expected) in [("true", 4), ("false", 0)] {
        let (daemon, mut spy) = Spy::start_daemon();
        spy.hold_runs();
        let options = LoadOptions::new().instances(2).set("warm_up", warm_up);
        let mut own_runs = 0;
        std::thread::scope(|scope| {
            let loading = scope.spawn(|| daemon.load("double", options));
            while let Some(run) = spy.next_run_until(|| loading.is_finished()) {
                own_runs += usize::from(run.pid == daemon.pid());
                assert_eq!(daemon.model_status("double")["state"], "loading");
            }
        });
        assert_eq!(own_runs, expected);
        spy.stop_holding();
        daemon
            .open("double")
            .1
            .request()
            .input("x", Input::slice(&[1, 1], &[1_f32]))
            .infer()
            .unwrap();
    }
}
