//! The test's end of tests/ort-spy, which holds the real engine at the start of a run.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use tempfile::TempDir;

use crate::{Daemon, PATIENCE, built, eventually, onnxruntime_library};

pub struct Spy {
    folder: TempDir,
    listener: Option<UnixListener>,
}

/// A run that has its inputs, and has not read them yet. Dropping it lets it go on.
pub struct HeldRun {
    stream: BufReader<UnixStream>,
    pub pid: u32,
    /// In the daemon's address space.
    pub inputs: Vec<usize>,
}

impl Spy {
    /// Held runs look slow, so its `slice` is too long to matter.
    pub fn start_daemon() -> (Daemon, Self) {
        Self::start_configured("slice = '1h'")
    }

    pub fn start_configured(text: &str) -> (Daemon, Self) {
        let folder = TempDir::new().unwrap();
        let daemon = Daemon::start_with(|command| {
            crate::configure(command, text);
            command.env("ORT_DYLIB_PATH", built("libort_spy.so"));
            command.env("ORT_SPY_LIBRARY", onnxruntime_library());
            command.env("ORT_SPY_SOCKET", folder.path().join("spy"));
        });
        (daemon, Self { folder, listener: None })
    }

    /// From now on every run waits for [`Spy::next_run`], a load's probe too.
    pub fn hold_runs(&mut self) {
        let listener = UnixListener::bind(self.folder.path().join("spy")).unwrap();
        listener.set_nonblocking(true).unwrap();
        self.listener = Some(listener);
    }

    pub fn stop_holding(&mut self) {
        self.listener = None;
        std::fs::remove_file(self.folder.path().join("spy")).unwrap();
    }

    pub fn next_run(&self) -> HeldRun {
        self.next_run_until(|| false).unwrap()
    }

    pub fn next_run_until(&self, is_over: impl Fn() -> bool) -> Option<HeldRun> {
        let mut accepted = None;
        eventually("the engine starts a run", || {
            accepted = self.listener.as_ref().unwrap().accept().ok();
            accepted.is_some() || is_over()
        });
        let (stream, _) = accepted?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let pid = rustix::net::sockopt::socket_peercred(&stream)
            .unwrap()
            .pid
            .as_raw_pid()
            .cast_unsigned();
        let mut stream = BufReader::new(stream);
        Some(HeldRun { pid, inputs: addresses(&mut stream), stream })
    }
}

impl HeldRun {
    /// Lets it run, and gives its outputs' addresses.
    pub fn finish(mut self) -> Vec<usize> {
        self.stream.get_mut().write_all(&[0]).unwrap();
        addresses(&mut self.stream)
    }
}

fn addresses(stream: &mut impl BufRead) -> Vec<usize> {
    let mut line = String::new();
    stream.read_line(&mut line).unwrap();
    line.split_whitespace().map(|address| address.parse().unwrap()).collect()
}
