//! `make bench-gpu`: calls through the daemon on a GPU, against the best that a program can do with
//! a session of its own.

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
