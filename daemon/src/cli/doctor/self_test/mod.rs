//! `doctor --self-test`: for each GPU it starts a daemon and a client, and watches the two.

mod daemon;
mod exchange;
mod model;
mod slot;
mod step;
mod tester;
mod workspace;

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::time::Duration;

use pillion_models::child::Child;
use serde::{Deserialize, Serialize};

use self::daemon::Daemon;
use self::step::Step;
pub use self::tester::take_steps;
use super::finding::{Finding, Level, Subject};
use super::probe::SeenGpu;
use super::report::Report;
use super::{Errand, GpuEngine};

const MODEL_FILE: &str = "model.onnx";
const SOCKET_FILE: &str = "socket";
/// After so many crashes and hangs, a GPU's other steps are left out.
const ACCIDENTS: usize = 3;
const SUBJECT: Subject = Subject("self-test");

/// What the client is to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Brief {
    engine: GpuEngine,
    pci: String,
    steps: Vec<Step>,
}

/// The client's word on one step.
#[derive(Serialize, Deserialize)]
struct Outcome {
    finding: Finding,
    loss: Option<Loss>,
}

/// What became of the daemon during a step.
#[derive(Serialize, Deserialize)]
enum Loss {
    /// With its supervisor's account.
    Crashed(String),
    Silent,
}

/// A daemon and its client.
struct Pair {
    client: Child<Outcome>,
    daemon: RefCell<Daemon>,
    /// One of the two has crashed or hung.
    is_broken: bool,
}

pub fn run(engine: GpuEngine, gpus: &[SeenGpu], report: &mut Report) -> io::Result<()> {
    if gpus.is_empty() {
        return report
            .add(&SUBJECT.problem("not run: no engine has a GPU", "see to the problems above"));
    }
    let folder = match workspace::create() {
        Ok(folder) => folder,
        Err(cause) => {
            let cure = "set TMPDIR to a writable folder with a short path";
            return report.add(&SUBJECT.problem(format!("not run: {cause}"), cure));
        }
    };
    gpus.iter().try_for_each(|gpu| {
        report.heading(&format!(
            "Self-test of {} at {}, with {}",
            gpu.label,
            gpu.pci,
            engine.name()
        ))?;
        let brief = Brief { engine, pci: gpu.pci.clone(), steps: Step::AFTER_LOAD.into() };
        test_gpu(brief, folder.path(), report)
    })
}

/// An accident fails one step, and a new pair takes up the rest.
fn test_gpu(mut brief: Brief, folder: &Path, report: &mut Report) -> io::Result<()> {
    for accidents in 0..ACCIDENTS {
        let mut pair = match Pair::start(&brief, folder) {
            Ok(pair) => pair,
            Err(cause) => {
                return report.add(&Step::Load.failed(format!("cannot start a process: {cause}")));
            }
        };
        let loaded = pair.await_step(Step::Load);
        if loaded.level != Level::Ok {
            report.add(&loaded)?;
            return pair.show_log(report);
        }
        if accidents == 0 {
            report.add(&loaded)?;
        }
        while !pair.is_broken && !brief.steps.is_empty() {
            report.add(&pair.await_step(brief.steps.remove(0)))?;
        }
        if pair.is_broken {
            pair.show_log(report)?;
        }
        if brief.steps.is_empty() {
            return Ok(());
        }
    }
    let found = format!("{} steps were left out after {ACCIDENTS} accidents", brief.steps.len());
    report.add(&SUBJECT.problem(found, step::REPORT_IT))
}

impl Pair {
    fn start(brief: &Brief, folder: &Path) -> io::Result<Self> {
        let daemon = Daemon::start(brief, folder)?.into();
        Ok(Self {
            client: Errand::SelfTest(brief.clone()).start(folder)?,
            daemon,
            is_broken: false,
        })
    }

    fn await_step(&mut self, step: Step) -> Finding {
        // A client that has not connected yet cannot notice the daemon's end. One that has says so
        // itself, and its reports on earlier steps come first.
        let daemon_runs = || self.daemon.borrow_mut().ending(Duration::ZERO).is_none();
        let heard = self.client.next_while(step.patience(), &daemon_runs);
        let time_to_end = match heard {
            Ok(Outcome { finding, loss: None }) => return finding,
            Ok(Outcome { loss: Some(Loss::Crashed(crash)), .. }) => {
                self.is_broken = true;
                return step.failed(crash);
            }
            Ok(_) => Duration::from_secs(5),
            Err(_) => Duration::ZERO,
        };
        self.is_broken = true;
        match (self.daemon.get_mut().ending(time_to_end), heard) {
            (Some(status), _) => step.failed(format!("the daemon ended ({status})")),
            (None, Ok(outcome)) => outcome.finding,
            (None, Err(ending)) => {
                step.failed(format!("the client {ending}{}", self.client.last_error()))
            }
        }
    }

    fn show_log(&self, report: &Report) -> io::Result<()> {
        report.line("         the end of the daemon's log:")?;
        let lines = self.daemon.borrow().end_of_log();
        lines.iter().try_for_each(|line| report.line(&format!("         | {line}")))
    }
}
