//! A provider that speaks the protocol itself, and badly.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pillion::ErrorKind::{ModelError, Unavailable};
use pillion_protocol::channel::encode_tensor;
use pillion_protocol::{Receiver, body, wire};
use pillion_suite::raw::{Raw, frame};

use crate::*;

/// Gives its connection, and its channel.
fn offer(daemon: &Daemon) -> (Raw, Raw) {
    let raw = Raw::greeted(daemon);
    let provide = frame(2, |builder| {
        let spec = |name: &str| {
            [wire::TensorSpec::describe(name.into(), Some(DType::Float32), None, Vec::new())]
        };
        body!(
            builder,
            Provide,
            ProvideArgs {
                name: Some(builder.create_string("f")),
                inputs: Some(wire::TensorSpec::encode_all(builder, &spec("x"))),
                outputs: Some(wire::TensorSpec::encode_all(builder, &spec("y"))),
                ..Default::default()
            }
        )
    });
    raw.send(&provide, &[]);
    let mut receiver = Receiver::default();
    let mut channel = None;
    eventually("the channel comes", || {
        receiver.fill(raw.socket.as_fd()).unwrap();
        channel = receiver.next_frame().unwrap().and_then(|frame| frame.descriptor);
        channel.is_some()
    });
    (raw, Raw::over(UnixStream::from(channel.unwrap())))
}

/// Its id, and where its input lies.
fn next_task(channel: &mut Raw) -> (u64, wire::Extent) {
    let task = |message: wire::Message<'_>| {
        Some((message.id(), *message.body_as_task()?.inputs()?.get(0).extent()?))
    };
    std::iter::from_fn(|| channel.receive(task)).flatten().next().unwrap()
}

fn reply(id: u64, shape: &[usize], extent: &wire::Extent) -> Vec<u8> {
    frame(id, |builder| {
        let output = encode_tensor(builder, "y", DType::Float32, shape, extent);
        let outputs = Some(builder.create_vector(&[output]));
        body!(builder, InferReply, InferReplyArgs { outputs, ..Default::default() })
    })
}

#[test]
fn an_output_outside_its_regions_fails_that_request() {
    let daemon = Daemon::start(&[]);
    let (_raw, mut channel) = offer(&daemon);
    let (_client, model) = daemon.open("f");
    let mut answer = |shape: &[usize], region: u64, offset: u64| {
        let pending = submit(&model, &[5.]);
        let (id, input) = next_task(&mut channel);
        let extent = wire::Extent::new(input.region() + region, input.offset().max(offset), 4);
        channel.send(&reply(id, shape, &extent), &[]);
        pending.wait()
    };
    assert_fails(answer(&[1], 7, 0), ModelError, &["no region"]);
    assert_fails(answer(&[1], 0, u64::MAX - 1), ModelError, &["no region"]);
    assert_fails(answer(&[1 << 40, 1 << 40], 0, 0), ModelError, &["\"y\""]);
    assert_eq!(floats(&answer(&[1], 0, 0).unwrap(), "y"), [5.]);
}

#[test]
fn one_that_breaks_the_protocol_is_dropped_and_another_takes_over() {
    let daemon = Daemon::start(&[]);
    let faults: [fn(u64, &wire::Extent) -> Vec<u8>; 2] =
        [|id, extent| reply(id + 1, &[1], extent), |_, _| vec![0xff; 64]];
    for fault in faults {
        let (_raw, mut channel) = offer(&daemon);
        let (_client, model) = daemon.open("f");
        let pending = submit(&model, &[5.]);
        let (id, input) = next_task(&mut channel);
        channel.socket.write_all(&fault(id, &input)).unwrap();
        assert_fails(pending.wait(), Unavailable, &["broke the protocol"]);
        while channel.receive(|_| ()).is_some() {}
    }
    let _serving = Serving::map(&daemon.client(), "f", &rows(), |x| -x);
    assert_eq!(call(&daemon.open("f").1, &[5.]), [-5.]);
}
