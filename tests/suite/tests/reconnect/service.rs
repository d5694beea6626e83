//! One socket path, behind which daemons come and go.

use std::fs;
use std::time::Duration;

use pillion::{Client, ConnectOptions};
use pillion_suite::{Daemon, PATIENCE, eventually};
use tempfile::TempDir;

pub struct Service {
    folder: TempDir,
    daemon: Option<Daemon>,
}

impl Service {
    pub fn start(arguments: &[&str]) -> Self {
        Self::of(Daemon::start(arguments))
    }

    pub fn of(daemon: Daemon) -> Self {
        let mut service = Self { folder: TempDir::new().unwrap(), daemon: None };
        service.replace(daemon);
        service
    }

    pub fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().unwrap()
    }

    pub fn client(&self) -> Client {
        self.client_with(PATIENCE)
    }

    pub fn client_with(&self, patience: Duration) -> Client {
        let socket = self.folder.path().join("socket");
        ConnectOptions::new().socket(socket).timeout(patience).connect().unwrap()
    }

    /// Ends the whole daemon.
    pub fn kill(&mut self) {
        if let Some(daemon) = self.daemon.take() {
            let serving = daemon.pid();
            fs::remove_file(self.folder.path().join("socket")).unwrap();
            drop(daemon);
            await_end(serving);
        }
    }

    pub fn replace(&mut self, successor: Daemon) {
        self.kill();
        std::os::unix::fs::symlink(successor.socket(), self.folder.path().join("socket")).unwrap();
        self.daemon = Some(successor);
    }

    pub fn restart(&mut self, arguments: &[&str]) {
        self.replace(Daemon::start(arguments));
    }

    pub fn model_names(&self) -> Vec<String> {
        let status = self.daemon().status();
        let models = status["models"].as_array().unwrap().iter();
        models.map(|model| model["name"].as_str().unwrap().to_owned()).collect()
    }
}

/// Its sockets close with its last thread.
fn await_end(pid: u32) {
    eventually("the daemon has ended", || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.is_empty() || status.contains("(zombie)") && status.contains("Threads:\t1\n")
    });
}
