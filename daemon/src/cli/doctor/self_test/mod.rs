//! `doctor --self-test`: for each GPU it starts a daemon and a client, and watches the two.

mod binding;
mod buffer;
pub mod client;
mod daemon;
mod model;
mod priority;
mod step;
mod workspace;

use std::cell::RefCell;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use pillion_models::child::Child;
use strum::IntoEnumIterator;

use self::daemon::Daemon;
use self::step::{Loss, Outcome, Plan, Step};
use super::finding::{Finding, Level, Subject};
use super::probe::{GpuEngine, ProbedGpu};
use super::report::Report;

/// After so many crashes and hangs, a GPU's other steps are left out.
const MAX_CRASHES: usize = 3;
const SUBJECT: Subject = Subject("self-test");

/// A daemon and its client.
struct Pair {
    client: Child<Outcome>,
    daemon: RefCell<Daemon>,
    /// One of the two has crashed or hung.
    is_broken: bool,
}

pub fn run(engine: GpuEngine, gpus: &[ProbedGpu], report: &mut Report) -> Result<()> {
    if gpus.is_empty() {
        return report.add(&SUBJECT.problem(
            "not run: no engine has a GPU",
            "it only tests GPUs; if there is one, see to the problems above",
        ));
    }
    let folder = match workspace::create() {
        Ok(folder) => folder,
        Err(cause) => {
            let fix = "set TMPDIR to a writable folder with a short path";
            return report.add(&SUBJECT.problem(format!("not run: {cause}"), fix));
        }
    };
    for ProbedGpu { label, pci, is_left_out, .. } in gpus {
        report.heading(&format!("Self-test of {label} at {pci}, with {engine}"))?;
        if *is_left_out {
            let why = "the daemon leaves this GPU out; to test it, make it the only visible one";
            report.add(&SUBJECT.skipped(why))?;
            continue;
        }
        let steps = Step::iter().filter(|&step| step != Step::Load).collect();
        let mut plan = Plan { engine, pci: pci.clone(), steps };
        test_gpu(&mut plan, folder.path(), report)?;
        for step in plan.steps {
            report.add(&step.subject().skipped("not run, after the problem above"))?;
        }
    }
    Ok(())
}

/// A crash or a hang fails one step, and a new pair takes up the rest. The plan keeps the steps that
/// were not run.
fn test_gpu(plan: &mut Plan, folder: &Path, report: &mut Report) -> Result<()> {
    for crashes in 0..MAX_CRASHES {
        let mut pair = match Pair::start(plan, folder) {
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
        if crashes == 0 {
            report.add(&loaded)?;
        }
        while !pair.is_broken && !plan.steps.is_empty() {
            report.add(&pair.await_step(plan.steps.remove(0)))?;
        }
        if pair.is_broken {
            pair.show_log(report)?;
        }
        if plan.steps.is_empty() {
            return Ok(());
        }
    }
    let found = format!("{} steps were left out after {MAX_CRASHES} accidents", plan.steps.len());
    report.add(&SUBJECT.problem(found, step::REPORT_IT))
}

impl Pair {
    fn start(plan: &Plan, folder: &Path) -> Result<Self> {
        let daemon = Daemon::start(plan, folder)?.into();
        let client = Child::start("self-test", plan, folder, File::open("/dev/null")?)?;
        Ok(Self { client, daemon, is_broken: false })
    }

    fn await_step(&mut self, step: Step) -> Finding {
        // A client that has not connected yet cannot notice the daemon's end. One that has says so
        // itself, and its reports on earlier steps come first.
        let daemon_runs = || self.daemon.borrow_mut().wait(Duration::ZERO).is_none();
        let heard = self.client.next_while(step.timeout(), &daemon_runs);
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
        match (self.daemon.get_mut().wait(time_to_end), heard) {
            (Some(status), _) => step.failed(format!("the daemon ended ({status})")),
            (None, Ok(outcome)) => outcome.finding,
            (None, Err(end)) => {
                step.failed(format!("the client {end}{}", self.client.last_error()))
            }
        }
    }

    fn show_log(&self, report: &Report) -> Result<()> {
        report.line("         the end of the daemon's log:")?;
        let lines = self.daemon.borrow().end_of_log();
        lines.iter().try_for_each(|line| report.line(&format!("         | {line}")))
    }
}
