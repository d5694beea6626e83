//! What one process may hold, over all of its connections.

use std::io::Write;

use pillion::ErrorKind::Overloaded;
use pillion::{ConnectOptions, Input, LoadOptions};
use pillion_suite::{Daemon, NamedMemory, PATIENCE, assert_fails, eventually, fixture};

use crate::{floats, full_batches, submit_row};
use pillion_suite::raw::{Infer, Raw};

#[test]
fn queued_requests() {
    let daemon = Daemon::configured("quotas.process.requests = 3");
    let (_first, model) = daemon.load("double", full_batches(8));
    let (_second, same) = daemon.open("double");
    let mut queued = vec![submit_row(&model, &[1.]), submit_row(&model, &[1.])];
    daemon.await_queued("double", 2);
    queued.push(submit_row(&same, &[1.]));
    assert_fails(submit_row(&same, &[1.]).wait(), Overloaded, &["quotas.process.requests", "3"]);
    // Another process has a quota of its own.
    assert!(daemon.command(&["status"]).output().unwrap().status.success());
    drop(queued.pop());
    let filling = same.request().input("x", Input::slice(&[6, 1], &[1_f32; 6])).infer();
    assert_eq!(filling.unwrap().stats().batch_size, 8);
}

#[test]
fn connections() {
    let daemon = Daemon::configured("quotas.process.connections = 2");
    let connect = || ConnectOptions::new().socket(daemon.socket()).connect();
    let mut clients = Vec::new();
    eventually("two are connected", || {
        clients.extend(connect());
        clients.len() == 2
    });
    assert_fails(connect(), Overloaded, &["quotas.process.connections"]);
    clients.pop();
    eventually("there is room again", || connect().is_ok());
}

#[test]
fn regions_and_their_bytes_until_no_request_uses_them() {
    let daemon = Daemon::configured("[quotas.user]\nregions = 2\nmapped_bytes = '12 KiB'");
    let (first, model) = daemon.load("double", full_batches(2));
    let (second, memory) = (daemon.client(), NamedMemory::new(1 << 20));
    let register = |client: &pillion::Client, size| client.register_named(&memory.name(), 0, size);
    let region = register(&first, 8192).unwrap();
    assert_fails(register(&second, 8192), Overloaded, &["quotas.user.mapped_bytes", "12.0 KiB"]);
    let _small = register(&second, 64).unwrap();
    assert_fails(register(&second, 64), Overloaded, &["quotas.user.regions"]);

    let view = |offset| region.view(offset, pillion::DType::Float32, &[1, 1]).unwrap();
    let pending = model.request().input("x", &view(0)).output_into("y", &view(4)).submit().unwrap();
    daemon.await_queued("double", 1);
    drop((pending, region, model, first));
    eventually("there is room again", || register(&second, 8192).is_ok());
}

#[test]
fn copies_and_room_for_outputs() {
    let daemon = Daemon::configured("quotas.process.held_bytes = '1 MiB'");
    let (client, lookup) = daemon.load("lookup", LoadOptions::new());
    let call = |count: usize| {
        lookup.request().input("ids", Input::slice(&[1, count], &vec![0_i64; count])).infer()
    };
    assert_fails(call(1 << 18), Overloaded, &["quotas.process.held_bytes"]);
    assert_fails(
        call(1 << 10),
        Overloaded,
        &["no room for an output", "quotas.process.held_bytes"],
    );
    let (ids, rows) =
        (client.tensor(&[1, 2], &[0_i64, 1]).unwrap(), client.empty::<f32>(&[1, 2, 4]).unwrap());
    assert_eq!(
        floats(
            &lookup.request().input("ids", ids).output_into("rows", rows).infer().unwrap(),
            "rows"
        )[7],
        7.
    );
}

#[test]
fn models_but_not_those_that_are_shared_or_replaced() {
    let daemon = Daemon::configured("quotas.process.models = 1");
    assert!(daemon.command(&["load", "builtin:noop"]).output().unwrap().status.success());
    let (client, named) = (daemon.client(), |name| LoadOptions::new().name(name));
    client.load(fixture("double"), &named("mine")).unwrap();
    for options in [named("another"), LoadOptions::new()] {
        assert_fails(
            client.load(fixture("echo"), &options),
            Overloaded,
            &["quotas.process.models"],
        );
    }
    client.load("builtin:noop", &LoadOptions::new()).unwrap();
    client.load(fixture("echo"), &named("mine")).unwrap();
    client.unload("mine").unwrap();
    client.load(fixture("echo"), &named("another")).unwrap();
}

#[test]
fn a_client_that_never_reads_holds_up_no_batch_and_is_closed_in_the_end() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let mut deaf = Raw::greeted(&daemon);
    deaf.socket.set_write_timeout(Some(PATIENCE)).unwrap();
    let call =
        Infer { shape: &[1, 1 << 14], data: Some(&[0; 1 << 16]), ..Infer::default() }.frame();
    while deaf.socket.write_all(&call).is_ok() {
        assert_eq!(floats(&submit_row(&model, &[1.; 1 << 14]).wait().unwrap(), "y")[0], 2.);
    }
    assert!(daemon.log().contains("replies unread"));
}

#[test]
fn unread_replies_count_as_held_bytes() {
    let daemon = Daemon::configured("quotas.process.held_bytes = '2 MiB'");
    let _loaded = daemon.load("double", LoadOptions::new());
    let mut deaf = Raw::greeted(&daemon);
    deaf.socket.set_write_timeout(Some(PATIENCE)).unwrap();
    let call =
        Infer { shape: &[1, 1 << 14], data: Some(&[0; 1 << 16]), ..Infer::default() }.frame();
    while deaf.socket.write_all(&call).is_ok() {}
    let log = daemon.log();
    let unread = log.split("it has left ").nth(1).and_then(|rest| rest.split(' ').next());
    assert!(unread.unwrap().parse::<usize>().unwrap() < 4 << 20, "{log}");
}
