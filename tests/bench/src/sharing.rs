//! What a flood of 256 requests over 16 connections does to its neighbours.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;
use pillion::LoadOptions;
use pillion_suite::Daemon;

use crate::compare::percentile;
use crate::figures;
use crate::neighbours::{Call, FRAME_TIME, Neighbour};

const SETTLING: Duration = Duration::from_secs(1);
const WATCHED: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(23);
const CAMERAS: u32 = 16;

fn start(config: &str) -> Daemon {
    let daemon = Daemon::configured(config);
    ["minilm", "ocr_cls"]
        .into_iter()
        .for_each(|model| drop(daemon.load(model, LoadOptions::new())));
    daemon
}

pub fn flood() -> anyhow::Result<()> {
    let daemon = start("");
    let call = Call::new(&daemon.client(), "minilm")?;
    println!(
        "\n{:<50}{:>10}{:>10}{:>8}{:>12}{:>12}",
        "A polite client of MiniLM", "p50 ms", "p99 ms", "ratio", "queue p99", "batch"
    );
    let mut alone = None;
    for (title, flooded) in [
        ("alone", None),
        ("beside a flood of MiniLM", Some("minilm")),
        ("beside a flood of PaddleOCR's classifier", Some("ocr_cls")),
    ] {
        let _flood =
            flooded.map(|model| Neighbour::start(&daemon, "flood", "flood", model)).transpose()?;
        sleep(SETTLING);
        let batches = || {
            let times = &daemon.model_status(flooded.unwrap_or("minilm"))["queues"][0]["compute_s"];
            ["sum", "count"].map(|key| times[key].as_f64().unwrap_or(0.0))
        };
        let (mut calls, before, started) = (Vec::new(), batches(), Instant::now());
        while started.elapsed() < if figures::is_quick() { SETTLING } else { WATCHED } {
            sleep(PAUSE);
            let called = Instant::now();
            let queued = call.request().infer()?.stats().queue_us / 1e3;
            calls.push((called.elapsed().as_secs_f64() * 1e3, queued));
        }
        let [p50, p99] =
            [50, 99].map(|percent| percentile(calls.iter().map(|call| call.0), percent));
        let (queued, after) = (percentile(calls.iter().map(|call| call.1), 99), batches());
        let (ratio, batch) = (
            p50 / *alone.get_or_insert(p50),
            1e3 * (after[0] - before[0]) / (after[1] - before[1]),
        );
        println!("  {title:<48}{p50:>10.1}{p99:>10.1}{ratio:>7.2}x{queued:>12.1}{batch:>12.1}");
        figures::record(&format!("flood.{}.p50", flooded.unwrap_or("none")), p50)?;
        figures::record(&format!("flood.{}.p99", flooded.unwrap_or("none")), p99)?;
    }
    Ok(())
}

/// For each model: its answers a second, and its share of the time, which batches that run at once
/// divide by their threads.
fn rates<const N: usize>(
    daemon: &Daemon,
    names: [&str; N],
    time: Duration,
) -> anyhow::Result<[[f64; 2]; N]> {
    let read = || {
        let status = daemon.status();
        let of = |name| {
            let sums = status["models"].as_array()?.iter().find(|sums| sums["name"] == name)?;
            Some([sums["requests"].as_f64()?, sums["queues"][0]["busy_s"].as_f64()?])
        };
        names.map(of)
    };
    sleep(SETTLING);
    let (before, started) = (read(), Instant::now());
    sleep(time);
    let (after, seconds) = (read(), started.elapsed().as_secs_f64());
    let mut rates = [[0.0; 2]; N];
    for (rate, counts) in rates.iter_mut().zip(before.into_iter().zip(after)) {
        let (before, after) = counts.0.zip(counts.1).context("a flood's model is not loaded")?;
        *rate = [0, 1].map(|at| (after[at] - before[at]) / seconds);
    }
    Ok(rates)
}

pub fn weights() -> anyhow::Result<()> {
    let daemon = start("clients.gold.weight = 3");
    println!(
        "\n{:<50}{:>10}{:>10}{:>8}{:>14}",
        "Two floods weighted 3:1", "gold", "plain", "ratio", "by answers"
    );
    for (title, gold, plain) in [
        ("MiniLM against the classifier", "minilm", "ocr_cls"),
        ("the classifier against MiniLM", "ocr_cls", "minilm"),
    ] {
        let flood = |name, model| Neighbour::start(&daemon, "flood", name, model);
        let alone = |name, model| {
            flood(name, model).and_then(|_flood| Ok(rates(&daemon, [model], WATCHED / 2)?[0][0]))
        };
        let alone = [alone("gold", gold)?, alone("plain", plain)?];
        let _floods = [flood("gold", gold)?, flood("plain", plain)?];
        let [gold, plain] = rates(&daemon, [gold, plain], WATCHED)?;
        let (ratio, by_answers) =
            (gold[1] / plain[1], (gold[0] / alone[0]) / (plain[0] / alone[1]));
        println!(
            "  {title:<48}{:>9.1}%{:>9.1}%{ratio:>7.2}x{by_answers:>13.2}x",
            100.0 * gold[1],
            100.0 * plain[1]
        );
    }
    Ok(())
}

pub fn cameras() -> anyhow::Result<()> {
    let daemon = start("");
    println!(
        "\n{:<50}{:>10}{:>10}{:>8}{:>16}",
        "Frame age of 16 cameras at 30 fps", "p50 ms", "p99 ms", "ratio", "dropped"
    );
    let mut alone = None;
    for (title, flooded) in [
        ("alone", None),
        ("beside a flood of their model", Some("ocr_cls")),
        ("beside a flood of MiniLM", Some("minilm")),
    ] {
        let _flood =
            flooded.map(|model| Neighbour::start(&daemon, "flood", "flood", model)).transpose()?;
        sleep(SETTLING);
        let camera = |_| {
            sleep(FRAME_TIME / CAMERAS);
            Neighbour::start(&daemon, "camera", "camera", "ocr_cls")
        };
        let cameras: Vec<_> = (0..CAMERAS).map(camera).collect::<anyhow::Result<_>>()?;
        sleep(SETTLING + WATCHED);
        let mut frames = Vec::new();
        for camera in cameras {
            frames.extend(
                camera.stop()?.into_iter().skip(SETTLING.div_duration_f64(FRAME_TIME) as usize),
            );
        }
        let [p50, p99] =
            [50, 99].map(|percent| percentile(frames.iter().flatten().copied(), percent));
        let dropped =
            format!("{} of {}", frames.iter().filter(|age| age.is_none()).count(), frames.len());
        println!(
            "  {title:<48}{p50:>10.1}{p99:>10.1}{:>7.2}x{dropped:>16}",
            p99 / *alone.get_or_insert(p99)
        );
    }
    Ok(())
}
