//! The self-test's client. It runs in a child process, since it calls the driver too.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pillion::{Client, ConnectOptions, DType, Device, Input, LoadOptions, Model, Replay, Stats};
use pillion_memory::device::{Api, Cause, Gpu, Stream};
use pillion_models::child;
use pillion_runtime::observe::Status;
use rustix::process::{Resource, getrlimit};

use super::super::finding::Finding;
use super::super::probe::GpuEngine;
use super::binding::{Binding, compare};
use super::buffer::{Buffer, Kind, pinned};
use super::model::{self, INPUT, OUTPUT, ROW_BYTES, WIDTH};
use super::priority;
use super::step::{Loss, Outcome, Plan, REPORT_IT, Step};
use super::workspace::{MODEL_FILE, SOCKET_FILE};

const TIME_TO_PIN: Duration = Duration::from_secs(3);
const TIME_TO_FILL_A_BATCH: Duration = Duration::from_secs(10);
const TIME_TO_CAPTURE: Duration = Duration::from_secs(20);
/// Each has new values, so that a graph which gives an old answer shows.
const REPLAYS: usize = 3;
const BENCHMARK_TIME: Duration = Duration::from_secs(1);
const WARM_UP_CALLS: usize = 10;
/// Fills that keep a stream busy for much longer than a request takes.
const BUSY_WORK: (usize, usize) = (64, 32 << 20);

/// The model's name on the GPU.
const ON_GPU: &str = "on-gpu";

struct Tester {
    client: Client,
    gpu: Gpu,
    device: Device,
    on_gpu: Model,
    /// The same, but a request waits for a second one.
    in_pairs: Model,
    on_cpu: Model,
}

/// Marks a failure to share memory, as against one to compute with it.
#[derive(Debug, thiserror::Error)]
#[error("the memory cannot be shared")]
struct Refusal;

/// Reports on [`Step::Load`], and then on each of the plan's steps.
pub fn run(plan: &str, folder: &Path) -> Result<()> {
    // SAFETY: no other thread exists yet.
    unsafe { pillion_gpu::keep_priorities() };
    child::begin()?;
    let (plan, started): (Plan, _) = (serde_json::from_str(plan)?, Instant::now());
    let options = ConnectOptions::new().socket(folder.join(SOCKET_FILE));
    let connected = options.timeout(Step::Load.timeout()).connect();
    let report = |step: Step, taken: Result<Finding>| {
        let loss = taken.is_err().then(|| loss(&connected)).flatten();
        let finding = taken.unwrap_or_else(|error| {
            let is_refusal = error.is::<Refusal>() && loss.is_none();
            step.subject().problem(format!("{error:#}"), step.fix(is_refusal))
        });
        Ok(child::report(&Outcome { finding, loss })?)
    };
    let (client, file) = (connected.clone().map_err(Into::into), folder.join(MODEL_FILE));
    let tester = match client.and_then(|client| Tester::new(client, &plan, &file)) {
        Ok(tester) => tester,
        Err(error) => return report(Step::Load, Err(error)),
    };
    let (engine, seconds) = (&tester.on_gpu.info().engine, started.elapsed().as_secs_f32());
    let found = format!("ready on {engine} and on the CPU in {seconds:.1} s");
    report(Step::Load, Ok(Step::Load.subject().ok(found)))?;
    plan.steps.iter().try_for_each(|&step| report(step, tester.take(step)))
}

impl Tester {
    fn new(client: Client, plan: &Plan, file: &Path) -> Result<Self> {
        let load = |name: &str, engine: &str, wait| {
            let options = LoadOptions::new().name(name).max_batch(2).max_wait(wait);
            let options = options.set("engine", format!("{engine:?}")).set("fallback", "false");
            client.load(file, &options).with_context(|| format!("cannot load it on {engine}"))
        };
        let on_gpu = load(ON_GPU, &plan.engine.to_string(), Duration::ZERO)?;
        let in_pairs = load("in-pairs", &plan.engine.to_string(), TIME_TO_FILL_A_BATCH)?;
        let on_cpu = load("on-cpu", "onnxruntime", Duration::ZERO)?;
        let api = if plan.engine == GpuEngine::Migraphx { Api::Hip } else { Api::Cuda };
        let device = Device::open(&format!("{}:{}", api.name(), plan.pci))?;
        let gpu = api.gpus()?.iter().find(|gpu| gpu.description().pci == device.pci_address());
        let gpu = *gpu.context("a client does not see this GPU")?;
        Ok(Self { client, gpu, device, on_gpu, in_pairs, on_cpu })
    }

    fn take(&self, step: Step) -> Result<Finding> {
        let through = |kind| self.call(&self.binding(kind)?).map(|stats| describe(&stats));
        let found = match step {
            Step::Load => bail!("the model is loaded already"),
            Step::Arena => self.call_in_arena(),
            Step::Staged => through(Kind::Sealed),
            Step::Pinned => return self.call_until_pinned(),
            Step::Named => through(Kind::Named),
            Step::IpcHandle => through(Kind::IpcHandle),
            Step::Descriptor => match through(Kind::Descriptor) {
                Err(error) if is_unsupported(&error) => {
                    return Ok(step.subject().skipped("the driver has no virtual memory"));
                }
                found => found,
            },
            Step::Allocated => through(Kind::Allocated),
            Step::AfterStream => self.call_after_stream(),
            Step::MixedBatch => self.mix_a_batch(),
            Step::HostReplay => return self.replay(step, &self.binding(Kind::Sealed)?),
            Step::DeviceReplay => return self.replay(step, &self.binding_on_device()?),
            Step::Priorities => return priority::check(self.gpu),
            Step::HostCalls => self.measure(&self.binding(Kind::Sealed)?),
            Step::DeviceCalls => self.measure(&self.binding_on_device()?),
        };
        Ok(step.subject().ok(found?))
    }

    /// The input lies in the client's arena, and the output in the daemon's.
    fn call_in_arena(&self) -> Result<String> {
        let row = model::random_row();
        let input = self.client.tensor_from_bytes(DType::Float32, &[1, WIDTH], &row)?;
        let response = self.on_gpu.request().input(INPUT, &input).infer()?;
        compare(response.get_any(OUTPUT)?.as_bytes(), &self.expected(&row, response.stats())?)?;
        Ok(describe(response.stats()))
    }

    /// Repeats a call until graphs have answered it. On the device, only a graph on the client's
    /// own tensors counts.
    fn replay(&self, step: Step, binding: &Binding) -> Result<Finding> {
        let (subject, started, mut replays) = (step.subject(), Instant::now(), 0);
        while started.elapsed() < TIME_TO_CAPTURE {
            let stats = self.call(binding)?;
            match stats.replay {
                Some(Replay::Replayed) if step == Step::HostReplay || stats.bytes_copied == 0 => {
                    replays += 1;
                    if replays == REPLAYS {
                        return Ok(subject.ok(describe(&stats)));
                    }
                }
                Some(Replay::Replayed | Replay::Pending) => {}
                Some(Replay::Mismatch) => {
                    let found = format!("plain runs answer instead: {}", self.replay_reason());
                    return Ok(subject.warning(found, REPORT_IT));
                }
                _ => break,
            }
        }
        Ok(subject.skipped(format!("no graph answered: {}", self.replay_reason())))
    }

    fn replay_reason(&self) -> String {
        let mut models = status(&self.client).into_iter().flat_map(|status| status.models);
        let reason = models.find(|model| model.name == ON_GPU).and_then(|it| it.replay?.reason);
        reason.unwrap_or_else(|| "the daemon gives no reason".into())
    }

    /// The daemon pins a region in the background, once it has been used.
    fn call_until_pinned(&self) -> Result<Finding> {
        let (subject, binding, started) =
            (Step::Pinned.subject(), self.binding(Kind::Sealed)?, Instant::now());
        while started.elapsed() < TIME_TO_PIN {
            let stats = self.call(&binding)?;
            if stats.bytes_copied <= 2 * ROW_BYTES as u64 {
                return Ok(subject.ok(describe(&stats)));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let limit = getrlimit(Resource::Memlock).current;
        let limit = limit.map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
        Ok(subject.warning(
            format!(
                "right, but never pinned, so each byte is copied twice; locked memory: {limit}"
            ),
            "try `ulimit -l unlimited`, or in a container `--ulimit memlock=-1`",
        ))
    }

    fn call_after_stream(&self) -> Result<String> {
        let (binding, row) = (self.binding_on_device()?, model::random_row());
        // What a request that came too early would read.
        binding.prepare()?;
        let (fills, bytes) = BUSY_WORK;
        let (scratch, staged) = (self.gpu.allocate(bytes)?, pinned(self.gpu, &row)?);
        let mut stream = Stream::new(self.gpu)?;
        (0..fills).try_for_each(|_| stream.zero(&scratch))?;
        binding.input.write_behind(&mut stream, &staged)?;
        // SAFETY: the stream is this device's, and outlives the request.
        let request =
            unsafe { binding.request(&self.on_gpu).after_stream(&self.device, stream.as_ptr()) };
        let stats = *request.infer()?.stats();
        stream.wait()?;
        self.verify(&binding, &row, &stats).map(|()| describe(&stats))
    }

    fn mix_a_batch(&self) -> Result<String> {
        let (host, device) = (self.binding(Kind::Sealed)?, self.binding_on_device()?);
        let (host_row, device_row) = (host.prepare()?, device.prepare()?);
        let waiting = host.request(&self.in_pairs).submit()?;
        let of_device = *device.request(&self.in_pairs).infer()?.stats();
        let of_host = *waiting.wait()?.stats();
        self.verify(&host, &host_row, &of_host).context("the host's row")?;
        self.verify(&device, &device_row, &of_device).context("the device's row")?;
        ensure!(of_host.batch_size == 2, "the rows ran apart: {}", of_host.batch_reason);
        let (host, device) = (describe(&of_host), of_device.bytes_copied);
        Ok(format!("{host} for the host's row, {device} for the device's"))
    }

    fn measure(&self, binding: &Binding) -> Result<String> {
        (0..WARM_UP_CALLS).try_for_each(|_| self.call(binding).map(drop))?;
        let (row, started, mut times) = (binding.prepare()?, Instant::now(), Vec::new());
        let last = loop {
            let sent = Instant::now();
            let response = binding.request(&self.on_gpu).infer()?;
            times.push(sent.elapsed());
            if started.elapsed() >= BENCHMARK_TIME {
                break *response.stats();
            }
        };
        self.verify(binding, &row, &last)?;
        times.sort();
        let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100].as_micros());
        Ok(format!("p50 {p50} us, p99 {p99} us, over {} calls", times.len()))
    }

    fn binding(&self, kind: Kind) -> Result<Binding> {
        let buffer = || Buffer::new(kind, &self.client, self.gpu, &self.device).context(Refusal);
        Ok(Binding { input: buffer()?, output: buffer()? })
    }

    /// In whichever way works, so that one broken kind fails one step.
    fn binding_on_device(&self) -> Result<Binding> {
        self.binding(Kind::Descriptor).or_else(|_| self.binding(Kind::IpcHandle))
    }

    fn call(&self, binding: &Binding) -> Result<Stats> {
        let row = binding.prepare()?;
        let stats = *binding.request(&self.on_gpu).infer()?.stats();
        self.verify(binding, &row, &stats).map(|()| stats)
    }

    fn verify(&self, binding: &Binding, row: &[u8], stats: &Stats) -> Result<()> {
        binding.compare_with(&self.expected(row, stats)?)
    }

    /// The CPU's answer, to compare with the one that has these `stats`.
    fn expected(&self, row: &[u8], stats: &Stats) -> Result<Vec<u8>> {
        ensure!(stats.device.is_some(), "the CPU answered, and not the GPU");
        let input = Input::bytes(DType::Float32, &[1, WIDTH], row);
        let expected = self.on_cpu.request().input(INPUT, input).infer()?;
        Ok(expected.get_any(OUTPUT)?.as_bytes().to_vec())
    }
}

fn describe(stats: &Stats) -> String {
    let device = stats.device.unwrap_or_default();
    format!("equals the CPU's answer; GPU {device}, {} bytes copied", stats.bytes_copied)
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<pillion_memory::Error>();
    matches!(cause, Some(pillion_memory::Error::Device(it)) if it.cause == Cause::NotSupported)
}

fn status(client: &Client) -> Option<Status> {
    serde_json::from_str(&client.status_json().ok()?).ok()
}

fn loss(client: &pillion::Result<Client>) -> Option<Loss> {
    match client.as_ref().ok().and_then(status) {
        Some(status) => status.last_crash.map(Loss::Crashed),
        None => Some(Loss::Silent),
    }
}
