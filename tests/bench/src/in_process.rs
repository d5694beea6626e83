//! A model through the daemon, against the same ONNX Runtime library called from this process.
//!
//! The floor is the same session on a thread behind a bare socket, which any server would pay for.

use std::fmt::Debug;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use ort::environment::Environment;
use ort::session::{Session, SessionInputValue};
use ort::value::{PrimitiveTensorElementType, TensorRef};
use pillion::{Element, LoadOptions, Tensor};
use pillion_suite::{Daemon, fixture, onnxruntime_library, repository};

use crate::compare::{Race, Schedule, percentile};
use crate::figures;

/// Where a session's weights land in physical memory moves its speed by a few percent, so the
/// race is run with several sessions and daemons.
const FRESH_STARTS: usize = 5;
const SCHEDULE: Schedule =
    Schedule { rounds: 6, turn: Duration::from_millis(150), warm_up: Duration::from_millis(100) };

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
        race(
            &format!("minilm.{tokens}"),
            &format!("all-MiniLM-L6-v2, {tokens} tokens"),
            &fixture("minilm"),
            &[1, tokens],
            &inputs,
        )?;
    }
    Ok(())
}

pub fn sum() -> anyhow::Result<()> {
    let count = (32 << 20) / size_of::<f32>();
    let values = (0..count).map(|index| (index % 7) as f32 - 3.0).collect();
    race("sum.call", "The sum of 32 MiB", &fixture("sum"), &[1, count], &[("x", values)])
}

pub fn resnet() -> anyhow::Result<()> {
    let pixels = (0..3 * 224 * 224).map(|index| (index % 251) as f32 / 125.0 - 1.0).collect();
    let path = repository().join(".cache/resnet/resnet18.onnx");
    race("resnet.call", "ResNet-18, one picture", &path, &[1, 3, 224, 224], &[("pixels", pixels)])
}

/// Gives a call on 8 tokens.
pub fn minilm_session(
    threads: usize,
    spins: bool,
) -> anyhow::Result<impl FnMut() -> anyhow::Result<()>> {
    let open = || -> ort::Result<_> {
        let builder = Session::builder(&ENVIRONMENT)?.with_intra_threads(threads)?;
        builder.with_intra_op_spinning(spins)?.commit_from_file(fixture("minilm"))
    };
    let mut session = open().map_err(|cause| anyhow!("{cause}"))?;
    let inputs = ["input_ids", "attention_mask", "token_type_ids"]
        .map(|name| (name, &[1, 8][..], &[1_i64; 8][..]));
    Ok(move || run_on(&mut session, inputs.into_iter()).map(drop))
}

/// Every contender has its default threads, and reads the very same pages of input.
fn race<T>(
    figure: &str,
    title: &str,
    path: &Path,
    shape: &[usize],
    inputs: &[(&'static str, Vec<T>)],
) -> anyhow::Result<()>
where
    T: Element + PrimitiveTensorElementType + Debug,
{
    let (mut race, mut outside) = (Race::new(), Vec::new());
    for _ in 0..figures::rounds(FRESH_STARTS) {
        let daemon = Daemon::configured("");
        let client = daemon.client();
        let model = client.load(path, &LoadOptions::new())?;
        race.servers = vec![daemon.pid()];
        let shared =
            inputs.iter().map(|(name, values)| Ok((*name, client.tensor(shape, values)?.freeze())));
        let shared: Vec<_> = shared.collect::<pillion::Result<_>>()?;
        let request = shared
            .iter()
            .fold(model.request(), |request, (name, tensor)| request.input(name, tensor));
        let (output, first) = (&model.info().outputs[0].name, request.infer()?);
        let place = client.empty::<f32>(first.get_any(output)?.shape())?;
        let request = shared
            .iter()
            .fold(model.request(), |request, (name, tensor)| request.input(name, tensor));
        let mut call = request.output_into(output, place).prepare()?;
        let mut served = || -> anyhow::Result<f32> {
            let sent = Instant::now();
            let response = call.run()?;
            outside.push(sent.elapsed().as_secs_f64() * 1e6 - response.stats().compute_us);
            Ok(response.get::<f32>(output)?[0])
        };
        let mut session = open(path)?;
        ensure!((run(&mut session, &shared)? - served()?).abs() < 1e-4, "the two sides disagree");

        let (mut near, far) = UnixStream::pair()?;
        let (far_session, far_inputs) = (open(path)?, shared.clone());
        let server = std::thread::spawn(move || serve(far, far_session, &far_inputs));
        let mut behind_socket =
            || Ok(near.write_all(&[0]).and_then(|()| near.read_exact(&mut [0]))?);
        let mut direct = || run(&mut session, &shared).map(drop);
        race.run(&SCHEDULE, [&mut direct, &mut behind_socket, &mut || served().map(drop)])?;
        drop(near);
        server.join().map_err(|_| anyhow!("the socket's thread crashed"))??;
    }
    let behind_socket = "the same on a thread behind a bare socket";
    race.report(title, ["ONNX Runtime in process", behind_socket, "pillion, prepared"]);
    println!(
        "  {:<48}{:>10.1}",
        "  of which outside the engine",
        percentile(outside.into_iter(), 50)
    );
    race.record(figure, 2)
}

fn open(path: &Path) -> anyhow::Result<Session> {
    let session =
        Session::builder(&ENVIRONMENT).and_then(|mut builder| builder.commit_from_file(path));
    session.map_err(|cause| anyhow!("{cause}"))
}

/// Gives the first number of the answer.
fn run<T>(session: &mut Session, inputs: &[(&str, Tensor<T>)]) -> anyhow::Result<f32>
where
    T: Element + PrimitiveTensorElementType + Debug,
{
    run_on(session, inputs.iter().map(|(name, tensor)| (*name, tensor.shape(), &tensor[..])))
}

fn run_on<'a, T: PrimitiveTensorElementType + Debug + Clone + 'static>(
    session: &mut Session,
    inputs: impl Iterator<Item = (&'a str, &'a [usize], &'a [T])>,
) -> anyhow::Result<f32> {
    let views = inputs.map(|(name, shape, values)| {
        Ok((name, SessionInputValue::from(TensorRef::from_array_view((shape, values))?)))
    });
    let outputs = views.collect::<ort::Result<Vec<_>>>().and_then(|views| session.run(views));
    let first = outputs.and_then(|outputs| Ok(outputs[0].try_extract_tensor::<f32>()?.1[0]));
    first.map_err(|cause| anyhow!("{cause}"))
}

/// The least that any server which sleeps on a socket must do.
fn serve<T>(
    mut socket: UnixStream,
    mut session: Session,
    inputs: &[(&str, Tensor<T>)],
) -> anyhow::Result<()>
where
    T: Element + PrimitiveTensorElementType + Debug,
{
    while socket.read_exact(&mut [0]).is_ok() {
        run(&mut session, inputs)?;
        socket.write_all(&[0])?;
    }
    Ok(())
}
