use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use pillion::{Client, ConnectOptions, LoadOptions, Model};
use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::{PATIENCE, eventually, fixture, onnxruntime_library, program};

/// A `pillion serve` process with a socket of its own. It is killed when dropped.
pub struct Daemon {
    child: Child,
    folder: TempDir,
}

impl Daemon {
    /// Its `slice` is long, so that no batch's size depends on how fast the machine is.
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with(|command| _ = command.args(["--slice", "2s"]).args(arguments))
    }

    pub fn start_with(adjust: impl FnOnce(&mut Command)) -> Self {
        Self::launch(Command::new(program()), adjust)
    }

    pub fn configured(text: &str) -> Self {
        Self::start_with(|command| configure(command, text))
    }

    /// `command` starts the program, and has no arguments of the program's own yet.
    pub fn launch(mut command: Command, adjust: impl FnOnce(&mut Command)) -> Self {
        let folder = TempDir::new().unwrap();
        command.env("PILLION_CACHE_DIR", folder.path().join("cache"));
        command.arg("serve").arg("--socket").arg(folder.path().join("socket"));
        command.env("ORT_DYLIB_PATH", onnxruntime_library()).current_dir(folder.path());
        command.stderr(File::create(folder.path().join("log")).unwrap());
        adjust(&mut command);
        let daemon = Self { child: command.spawn().unwrap(), folder };
        drop(daemon.client());
        daemon
    }

    /// Of the process that serves now.
    pub fn pid(&self) -> u32 {
        let children = format!("/proc/{0}/task/{0}/children", self.child.id());
        let mut pid = None;
        eventually("a process serves", || {
            pid = fs::read_to_string(&children).unwrap().split(' ').next().unwrap().parse().ok();
            pid.is_some()
        });
        pid.unwrap()
    }

    pub fn supervisor_pid(&self) -> u32 {
        self.child.id()
    }

    /// Ends the process that serves, and waits until it has gone.
    pub fn crash(&self, signal: Signal) {
        let pid = self.pid();
        send(pid, signal);
        eventually("it has gone", || self.pid() != pid);
    }

    /// Nothing is read or answered until [`Daemon::thaw`].
    pub fn freeze(&self) {
        let pid = self.pid();
        send(pid, Signal::STOP);
        let threads = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).unwrap_or_default().contains(") T ")
        };
        eventually("the daemon stops", || threads().all(is_stopped));
    }

    pub fn thaw(&self) {
        send(self.pid(), Signal::CONT);
    }

    /// Writes `pillion.toml`, has it read, and gives whether it was taken.
    pub fn reconfigure(&self, text: &str) -> bool {
        let count = |words| self.log().matches(words).count();
        let before = ["is in force", "stays as it was"].map(count);
        fs::write(self.folder.path().join("pillion.toml"), text).unwrap();
        self.signal(Signal::HUP);
        eventually("the file is read", || {
            count("is in force") > before[0] || count("stays as it was") > before[1]
        });
        count("stays as it was") == before[1]
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn client(&self) -> Client {
        ConnectOptions::new().socket(self.socket()).timeout(PATIENCE).connect().unwrap()
    }

    pub fn named_client(&self, name: &str) -> Client {
        ConnectOptions::new().socket(self.socket()).name(name).timeout(PATIENCE).connect().unwrap()
    }

    /// A new client, and a fixture that it has loaded under the fixture's name.
    pub fn load(&self, name: &str, options: LoadOptions) -> (Client, Model) {
        let client = self.client();
        let model = client.load(fixture(name), &options.name(name)).unwrap();
        (client, model)
    }

    /// A new client, and a model that the daemon has already.
    pub fn open(&self, name: &str) -> (Client, Model) {
        let client = self.client();
        let model = client.model(name).unwrap();
        (client, model)
    }

    /// `pillion` with these arguments, aimed at this daemon.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program());
        command.args(arguments).env("PILLION_SOCKET", self.socket());
        command
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.client().status_json().unwrap()).unwrap()
    }

    pub fn model_status(&self, name: &str) -> Value {
        self.status()["models"]
            .as_array()
            .unwrap()
            .iter()
            .find(|model| model["name"] == name)
            .unwrap()
            .clone()
    }

    /// Waits until the model has every program that it is going to get, and gives their status.
    pub fn await_programs(&self, name: &str) -> Value {
        let mut programs = Value::Null;
        eventually("the programs are compiled", || {
            programs = self.model_status(name)["programs"].take();
            programs["pending"].as_u64().unwrap_or(0) == 0
        });
        programs
    }

    pub fn await_queued(&self, name: &str, count: usize) {
        eventually("the queue has the expected length", || {
            self.model_status(name)["queued"] == count
        });
    }

    pub fn signal(&self, signal: Signal) {
        send(self.child.id(), signal);
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the daemon exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

fn send(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Gives a daemon that is about to start its `pillion.toml`.
pub fn configure(command: &Command, text: &str) {
    fs::write(command.get_current_dir().unwrap().join("pillion.toml"), text).unwrap();
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "the daemon panicked:\n{log}");
        }
    }
}
