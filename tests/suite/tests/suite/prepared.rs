//! Calls that are bound once and run many times.

use std::time::Duration;

use pillion::ErrorKind::{DeadlineExceeded, InvalidRequest, NotFound, Overloaded, Unavailable};
use pillion::{Client, DType, Input, LoadOptions, Model, Prepared};
use pillion_suite::{Daemon, NamedMemory, assert_fails, eventually, fixture, process};
use rustix::process::Signal;

use crate::{floats, full_batches, submit_row, table_rows};

fn prepare_double(client: &Client, model: &Model) -> Prepared {
    let [x, y] = [(); 2].map(|()| client.empty::<f32>(&[1, 2]).unwrap());
    model.request().input("x", x).output_into("y", y).prepare().unwrap()
}

fn run_on(call: &mut Prepared, value: f32) -> pillion::Result<Vec<f32>> {
    call.input_mut::<f32>("x")?.fill(value);
    call.run().map(|response| floats(&response, "y"))
}

#[test]
fn each_run_reads_what_its_inputs_hold_then_and_copies_nothing() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let mut bound = prepare_double(&client, &model);
    let mut unbound =
        model.request().input("x", Input::slice(&[1, 2], &[0_f32; 2])).prepare().unwrap();
    for value in (0..50).map(|value| value as f32) {
        for call in [&mut bound, &mut unbound] {
            assert_eq!(run_on(call, value).unwrap(), [2. * value; 2]);
            assert_eq!(call.submit().unwrap().wait().unwrap().stats().bytes_copied, 0);
        }
    }
    assert_fails(bound.input_mut::<f32>("z"), InvalidRequest, &["no input", "z"]);
    assert_fails(bound.input_mut::<i32>("x"), InvalidRequest, &["float32"]);
}

#[test]
fn indices_are_copied_and_checked_at_every_run() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("lookup", LoadOptions::new());
    let mut call =
        model.request().input("ids", client.empty::<i64>(&[1, 2]).unwrap()).prepare().unwrap();
    for ids in [[0, 1], [2, 0], [1 << 40, 0], [1, 1], [0, 2]] {
        call.input_mut::<i64>("ids").unwrap().copy_from_slice(&ids);
        match ids[0] < 9 {
            true => assert_eq!(floats(&call.run().unwrap(), "rows"), table_rows(&ids)),
            false => assert_fails(call.run(), InvalidRequest, &["expected indices"]),
        }
    }
}

#[test]
fn no_run_writes_over_a_tensor_that_is_held() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let mut call = prepare_double(&client, &model);
    let response = call.run().unwrap();
    assert_fails(call.run(), InvalidRequest, &["still held"]);
    let output = response.get::<f32>("y").unwrap();
    drop(response);
    assert_fails(call.submit(), InvalidRequest, &["still held"]);
    drop(output);
    assert_eq!(run_on(&mut call, 1.).unwrap(), [2.; 2]);

    let lent = client.tensor(&[1, 2], &[1_f32; 2]).unwrap().freeze();
    let mut call = model.request().input("x", &lent).prepare().unwrap();
    assert_fails(call.input_mut::<f32>("x"), InvalidRequest, &["others hold"]);
}

#[test]
fn each_run_has_its_own_timeout_and_shares_batches() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", full_batches(2));
    let mut call = prepare_double(&client, &model);
    for value in [1., 2., 3.] {
        call.input_mut::<f32>("x").unwrap().fill(value);
        let pending = call.submit().unwrap();
        assert_fails(call.submit(), Overloaded, &["earlier run"]);
        submit_row(&model, &[0.; 2]).wait().unwrap();
        let response = pending.wait().unwrap();
        assert_eq!((floats(&response, "y"), response.stats().batch_size), (vec![2. * value; 2], 2));
    }
    let row = || model.request().input("x", Input::slice(&[1, 1], &[1_f32]));
    let mut hurried = row().timeout(Duration::from_secs(2)).prepare().unwrap();
    for _ in 0..2 {
        // A busy machine can miss the deadline, and the next run then waits for that one's end.
        eventually("a run leaves for its deadline", || match hurried.run() {
            Err(error) if [DeadlineExceeded, Overloaded].contains(&error.kind()) => false,
            outcome => outcome.unwrap().stats().batch_reason == pillion::BatchReason::Deadline,
        });
    }
    assert_fails(row().timeout(Duration::ZERO).prepare().unwrap().run(), DeadlineExceeded, &[]);
}

#[test]
fn it_follows_a_reload_and_outlives_a_crash() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let mut call = prepare_double(&client, &model);
    (0..20).for_each(|_| assert_eq!(run_on(&mut call, 1.).unwrap(), [2.; 2]));

    let replace = |name| daemon.client().load(fixture(name), &LoadOptions::new().name("double"));
    replace("lookup").unwrap();
    assert_fails(call.run(), InvalidRequest, &["no input", "ids"]);
    daemon.client().unload("double").unwrap();
    assert_fails(call.run(), NotFound, &["double"]);
    replace("double").unwrap();
    assert_eq!(run_on(&mut call, 2.).unwrap(), [4.; 2]);

    daemon.crash(Signal::KILL);
    eventually("it is answered again", || match run_on(&mut call, 3.) {
        Err(error) if error.kind() == Unavailable => false,
        outcome => outcome.unwrap() == [6.; 2],
    });
}

#[test]
fn the_daemon_keeps_a_bounded_number_and_lets_go_of_their_memory() {
    let daemon = Daemon::start(&["builtin:noop"]);
    let ((client, model), memory) = (daemon.open("noop"), NamedMemory::new(4096));
    let view = client.register_named(&memory.name(), 0, 4096).unwrap().view(0, DType::UInt8, &[1]);
    let view = view.unwrap();
    let prepare = || model.request().input("input", &view).prepare().unwrap();
    let mut calls: Vec<_> = (0..1024).map(|_| prepare()).collect();
    calls.iter_mut().for_each(|call| drop(call.run().unwrap()));
    let mut further = prepare();
    assert_fails(further.run(), Overloaded, &["1024 prepared calls"]);
    calls.pop();
    further.run().unwrap();

    let mappings = process::shared_mappings(daemon.pid()).len();
    drop((calls, further, view));
    eventually("the region is unmapped", || {
        process::shared_mappings(daemon.pid()).len() < mappings
    });
}

/// Which of them are direct calls depends on timing, and must not show.
#[test]
fn a_lone_clients_repeats_keep_their_answers_and_counts_whatever_comes_between() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (client, model) = daemon.open("identity");
    let prepare = |_| {
        let [x, y] = [(); 2].map(|()| client.empty::<u32>(&[1, 1]).unwrap());
        model.request().input("input", x).output_into("output", y).prepare().unwrap()
    };
    let (mut calls, mut random): (Vec<_>, _) =
        ((0..20).map(prepare).collect(), fastrand::Rng::with_seed(1));
    let mut sent = 0;
    for _ in 0..3000 {
        let in_flight = if random.u8(..20) == 0 { random.usize(1..=20) } else { 1 };
        let submit = |call: &mut Prepared| {
            sent += 1;
            call.input_mut::<u32>("input").unwrap().fill(sent);
            (vec![sent], call.submit().unwrap())
        };
        let mut pending: Vec<_> = calls[..in_flight].iter_mut().map(submit).collect();
        if random.u8(..30) == 0 {
            sent += 1;
            let values = vec![sent; random.usize(1..4)];
            let other = model.request().input("input", Input::slice(&[1, values.len()], &values));
            let other = if random.bool() { other.timeout(Duration::from_secs(600)) } else { other };
            let other = other.submit().unwrap();
            pending.push((values, other));
        }
        for (values, pending) in pending {
            assert_eq!(pending.wait().unwrap().get::<u32>("output").unwrap()[..], values);
        }
    }
    let status = daemon.model_status("identity");
    assert_eq!([&status["requests"], &status["rows"], &status["queues"][0]["answered"]], [sent; 3]);
}
