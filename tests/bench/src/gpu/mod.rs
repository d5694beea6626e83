//! `make bench-gpu`: calls through the daemon on a GPU, against the best that a program can do with
//! a session of its own.
//!
//! - **Models.** all-MiniLM-L6-v2 at 32 tokens, and MobileNetV2 and ResNet-50 at 224 by 224 with
//!   seeded weights.
//! - **Settings.** The daemon has its defaults. Both sides use TF32 on NVIDIA, as ONNX Runtime does
//!   by default, and float32 on AMD.
//! - **Peers.** Except in `numpy`, a peer is tuned: its shapes are fixed, it is called through the
//!   engine's C API, and its host tensors are pinned and copied on its stream. If its engine refuses
//!   a graph, it runs plainly, and the report says so.
//! - **Warm-up.** Timing starts once the daemon has compiled its programs and no call waits for a
//!   graph, or 10 s after the compiling. The report says what part of the calls was replayed, and a
//!   call that falls back to the CPU fails its case.
//! - **Answers.** Both sides are compared with ONNX Runtime on the CPU, to 2% of a row's largest
//!   value, on inputs that change between checks. No two sample rows have answers within twice that.
//! - **Turns.** The sides take short turns in `bound` and `numpy`. In the other two each has the GPU
//!   to itself, and its memory is what the GPU lacks meanwhile.

mod bound;
mod cuda;
mod fleets;
mod hip_graph;
pub mod member;
mod migraphx;
mod peer;
mod served;
mod subject;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use pillion_memory::device::Gpu;
use pillion_suite::{Rig, on_each_gpu};

use self::subject::Subject;

type Case = (&'static str, fn(&Rig, &Subject) -> Result<()>);

const CASES: [Case; 4] = [
    ("bound", bound::run),
    ("numpy", fleets::numpy),
    ("processes", fleets::processes),
    ("floods", fleets::floods),
];
const MODELS: [&str; 3] = ["minilm", "mobilenet", "resnet"];

/// The arguments are the models' folder, and then any cases and models, and perhaps `--list`.
pub fn run(arguments: &[String]) -> Result<()> {
    let [folder, words @ ..] = arguments else { bail!("expected the folder of the models") };
    let (words, cases) =
        (Vec::from_iter(words.iter().map(String::as_str)), CASES.map(|case| case.0));
    let known = [&cases[..], &MODELS, &["--list"]].concat();
    if let Some(unknown) = words.iter().find(|word| !known.contains(word)) {
        bail!("no case or model {unknown:?}; there are {cases:?} and {MODELS:?}");
    }
    let is_chosen = |name, among: &[&str]| {
        words.contains(&name) || !among.iter().any(|other| words.contains(other))
    };
    let pairs = CASES.into_iter().flat_map(|case| MODELS.map(|model| (case, model)));
    let pairs =
        pairs.filter(|((case, _), model)| is_chosen(*case, &cases) && is_chosen(*model, &MODELS));
    if words.contains(&"--list") {
        pairs.for_each(|((case, _), model)| println!("{case} {model}"));
        return Ok(());
    }
    match std::env::var("PILLION_TEST_GPU").as_deref() {
        Ok("hip" | "cuda") => {}
        Ok(other) => bail!("PILLION_TEST_GPU must be hip or cuda, not {other:?}"),
        Err(_) => {
            println!("skipped: PILLION_TEST_GPU names no GPU");
            return Ok(());
        }
    }

    let mut failed = Vec::new();
    for ((name, case), model) in pairs {
        let run = |rig: &Rig| {
            let precision = if rig.api == "cuda" { "TF32" } else { "float32" };
            let gpu = &first_gpu(rig)?.description().name;
            println!("\n{name} {model}: {} in {precision} on {gpu}", rig.engine());
            case(rig, &Subject::read(&std::path::absolute(Path::new(folder).join(model))?)?)
        };
        if catch_unwind(AssertUnwindSafe(|| on_each_gpu(|rig| run(rig).unwrap()))).is_err() {
            failed.push(format!("{name} {model}"));
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

fn first_gpu(rig: &Rig) -> Result<Gpu> {
    if rig.api == "hip" {
        migraphx::load_runtime()?;
    }
    Ok(rig.gpus()[0])
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn on_stand_ins() -> bool {
    std::env::var_os("STAND_IN_MACHINE").is_some()
}

/// Stand-ins need only show that a turn works.
fn turn_of(milliseconds: u64) -> Duration {
    Duration::from_millis(if on_stand_ins() { 5 } else { milliseconds })
}

/// Says so, if there must be no figures.
fn gives_no_figures() -> bool {
    if on_stand_ins() {
        println!("  the answers agree; stand-ins give no figures");
    }
    on_stand_ins()
}
