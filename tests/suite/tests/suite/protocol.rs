//! Clients that speak the protocol themselves, well and badly.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use pillion::{ErrorKind, LoadOptions};
use pillion_protocol::{Body, body, limits, wire};
use pillion_suite::{Daemon, assert_fails, eventually, process};

use crate::{floats, submit_row};
use pillion_suite::raw::{Infer, Raw, frame, get_status, hello, register};

#[test]
fn a_newer_client_is_told_the_version_to_speak_and_what_is_unknown() {
    let daemon = Daemon::start(&[]);
    let mut raw = Raw::connect(&daemon);
    raw.send(&hello(99), &[]);
    assert_eq!(raw.receive(|message| message.body_as_welcome().unwrap().version()), Some(1));
    let unknown = frame(2, |builder| Body(wire::Body(200), body!(builder, Done, DoneArgs {}).1));
    assert_fails(raw.call(&unknown, &[]), ErrorKind::InvalidRequest, &["200"]);
    assert_eq!(raw.call(&get_status(), &[]), Ok(wire::Body::Status));
    assert!(
        daemon.status()["clients"]
            .as_array()
            .unwrap()
            .iter()
            .any(|client| client["name"] == "raw\\u{1b}[2J")
    );
}

#[test]
fn a_violation_closes_its_own_connection_and_leaks_nothing() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    eventually("only one client is left", || {
        daemon.status()["clients"].as_array().unwrap().len() == 2
    });
    let descriptors = process::descriptors(daemon.pid());
    let file = File::open("/dev/null").unwrap();
    let mut damaged = get_status();
    damaged[4] = 0xf0;
    let cases: [(bool, Vec<u8>, usize, &str); 10] = [
        (false, get_status(), 0, "Hello first"),
        (false, hello(0), 0, "version"),
        (false, b"GET / HTTP/1.1\r\n\r\n".to_vec(), 0, "a frame has"),
        (true, (limits::FRAME_BYTES as u32).to_le_bytes().to_vec(), 0, "a frame has"),
        (true, vec![0; 4], 0, "a frame has"),
        (true, damaged, 0, "not a pillion message"),
        (true, get_status(), 1, "no message takes"),
        (true, register(1, 8), 2, "no message takes"),
        (true, register(1, 8), 200, "no message takes"),
        (true, register(1, 8), 0, "without its descriptor"),
    ];
    for (is_greeted, bytes, files, reason) in cases {
        let mut raw = if is_greeted { Raw::greeted(&daemon) } else { Raw::connect(&daemon) };
        assert_fails(
            raw.call(&bytes, &vec![file.as_fd(); files]),
            ErrorKind::InvalidRequest,
            &[reason],
        );
        assert_eq!(raw.receive(|_| ()), None);
        assert_eq!(floats(&submit_row(&model, &[1.]).wait().unwrap(), "y"), [2.]);
    }

    let mut truncated = Raw::greeted(&daemon);
    truncated.send(&register(1, 8)[..20], &[file.as_fd()]);
    truncated.socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(
        truncated
            .receive(|message| message
                .body_as_failure()
                .unwrap()
                .message()
                .unwrap()
                .contains("middle"))
            .unwrap()
    );
    eventually("their descriptors are closed", || {
        process::descriptors(daemon.pid()) <= descriptors
    });
}

#[test]
fn extents_are_checked_and_belong_to_one_connection() {
    let daemon = Daemon::start(&[]);
    daemon.load("double", LoadOptions::new());
    let (file, memory) = pillion_memory::Region::create(64).unwrap();
    memory.write(0, &3_f32.to_le_bytes()).unwrap();
    let mut raw = Raw::greeted(&daemon);
    assert_eq!(raw.call(&register(1, 64), &[file.as_fd()]), Ok(wire::Body::Done));
    assert_fails(
        raw.call(&register(1, 64), &[file.as_fd()]),
        ErrorKind::InvalidRequest,
        &["unused region id"],
    );
    assert_fails(
        raw.call(&register(2, 65), &[file.as_fd()]),
        ErrorKind::InvalidRequest,
        &["do not fit"],
    );

    let at = |region, offset, size| Some(wire::Extent::new(region, offset, size));
    let one = || Infer { shape: &[1, 1], extent: at(1, 0, 4), ..Infer::default() };
    let large = vec![0; limits::INLINE_TENSOR_BYTES + 4];
    let cases = [
        (Infer { extent: at(7, 0, 4), ..one() }, "region 7 is not registered"),
        (Infer { extent: at(2, 0, 4), ..one() }, "region 2 was refused"),
        (Infer { extent: at(1, 64, 4), ..one() }, "do not fit in 64"),
        (Infer { extent: at(1, u64::MAX, 4), ..one() }, "do not fit in 64"),
        (Infer { extent: at(1, 0, 8), ..one() }, "takes 4 bytes, got 8"),
        (Infer { extent: None, ..one() }, "takes 4 bytes, got 0"),
        (Infer { data: Some(&[0; 4]), ..one() }, "both"),
        (Infer { shape: &[1 << 62, 4], extent: None, ..one() }, "at most"),
        (Infer { dtype: Some(wire::DType(99)), ..one() }, "type 99"),
        (
            Infer {
                shape: &[1, large.len() as u64 / 4],
                extent: None,
                data: Some(&large),
                ..one()
            },
            "put it in a region",
        ),
        (Infer { output: at(1, 8, 3), ..one() }, "takes 4 bytes, but its place has 3"),
    ];
    for (infer, reason) in cases {
        assert_fails(raw.call(&infer.frame(), &[]), ErrorKind::InvalidRequest, &[reason]);
    }
    assert_fails(
        Raw::greeted(&daemon).call(&one().frame(), &[]),
        ErrorKind::InvalidRequest,
        &["not registered"],
    );

    // A place may be larger than the output, whose shape then comes in the reply.
    assert_eq!(
        raw.call(&Infer { output: at(1, 8, 56), ..one() }.frame(), &[]),
        Ok(wire::Body::InferReply)
    );
    assert_eq!(memory.slice(8, 4).unwrap().to_vec(), 6_f32.to_le_bytes());
}

#[test]
fn a_region_released_mid_request_stays_until_the_request_ends() {
    let (daemon, mut spy) = pillion_suite::Spy::start_daemon();
    daemon.load("double", LoadOptions::new());
    let (file, memory) = pillion_memory::Region::create(64).unwrap();
    memory.write(0, &3_f32.to_le_bytes()).unwrap();
    let mut raw = Raw::greeted(&daemon);
    raw.call(&register(1, 64), &[file.as_fd()]).unwrap();
    spy.hold_runs();
    let (extent, output) = (Some(wire::Extent::new(1, 0, 4)), Some(wire::Extent::new(1, 8, 4)));
    raw.send(&Infer { shape: &[1, 1], extent, output, ..Infer::default() }.frame(), &[]);
    let run = spy.next_run();
    let release =
        frame(5, |builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region: 1 }));
    assert_eq!(raw.call(&release, &[]), Ok(wire::Body::Done));
    run.finish();
    assert_eq!(raw.receive(|message| message.body_type()), Some(wire::Body::InferReply));
    assert_eq!(memory.slice(8, 4).unwrap().to_vec(), 6_f32.to_le_bytes());
    eventually("the region is unmapped", || process::shared_mappings(daemon.pid()).is_empty());
}

#[test]
fn requests_in_flight_have_a_limit() {
    let (daemon, mut spy) = pillion_suite::Spy::start_daemon();
    daemon.load("double", LoadOptions::new());
    spy.hold_runs();
    let mut raw = Raw::greeted(&daemon);
    let request = Infer { shape: &[1, 1], data: Some(&[0; 4]), ..Infer::default() }.frame();
    raw.socket.write_all(&request.repeat(limits::REQUESTS_IN_FLIGHT)).unwrap();
    assert_fails(raw.call(&request, &[]), ErrorKind::Overloaded, &["4096 requests"]);
}

#[test]
fn a_client_that_never_reads_is_dropped_and_holds_nobody_up() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let mut raw = Raw::greeted(&daemon);
    let data = vec![0; limits::INLINE_TENSOR_BYTES];
    let request =
        Infer { shape: &[1, data.len() as u64 / 4], data: Some(&data), ..Infer::default() }.frame();
    let was_dropped = (0..3 * limits::UNREAD_REPLY_BYTES / data.len()).any(|_| {
        assert_eq!(floats(&submit_row(&model, &[1.]).wait().unwrap(), "y"), [2.]);
        raw.socket.write_all(&request).is_err()
    });
    assert!(was_dropped && daemon.log().contains("replies unread"));
}

#[test]
fn randomly_damaged_requests_harm_nobody() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let (file, _memory) = pillion_memory::Region::create(64).unwrap();
    let (extent, output) = (Some(wire::Extent::new(1, 0, 8)), Some(wire::Extent::new(1, 8, 8)));
    let request = Infer { shape: &[1, 2], extent, output, ..Infer::default() }.frame();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1500 {
        let mut raw = Raw::greeted(&daemon);
        raw.call(&register(1, 64), &[file.as_fd()]).unwrap();
        let mut damaged = request.clone();
        for _ in 0..random.usize(1..4) {
            damaged[random.usize(4..request.len())] =
                [0, 1, 0xff, random.u8(..)][random.usize(..4)];
        }
        raw.send(&[damaged, get_status()].concat(), &[]);
        while raw.receive(|message| message.body_as_status().is_none()) == Some(true) {}
    }
    assert_eq!(floats(&submit_row(&model, &[1.]).wait().unwrap(), "y"), [2.]);
}
