//! `--trace`: a timeline in the Trace Event format, which Perfetto opens even if it is cut short.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use pillion_scheduler::Urgency;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::records::{Outline, Receipt};

const FILE_BYTES: u64 = 1 << 30;
/// Beyond these, events are left out, so that a slow disk holds up no request.
const WAITING_EVENTS: usize = 1 << 16;
const PAUSE: Duration = Duration::from_millis(20);

static TRACE: OnceLock<mpsc::SyncSender<Event>> = OnceLock::new();
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);

enum Event {
    Batch {
        model: String,
        device: String,
        thread: i32,
        outline: Outline,
        time: Range<Instant>,
    },
    Request {
        model: String,
        connection: u64,
        time: Range<Instant>,
        queued: Duration,
        outcome: String,
    },
    Client {
        connection: u64,
        name: String,
    },
    Flush(mpsc::Sender<()>),
}

/// For the supervisor, which hands the file to each serving process in turn.
pub fn create(path: &Path) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(b"[\n")?;
    Ok(file)
}

/// Makes it whole JSON.
pub fn conclude(mut file: &File) {
    let last = json!({ "ph": "M", "name": "process_name", "pid": std::process::id(), "args": { "name": "supervisor" } });
    let _ = writeln!(file, "{last}]");
}

pub fn start(file: File) -> io::Result<()> {
    let (sender, events) = mpsc::sync_channel(WAITING_EVENTS);
    std::thread::Builder::new().name("tracer".into()).spawn(move || {
        if let Err(cause) = write_events(&file, &events) {
            tracing::warn!("the trace ends here: {cause}");
        }
    })?;
    TRACE.get_or_init(|| sender);
    Ok(())
}

pub fn flush() {
    let (done, is_done) = mpsc::channel();
    send(|| Event::Flush(done));
    let _ = is_done.recv_timeout(Duration::from_secs(5));
}

pub fn client(connection: u64, name: &str) {
    send(|| Event::Client { connection, name: name.into() });
}

pub(super) fn batch(model: &str, device: &str, outline: Outline, time: Range<Instant>) {
    let thread = || rustix::thread::gettid().as_raw_nonzero().get();
    send(|| Event::Batch {
        model: model.into(),
        device: device.into(),
        thread: thread(),
        outline,
        time,
    });
}

pub(super) fn request(model: &str, urgency: &Urgency, receipt: &Receipt) {
    send(|| {
        let time = urgency.arrived..Instant::now();
        let has_run = receipt.stats.batch_size > 0;
        Event::Request {
            model: model.into(),
            connection: urgency.owner.connection(),
            queued: if has_run {
                Duration::from_secs_f64(receipt.stats.queue_us / 1e6)
            } else {
                time.end - time.start
            },
            time,
            outcome: receipt.failure.map_or("answered".into(), |kind| format!("{kind:?}")),
        }
    });
}

fn send(event: impl FnOnce() -> Event) {
    if TRACE.get().is_some_and(|trace| trace.try_send(event()).is_err()) {
        LEFT_OUT.fetch_add(1, Relaxed);
    }
}

fn write_events(mut file: &File, events: &mpsc::Receiver<Event>) -> io::Result<()> {
    let mut timeline = Timeline::new();
    while let Ok(first) = events.recv() {
        let mut flushed = Vec::new();
        for event in std::iter::once(first).chain(events.try_iter().take(WAITING_EVENTS)) {
            flushed.extend(timeline.add(event));
        }
        if let count @ 1.. = LEFT_OUT.swap(0, Relaxed) {
            let (name, ts) = (format!("{count} events left out"), timeline.micros(Instant::now()));
            timeline.write(json!({ "ph": "i", "s": "p", "name": name, "ts": ts }));
        }
        // In one piece, so that a crash leaves whole lines.
        file.write_all(std::mem::take(&mut timeline.text).as_bytes())?;
        drop(flushed);
        if file.metadata()?.len() > FILE_BYTES {
            return Err(io::Error::other("it has passed 1 GiB"));
        }
        // Waking for each event would cost the engines a system call each.
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

struct Timeline {
    text: String,
    /// An instant, and what the monotonic clock read then, which all processes share.
    origin: (Instant, f64),
    named_threads: std::collections::HashSet<i32>,
    requests: u64,
}

impl Timeline {
    fn new() -> Self {
        let clock = clock_gettime(ClockId::Monotonic);
        let origin = (Instant::now(), clock.tv_sec as f64 * 1e6 + clock.tv_nsec as f64 / 1e3);
        let mut timeline =
            Self { text: String::new(), origin, named_threads: Default::default(), requests: 0 };
        timeline.write(json!({ "ph": "M", "name": "process_name", "args": { "name": "pillion" } }));
        timeline
    }

    fn add(&mut self, event: Event) -> Option<mpsc::Sender<()>> {
        match event {
            Event::Batch {
                model,
                device,
                thread,
                outline: Outline { rows, requests, reason },
                time,
            } => {
                if self.named_threads.insert(thread) {
                    let args = json!({ "name": format!("{model} on {device}") });
                    self.write(
                        json!({ "ph": "M", "name": "thread_name", "tid": thread, "args": args }),
                    );
                }
                let (ts, end) = (self.micros(time.start), self.micros(time.end));
                let args = json!({ "rows": rows, "requests": requests, "reason": reason.name() });
                self.write(json!({ "ph": "X", "cat": "batch", "name": model, "tid": thread, "ts": ts, "dur": end - ts, "args": args }));
            }
            Event::Request { model, connection, time, queued, outcome } => {
                self.requests += 1;
                let (id, client) =
                    (json!({ "local": self.requests.to_string() }), format!("client {connection}"));
                let args = json!({ "model": model, "outcome": outcome });
                let taken = time.end.min(time.start + queued);
                for (phase, name, at) in [
                    ("b", &*client, time.start),
                    ("b", "queued", time.start),
                    ("e", "queued", taken),
                    ("e", &client, time.end),
                ] {
                    let mut event = json!({ "ph": phase, "cat": "request", "name": name, "id2": id, "ts": self.micros(at) });
                    if (phase, name) == ("b", &*client) {
                        event["args"] = args.clone();
                    }
                    self.write(event);
                }
            }
            Event::Client { connection, name } => {
                let (name, ts) =
                    (format!("client {connection} is {name}"), self.micros(Instant::now()));
                self.write(json!({ "ph": "i", "s": "p", "name": name, "ts": ts }));
            }
            Event::Flush(done) => return Some(done),
        }
        None
    }

    fn micros(&self, at: Instant) -> f64 {
        self.origin.1 + at.duration_since(self.origin.0).as_secs_f64() * 1e6
    }

    fn write(&mut self, mut event: Value) {
        event["pid"] = std::process::id().into();
        self.text.push_str(&format!("{event},\n"));
    }
}
