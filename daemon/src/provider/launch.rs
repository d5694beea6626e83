//! The processes that `[providers.NAME]` asks for. They end with the serving process.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use crate::config::{Config, Program};
use crate::supervise::CHILD_VARIABLE;

/// A process that ends sooner than this is started again only after a pause, which doubles.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const TIME_TO_STOP: Duration = Duration::from_secs(3);

pub struct Launcher {
    socket: PathBuf,
    running: Mutex<BTreeMap<String, (Program, Vec<Arc<Post>>)>>,
}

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
        Self { socket, running: Mutex::default() }
    }

    /// Stops those whose table has changed or gone, and starts those that are missing.
    pub fn configure(&self, config: &Config) {
        let mut running = self.running.lock();
        let is_stale = |name: &String, (program, _): &mut (Program, _)| {
            config.providers.get(name.as_str()) != Some(program)
        };
        stop(running.extract_if(.., is_stale).flat_map(|(_, (_, posts))| posts).collect());
        for (name, program) in &config.providers {
            let start = |_| self.start(name.get_ref(), program, config);
            let posts = (0..program.count.map_or(1, |count| count.0)).filter_map(start);
            running
                .entry(name.get_ref().clone())
                .or_insert_with(|| (program.clone(), posts.collect()));
        }
    }

    /// Has a provider that hangs started again, if it is one of ours.
    pub fn kill(&self, pid: u32) {
        let group =
            Pid::from_raw(pid.cast_signed()).and_then(|pid| process::getpgid(Some(pid)).ok());
        for post in self.running.lock().values().flat_map(|(_, posts)| posts) {
            let state = post.state.lock();
            if state.group == group {
                state.signal(Signal::KILL);
            }
        }
    }

    pub fn stop_all(&self) {
        self.configure(&Config::default());
    }

    fn start(&self, name: &str, program: &Program, config: &Config) -> Option<Arc<Post>> {
        let mut command = Command::new(&program.command[0]);
        command.args(&program.command[1..]).current_dir(&config.folder).stdin(Stdio::null());
        command.env_remove(CHILD_VARIABLE).env("PILLION_SOCKET", &self.socket).envs(&program.env);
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

fn stop(posts: Vec<Arc<Post>>) {
    for post in &posts {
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
            let outcome = command.spawn().and_then(|child| {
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
