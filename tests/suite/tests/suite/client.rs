//! The Rust client: threads, tasks, event loops, timeouts and ownership.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use pillion::ErrorKind::{Cancelled, DeadlineExceeded, Overloaded, Unavailable};
use pillion::{ConnectOptions, ErrorKind, Input, LoadOptions, Model};
use pillion_suite::raw::{Infer, Raw};
use pillion_suite::{Daemon, Spy, assert_fails, eventually, fixture, run_event_loop};
use rustix::process::Signal;

use crate::{floats, full_batches, submit_row};

const SOON: Duration = Duration::from_millis(20);

fn impatient(model: &Model) -> pillion::Request<'_> {
    model.request().input("x", Input::slice(&[1, 1], &[1_f32])).timeout(SOON)
}

#[test]
fn threads_tasks_and_an_event_loop_share_one_connection() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let check = |value: f32, response: pillion::Result<pillion::Response>| {
        assert_eq!(floats(&response.unwrap(), "y"), [2. * value])
    };
    let values = |start: u32| (start..start + 500).map(|value| value as f32);
    let model = &model;
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                values(1000 * thread)
                    .for_each(|value| check(value, submit_row(model, &[value]).wait()))
            });
        }
        for thread in 4..6 {
            scope.spawn(move || {
                let runtime =
                    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
                values(1000 * thread)
                    .for_each(|value| check(value, runtime.block_on(submit_row(model, &[value]))));
            });
        }
    });
    std::thread::scope(|scope| {
        scope.spawn(move || {
            values(0).for_each(|value| check(value, submit_row(model, &[value]).wait()))
        });
        for value in values(9000) {
            let pending = submit_row(model, &[value]);
            run_event_loop(&client, || pending.is_done());
            check(value, pending.wait());
        }
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tasks_have_requests_in_flight() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    client.load_async(fixture("double"), &full_batches(50)).await.unwrap();
    let model = client.model_async("double").await.unwrap();
    let spawn = |value: u16| {
        let (model, row) = (model.clone(), [f32::from(value)]);
        tokio::spawn(async move {
            model.request().input("x", Input::slice(&[1, 1], &row)).infer_async().await
        })
    };
    let tasks: Vec<_> = (0..2000).map(spawn).collect();
    for (value, task) in tasks.into_iter().enumerate() {
        let response = task.await.unwrap().unwrap();
        assert_eq!(
            (floats(&response, "y"), response.stats().batch_size),
            (vec![2. * value as f32], 50)
        );
    }
}

#[test]
fn a_timeout_holds_even_if_the_daemon_is_frozen() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    daemon.freeze();
    assert_fails(impatient(&model).infer(), DeadlineExceeded, &[]);
    let pending = impatient(&model).submit().unwrap();
    run_event_loop(&client, || pending.is_done());
    assert_fails(pending.wait(), DeadlineExceeded, &[]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert_fails(runtime.block_on(impatient(&model).infer_async()), DeadlineExceeded, &[]);
    daemon.thaw();
    assert_eq!(floats(&submit_row(&model, &[4.]).wait().unwrap(), "y"), [8.]);
}

#[test]
fn submitting_never_blocks_on_a_full_socket() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    for with_event_loop in [false, true] {
        daemon.freeze();
        let all: Vec<_> = (0..4096).map(|value| submit_row(&model, &[value as f32; 200])).collect();
        assert_fails(impatient(&model).submit(), Overloaded, &["4096"]);
        daemon.thaw();
        if with_event_loop {
            run_event_loop(&client, || all.iter().rev().all(pillion::Pending::is_done));
        }
        for (value, pending) in all.into_iter().enumerate().rev() {
            assert_eq!(floats(&pending.wait().unwrap(), "y"), [2. * value as f32; 200]);
        }
    }
}

#[test]
fn memory_is_reused_only_once_the_daemon_has_let_go() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("double", LoadOptions::new());
    spy.hold_runs();
    let (x, place) =
        (client.tensor(&[1, 1], &[1_f32]).unwrap().freeze(), client.empty::<f32>(&[1, 1]).unwrap());
    let address = place.as_ptr();
    let pending = model.request().input("x", &x).output_into("y", place).submit().unwrap();
    let run = spy.next_run();
    pending.cancel();
    assert_fails(pending.wait(), Cancelled, &[]);

    let mut x = Some(x.try_into_mut().unwrap_err());
    let later = client.tensor(&[1, 1], &[7_f32]).unwrap();
    run.finish();
    eventually("the input is writable again", || {
        client.progress().unwrap();
        x = x.take().unwrap().try_into_mut().err();
        x.is_none()
    });
    assert_eq!(later[..], [7.]);
    let freed = [client.empty::<f32>(&[1]).unwrap(), client.empty::<f32>(&[1]).unwrap()];
    assert!(freed.iter().any(|tensor| tensor.as_ptr() == address));
}

#[test]
fn cancelled_dropped_and_expired_requests_never_run() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new());
    spy.hold_runs();
    let running = submit_row(&model, &[1.]);
    let run = spy.next_run();
    let (cancelled, dropped) = (submit_row(&model, &[2.]), submit_row(&model, &[3.]));
    daemon.await_queued("double", 2);
    cancelled.cancel();
    drop(dropped);
    daemon.await_queued("double", 0);

    // The Rust client watches its own deadlines. With this one, only the daemon can notice.
    let hurried =
        Infer { shape: &[1, 1], data: Some(&[0; 4]), timeout_us: 20_000, ..Infer::default() };
    let expired = Raw::greeted(&daemon).call(&hurried.frame(), &[]);
    assert_fails(expired, DeadlineExceeded, &["in the queue"]);
    run.finish();
    running.wait().unwrap();
    daemon.await_queued("double", 0);
    assert_eq!(daemon.model_status("double")["batches"], 1);
}

#[test]
fn a_dead_daemon_fails_what_waits_and_what_follows() {
    let mut daemon = Daemon::start(&[]);
    let client = ConnectOptions::new().socket(daemon.socket()).connect().unwrap();
    let model = client.load(fixture("double"), &full_batches(9)).unwrap();
    let (blocking, awaited) = (submit_row(&model, &[1.]), submit_row(&model, &[2.]));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let task = runtime.spawn(awaited);
    daemon.await_queued("double", 2);
    daemon.signal(Signal::KILL);
    daemon.await_exit();
    assert_fails(blocking.wait(), Unavailable, &["closed the connection"]);
    assert_fails(runtime.block_on(task).unwrap(), Unavailable, &[]);
    let later = model.request().input("x", Input::slice(&[1, 1], &[1_f32]));
    assert_fails(later.infer(), Unavailable, &[]);
    // A dying process may close its listener after its connections.
    eventually("nothing listens", || UnixStream::connect(daemon.socket()).is_err());
    assert_fails(
        ConnectOptions::new().socket(daemon.socket()).connect(),
        Unavailable,
        &["pillion serve"],
    );
}

#[test]
fn a_model_from_bytes_is_shared_with_its_file_and_brings_its_labels() {
    let daemon = Daemon::start(&[]);
    let (client, path) = (daemon.client(), pillion_suite::fixture("ocr_rec"));
    let model = client
        .load_bytes("reader.onnx", &std::fs::read(&path).unwrap(), &LoadOptions::new())
        .unwrap();
    assert_eq!(client.load(&path, &LoadOptions::new()).unwrap().info().name, "reader");
    assert!(
        model
            .info()
            .metadata
            .iter()
            .any(|(key, value)| key == "character" && value.lines().count() > 1000)
    );

    let external = std::fs::read(pillion_suite::fixture("external")).unwrap();
    assert_fails(
        client.load_bytes("m.onnx", &external, &LoadOptions::new()),
        ErrorKind::NotFound,
        &["external.weights"],
    );
}

#[test]
fn a_file_in_memory_that_shrinks_fails_its_own_requests_and_any_other_file_is_refused() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (client, model) = daemon.open("identity");
    let file = std::fs::File::from(
        rustix::fs::memfd_create("frames", rustix::fs::MemfdFlags::CLOEXEC).unwrap(),
    );
    file.set_len(8192).unwrap();
    let view = client
        .register_file(&file, 4096, 4096)
        .unwrap()
        .view(0, pillion::DType::Float32, &[1, 1024])
        .unwrap();
    assert_eq!(
        floats(&model.request().input("input", &view).infer().unwrap(), "output"),
        [0.0; 1024]
    );
    file.set_len(0).unwrap();
    assert_fails(
        model.request().input("input", &view).infer(),
        ErrorKind::InvalidRequest,
        &["shrank"],
    );
    let device = std::fs::File::options().read(true).write(true).open("/proc/self/comm").unwrap();
    assert_fails(client.register_file(device, 0, 1), ErrorKind::InvalidRequest, &["tmpfs"]);
}

#[test]
fn a_model_loaded_with_no_name_is_never_taken_for_its_successor() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let by_content = client.load(fixture("double"), &LoadOptions::new()).unwrap();
    let by_name = client.model("double").unwrap();
    client.load(fixture("echo"), &LoadOptions::new().name("double")).unwrap();
    assert_eq!(floats(&submit_row(&by_name, &[1.]).wait().unwrap(), "y"), [1.]);
    assert_fails(submit_row(&by_content, &[1.]).wait(), ErrorKind::NotFound, &["replaced"]);
    daemon.load("double", LoadOptions::new().max_batch(2));
    assert_eq!(floats(&submit_row(&by_content, &[1.]).wait().unwrap(), "y"), [2.]);
}
