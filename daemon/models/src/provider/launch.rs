//! The providers that the daemon starts. They end with the serving process.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pillion_config::{Config, Program};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use crate::supervisor_link::CHILD_VARIABLE;

/// A process that ends sooner than this is started again only after a pause, which doubles.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const TIME_TO_STOP: Duration = Duration::from_secs(3);

pub struct Launcher {
    socket: PathBuf,
    python: Mutex<Option<PathBuf>>,
    configured: Mutex<BTreeMap<String, (Program, Kept)>>,
    all: Mutex<Vec<Weak<Post>>>,
}

/// Processes that are kept running. Dropping it stops them, and waits for that.
pub struct Kept(Vec<Arc<Post>>);

/// Where a thread keeps one process running.
#[derive(Default)]
struct Post {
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
    pub fn new(socket: PathBuf) -> Self {
        let (python, configured, all) = Default::default();
        Self { socket, python, configured, all }
    }

    /// Stops those whose table has changed or gone, and starts those that are missing.
    pub fn configure(&self, config: &Config) {
        self.python.lock().clone_from(&config.python);
        let mut configured = self.configured.lock();
        let is_stale = |name: &String, (program, _): &mut (Program, _)| {
            config.providers.get(name.as_str()) != Some(program)
        };
        let stale = configured.extract_if(.., is_stale);
        stop(&stale.flat_map(|(_, (_, mut kept))| std::mem::take(&mut kept.0)).collect::<Vec<_>>());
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
    pub fn keep(&self, name: &str, commands: impl IntoIterator<Item = Command>) -> Kept {
        let posts: Vec<_> = commands.into_iter().filter_map(|it| self.start(name, it)).collect();
        let mut all = self.all.lock();
        all.retain(|post| post.strong_count() > 0);
        all.extend(posts.iter().map(Arc::downgrade));
        Kept(posts)
    }

    /// Has a provider that hangs started again, if it is one of ours.
    pub fn kill(&self, pid: u32) {
        let group =
            Pid::from_raw(pid.cast_signed()).and_then(|pid| process::getpgid(Some(pid)).ok());
        for post in self.posts() {
            let state = post.state.lock();
            if state.group == group {
                state.signal(Signal::KILL);
            }
        }
    }

    pub fn stop_all(&self) {
        stop(&self.posts());
    }

    fn posts(&self) -> Vec<Arc<Post>> {
        self.all.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn start(&self, name: &str, mut command: Command) -> Option<Arc<Post>> {
        command.env_remove(CHILD_VARIABLE).env("PILLION_SOCKET", &self.socket);
        // A terminal's Ctrl-C must not end it while the daemon still has requests for it.
        command.process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let (post, provider) = (Arc::new(Post::default()), name.to_owned());
        let own = post.clone();
        let thread = thread::Builder::new().name("keeper".into());
        let thread = thread.spawn(move || own.keep_running(&provider, command));
        let thread =
            thread.inspect_err(|cause| tracing::error!(provider = name, "cannot start: {cause}"));
        thread.ok().map(|_| post)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        stop(&self.0);
    }
}

fn stop(posts: &[Arc<Post>]) {
    for post in posts {
        let mut state = post.state.lock();
        state.is_stopped = true;
        state.signal(Signal::TERM);
        post.changed.notify_all();
    }
    let deadline = Instant::now() + TIME_TO_STOP;
    for post in posts {
        let mut state = post.state.lock();
        post.changed.wait_while_until(&mut state, |state| state.group.is_some(), deadline);
        state.signal(Signal::KILL);
    }
}

impl Post {
    fn keep_running(&self, provider: &str, mut command: Command) {
        let mut pause = PAUSES[0];
        let mut state = self.state.lock();
        while !state.is_stopped {
            let started = Instant::now();
            let spawned = command.spawn();
            command.stdin(Stdio::null());
            let outcome = spawned.and_then(|child| {
                state.group = Some(Pid::from_child(&child));
                tracing::info!(provider, pid = child.id(), "started");
                parking_lot::MutexGuard::unlocked(&mut state, || await_end(&child));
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

/// It is left to be reaped.
fn await_end(child: &Child) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ =
        rustix::io::retry_on_intr(|| process::waitid(WaitId::Pid(Pid::from_child(child)), options));
}

impl State {
    fn signal(&self, signal: Signal) {
        self.group.into_iter().for_each(|group| _ = process::kill_process_group(group, signal));
    }
}
