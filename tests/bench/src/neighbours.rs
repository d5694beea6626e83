//! Other processes that use the daemon during a measurement: floods and cameras.

use std::collections::VecDeque;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use pillion::{AnyTensor, Client, ConnectOptions, ErrorKind, Model, Pending, Request};
use pillion_suite::Daemon;

pub const NEIGHBOUR: &str = "--neighbour";
pub const FRAME_TIME: Duration = Duration::from_nanos(1_000_000_000 / 30);
const CONNECTIONS: usize = 16;
const IN_FLIGHT_ON_EACH: usize = 16;

/// It works until it is stopped or dropped.
pub struct Neighbour(Child);

/// One row for `minilm` or `ocr_cls`, in shared memory.
pub struct Call {
    model: Model,
    inputs: Vec<(String, AnyTensor)>,
}

impl Neighbour {
    /// `role` is `flood` or `camera`.
    pub fn start(daemon: &Daemon, role: &str, name: &str, model: &str) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([NEIGHBOUR, role, name, model]).env("PILLION_SOCKET", daemon.socket());
        Ok(Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?))
    }

    /// For a camera, each frame's age in milliseconds when its answer came, or `None` if dropped.
    pub fn stop(mut self) -> anyhow::Result<Vec<Option<f64>>> {
        drop(self.0.stdin.take());
        let report = std::io::read_to_string(self.0.stdout.take().context("no output")?)?;
        ensure!(self.0.wait()?.success(), "a neighbour failed");
        Ok(report.lines().map(|line| line.parse().ok()).collect())
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Call {
    pub fn new(client: &Client, model: &str) -> pillion::Result<Self> {
        let model = client.model(model)?;
        let row = || match &*model.info().inputs[0].name {
            "input_ids" => client.tensor(&[1, 8], &[1_i64; 8]).map(|tokens| tokens.freeze().into()),
            _ => client
                .tensor(&[1, 3, 48, 192], &vec![0.5_f32; 3 * 48 * 192])
                .map(|image| image.freeze().into()),
        };
        let inputs = model.info().inputs.iter().map(|spec| Ok((spec.name.clone(), row()?)));
        Ok(Self { inputs: inputs.collect::<pillion::Result<_>>()?, model })
    }

    pub fn request(&self) -> Request<'_> {
        self.inputs
            .iter()
            .fold(self.model.request(), |request, (name, tensor)| request.input(name, tensor))
    }
}

/// The neighbour's side.
pub fn play(arguments: &[String]) -> anyhow::Result<()> {
    let [role, name, model] = arguments else { bail!("expected a role, a name and a model") };
    let input = std::thread::spawn(|| std::io::stdin().read(&mut [0]));
    let open = || Call::new(&ConnectOptions::new().name(name).connect()?, model);
    let is_over = || input.is_finished();
    if role == "camera" {
        return Ok(film(&open()?, is_over)?);
    }
    std::thread::scope(|scope| {
        let threads = [(); CONNECTIONS].map(|()| scope.spawn(|| flood(&open()?, is_over)));
        threads
            .into_iter()
            .try_for_each(|thread| Ok(thread.join().ok().context("a flood crashed")??))
    })
}

fn flood(call: &Call, is_over: impl Fn() -> bool) -> pillion::Result<()> {
    let mut in_flight = VecDeque::new();
    while !is_over() {
        in_flight.push_back(call.request().submit()?);
        if in_flight.len() == IN_FLIGHT_ON_EACH {
            in_flight.pop_front().map(Pending::wait).transpose()?;
        }
    }
    Ok(())
}

/// A frame's age counts from when it was due, so a camera that is held up is not flattered.
fn film(call: &Call, is_over: impl Fn() -> bool) -> pillion::Result<()> {
    let (mut in_flight, mut due, mut report) =
        (VecDeque::<(Instant, Pending)>::new(), Instant::now(), String::new());
    while !is_over() {
        in_flight.push_back((due, call.request().latest_only("").submit()?));
        due += FRAME_TIME;
        while let Some((_, oldest)) = in_flight.front()
            && oldest.wait_for(due.duration_since(Instant::now()))?
        {
            let Some((taken, pending)) = in_flight.pop_front() else { break };
            report += &match pending.wait() {
                Err(error) if error.kind() == ErrorKind::Cancelled => "dropped\n".into(),
                outcome => outcome.map(|_| format!("{}\n", taken.elapsed().as_secs_f64() * 1e3))?,
            };
        }
        std::thread::sleep(due.duration_since(Instant::now()));
    }
    print!("{report}");
    Ok(())
}
