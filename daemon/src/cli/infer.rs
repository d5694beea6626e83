//! `pillion infer`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use pillion::{AnyTensor, Fallback, Replay, Response, Stats, StepStats};
use pillion_config::has_extension;
use pillion_tensor::values;
use serde_json::json;

use super::inputs::{self, Inputs};
use super::npy;
use super::output::{print_json, say, time};
use super::socket::{Socket, find_model};

const VALUES_SHOWN: usize = 8;
const PREFETCH: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// The name of a loaded model
    model: String,
    #[arg(value_name = "INPUT", help = inputs::HELP)]
    inputs: Vec<String>,
    /// Save the outputs: all in a .npz file, or the only one in a .npy file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Ask for this output only; repeat it for more
    #[arg(long, value_name = "NAME")]
    select: Vec<String>,
    #[arg(long, value_name = "GPU", help = inputs::DEVICE_HELP)]
    device: Option<String>,
    /// Give up after this long, such as 50ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Requests with a higher priority go first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Print the outputs' shapes and the request's stats as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let client = socket.connect()?;
    let model = find_model(&client, &arguments.model)?;
    let (selected, all) = (arguments.select.len(), model.info().outputs.len());
    if let Some(path) = arguments.output.as_ref().filter(|path| !has_extension(path, "npz")) {
        ensure!(
            has_extension(path, "npy"),
            "expected a name that ends in .npy or .npz, got {path:?}"
        );
        let count = if selected == 0 { all } else { selected };
        ensure!(
            count == 1,
            "a .npy file holds one array, but there are {count} outputs; write a .npz file, or --select one"
        );
    }

    let arrays = inputs::read(&arguments.inputs, model.info())?;
    let inputs = Inputs::share(&client, &arrays, arguments.device.as_deref())?;
    let mut request = inputs.request(&model).priority(arguments.priority);
    request = arguments.select.iter().fold(request, |request, name| request.output(name));
    if let Some(timeout) = arguments.timeout {
        request = request.timeout(timeout);
    }
    if !model.info().streams {
        return show(&request.infer()?, arguments.output.as_deref(), arguments.json);
    }
    let mut parts = request.stream(PREFETCH)?.zip(0..);
    parts.try_for_each(|(part, number)| {
        let path = arguments.output.as_deref().map(|path| numbered(path, number));
        show(&part?, path.as_deref(), arguments.json)
    })
}

/// Where a part of a stream is saved.
fn numbered(path: &Path, number: u64) -> PathBuf {
    let mut extension = OsString::from(format!("{number}."));
    extension.push(path.extension().unwrap_or_default());
    path.with_extension(extension)
}

fn show(response: &Response, path: Option<&Path>, as_json: bool) -> anyhow::Result<()> {
    let outputs: Vec<_> = response.outputs().collect();
    if let Some(path) = path {
        npy::write(path, has_extension(path, "npz"), &outputs)?;
    }
    if as_json {
        let output = |(name, tensor): &(&str, &AnyTensor)| json!({ "name": name, "dtype": tensor.dtype().name(), "shape": tensor.shape() });
        let step = |step: &StepStats| json!({ "name": step.name, "runs": step.runs, "stats": stats_json(&step.stats) });
        let outputs: Vec<_> = outputs.iter().map(output).collect();
        let steps: Vec<_> = response.steps().iter().map(step).collect();
        let stats = stats_json(response.stats());
        return print_json(json!({ "outputs": outputs, "stats": stats, "steps": steps }));
    }
    for (name, tensor) in outputs {
        say!("{name:?} {} {:?}: {}", tensor.dtype(), tensor.shape(), first_values(tensor)?)?;
    }
    say!("{}", stats_text(response.stats()))?;
    for StepStats { name, runs, stats, .. } in response.steps() {
        match runs {
            0 => say!("  step {name:?}: skipped")?,
            1 => say!("  step {name:?}: {}", stats_text(stats))?,
            _ => say!("  step {name:?}, {runs} times: {}", stats_text(stats))?,
        }
    }
    Ok(())
}

fn stats_json(stats: &Stats) -> serde_json::Value {
    json!({
        "batch_size": stats.batch_size,
        "batch_reason": stats.batch_reason.name(),
        "bytes_copied": stats.bytes_copied,
        "queue_us": stats.queue_us,
        "compute_us": stats.compute_us,
        "fallback": stats.fallback.map(Fallback::name),
        "device": stats.device,
        "replay": stats.replay.map(Replay::name),
    })
}

fn stats_text(stats: &Stats) -> String {
    let Stats { batch_size, batch_reason, bytes_copied, queue_us, compute_us, .. } = stats;
    let place = stats.device.map(|number| format!(" on GPU {number}")).unwrap_or_default();
    let stand_in =
        stats.fallback.map(|it| format!(" (fallback: {})", it.name())).unwrap_or_default();
    let replay = match stats.replay {
        None => String::new(),
        Some(Replay::Replayed) => ", replayed".into(),
        Some(reason) => format!(", not replayed ({})", reason.name()),
    };
    let (queued, computing) = (time(*queue_us), time(*compute_us));
    format!(
        "batch of {batch_size} ({batch_reason}), {bytes_copied} bytes copied, {queued} queued, \
         {computing} computing{place}{replay}{stand_in}"
    )
}

fn first_values(tensor: &AnyTensor) -> anyhow::Result<String> {
    let number = |raw| values::show(tensor.dtype(), raw);
    let text = |string| format!("{:?}", String::from_utf8_lossy(string));
    let mut shown: Vec<String> = match tensor.dtype().size() {
        Some(size) => tensor.as_bytes().chunks(size).take(VALUES_SHOWN).map(number).collect(),
        None => tensor.strings()?.into_iter().take(VALUES_SHOWN).map(text).collect(),
    };
    if tensor.shape().iter().product::<usize>() > shown.len() {
        shown.push("...".into());
    }
    Ok(shown.join(" "))
}
