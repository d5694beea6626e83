//! Clients that die or pull their memory away, at each stage of a request.

use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pillion::{Client, DType, ErrorKind, LoadOptions, Model, Pending};
use pillion_suite::{Daemon, NamedMemory, Spy, assert_fails, eventually, process};

use crate::{floats, full_batches, submit_row};

/// Several pages.
const LEN: usize = 4096;

/// Another process that calls `double` until it is killed.
fn start_caller(daemon: &Daemon) -> Child {
    let arguments = ["bench", "double", "--shape", &format!("1,{LEN}"), "--duration", "120s"];
    daemon.command(&arguments).stdout(Stdio::null()).spawn().unwrap()
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Descriptors and shared mappings, once only `clients` are connected.
fn resources(daemon: &Daemon, observer: &Client, clients: usize) -> (usize, usize) {
    eventually("the other clients are gone", || {
        observer.status_json().unwrap().matches("\"weight\"").count() == clients
    });
    (process::descriptors(daemon.pid()), process::shared_mappings(daemon.pid()).len())
}

/// The input is the first half of `memory`, and the output the second.
fn submit_named(client: &Client, model: &Model, memory: &NamedMemory) -> pillion::Result<Pending> {
    let region = client.register_named(&memory.name(), 0, 8 * LEN)?;
    let view = |offset| region.view(offset, DType::Float32, &[1, LEN]).unwrap();
    model.request().input("x", &view(0)).output_into("y", &view(4 * LEN)).submit()
}

#[track_caller]
fn assert_doubled(pending: Pending) {
    assert_eq!(floats(&pending.wait().unwrap(), "y"), [6.; LEN]);
}

#[test]
fn a_client_killed_in_the_queue_or_in_a_batch_leaves_nothing() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (observer, _) = daemon.load("double", full_batches(2));
    let before = resources(&daemon, &observer, 1);
    spy.hold_runs();

    let queued = start_caller(&daemon);
    daemon.await_queued("double", 1);
    kill(queued);
    daemon.await_queued("double", 0);

    let (running, (neighbour, model)) = (start_caller(&daemon), daemon.open("double"));
    let pending = submit_row(&model, &[3.; LEN]);
    let run = spy.next_run();
    kill(running);
    resources(&daemon, &observer, 2);
    run.finish();
    assert_doubled(pending);
    drop((neighbour, model));
    eventually("all is freed", || resources(&daemon, &observer, 1) == before);
}

#[test]
fn a_client_killed_while_the_engine_is_in_its_memory_leaves_nothing() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (observer, _) = daemon.load("double", LoadOptions::new());
    let before = resources(&daemon, &observer, 1);
    spy.hold_runs();
    let caller = start_caller(&daemon);
    let run = spy.next_run();
    kill(caller);
    resources(&daemon, &observer, 1);
    assert!(process::shared_byte_at(daemon.pid(), run.inputs[0]).is_some());
    run.finish();
    eventually("all is freed", || resources(&daemon, &observer, 1) == before);
}

#[test]
fn a_region_that_shrinks_in_a_batch_fails_its_owner_only() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("double", full_batches(2));
    let (_neighbour, neighbours_model) = daemon.open("double");
    spy.hold_runs();
    for (before_gathering, size) in [(true, 0), (true, 100), (false, 0), (false, 8 * LEN - 1)] {
        let memory = NamedMemory::new(8 * LEN);
        let pending = submit_named(&client, &model, &memory).unwrap();
        daemon.await_queued("double", 1);
        if before_gathering {
            memory.resize(size);
        }
        let neighbours = submit_row(&neighbours_model, &[3.; LEN]);
        let run = spy.next_run();
        memory.resize(size);
        run.finish();
        assert_fails(pending.wait(), ErrorKind::InvalidRequest, &["shrank"]);
        assert_doubled(neighbours);
    }
}

#[test]
fn a_region_that_shrinks_under_the_engine_fails_its_owner_only() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("double", LoadOptions::new());
    spy.hold_runs();
    let memory = NamedMemory::new(8 * LEN);
    let pending = submit_named(&client, &model, &memory).unwrap();
    let run = spy.next_run();
    memory.resize(0);
    run.finish();
    // Growing it again must not hide that the engine read zeros.
    memory.resize(8 * LEN);
    assert_fails(pending.wait(), ErrorKind::InvalidRequest, &["shrank"]);

    spy.stop_holding();
    memory.write(0, [3_f32.to_le_bytes(); LEN]);
    submit_named(&client, &model, &memory).unwrap().wait().unwrap();
    assert_eq!(memory.floats(4 * LEN, LEN), [6.; LEN]);
}

#[test]
fn accidents_at_random_moments_never_reach_a_neighbour() {
    let daemon = Daemon::start(&[]);
    let (observer, _) = daemon.load("double", LoadOptions::new().instances(2));
    let before = resources(&daemon, &observer, 1);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (_client, model) = daemon.open("double");
            while !is_over.load(Ordering::Relaxed) {
                assert_doubled(submit_row(&model, &[3.; LEN]));
            }
        });
        let accidents = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..15 {
                let (caller, (client, model)) = (start_caller(&daemon), daemon.open("double"));
                for _ in 0..30 {
                    let memory = NamedMemory::new(8 * LEN);
                    let pending = submit_named(&client, &model, &memory).unwrap();
                    std::thread::sleep(Duration::from_micros(random.u64(..300)));
                    memory.resize(random.usize(..8 * LEN));
                    if let Some(Err(error)) = random.bool().then(|| pending.wait()) {
                        assert!(error.message().contains("shrank"), "{error}");
                    }
                }
                kill(caller);
            }
        });
        let outcome = accidents.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    eventually("all is freed", || resources(&daemon, &observer, 1) == before);
}
