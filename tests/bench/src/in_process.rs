//! A model through the daemon, against the same ONNX Runtime library called from this process.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use ort::environment::Environment;
use ort::session::{Session, SessionInputValue};
use ort::value::{PrimitiveTensorElementType, TensorRef};
use pillion::{Element, LoadOptions};
use pillion_suite::{Daemon, fixture, onnxruntime_library};

use crate::compare::{Contender, Schedule, compare};

const TARGET: f64 = 1.03;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    ort::init_from(onnxruntime_library()).unwrap().with_telemetry(false).build().unwrap()
});

pub fn minilm() -> anyhow::Result<()> {
    for tokens in [8, 128] {
        let inputs = [
            ("input_ids", (2000..2000 + tokens as i64).collect()),
            ("attention_mask", vec![1_i64; tokens]),
            ("token_type_ids", vec![0; tokens]),
        ];
        race(&format!("all-MiniLM-L6-v2, {tokens} tokens"), "minilm", [1, tokens], &inputs)?;
    }
    Ok(())
}

pub fn sum() -> anyhow::Result<()> {
    let count = (32 << 20) / size_of::<f32>();
    let values = (0..count).map(|index| (index % 7) as f32 - 3.0).collect();
    race("The sum of 32 MiB", "sum", [1, count], &[("x", values)])
}

/// Both sides use their default threads, and have their inputs ready in their own memory.
fn race<T>(
    title: &str,
    name: &str,
    shape: [usize; 2],
    inputs: &[(&str, Vec<T>)],
) -> anyhow::Result<()>
where
    T: Element + PrimitiveTensorElementType + Debug,
{
    let failed = |cause: ort::Error| anyhow!("{cause}");
    let mut session = Session::builder(&ENVIRONMENT)
        .and_then(|mut builder| builder.commit_from_file(fixture(name)))
        .map_err(failed)?;
    let mut direct = || -> anyhow::Result<f32> {
        let view =
            |values| TensorRef::from_array_view((shape, values)).map(SessionInputValue::from);
        let views: ort::Result<Vec<_>> =
            inputs.iter().map(|(name, values)| Ok((*name, view(&values[..])?))).collect();
        let outputs = session.run(views.map_err(failed)?).map_err(failed)?;
        Ok(outputs[0].try_extract_tensor::<f32>().map_err(failed)?.1[0])
    };

    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load(name, LoadOptions::new());
    let shared =
        inputs.iter().map(|(name, values)| Ok((*name, client.tensor(&shape, values)?.freeze())));
    let shared: Vec<_> = shared.collect::<pillion::Result<_>>()?;
    let mut outside = Vec::new();
    let mut served = || -> anyhow::Result<f32> {
        let request = shared
            .iter()
            .fold(model.request(), |request, (name, tensor)| request.input(name, tensor));
        let sent = Instant::now();
        let response = request.infer()?;
        outside.push(sent.elapsed().as_secs_f64() * 1e6 - response.stats().compute_us);
        Ok(response.get::<f32>(&model.info().outputs[0].name)?[0])
    };
    ensure!((direct()? - served()?).abs() < 1e-4, "the two sides disagree");

    let schedule = Schedule {
        rounds: 40,
        turn: Duration::from_millis(200),
        warm_up: Duration::from_millis(100),
    };
    compare(
        title,
        &schedule,
        &mut [
            Contender {
                name: "ONNX Runtime in process",
                target: None,
                call: &mut || direct().map(drop),
            },
            Contender { name: "pillion", target: Some(TARGET), call: &mut || served().map(drop) },
        ],
    )?;
    outside.sort_by(f64::total_cmp);
    println!("  {:<48}{:>10.1}", "of which outside the engine", outside[outside.len() / 2]);
    Ok(())
}
