//! A process of a fleet on a GPU. It calls with tensors on the host, and checks its answers.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pillion::{Client, DType, Input, Prepared, Replay, Response};
use pillion_memory::device::Stream;
use pillion_memory::{Runs, Span};
use pillion_suite::{Rig, on_each_gpu};

use super::first_gpu;
use super::peer::{Peer, Plan};
use super::served::{self, Replays};
use super::subject::{Subject, floats};

pub const MEMBER: &str = "--gpu-member";
/// Checking and changing the inputs is not timed, but it does count against the throughput.
const CALLS_FOR_EACH_CHECK: usize = 100;

trait Caller {
    fn write(&mut self, subject: &Subject, first: usize, rows: usize) -> Result<()>;
    /// Gives whether it was replayed.
    fn call(&mut self) -> Result<&'static str>;
    fn answer(&self, subject: &Subject) -> Result<Vec<f32>>;
}

/// Each tensor has a pinned twin, and the copies are queued with the run.
struct OwnSession {
    peer: Peer,
    on_gpu: Vec<Span>,
    pinned: Vec<Span>,
}

struct Shared {
    prepared: Prepared,
    last: Option<Response>,
}

/// The role is `pillion`, `replayed` or `plain`, then the model's folder, the rows of a call, and
/// the folder of compiled programs.
pub fn serve(role: &[String]) -> Result<()> {
    let [way, folder, rows, programs] = role else { bail!("expected a role") };
    let subject = Subject::read(Path::new(folder))?;
    let plan = Plan { subject: &subject, rows: rows.parse()?, programs: Path::new(programs) };
    on_each_gpu(|rig| {
        let outcome = match way.as_str() {
            "pillion" => Shared::open(plan).and_then(|caller| obey(caller, plan)),
            _ => OwnSession::open(rig, plan, way == "replayed").and_then(|own| obey(own, plan)),
        };
        if let Err(cause) = outcome {
            eprintln!("a member ({way}) failed: {cause:#}");
            std::process::exit(1);
        }
    });
    Ok(())
}

/// Takes the orders of [`crate::fleet::Fleet`].
fn obey(mut caller: impl Caller, Plan { subject, rows, .. }: Plan<'_>) -> Result<()> {
    // Members begin at different rows, so that one which gets another's answer notices.
    let mut first = std::process::id() as usize;
    let (mut times, mut replays) = (Vec::new(), Replays::default());
    for line in io::stdin().lines() {
        let line = line?;
        let Some((seconds, rate)) = line.split_once(' ') else {
            let said = match line.as_str() {
                "replays" => std::mem::take(&mut replays).words(),
                _ => times.iter().map(|time| format!("{time:.2} ")).collect(),
            };
            println!("{said}");
            continue;
        };
        let (mut due, period) =
            (Instant::now(), Duration::try_from_secs_f64(1.0 / rate.parse::<f64>()?));
        let until = due + Duration::from_secs_f64(seconds.parse()?);
        times.clear();
        while times.is_empty() || Instant::now() < until {
            first += 1;
            caller.write(subject, first, rows)?;
            for _ in 0..CALLS_FOR_EACH_CHECK {
                // A late call puts the next one off, or a slow side would be judged by its backlog.
                if let Ok(period) = period {
                    due = Instant::now().max(due + period);
                    std::thread::sleep(due.duration_since(Instant::now()));
                }
                let called = Instant::now();
                let outcome = caller.call()?;
                let answered = Instant::now();
                times.push((answered - called).as_secs_f64() * 1e6);
                replays.add(outcome, 1);
                if answered >= until {
                    break;
                }
            }
            subject.check(first, rows, &caller.answer(subject)?)?;
        }
        println!();
    }
    Ok(())
}

impl OwnSession {
    fn open(rig: &Rig, plan: Plan<'_>, replays: bool) -> Result<Self> {
        let (gpu, mut on_gpu, mut pinned) = (first_gpu(rig)?, Vec::new(), Vec::new());
        let mut stream = Stream::new(gpu)?;
        for samples in &plan.subject.tensors {
            let size = samples.size(plan.rows);
            let (tensor, twin) = (gpu.allocate(size)?, gpu.allocate_pinned(size)?);
            stream.zero(&tensor)?;
            on_gpu.push(tensor);
            pinned.push(twin);
        }
        stream.wait()?;
        Ok(Self { peer: Peer::open(rig, plan, &on_gpu, replays)?, on_gpu, pinned })
    }
}

impl Caller for OwnSession {
    fn write(&mut self, subject: &Subject, first: usize, rows: usize) -> Result<()> {
        let mut inputs = subject.inputs().iter().zip(&self.pinned);
        inputs.try_for_each(|(samples, twin)| Ok(twin.write(0, &samples.rows(first, rows))?))
    }

    fn call(&mut self) -> Result<&'static str> {
        let (whole, last) = (|span: &Span| Runs::one(0, 0, span.len()), self.pinned.len() - 1);
        for (tensor, twin) in self.on_gpu.iter().zip(&self.pinned).take(last) {
            self.peer.stream.copy(tensor, twin, whole(twin))?;
        }
        self.peer.run()?;
        self.peer.stream.copy(&self.pinned[last], &self.on_gpu[last], whole(&self.pinned[last]))?;
        self.peer.finish()?;
        Ok(if self.peer.is_replayed { Replay::Replayed.name() } else { "plain" })
    }

    fn answer(&self, _: &Subject) -> Result<Vec<f32>> {
        Ok(floats(&self.pinned.last().context("no output")?.to_vec()))
    }
}

impl Shared {
    fn open(Plan { subject, rows, .. }: Plan<'_>) -> Result<Self> {
        let client = Client::connect()?;
        let model = client.model(&subject.name())?;
        let mut request = model.request();
        for samples in subject.inputs() {
            let shape = samples.shape(rows);
            let input: Input = match samples.dtype {
                DType::Int64 => client.empty::<i64>(&shape)?.into(),
                _ => client.empty::<f32>(&shape)?.into(),
            };
            request = request.input(&samples.name, input);
        }
        let output = client.empty::<f32>(&subject.output().shape(rows))?;
        Ok(Self {
            prepared: request.output_into(&subject.output().name, output).prepare()?,
            last: None,
        })
    }
}

impl Caller for Shared {
    fn write(&mut self, subject: &Subject, first: usize, rows: usize) -> Result<()> {
        self.last = None;
        for samples in subject.inputs() {
            let (name, bytes) = (&samples.name, samples.rows(first, rows));
            if samples.dtype == DType::Int64 {
                let values = bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes);
                self.prepared.input_mut(name)?.copy_from_slice(&Vec::from_iter(values));
            } else {
                self.prepared.input_mut(name)?.copy_from_slice(&floats(&bytes));
            }
        }
        Ok(())
    }

    fn call(&mut self) -> Result<&'static str> {
        // A run writes over the last answer, which must have gone by then.
        self.last = None;
        Ok(served::outcome(self.last.insert(self.prepared.run()?).stats()))
    }

    fn answer(&self, subject: &Subject) -> Result<Vec<f32>> {
        Ok(self.last.as_ref().context("no answer")?.get::<f32>(&subject.output().name)?.to_vec())
    }
}
