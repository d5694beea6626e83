//! Models that were exported with a fixed batch of 1.

use pillion::{ErrorKind, Input, LoadOptions, Model};
use pillion_suite::{Daemon, assert_fails, eventually, fixture};
use rustix::process::Signal;

use crate::{floats, full_batches, submit_row};

/// For a `one_row` fixture that was loaded with full batches of two.
#[track_caller]
fn assert_two_clients_share_a_batch(daemon: &Daemon, name: &str) {
    let clients = [daemon.open(name), daemon.open(name)];
    let submit = |model: &Model, x: [f32; 3]| {
        model.request().input("x", Input::slice(&[1, 3, 1], &x)).submit().unwrap()
    };
    let pending = [submit(&clients[0].1, [1., 2., 3.]), submit(&clients[1].1, [0., 1., 0.])];
    for (pending, expected) in pending.into_iter().zip([[17., 19.], [10., 21.]]) {
        let response = pending.wait().unwrap();
        assert_eq!(response.get::<f32>("y").unwrap().shape(), [1, 2]);
        assert_eq!((floats(&response, "y"), response.stats().batch_size), (expected.into(), 2));
    }
}

#[test]
fn requests_share_a_batch_wherever_the_weights_lie() {
    let daemon = Daemon::start(&[]);
    for name in ["one_row", "one_row_external"] {
        let (_client, model) = daemon.load(name, full_batches(2));
        let notes = &model.info().notes;
        assert!(notes.iter().any(|note| note.contains("was freed")), "{notes:?}");
        assert_two_clients_share_a_batch(&daemon, name);
    }
}

#[test]
fn clients_see_the_model_as_it_was_exported() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("one_row", LoadOptions::new());
    assert_eq!(model.info().max_batch, Some(32));
    assert_eq!(model.info().inputs[0].shape, Some(vec![1, 3, 1]));
    assert_eq!(model.info().outputs[0].shape, Some(vec![1, 2]));
    for rows in [0, 2] {
        let x = vec![0_f32; 3 * rows];
        let outcome = model.request().input("x", Input::slice(&[rows, 3, 1], &x)).infer();
        assert_fails(outcome, ErrorKind::InvalidRequest, &["[1, 3, 1]"]);
    }

    let load = |options: LoadOptions| client.load(fixture("one_row"), &options).unwrap();
    assert_eq!(load(LoadOptions::new()).info().name, "one_row");
    for options in [LoadOptions::new().set("batch", "false"), LoadOptions::new().max_batch(1)] {
        let plain = load(options);
        let info = plain.info();
        assert_eq!((info.max_batch, info.fingerprint), (None, model.info().fingerprint));
        assert!(!info.notes.concat().contains("freed"), "{:?}", info.notes);
    }
}

#[test]
fn a_model_that_freeing_would_break_is_served_as_it_is_and_says_how_to_export() {
    let daemon = Daemon::start(&[]);
    for (name, reason, x, expected) in [
        ("one_row_folded", "through Reshape", [1., 2., 3., 4.], [1., 3., 2., 4.]),
        ("one_row_mixing", "MatMul works across the rows", [1., 0., 0., 1.], [2., 0., 0., 2.]),
        ("one_row_changed", "another shape than the file", [0.; 4], [0.25; 4]),
    ] {
        let (_client, model) = daemon.load(name, LoadOptions::new());
        assert_eq!(model.info().max_batch, None);
        assert_eq!(floats(&submit_row(&model, &x).wait().unwrap(), "y"), expected);
        let notes = daemon.model_status(name)["notes"].to_string();
        for words in ["not batched: ", reason, "dynamic_shapes"] {
            assert!(notes.contains(words), "{notes}");
        }
    }
}

#[test]
fn it_is_still_batched_after_a_crash_and_after_sleep() {
    let daemon = Daemon::configured("model_memory = 0");
    let (_client, _model) = daemon.load("one_row", full_batches(2));
    daemon.crash(Signal::KILL);
    assert_two_clients_share_a_batch(&daemon, "one_row");

    let (_other_client, _other_model) = daemon.load("double", LoadOptions::new());
    eventually("it sleeps", || daemon.model_status("one_row")["state"] == "asleep");
    assert_two_clients_share_a_batch(&daemon, "one_row");
}
