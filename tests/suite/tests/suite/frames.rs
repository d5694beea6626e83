//! The setting `preprocess`. tests/python/test_frames.py has the arithmetic, on many graphs.

use pillion::{DType, ErrorKind, Input, LoadOptions, Model, Pending};
use pillion_suite::{Daemon, assert_fails, eventually, fixture};
use rustix::process::Signal;

use crate::{floats, full_batches};

const BGR: &str = "{ mean = [1, 2, 3], scale = [1, 0.5, 0.25], swap_rb = true }";

/// A frame of one line.
fn submit_line(model: &Model, pixels: &[[u8; 3]]) -> Pending {
    let frame = Input::slice(&[1, 1, pixels.len(), 3], pixels.as_flattened());
    model.request().input("x", frame).submit().unwrap()
}

/// For `picture`, which was exported for one row and has external weights.
#[track_caller]
fn assert_frames_of_two_widths_share_a_batch(daemon: &Daemon) {
    let clients = [daemon.open("picture"), daemon.open("picture")];
    let pending = [
        submit_line(&clients[0].1, &[[7, 6, 255]]),
        submit_line(&clients[1].1, &[[3, 2, 1], [11, 0, 0]]),
    ];
    let expected = [&[254., 20., 100.][..], &[0., -1., 0., -10., 0., 200.]];
    for (pending, expected) in pending.into_iter().zip(expected) {
        let response = pending.wait().unwrap();
        assert_eq!(response.get::<f32>("y").unwrap().shape(), [1, 3, 1, expected.len() / 3]);
        assert_eq!((floats(&response, "y"), response.stats().batch_size), (expected.into(), 2));
    }
}

#[test]
fn frames_are_padded_and_batched_also_after_a_crash_and_after_sleep() {
    let daemon = Daemon::configured("model_memory = 0");
    let (_client, model) =
        daemon.load("picture", full_batches(2).set("preprocess", BGR).pad(2, &[8]));
    let input = &model.info().inputs[0];
    assert_eq!((input.dtype, &input.shape), (Some(DType::UInt8), &Some(vec![1, -1, -1, 3])));
    assert_eq!(input.axis_names, ["", "height", "width", ""]);
    assert_frames_of_two_widths_share_a_batch(&daemon);

    daemon.crash(Signal::KILL);
    assert_frames_of_two_widths_share_a_batch(&daemon);

    let (_other_client, _other_model) = daemon.load("double", LoadOptions::new());
    eventually("it sleeps", || daemon.model_status("picture")["state"] == "asleep");
    assert_frames_of_two_widths_share_a_batch(&daemon);
}

#[test]
fn loads_share_a_model_only_if_they_preprocess_alike() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let plain = client.load(fixture("picture"), &LoadOptions::new()).unwrap();
    let [one, again, two] = ["1", "1.0", "2"].map(|mean| {
        client.load(fixture("picture"), &LoadOptions::new().set("preprocess.mean", mean)).unwrap()
    });
    assert_eq!(one.info().name, again.info().name);
    let [a, b, c] = [&plain, &one, &two].map(|model| model.info().fingerprint);
    assert!(a != b && b != c && a != c);

    let answer = |model| floats(&submit_line(model, &[[3; 3]]).wait().unwrap(), "y");
    assert_eq!([answer(&one), answer(&two)], [[2., 20., 200.], [1., 10., 100.]]);
    let unprepared = one.request().input("x", Input::slice(&[1, 3, 1, 1], &[0_f32; 3])).infer();
    assert_fails(unprepared, ErrorKind::InvalidRequest, &["uint8"]);
}

#[test]
fn a_reload_applies_a_changed_setting_and_refuses_a_wrong_one() {
    let text = |mean| {
        let path = fixture("picture");
        format!("[models.m]\npath = {path:?}\n[models.m.preprocess]\nmean = {mean}")
    };
    let daemon = Daemon::configured(&text("1"));
    let (_client, model) = daemon.open("m");
    let red = || floats(&submit_line(&model, &[[9; 3]]).wait().unwrap(), "y")[0];
    assert_eq!(red(), 8.);
    assert!(!daemon.reconfigure(&text("nan")));
    assert!(daemon.reconfigure(&text("4")));
    eventually("the new mean is in use", || red() == 5.);
}

#[test]
fn a_setting_that_does_not_fit_is_refused_with_the_cause() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let too_many = format!("{{ mean = {:?} }}", [0; 257]);
    for (name, setting, cause) in [
        ("picture", "{ mean = [1, 2] }", "`mean` is for 2 channels, but input \"x\" float32"),
        ("picture", "{ scale = [1, 2, 3, 4] }", "has 3 on axis 1"),
        ("picture", "{ mean = [] }", "`mean` takes 1 to 256 numbers"),
        ("picture", &too_many, "`mean` takes 1 to 256 numbers"),
        ("picture", "{ std = [1, 0, 1] }", "`std` must not be zero"),
        ("picture", "{ std = 1e-60 }", "`std` must not be zero"),
        ("picture", "{ mean = nan }", "`mean` must be finite as a float32, got NaN"),
        ("picture", "{ scale = 1e60 }", "`scale` must be finite"),
        ("picture", "{ scale = 1, std = 1 }", "not both"),
        ("picture", "{ mean = 'grey' }", "expected a number, or a list"),
        ("picture", "{ means = 1 }", "did you mean `mean`?"),
        ("picture", "{ layout = 'hwc' }", "did you mean `nhwc`?"),
        ("picture", "true", "expected a table such as"),
        ("picture", "{ input = 'image' }", "no input \"image\"; its inputs are [\"x\"]"),
        ("conv", "{ swap_rb = true }", "`swap_rb` needs 3 or 4 channels"),
        ("double", "{}", "must have 4 axes, but it is \"x\" float32 [-1, -1]"),
        ("lookup", "{}", "must hold floats, but it is \"ids\" int64"),
        ("pair", "{}", "no input holds floats on 4 axes"),
    ] {
        let outcome = client.load(fixture(name), &LoadOptions::new().set("preprocess", setting));
        assert_fails(outcome, ErrorKind::InvalidRequest, &["preprocess", cause]);
    }
    let builtin = client.load("builtin:identity", &LoadOptions::new().set("preprocess", "{}"));
    assert_fails(builtin, ErrorKind::InvalidRequest, &["preprocess: a built-in model"]);
}
