//! The log of what the stand-ins were asked to do, in all processes.

use std::fs::{self, File};
use std::io::Write;
use std::process;

use serde::{Deserialize, Serialize};

use crate::{Machine, Place};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Filled in by the log.
    pub pid: u32,
    /// The calling thread's name, of which Linux keeps 15 bytes. Filled in by the log.
    pub thread: String,
    pub point: String,
    /// An index into [`Spec::gpus`](crate::Spec::gpus), whatever number the process knows it by.
    pub device: Option<usize>,
    /// The handle of the stream that the call names, and that stream's priority: lower is sooner.
    pub stream: Option<usize>,
    pub priority: i32,
    pub bytes: usize,
    pub pointers: Vec<usize>,
    /// For a launch, a copy or a fill, where each pointer leads. `None` is host memory.
    pub places: Vec<Option<Place>>,
    pub detail: String,
}

impl Event {
    pub fn new(point: &str) -> Event {
        Event { point: point.to_owned(), ..Event::default() }
    }

    pub fn device(self, device: usize) -> Event {
        Event { device: Some(device), ..self }
    }

    pub fn bytes(self, bytes: usize) -> Event {
        Event { bytes, ..self }
    }

    pub fn pointers(self, pointers: impl IntoIterator<Item = usize>) -> Event {
        Event { pointers: pointers.into_iter().collect(), ..self }
    }

    pub fn places(self, places: impl IntoIterator<Item = Option<Place>>) -> Event {
        Event { places: places.into_iter().collect(), ..self }
    }

    pub fn detail(self, detail: impl Into<String>) -> Event {
        Event { detail: detail.into(), ..self }
    }
}

impl Machine {
    pub fn log(&self, event: Event) {
        let thread = rustix::thread::name().unwrap().to_string_lossy().into_owned();
        let mut line = serde_json::to_vec(&Event { pid: process::id(), thread, ..event }).unwrap();
        line.push(b'\n');
        // The folder is gone if this process has outlived its test.
        if let Ok(mut log) = File::options().append(true).open(self.folder.join("events")) {
            let _ = log.write_all(&line);
        }
    }

    pub fn events(&self) -> Vec<Event> {
        let log = fs::read(self.folder.join("events")).unwrap();
        // The last line may be half written.
        let lines = log.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
        lines.map(|line| serde_json::from_slice(line).unwrap()).collect()
    }

    pub fn events_at(&self, point: &str) -> Vec<Event> {
        self.events().into_iter().filter(|event| event.point == point).collect()
    }
}
