//! Real daemons and clients on machines with GPUs. The GPUs are stand-ins, except that
//! `make test-gpu` runs the tests under `any_gpu` on a real one.

mod answers;
mod any_gpu;
mod c_api;
mod cache;
mod compile_child;
mod compiling;
mod cuda;
mod demo;
mod detectors;
mod device_outputs;
mod faults;
mod frames;
mod freeing;
mod graphs;
mod launches;
mod layouts;
mod migraphx_releases;
mod padded_axes;
mod regions;
mod runtimes;
mod saved;
mod sequences;
mod several;
mod sharing;
mod verdicts;

use std::sync::atomic::{AtomicUsize, Ordering};

use pillion::{Client, Input, LoadOptions, Model, Replay, Response};
use pillion_suite::{Daemon, Rig, eventually, fixture, floats, one_gpu};
use stand_in_machine::Spec;

/// The load ends when its programs are ready, and only they answer.
fn compiled(rows: u32) -> LoadOptions {
    LoadOptions::new().max_batch(rows).set("fallback", "false")
}

/// A fixture on ONNX Runtime's CPU engine, whose answers are the right ones.
fn on_cpu(client: &Client, name: &str) -> Model {
    client
        .load(
            fixture(name),
            &LoadOptions::new().set("engine", "'onnxruntime'").name(format!("{name} on the CPU")),
        )
        .unwrap()
}

/// The shapes and options of each compile for a GPU so far.
fn compiles(rig: &Rig) -> Vec<String> {
    let events = rig.machine().events_at("compile");
    events.iter().filter_map(|event| Some(event.detail.strip_prefix("gpu ")?.to_owned())).collect()
}

/// How often the daemon itself has come to `point`, which its children do too.
fn count(rig: &Rig, daemon: &Daemon, point: &str) -> usize {
    rig.machine().events_at(point).iter().filter(|event| event.pid == daemon.pid()).count()
}

fn notes(daemon: &Daemon, model: &str) -> String {
    daemon.model_status(model)["notes"].to_string()
}

fn random_floats(random: &mut fastrand::Rng, shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product()).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// For a model whose one input is `x`.
fn call(model: &Model, shape: &[usize], x: &[f32]) -> pillion::Result<Response> {
    model.request().input("x", Input::slice(shape, x)).infer()
}

/// Repeats a call until it is replayed.
#[track_caller]
fn until_replayed(mut call: impl FnMut() -> pillion::Result<pillion::Stats>) {
    eventually("it is replayed", || call().unwrap().replay == Some(Replay::Replayed));
}

/// Why the model's runs have no graph.
fn replay_reason(daemon: &Daemon, model: &str) -> String {
    daemon.model_status(model)["replay"]["reason"].to_string()
}

/// Calls a fixture that doubles `x`, and checks its answer.
#[track_caller]
fn call_double(model: &Model, rows: usize, length: usize) -> pillion::Result<pillion::Stats> {
    // No two calls have the same values, so a stale answer shows.
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let first = CALLS.fetch_add(1, Ordering::Relaxed) % 1000;
    let x: Vec<f32> = (first..first + rows * length).map(|at| at as f32).collect();
    let response = call(model, &[rows, length], &x)?;
    assert_eq!(floats(&response, "y"), doubled(&x));
    Ok(*response.stats())
}

/// Calls the `pair` fixture, and checks its first output.
#[track_caller]
fn call_pair(model: &Model, rows: usize) -> pillion::Result<pillion::Stats> {
    let x: Vec<f32> = (0..rows * 3).map(|at| at as f32).collect();
    let response = model
        .request()
        .input("a", Input::slice(&[rows, 3], &x))
        .input("b", Input::slice(&[rows, 3], &x))
        .infer()?;
    assert_eq!(floats(&response, &model.info().outputs[0].name), doubled(&x));
    Ok(*response.stats())
}

fn doubled(x: &[f32]) -> Vec<f32> {
    x.iter().map(|x| 2.0 * x).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    let far = actual.iter().zip(expected).find(|(a, b)| (*a - *b).abs() > 1e-3 || a.is_nan());
    assert_eq!(far, None);
}
