//! Runs part of a test in a process of its own, since a stand-in reads its machine only once, and a
//! violation aborts.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Output};
use std::time::Duration;
use std::{env, thread};

use crate::{Event, Machine, Spec};

const CHOSEN: &str = "STAND_IN_SCENARIO";
const TIME_LIMIT: Duration = Duration::from_secs(300);
const SIGABRT: i32 = 6;

/// The test is started again on a new machine, and skips each of its scenarios but this one.
pub struct Scenario {
    spec: Spec,
    variables: Vec<(&'static str, OsString)>,
    libraries: Option<PathBuf>,
}

impl Scenario {
    pub fn on(spec: Spec) -> Scenario {
        Scenario { spec, variables: vec![], libraries: None }
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Scenario {
        self.variables.push((variable, value.into()));
        self
    }

    /// For a test that loads the stand-ins, from the folder where cargo leaves them.
    pub fn with_libraries(self, built: PathBuf) -> Scenario {
        Scenario { libraries: Some(built), ..self }
    }

    #[track_caller]
    pub fn passes(self, body: impl FnOnce()) {
        if let Some((output, violations)) = self.run(body) {
            assert!(violations.is_empty(), "{violations:?}\n{}", report(&output));
            assert!(output.status.success(), "{}", report(&output));
        }
    }

    /// Expects one violation, with `text` in it.
    #[track_caller]
    pub fn violates(self, text: &str, body: impl FnOnce()) {
        if let Some((output, violations)) = self.run(body) {
            assert_eq!(output.status.signal(), Some(SIGABRT), "{}", report(&output));
            assert!(matches!(&violations[..], [only] if only.contains(text)), "{violations:?}");
        }
    }

    /// Expects a signal, and no violation.
    #[track_caller]
    pub fn dies_of(self, signal: i32, body: impl FnOnce()) {
        if let Some((output, violations)) = self.run(body) {
            assert_eq!((output.status.signal(), violations), (Some(signal), vec![]));
        }
    }

    /// Inside a scenario, a command that runs it once more on the same machine. Give it a variable
    /// by which the body can tell.
    pub fn peer() -> Command {
        // Under a loader, the executable is the loader.
        let program = std::path::absolute(env::args_os().next().unwrap()).unwrap();
        let mut command = Command::new(program);
        command.args([
            "--exact",
            "--nocapture",
            "--include-ignored",
            thread::current().name().unwrap(),
        ]);
        command
    }

    #[track_caller]
    fn run(self, body: impl FnOnce()) -> Option<(Output, Vec<String>)> {
        let name = format!("{} {:?} {:?}", Location::caller(), self.spec, self.variables);
        if let Ok(chosen) = env::var(CHOSEN) {
            if chosen == name {
                Machine::current().log(Event::new("scenario"));
                thread::spawn(|| {
                    thread::sleep(TIME_LIMIT);
                    eprintln!("the scenario hangs");
                    // With its daemons, which would keep the parent's pipes open.
                    rustix::process::kill_current_process_group(rustix::process::Signal::KILL)
                });
                body();
                process::exit(0);
            }
            return None;
        }
        let machine =
            Machine::create(&self.spec, self.libraries.as_deref().unwrap_or(Path::new("none")));
        let mut command = Scenario::peer();
        command.env(CHOSEN, name).envs(machine.environment());
        command.env_remove("HIP_VISIBLE_DEVICES").env_remove("CUDA_VISIBLE_DEVICES");
        command.env_remove("ROCR_VISIBLE_DEVICES").env_remove("GPU_MAX_HW_QUEUES");
        command.env_remove("HSA_ENABLE_IPC_MODE_LEGACY").envs(self.variables);
        // A core file, if there is one, goes with the machine.
        let output = command.process_group(0).current_dir(machine.folder()).output().unwrap();
        assert!(!machine.events_at("scenario").is_empty(), "never reached: {}", report(&output));
        Some((output, machine.violations()))
    }
}

fn report(output: &Output) -> String {
    format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr))
}
