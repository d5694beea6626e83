//! A wrong request gets an error that says what was expected, and the connection goes on.

use pillion::ErrorKind::{InvalidRequest, NotFound, Overloaded};
use pillion::{DType, Input, LoadOptions};
use pillion_suite::{Daemon, NamedMemory, assert_fails};

use crate::floats;

#[test]
fn wrong_names_types_and_shapes() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("pair", LoadOptions::new());
    let row = || Input::slice(&[1, 3], &[1_f32; 3]);
    let with_a = || model.request().input("a", row());
    let whole = || with_a().input("b", row());
    let place = |shape: &[usize]| client.empty::<f32>(shape).unwrap();
    let cases: [(_, &[&str]); 13] = [
        (with_a(), &["\"b\" float32 [-1, 3] is missing"]),
        (with_a().input("c", row()), &["no input \"c\"", "[\"a\", \"b\"]"]),
        (with_a().input("a", row()), &["\"a\" is given twice"]),
        (
            with_a().input("b", Input::slice(&[1, 3], &[1_f64; 3])),
            &["\"b\"", "expected float32 [-1, 3], got float64 [1, 3]"],
        ),
        (
            with_a().input("b", Input::slice(&[3], &[1_f32; 3])),
            &["expected float32 [-1, 3], got float32 [3]"],
        ),
        (with_a().input("b", Input::slice(&[1, 2], &[1_f32; 2])), &["[-1, 3]", "[1, 2]"]),
        (with_a().input("b", Input::slice(&[2, 3], &[1_f32; 3])), &["takes 24 bytes, got 12"]),
        (
            model.request().input("a", place(&[2, 3])).input("b", place(&[3, 3])),
            &["axis \"N\" to be 2", "got 3"],
        ),
        (whole().output("total"), &["no output \"total\"", "[\"sum\", \"mixed\"]"]),
        (whole().output("sum").output("sum"), &["twice"]),
        (whole().output_into("sum", place(&[3, 1])), &["gives float32 [1, 3]", "[3, 1]"]),
        (
            whole().output_into("sum", client.empty::<i32>(&[1, 3]).unwrap()),
            &["gives float32", "int32"],
        ),
        (
            whole().output_into("sum", daemon.client().empty::<f32>(&[1, 3]).unwrap()),
            &["this client"],
        ),
    ];
    for (request, words) in cases {
        assert_fails(request.infer(), InvalidRequest, words);
    }
    assert_fails(client.model("pear"), NotFound, &["\"pear\"", "\"pair\""]);
    assert_fails(client.empty::<f32>(&[1 << 40, 1 << 40]), InvalidRequest, &["at most"]);
    assert_eq!(floats(&whole().infer().unwrap(), "sum"), [2.; 3]);
}

#[test]
fn indices_out_of_range_never_reach_the_engine() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("lookup", LoadOptions::new());
    let look_up = |id: i64| model.request().input("ids", Input::slice(&[1, 2], &[0, id])).infer();
    for id in [100, -101, i64::MAX, i64::MIN] {
        assert_fails(look_up(id), InvalidRequest, &["from -100 to 99", &id.to_string()]);
    }
    assert_eq!(daemon.model_status("lookup")["batches"], 0);
    assert_eq!(floats(&look_up(-1).unwrap(), "rows")[4], 396.);
}

#[test]
fn wrong_regions_offsets_and_alignments() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let memory = NamedMemory::new(64);
    let name = &memory.name();
    assert_fails(client.register_named(&format!("{name}-not"), 0, 8), NotFound, &[name]);
    assert_fails(client.register_named("/a/b", 0, 8), InvalidRequest, &["shared memory name"]);
    assert_fails(
        client.register_named(name, 60, 8),
        InvalidRequest,
        &["8 bytes at offset 60", "64"],
    );
    assert_fails(client.register_named(name, usize::MAX, 8), InvalidRequest, &["do not fit"]);
    assert_fails(client.register_named(name, 0, 0), InvalidRequest, &["empty"]);
    assert_fails(
        client.register_memfd(tempfile::tempfile().unwrap(), 0, 8),
        InvalidRequest,
        &["F_SEAL_SHRINK"],
    );

    let view = |start, offset| {
        client.register_named(name, start, 32).unwrap().view(offset, DType::Float32, &[1, 2])
    };
    assert_fails(view(0, 28), InvalidRequest, &["8 bytes at offset 28", "32"]);
    for odd in [view(0, 2).unwrap(), view(1, 0).unwrap()] {
        assert_fails(
            model.request().input("x", &odd).infer(),
            InvalidRequest,
            &["\"x\"", "aligned to 4"],
        );
        let request = model.request().input("x", Input::slice(&[1, 2], &[0_f32; 2]));
        assert_fails(
            request.output_into("y", &odd).infer(),
            InvalidRequest,
            &["\"y\"", "aligned to 4"],
        );
    }
    let same = view(0, 0).unwrap();
    assert_fails(
        model.request().input("x", &same).output_into("y", &same).infer(),
        InvalidRequest,
        &["overlaps"],
    );
}

#[test]
fn regions_have_a_limit_that_releasing_one_lifts() {
    let daemon = Daemon::start(&[]);
    let (client, memory) = (daemon.client(), NamedMemory::new(8));
    let register = || client.register_named(&memory.name(), 0, 8);
    let mut regions: Vec<_> = (0..1024).map(|_| register().unwrap()).collect();
    assert_fails(register(), Overloaded, &["1024 regions"]);
    regions.pop();
    register().unwrap();
}

#[test]
fn malformed_strings_and_settings() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (client, model) = daemon.open("identity");
    let cut = Input::bytes(DType::Bytes, &[2], b"\x01\0\0\0a\x09\0\0\0b");
    assert_fails(
        model.request().input("input", cut).infer(),
        InvalidRequest,
        &["expected 2 byte strings"],
    );
    let load = |options: LoadOptions| client.load("builtin:noop", &options);
    assert_fails(
        load(LoadOptions::new().set("max_bacth", "2")),
        InvalidRequest,
        &["did you mean `max_batch`"],
    );
    assert_fails(load(LoadOptions::new().max_batch(0)), InvalidRequest, &["from 1 to 65536"]);
    assert_fails(load(LoadOptions::new().name("a\nb")), InvalidRequest, &["control characters"]);
    assert_fails(
        client.load("/dev/null", &LoadOptions::new()),
        InvalidRequest,
        &["not a regular file"],
    );
}
