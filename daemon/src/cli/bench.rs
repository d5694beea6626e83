//! Closed-loop load: each client has its own connection, and one request in flight.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use hdrhistogram::Histogram;
use itertools::Itertools;
use pillion::{Model, ModelInfo};
use pillion_tensor::values;
use serde::Serialize;

use super::inputs::{self, Inputs};
use super::npy::Array;
use super::output::{count, print_json, say, time};
use super::shapes::{self, NamedShape};
use super::socket::{Socket, find_model};

const QUANTILES: [(&str, f64); 4] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];

#[derive(clap::Args)]
pub struct Arguments {
    /// The name of a loaded model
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

/// `--json`. Fields are only ever added.
#[derive(Default, Serialize)]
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
    #[serde(skip)]
    bytes_copied: u64,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let model = find_model(&socket.connect()?, &arguments.model)?;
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

    let (start, duration) = (&Barrier::new(clients.len()), arguments.duration);
    let (mut report, mut nanoseconds) = (Report::default(), Histogram::<u64>::new(3)?);
    thread::scope(|scope| -> anyhow::Result<()> {
        let spawn =
            |(model, inputs)| scope.spawn(move || measure(&model, &inputs, start, duration));
        for thread in clients.into_iter().map(spawn).collect_vec() {
            let (own, times) = thread.join().map_err(|_| anyhow!("a client crashed"))??;
            nanoseconds.add(times)?;
            report.add(own);
        }
        Ok(())
    })?;
    let micros = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
    let latency = QUANTILES.map(|(name, quantile)| (name, micros(quantile)));
    (report.latency_us, report.requests) = (latency.into(), nanoseconds.len());
    report.bytes_copied_per_request = report.bytes_copied / report.requests;
    if arguments.json {
        return print_json(serde_json::to_string(&report)?);
    }

    let Report { clients, requests, requests_per_second, fallbacks, .. } = report;
    let clients = count(clients, "client");
    let latency = latency.map(|(name, micros)| format!("{name} {}", time(micros)));
    let share = |(size, &count): (&u32, &u64)| {
        format!("{size}: {:.1}%", 100.0 * count as f64 / requests as f64)
    };
    say!("requests      {requests} from {clients}, {requests_per_second:.1} a second")?;
    say!("latency       {}", latency.join("   "))?;
    match model.info().max_batch {
        Some(_) => say!("batch sizes   {}", report.batch_sizes.iter().map(share).join("   "))?,
        None => say!("batch sizes   none, as this model runs each request alone")?,
    }
    say!("bytes copied  {} a request", report.bytes_copied_per_request)?;
    if fallbacks > 0 {
        say!(
            "{fallbacks} requests had no program of their own; measure again once `pillion status` shows none compiling"
        )?;
    }
    Ok(())
}

/// One client's counts, and its latencies in nanoseconds.
fn measure(
    model: &Model,
    inputs: &Inputs<'_>,
    start: &Barrier,
    duration: Duration,
) -> anyhow::Result<(Report, Histogram<u64>)> {
    start.wait();
    let warming = Instant::now();
    inputs.request(model).infer()?;
    while warming.elapsed() < duration / 10 {
        inputs.request(model).infer()?;
    }
    let (mut report, mut times, started) = (Report::default(), Histogram::new(3)?, Instant::now());
    while times.is_empty() || started.elapsed() < duration {
        let sent = Instant::now();
        let stats = *inputs.request(model).infer()?.stats();
        times.record(sent.elapsed().as_nanos() as u64)?;
        *report.batch_sizes.entry(stats.batch_size).or_default() += 1;
        report.bytes_copied += stats.bytes_copied;
        report.fallbacks += u64::from(stats.fallback.is_some());
    }
    report.requests_per_second = times.len() as f64 / started.elapsed().as_secs_f64();
    Ok((report, times))
}

impl Report {
    fn add(&mut self, client: Self) {
        for (size, count) in client.batch_sizes {
            *self.batch_sizes.entry(size).or_default() += count;
        }
        self.clients += 1;
        self.bytes_copied += client.bytes_copied;
        self.fallbacks += client.fallbacks;
        self.requests_per_second += client.requests_per_second;
    }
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
