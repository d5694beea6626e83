//! Closed-loop load: each client has its own connection, and one request in flight.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use hdrhistogram::Histogram;
use pillion::{Model, ModelInfo};
use pillion_tensor::values;
use serde::Serialize;

use super::inputs::{self, Inputs};
use super::npy::Array;
use super::shapes::{self, NamedShape};
use super::{Socket, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's name
    model: String,
    #[arg(value_name = "INPUT", help = format!("{}. Any other input is all ones", inputs::HELP))]
    inputs: Vec<String>,
    /// The shape of one made-up input, such as x=1,3,224,224, or of all of them, such as 1,8
    #[arg(long, value_name = "[NAME=]AXES", value_parser = shapes::parse)]
    shape: Vec<NamedShape>,
    #[arg(long, value_name = "GPU", help = inputs::DEVICE_HELP)]
    device: Option<String>,
    /// How many clients call at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    clients: u16,
    /// How long to measure, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

struct Tally {
    nanoseconds: Histogram<u64>,
    batch_sizes: BTreeMap<u32, u64>,
    bytes_copied: u64,
    fallbacks: u64,
    per_second: f64,
}

/// `--json`. Fields are only ever added.
#[derive(Serialize)]
struct Report {
    clients: u16,
    requests: u64,
    requests_per_second: f64,
    latency_us: BTreeMap<&'static str, f64>,
    /// How many requests ran in a batch of each size.
    batch_sizes: BTreeMap<u32, u64>,
    bytes_copied_per_request: u64,
    /// Requests that another bucket or the CPU answered.
    fallbacks: u64,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let model = socket.connect()?.model(&arguments.model)?;
    let mut arrays = inputs::read(&arguments.inputs, model.info())?;
    make_up(&mut arrays, model.info(), &arguments.shape)?;
    let connect = |_| {
        let client = socket.connect()?;
        let model = client.model(&arguments.model)?;
        let mut inputs = Inputs::share(&client, &arrays, arguments.device.as_deref())?;
        inputs.keep_outputs_beside(&client, &model)?;
        Ok((model, inputs))
    };
    let clients: Vec<_> = (0..arguments.clients).map(connect).collect::<pillion::Result<_>>()?;

    let start = Barrier::new(clients.len());
    let tallies = thread::scope(|scope| {
        let spawn = |(model, inputs)| {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                measure(&model, &inputs, arguments.duration)
            })
        };
        let threads: Vec<_> = clients.into_iter().map(spawn).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().map_err(|_| anyhow!("a client crashed"))?
        };
        threads.into_iter().map(join).collect::<anyhow::Result<Vec<Tally>>>()
    })?;

    let report = summarise(tallies, arguments.clients)?;
    if arguments.json {
        return Ok(say!("{}", serde_json::to_string(&report)?)?);
    }
    let Report {
        clients,
        requests,
        requests_per_second,
        latency_us,
        batch_sizes,
        bytes_copied_per_request,
        fallbacks,
    } = report;
    let latency =
        ["p50", "p90", "p99", "max"].map(|name| format!("{name} {:.1}", latency_us[name]));
    let share = |(size, count): (&u32, &u64)| {
        format!("{size}: {:.1}%", 100.0 * *count as f64 / requests as f64)
    };
    say!("requests      {requests} from {clients} clients, {requests_per_second:.1} a second")?;
    say!("latency, µs   {}", latency.join("   "))?;
    say!("batch sizes   {}", batch_sizes.iter().map(share).collect::<Vec<_>>().join("   "))?;
    say!("bytes copied  {bytes_copied_per_request} a request")?;
    if fallbacks > 0 {
        say!(
            "{fallbacks} requests had no program of their own; measure again once `pillion status` shows none compiling"
        )?;
    }
    Ok(())
}

fn measure(model: &Model, inputs: &Inputs<'_>, duration: Duration) -> anyhow::Result<Tally> {
    let warming = Instant::now();
    inputs.request(model).infer()?;
    while warming.elapsed() < duration / 10 {
        inputs.request(model).infer()?;
    }
    let mut tally = Tally::new()?;
    let started = Instant::now();
    while tally.nanoseconds.is_empty() || started.elapsed() < duration {
        let sent = Instant::now();
        let stats = *inputs.request(model).infer()?.stats();
        tally.nanoseconds.record(sent.elapsed().as_nanos() as u64)?;
        *tally.batch_sizes.entry(stats.batch_size).or_default() += 1;
        tally.bytes_copied += stats.bytes_copied;
        tally.fallbacks += u64::from(stats.fallback.is_some());
    }
    tally.per_second = tally.nanoseconds.len() as f64 / started.elapsed().as_secs_f64();
    Ok(tally)
}

impl Tally {
    fn new() -> anyhow::Result<Self> {
        Ok(Self {
            nanoseconds: Histogram::new(3)?,
            batch_sizes: BTreeMap::new(),
            bytes_copied: 0,
            fallbacks: 0,
            per_second: 0.0,
        })
    }
}

fn summarise(tallies: Vec<Tally>, clients: u16) -> anyhow::Result<Report> {
    let mut all = Tally::new()?;
    for tally in tallies {
        all.nanoseconds.add(tally.nanoseconds)?;
        tally
            .batch_sizes
            .into_iter()
            .for_each(|(size, count)| *all.batch_sizes.entry(size).or_default() += count);
        all.bytes_copied += tally.bytes_copied;
        all.fallbacks += tally.fallbacks;
        all.per_second += tally.per_second;
    }
    let quantiles = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];
    let micros =
        |(name, quantile)| (name, all.nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
    Ok(Report {
        clients,
        requests: all.nanoseconds.len(),
        requests_per_second: all.per_second,
        latency_us: quantiles.map(micros).into(),
        bytes_copied_per_request: all.bytes_copied / all.nanoseconds.len(),
        batch_sizes: all.batch_sizes,
        fallbacks: all.fallbacks,
    })
}

/// Adds the inputs that no file gave.
fn make_up(
    arrays: &mut Vec<(String, Array)>,
    model: &ModelInfo,
    shapes: &[NamedShape],
) -> anyhow::Result<()> {
    let mut missing = model.inputs.clone();
    missing.retain(|spec| arrays.iter().all(|(name, _)| *name != spec.name));
    for (layout, spec) in shapes::resolve(&model.inputs, shapes, &missing)?.into_iter().zip(missing)
    {
        let bytes = values::encode(layout.dtype, 1.0).repeat(layout.elements());
        arrays.push((spec.name, Array { layout, bytes }));
    }
    Ok(())
}

pub fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}
