//! The providers that the daemon starts. They end with the serving process.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use pillion_config::{Config, Program};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

/// A process that ends sooner than this is started again only after a pause, which doubles.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const TIME_TO_STOP: Duration = Duration::from_secs(3);

pub struct Launcher {
    /// Tells a process where the daemon is.
    prepare: Box<dyn Fn(&mut Command) + Send + Sync>,
    python: Mutex<Option<PathBuf>>,
    configured: Mutex<BTreeMap<String, (Program, Processes)>>,
    all: Mutex<Vec<Weak<Keeper>>>,
}

/// They are kept running. Dropping it stops them, and waits for that.
pub struct Processes(Vec<Arc<Keeper>>);

/// Shared with the thread that keeps one process running.
#[derive(Default)]
struct Keeper {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The process leads it. It is `None` before the process is reaped, so it is never another's.
    group: Option<Pid>,
    is_stopped: bool,
}

impl Launcher {
    pub fn new(prepare: impl Fn(&mut Command) + Send + Sync + 'static) -> Self {
        let (python, configured, all) = Default::default();
        Self { prepare: Box::new(prepare), python, configured, all }
    }

    /// Stops those whose table has changed or gone, and starts those that are missing.
    pub fn configure(&self, config: &Config) {
        self.python.lock().clone_from(&config.python);
        let mut configured = self.configured.lock();
        let is_stale = |name: &String, (program, _): &mut (Program, _)| {
            config.providers.get(name.as_str()) != Some(program)
        };
        let stale = configured.extract_if(.., is_stale);
        stop(&stale.flat_map(|(_, (_, mut it))| std::mem::take(&mut it.0)).collect::<Vec<_>>());
        for (name, program) in &config.providers {
            let command = |_| {
                let mut command = Command::new(&program.command[0]);
                command.args(&program.command[1..]).envs(&program.env);
                command.current_dir(&config.folder).stdin(Stdio::null());
                command
            };
            let commands = (0..program.count.map_or(1, |count| count.0)).map(command);
            let start = || (program.clone(), self.keep(name.get_ref(), commands));
            configured.entry(name.get_ref().clone()).or_insert_with(start);
        }
    }

    /// The one that is configured, or else that of the environment which holds this program.
    pub fn python(&self) -> PathBuf {
        let beside = std::env::current_exe().ok().map(|program| program.with_file_name("python3"));
        let active = std::env::var_os("VIRTUAL_ENV").map(|it| Path::new(&it).join("bin/python3"));
        let found = || beside.into_iter().chain(active).find(|python| python.exists());
        self.python.lock().clone().or_else(found).unwrap_or_else(|| "python3".into())
    }

    /// A command's standard input serves for its first start only.
    pub fn keep(&self, name: &str, commands: impl IntoIterator<Item = Command>) -> Processes {
        let keepers: Vec<_> = commands.into_iter().filter_map(|it| self.start(name, it)).collect();
        let mut all = self.all.lock();
        all.retain(|keeper| keeper.strong_count() > 0);
        all.extend(keepers.iter().map(Arc::downgrade));
        Processes(keepers)
    }

    /// Has a provider that hangs started again, if it is one of ours.
    pub fn kill(&self, pid: u32) {
        let group =
            Pid::from_raw(pid.cast_signed()).and_then(|pid| process::getpgid(Some(pid)).ok());
        for keeper in self.keepers() {
            let state = keeper.state.lock();
            if state.group == group {
                state.signal(Signal::KILL);
            }
        }
    }

    pub fn stop_all(&self) {
        stop(&self.keepers());
    }

    fn keepers(&self) -> Vec<Arc<Keeper>> {
        self.all.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn start(&self, name: &str, mut command: Command) -> Option<Arc<Keeper>> {
        (self.prepare)(&mut command);
        // A terminal's Ctrl-C must not end it while the daemon still has requests for it.
        command.process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let keeper = Arc::new(Keeper::default());
        let (own, provider) = (keeper.clone(), name.to_owned());
        let thread = thread::Builder::new().name("keeper".into());
        let started = thread.spawn(move || own.run(&provider, command));
        started.map_err(|cause| tracing::error!(provider = name, "cannot start: {cause}")).ok()?;
        Some(keeper)
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        stop(&self.0);
    }
}

fn stop(keepers: &[Arc<Keeper>]) {
    for keeper in keepers {
        let mut state = keeper.state.lock();
        state.is_stopped = true;
        state.signal(Signal::TERM);
        keeper.changed.notify_all();
    }
    let deadline = Instant::now() + TIME_TO_STOP;
    for keeper in keepers {
        let mut state = keeper.state.lock();
        keeper.changed.wait_while_until(&mut state, |state| state.group.is_some(), deadline);
        state.signal(Signal::KILL);
    }
}

impl Keeper {
    fn run(&self, provider: &str, mut command: Command) {
        let mut pause = PAUSES[0];
        let mut state = self.state.lock();
        while !state.is_stopped {
            let started = Instant::now();
            let spawned = command.spawn();
            command.stdin(Stdio::null());
            let outcome = spawned.and_then(|child| {
                state.group = Some(Pid::from_child(&child));
                tracing::info!(provider, pid = child.id(), "started");
                // It is reaped only once its group has been killed.
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                let wait = || process::waitid(WaitId::Pid(Pid::from_child(&child)), options);
                let _ = MutexGuard::unlocked(&mut state, || rustix::io::retry_on_intr(wait));
                // Whatever it has started goes with it.
                state.signal(Signal::KILL);
                state.group = None;
                self.changed.notify_all();
                { child }.wait()
            });
            match outcome {
                _ if state.is_stopped => break,
                Ok(status) => tracing::warn!(provider, "ended ({status}), and is started again"),
                Err(cause) => {
                    tracing::error!(provider, "cannot run {:?}: {cause}", command.get_program())
                }
            }
            pause =
                if started.elapsed() < SHORT_LIFE { PAUSES[1].min(2 * pause) } else { PAUSES[0] };
            self.changed.wait_while_for(&mut state, |state| !state.is_stopped, pause);
        }
    }
}

impl State {
    fn signal(&self, signal: Signal) {
        self.group.into_iter().for_each(|group| _ = process::kill_process_group(group, signal));
    }
}
