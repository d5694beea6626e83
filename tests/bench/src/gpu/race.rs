//! One model's contenders. None is timed before all have given the same answer.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, ensure};
use pillion::{AnyTensor, DType, LoadOptions, Response};
use pillion_memory::Runs;
use pillion_memory::device::{Gpu, Stream};
use pillion_suite::{OnDevice, Rig, eventually, fixture};
use tempfile::TempDir;

use super::{InProcess, Subject, cuda, finish, migraphx};
use crate::compare::{Call, Race, Schedule};

const TARGET_MICROS: f64 = 20.0;
const SCHEDULE: Schedule =
    Schedule { rounds: 40, turn: Duration::from_millis(100), warm_up: Duration::from_millis(20) };
/// cuDNN may choose another algorithm in each process.
const TOLERANCE: f32 = 1e-4;

pub fn run(rig: &Rig, gpu: Gpu, subject: &Subject) -> anyhow::Result<()> {
    let cache = TempDir::new()?;
    let daemon = rig.daemon_with(|command| {
        command.args(["--devices", &gpu.description().pci, "--cache-dir"]).arg(cache.path());
    });
    let options = LoadOptions::new().set("engine", format!("{:?}", rig.engine()));
    let (client, model) = daemon.load(subject.fixture, options.set("fallback", "false"));
    let names = [&*model.info().inputs[0].name, &*model.info().outputs[0].name];

    let count = subject.input_shape.iter().product();
    let values: Vec<f32> = (0..count).map(|index| (index % 13) as f32 / 6.0 - 1.0).collect();
    let input = OnDevice::floats(&client, gpu, subject.input_shape, &values);
    let output = OnDevice::empty(&client, gpu, DType::Float32, subject.output_shape);
    let served =
        || model.request().input(names[0], &input.view).output_into(names[1], &output.view).infer();
    once_compiled(served)?;

    let mut engine: Box<dyn InProcess> = if rig.api == "hip" {
        Box::new(migraphx::Bound::new(&only_program(cache.path())?, &input, &output)?)
    } else {
        let shapes = [subject.input_shape, subject.output_shape];
        Box::new(cuda::Bound::new(&fixture(subject.fixture), names, shapes, [&input, &output])?)
    };
    let mut stream = Stream::new(gpu)?;
    let mut direct = || engine.run(&mut stream).and_then(|()| finish(&mut stream));
    let mut through_daemon = || {
        let stats = *served()?.stats();
        ensure!(stats.fallback.is_none() && stats.bytes_copied == 0, "not in place: {stats:?}");
        Ok(())
    };
    let expected = answer_in(&output, &mut direct)?;
    check_agreement(&expected, &answer_in(&output, &mut through_daemon)?)?;
    time("Tensors on the GPU", [&mut direct, &mut through_daemon], Some(TARGET_MICROS))?;

    let pinned_input = gpu.allocate_pinned(input.span.len())?;
    let pinned_output = gpu.allocate_pinned(output.span.len())?;
    let shared = client.tensor(subject.input_shape, &values)?.freeze();
    pinned_input.write(0, AnyTensor::from(shared.clone()).as_bytes())?;
    let mut direct = || {
        stream.copy(&input.span, &pinned_input, Runs::one(0, 0, pinned_input.len()))?;
        engine.run(&mut stream)?;
        stream.copy(&pinned_output, &output.span, Runs::one(0, 0, pinned_output.len()))?;
        finish(&mut stream)
    };
    let served = || model.request().input(names[0], &shared).infer();
    check_agreement(&expected, &answer_in(&output, &mut direct)?)?;
    check_agreement(&expected, &served()?.get::<f32>(names[1])?)?;
    eventually("the daemon has pinned the client's memory", || {
        daemon.status()["pinned_bytes"].as_u64() > Some(0)
    });
    time("Tensors in pinned host memory", [&mut direct, &mut || Ok(served().map(drop)?)], None)
}

fn time(title: &str, calls: [Call<'_>; 2], most_added: Option<f64>) -> anyhow::Result<()> {
    if std::env::var_os("STAND_IN_MACHINE").is_some() {
        println!("{title}: the answers agree; stand-ins give no figures");
        return Ok(());
    }
    let mut race = Race::new();
    race.run(&SCHEDULE, calls)?;
    race.report(title, [("the engine in process", None), ("pillion", None)]);
    race.report_added(most_added);
    Ok(())
}

/// A model with free axes is compiled for the first shape that it sees, which can take minutes.
fn once_compiled(call: impl Fn() -> pillion::Result<Response>) -> pillion::Result<()> {
    loop {
        match call() {
            Err(error) if error.message().contains("not compiled yet") => {
                sleep(Duration::from_millis(100))
            }
            outcome => return outcome.map(drop),
        }
    }
}

/// The very program that the daemon runs.
fn only_program(cache: &Path) -> anyhow::Result<PathBuf> {
    let mut entries = cache.join("v1").read_dir()?;
    let first = entries.next().context("the daemon has cached no program")??;
    ensure!(entries.next().is_none(), "the daemon has cached several programs");
    Ok(first.path())
}

/// Spoils `output` first, so that the last call's answer cannot pass for this one's.
fn answer_in(
    output: &OnDevice,
    call: &mut dyn FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Vec<f32>> {
    let count = output.span.len() / size_of::<f32>();
    output.start_writing(vec![f32::NAN.to_le_bytes(); count]).wait()?;
    call()?;
    Ok(output.read())
}

fn check_agreement(expected: &[f32], got: &[f32]) -> anyhow::Result<()> {
    let is_near = |(expected, got): (&f32, &f32)| (expected - got).abs() <= TOLERANCE;
    ensure!(
        expected.len() == got.len() && expected.iter().zip(got).all(is_near),
        "the answers differ: {expected:?} in process, and then {got:?}"
    );
    Ok(())
}
