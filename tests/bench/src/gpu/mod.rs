//! `make bench-gpu`: a call through the daemon, against the same engine called from this process.

mod cuda;
mod migraphx;
mod race;

use pillion_memory::device::Stream;
use pillion_suite::{Rig, on_each_gpu};

/// A fixture with one input and one output, both of floats.
struct Subject {
    title: &'static str,
    fixture: &'static str,
    input_shape: &'static [usize],
    output_shape: &'static [usize],
}

const SUBJECTS: [Subject; 2] = [
    Subject { title: "x + x", fixture: "double", input_shape: &[1, 64], output_shape: &[1, 64] },
    Subject {
        title: "PaddleOCR's classifier",
        fixture: "ocr_cls",
        input_shape: &[1, 3, 48, 192],
        output_shape: &[1, 2],
    },
];

/// An engine in this process, bound to an input and an output on the GPU.
trait InProcess {
    /// Runs after the work in `stream`, and may leave work of its own there.
    fn run(&mut self, stream: &mut Stream) -> anyhow::Result<()>;
}

pub fn run() -> anyhow::Result<()> {
    match std::env::var("PILLION_TEST_GPU").as_deref() {
        // A panic, unlike an error, shows the daemon's log.
        Ok("hip" | "cuda") => on_each_gpu(|rig| compare(rig).unwrap()),
        Ok(other) => anyhow::bail!("PILLION_TEST_GPU must be hip or cuda, not {other:?}"),
        Err(_) => println!("skipped: PILLION_TEST_GPU names no GPU"),
    }
    Ok(())
}

fn compare(rig: &Rig) -> anyhow::Result<()> {
    if rig.api == "hip" {
        migraphx::load_runtime()?;
    }
    let gpu = rig.gpus()[0];
    println!("{} on {gpu}, {}", rig.engine(), gpu.description().name);
    for subject in &SUBJECTS {
        println!("\n{}, {:?}", subject.title, subject.input_shape);
        race::run(rig, gpu, subject)?;
    }
    Ok(())
}

/// Leaves the driver alone if there is nothing to wait for, so that a baseline pays for no idle call.
fn finish(stream: &mut Stream) -> anyhow::Result<()> {
    if stream.has_work() {
        stream.wait()?;
    }
    Ok(())
}
