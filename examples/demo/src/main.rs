//! `make demo`: starts a daemon with all-MiniLM-L6-v2, and has four processes embed sentences
//! through it at once. `worker.rs` is the part that an application would write.

mod worker;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use pillion::{ConnectOptions, LoadOptions};
use serde_json::Value;

use crate::worker::{Call, Embedded};

/// One list for each process. Every sentence has its nearest in another's.
const SENTENCES: [[&str; 4]; 4] = [
    [
        "The cat is asleep on the sofa.",
        "Heavy rain is expected tomorrow.",
        "How do I reset my password?",
        "The central bank raised interest rates again.",
    ],
    [
        "She scored the winning goal in the last minute.",
        "A kitten naps on the couch.",
        "Boil the pasta for ten minutes.",
        "The train to Paris leaves at noon.",
    ],
    [
        "I forgot my login and cannot sign in.",
        "Cook the spaghetti in hot water until it is soft.",
        "The robot picks up a box and puts it on the shelf.",
        "Borrowing money just became more expensive.",
    ],
    [
        "The forecast says it will pour all day.",
        "A late strike decided the football match.",
        "A mechanical arm stacks parcels in the warehouse.",
        "Our railway journey to France starts at midday.",
    ],
];

/// Ends the process when the demo does, however that happens.
struct Owned(Child);

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, tokenizer, sentences @ ..] if role == "--worker" => {
            worker::run(tokenizer, sentences)
        }
        [pillion, models] => demo(Path::new(pillion), Path::new(models)),
        _ => bail!("usage: pillion-demo PILLION_PROGRAM MODEL_FOLDER"),
    }
}

fn demo(pillion: &Path, models: &Path) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("pillion.sock");
    let mut serve = Command::new(std::path::absolute(pillion)?);
    // The default slice suits a GPU. On a few cores, two sentences can take longer.
    serve.args(["serve", "--slice", "100ms"]);
    serve.env("PILLION_SOCKET", &socket).current_dir(folder.path());
    let _daemon = Owned(serve.spawn().with_context(|| format!("cannot start {pillion:?}"))?);

    let client =
        ConnectOptions::new().socket(&socket).timeout(Duration::from_secs(30)).connect()?;
    // Sentences differ in length. Padded, they share batches, and a GPU sees the same few shapes,
    // whose graphs it can replay. With no fallback, the load waits for an AMD GPU's programs.
    let options = LoadOptions::new()
        .name("minilm")
        .pad(1, &[32])
        .set("fallback", "false")
        .max_batch(4)
        .max_wait(Duration::from_millis(20));
    client.load(models.join("minilm.onnx"), &options)?;

    let embedded = embed_at_once(&socket, &models.join("tokenizer.json"))?;
    report_sentences(&embedded);
    report_calls(&embedded, &serde_json::from_str(&client.status_json()?)?);
    Ok(())
}

fn embed_at_once(socket: &Path, tokenizer: &Path) -> anyhow::Result<Vec<Embedded>> {
    let mut workers = Vec::new();
    for sentences in SENTENCES {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--worker").arg(tokenizer).args(sentences).env("PILLION_SOCKET", socket);
        let mut worker = Owned(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let mut lines = BufReader::new(worker.0.stdout.take().context("no pipe")?).lines();
        lines.next().context("a worker failed to start")??;
        workers.push((worker, lines));
    }
    // Each starts when its standard input closes.
    workers.iter_mut().for_each(|(worker, _)| drop(worker.0.stdin.take()));

    let mut embedded = Vec::new();
    for (mut worker, lines) in workers {
        for line in lines {
            embedded.push(serde_json::from_str(&line?)?);
        }
        ensure!(worker.0.wait()?.success(), "a worker failed");
    }
    Ok(embedded)
}

fn report_sentences(embedded: &[Embedded]) {
    println!("\n{:<9}{:<52}{:<52}similarity", "process", "sentence", "nearest sentence");
    for own in embedded {
        let similarity = |other: &Embedded| {
            own.vector.iter().zip(&other.vector).map(|(a, b)| a * b).sum::<f32>()
        };
        let others = embedded.iter().filter(|other| other.sentence != own.sentence);
        if let Some(nearest) = others.max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
            println!(
                "{:<9}{:<52}{:<52}{:.2}",
                own.process,
                own.sentence,
                nearest.sentence,
                similarity(nearest)
            );
        }
    }
}

fn report_calls(embedded: &[Embedded], status: &Value) {
    let calls: Vec<&Call> = embedded.iter().flat_map(|one| &one.calls).collect();
    println!();
    for (size, count) in counts(calls.iter().map(|call| call.batch_size)) {
        println!("batch size {size}: {count} requests");
    }
    for (device, count) in counts(calls.iter().map(|call| call.device)) {
        println!("on {}: {count} requests", device_name(device, status));
    }
    for (replay, count) in counts(calls.iter().map(|call| call.replay.as_deref())) {
        println!("{}: {count} requests", explain(replay));
    }
    let model = &status["models"][0];
    let notes = model["notes"].as_array().into_iter().flatten().chain([&model["replay"]["reason"]]);
    notes.filter_map(Value::as_str).for_each(|note| println!("the daemon notes: {note}"));

    let copied: u64 = calls.iter().map(|call| call.bytes_copied).sum();
    println!(
        "bytes copied: {copied}, to keep token ids private, gather each batch and hand its rows back"
    );
    println!("No tensor crossed the socket, and one copy of the model served all four processes.");
}

fn counts<T: Ord>(values: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts
}

fn device_name(device: Option<u32>, status: &Value) -> String {
    let Some(number) = device else { return "the CPU".into() };
    let mut gpus = status["devices"].as_array().into_iter().flatten();
    let name = gpus.find(|gpu| gpu["number"] == number).and_then(|gpu| gpu["name"].as_str());
    format!("GPU {number}, {}", name.unwrap_or("unnamed"))
}

fn explain(replay: Option<&str>) -> String {
    match replay {
        Some("replayed") => "replayed from a graph".into(),
        Some("pending") => "run plainly, until their shape had a proven graph".into(),
        Some(reason) => format!("not replayed ({reason})"),
        None => "not replayed, as graphs are for GPUs".into(),
    }
}
