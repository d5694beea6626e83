//! What each way of waiting sees when the daemon goes, and while there is none.

use std::os::fd::AsRawFd;
use std::thread;

use pillion::ErrorKind::{Cancelled, DeadlineExceeded, Unavailable};
use pillion_suite::assert_fails;

use crate::service::Service;
use crate::*;

#[test]
fn an_idle_client_sees_no_error() {
    let mut service = Service::start(&[]);
    let client = service.client_with(Duration::ZERO);
    let model = load_double(&client);
    service.restart(&[]);
    assert_eq!(floats(request(&model, &[1.]).infer()), [2.]);
    service.restart(&[]);
    client.status_json().unwrap();
    service.restart(&[]);
    let model = &model;
    thread::scope(|scope| {
        for value in [1., 2., 3., 4.] {
            scope.spawn(move || assert_eq!(floats(request(model, &[value]).infer()), [2. * value]));
        }
    });
}

#[test]
fn an_interrupted_request_fails_and_is_never_replayed() {
    let mut service = Service::start(&[]);
    let model = load_double_in_pairs(&service.client());
    let interrupted = request(&model, &[1.]).submit().unwrap();
    service.daemon().await_queued("double", 1);
    service.restart(&[]);
    let pair = [[2.], [3.]].map(|row| request(&model, &row).submit().unwrap());
    assert_fails(interrupted.wait(), Unavailable, &["the next call reconnects"]);
    assert_eq!(pair.map(|pending| floats(pending.wait())), [[4.], [6.]]);
    assert_eq!(service.daemon().model_status("double")["requests"], 2);
}

#[test]
fn with_no_patience_calls_fail_until_a_daemon_is_back() {
    for patience in [Duration::ZERO, SOON] {
        let mut service = Service::start(&[]);
        let client = service.client_with(patience);
        let model = load_double(&client);
        service.kill();
        for _ in 0..3 {
            assert_fails(request(&model, &[1.]).infer(), Unavailable, &["no daemon listens"]);
            client.progress().unwrap();
        }
        service.restart(&[]);
        assert_eq!(floats(request(&model, &[1.]).infer()), [2.]);
    }
}

#[test]
fn held_requests_time_out_can_be_cancelled_or_replaced_and_otherwise_run() {
    let mut service = Service::start(&[]);
    let client = service.client();
    let model = load_double(&client);
    service.kill();
    assert_fails(request(&model, &[1.]).timeout(SOON).infer(), DeadlineExceeded, &[]);

    let x = client.tensor(&[1, 1], &[1_f32]).unwrap().freeze();
    let cancelled = model.request().input("x", &x).submit().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| cancelled.wait_for(PATIENCE).unwrap());
        cancelled.cancel();
        assert!(waiter.join().unwrap());
    });
    assert_fails(cancelled.wait(), Cancelled, &[]);
    x.try_into_mut().unwrap();

    let [replaced, other, latest] = [("a", [1.]), ("b", [2.]), ("a", [3.])]
        .map(|(key, row)| request(&model, &row).latest_only(key).submit().unwrap());
    assert_fails(replaced.wait(), Cancelled, &["latest_only"]);
    drop((model, client));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| [other, latest].map(|pending| floats(pending.wait())));
        service.restart(&[]);
        assert_eq!(waiter.join().unwrap(), [[4.], [6.]]);
    });
    assert_eq!(service.daemon().model_status("double")["requests"], 2);
}

#[test]
fn close_ends_the_wait_for_a_daemon_and_is_final() {
    let mut service = Service::start(&[]);
    let client = service.client_with(Duration::MAX);
    let model = load_double(&client);
    service.kill();
    let held = request(&model, &[1.]).submit().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| held.wait());
        client.close();
        assert_fails(waiter.join().unwrap(), Unavailable, &["was closed"]);
    });
    service.restart(&[]);
    assert_fails(request(&model, &[1.]).infer(), Unavailable, &["was closed"]);
    assert!(is_readable(&client, PATIENCE));
    assert_fails(client.progress(), Unavailable, &["was closed"]);
}

#[test]
fn an_event_loop_keeps_its_descriptor_and_rests_while_it_has_nothing_to_send() {
    let mut service = Service::start(&[]);
    let client = service.client();
    let (model, descriptor) = (load_double(&client), client.poll_fd().unwrap().as_raw_fd());
    let comes_to_rest =
        || (0..10).any(|_| client.progress().is_ok() && !is_readable(&client, 10 * SOON));
    for _ in 0..2 {
        service.kill();
        assert!(comes_to_rest());
        let expired = request(&model, &[1.]).timeout(SOON).submit().unwrap();
        run_event_loop(&client, || expired.is_done());
        assert_fails(expired.wait(), DeadlineExceeded, &[]);
        assert!(comes_to_rest());

        let held = request(&model, &[2.]).submit().unwrap();
        service.restart(&[]);
        run_event_loop(&client, || held.is_done());
        assert_eq!(floats(held.wait()), [4.]);
        assert!(comes_to_rest());
    }
    assert_eq!(client.poll_fd().unwrap().as_raw_fd(), descriptor);
}

#[test]
fn tasks_fail_and_then_go_on() {
    let mut service = Service::start(&[]);
    let (model, runtime) =
        (load_double_in_pairs(&service.client()), tokio::runtime::Runtime::new().unwrap());
    let spawn = |value: f32| runtime.spawn(request(&model, &[value]).submit().unwrap());
    let interrupted = spawn(1.);
    service.daemon().await_queued("double", 1);
    service.kill();
    assert_fails(runtime.block_on(interrupted).unwrap(), Unavailable, &["reconnects"]);
    let pair = [2., 3.].map(spawn);
    service.restart(&[]);
    assert_eq!(pair.map(|task| floats(runtime.block_on(task).unwrap())), [[4.], [6.]]);
}
