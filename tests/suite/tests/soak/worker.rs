//! One client of the soak. It panics at a wrong answer, a hang or an error that has no cause, and
//! ends when its input does.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use pillion::{
    Client, ConnectOptions, DType, ErrorKind, Input, Model, Pending, Response, Sequence,
};
use pillion_suite::PATIENCE;
use pillion_suite::raw::{Infer, Raw, hello};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::MODELS;

/// Of every so many clients, one speaks the protocol itself and counts each request's replies.
const RAW: u64 = 8;

#[derive(Default)]
struct Counts {
    right: u64,
    failed: u64,
}

struct Worker {
    client: Client,
    models: [Model; 4],
    /// With the restarts before it, and the sum of its answered requests.
    sequence: Option<(Sequence, u64, f32)>,
    random: fastrand::Rng,
    counts: Counts,
    /// The daemon's restarts, when last asked.
    restarts: u64,
    was_unavailable: bool,
}

pub fn run(seed: u64) {
    let input = std::thread::spawn(|| std::io::stdin().read(&mut [0]));
    let random = fastrand::Rng::with_seed(seed);
    let Counts { right, failed } = match seed % RAW {
        0 => count_replies(random, || input.is_finished()),
        _ => {
            let mut worker = Worker::new(random);
            while !input.is_finished() {
                worker.round();
            }
            worker.counts
        }
    };
    println!("counts: {right} {failed}");
}

/// Asks until no crash interrupts it.
fn persist<T>(mut ask: impl FnMut() -> pillion::Result<T>) -> T {
    let mut outcomes = std::iter::repeat_with(&mut ask).take(20);
    outcomes
        .find(|outcome| {
            !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable)
        })
        .unwrap()
        .unwrap()
}

impl Worker {
    fn new(random: fastrand::Rng) -> Self {
        let client = persist(|| ConnectOptions::new().timeout(PATIENCE).connect());
        let mut worker = Self {
            models: MODELS.map(|name| persist(|| client.model(name))),
            client,
            sequence: None,
            random,
            counts: Counts::default(),
            restarts: 0,
            was_unavailable: false,
        };
        worker.restarts = worker.ask_restarts();
        worker
    }

    fn ask_restarts(&self) -> u64 {
        let status: serde_json::Value =
            serde_json::from_str(&persist(|| self.client.status_json())).unwrap();
        status["restarts"].as_u64().unwrap()
    }

    fn round(&mut self) {
        match self.random.u32(..6) {
            0 => self.lose_a_region(),
            2 => self.add_to_the_sum(),
            1 => self.look_up(),
            _ => self.send_several(),
        }
        // A reload must not be the cause.
        if std::mem::take(&mut self.was_unavailable) {
            let restarts = self.ask_restarts();
            assert!(
                restarts > std::mem::replace(&mut self.restarts, restarts),
                "unavailable with no crash"
            );
        }
    }

    /// Whole numbers, so that any order of summing gives the same.
    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random.i32(-999..999) as f32).collect()
    }

    fn settle(&mut self, pending: pillion::Result<Pending>, excuses: &[&str]) -> Option<Response> {
        let outcome = pending.and_then(|pending| {
            assert!(pending.wait_for(PATIENCE)?, "a request hangs");
            pending.wait()
        });
        let Err(error) = &outcome else {
            self.counts.right += 1;
            return outcome.ok();
        };
        self.counts.failed += 1;
        match error.kind() {
            ErrorKind::Unavailable if !error.message().contains("answers no request") => {
                self.was_unavailable = true
            }
            _ => assert!(excuses.iter().any(|words| error.to_string().contains(words)), "{error}"),
        }
        None
    }

    fn send_several(&mut self) {
        let mut sent = Vec::new();
        for _ in 0..self.random.usize(1..8) {
            let (rows, len, is_sum) =
                (self.random.usize(1..20), [4, 512][self.random.usize(..2)], self.random.bool());
            let x = self.values(rows * len);
            let expected: Vec<f32> = match is_sum {
                true => x.chunks(len).map(|row| row.iter().sum()).collect(),
                false => x.iter().map(|x| 2.0 * x).collect(),
            };
            let input = match self.random.bool() {
                true => self.client.tensor(&[rows, len], &x).unwrap().into(),
                false => Input::slice(&[rows, len], &x),
            };
            let request = self.models[usize::from(is_sum)]
                .request()
                .input("x", input)
                .priority(self.random.i32(0..2));
            let (pending, excuse) = match self.random.u32(..8) {
                0 => (
                    request.timeout(Duration::from_micros(self.random.u64(1..5000))).submit(),
                    Some("DeadlineExceeded"),
                ),
                1 => (request.submit().inspect(Pending::cancel), Some("Cancelled")),
                2 => (request.latest_only("camera").submit(), Some("Cancelled")),
                _ => (request.submit(), None),
            };
            sent.push((pending, excuse, expected));
        }
        for (pending, excuse, expected) in sent {
            if let Some(response) = self.settle(pending, excuse.as_slice()) {
                assert_eq!(response.get::<f32>("y").unwrap()[..], expected);
            }
        }
    }

    /// Only a crash may lose its state, and nothing may change it but an answered request.
    fn add_to_the_sum(&mut self) {
        if self.sequence.is_none() || self.random.u32(..50) == 0 {
            let restarts = self.ask_restarts();
            self.sequence = Some((persist(|| self.models[3].sequence()), restarts, 0.0));
        }
        let (sequence, restarts, sum) = self.sequence.take().expect("it has just been started");
        let (x, limit) = (self.values(1), Duration::from_micros(self.random.u64(1..20_000)));
        let request = sequence.request().input("x", Input::slice(&[1, 1], &x)).timeout(limit);
        let outcome = request.infer();
        let sum = match outcome.as_ref().map_err(pillion::Error::kind) {
            Ok(response) => {
                assert_eq!(response.get::<f32>("y").unwrap()[..], [sum + x[0]]);
                sum + x[0]
            }
            Err(ErrorKind::DeadlineExceeded | ErrorKind::Unavailable) => sum,
            Err(_) => return assert!(self.ask_restarts() > restarts, "{outcome:?}"),
        };
        self.sequence = Some((sequence, restarts, sum));
    }

    fn look_up(&mut self) {
        let ids = [(); 3].map(|()| self.random.i64(0..101));
        let pending = self.models[2].request().input("ids", Input::slice(&[1, 3], &ids)).submit();
        if let Some(response) =
            self.settle(pending, ids.contains(&100).then_some("InvalidRequest").as_slice())
        {
            let expected =
                ids.iter().flat_map(|id| (0..4).map(move |column| (4 * id + column) as f32));
            assert!(response.get::<f32>("rows").unwrap().iter().copied().eq(expected));
        }
    }

    /// Releases it while its request is in flight, and may shrink it too.
    fn lose_a_region(&mut self) {
        const LEN: usize = 2048;
        let (file, x) =
            (File::from(memfd_create("soak", MemfdFlags::CLOEXEC).unwrap()), self.values(LEN));
        file.set_len(8 * LEN as u64).unwrap();
        file.write_all_at(&x.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>(), 0).unwrap();
        let pending = self.client.register_file(&file, 0, 8 * LEN).and_then(|region| {
            let [input, output] =
                [0, 4 * LEN].map(|offset| region.view(offset, DType::Float32, &[1, LEN]).unwrap());
            self.models[0].request().input("x", &input).output_into("y", &output).submit()
        });
        if self.random.bool() {
            file.set_len(self.random.u64(..8 * LEN as u64)).unwrap();
            self.settle(pending, &["shrank", "do not fit"]);
        } else if self.settle(pending, &[]).is_some() {
            let mut y = vec![[0; 4]; LEN];
            file.read_exact_at(y.as_flattened_mut(), 4 * LEN as u64).unwrap();
            assert!(y.into_iter().map(f32::from_le_bytes).eq(x.iter().map(|x| 2.0 * x)));
        }
    }
}

/// Each request gets one last reply, and nothing after it, unless the connection ends first.
fn count_replies(mut random: fastrand::Rng, is_over: impl Fn() -> bool) -> Counts {
    let (socket, mut counts) =
        (PathBuf::from(std::env::var_os("PILLION_SOCKET").unwrap()), Counts::default());
    'connections: while !is_over() {
        // Its file may have been removed.
        let Ok(mut raw) = UnixStream::connect(&socket).map(Raw::over) else { continue };
        if raw.socket.write_all(&hello(1)).is_err() || raw.receive(|_| ()).is_none() {
            continue;
        }
        let (mut owed, mut ids) = (HashMap::new(), 2..);
        while !(is_over() && owed.is_empty()) {
            while owed.len() < 8 && !is_over() {
                let (id, x) = (ids.next().unwrap(), random.f32());
                let timeout_us = if random.bool() { random.u64(1..2000) } else { 0 };
                let call = Infer {
                    shape: &[1, 1],
                    data: Some(&x.to_le_bytes()),
                    timeout_us,
                    ..Infer::default()
                }
                .numbered(id);
                owed.insert(id, x);
                if raw.socket.write_all(&call).is_err() {
                    continue 'connections;
                }
            }
            let read = raw.receive(|reply| {
                let x = *owed.get(&reply.id()).expect("a reply answers no request in flight");
                if !reply.more() {
                    owed.remove(&reply.id());
                }
                if let Some(failure) = reply.body_as_failure().map(|failure| failure.decode()) {
                    assert!(
                        failure.kind() == ErrorKind::DeadlineExceeded
                            || failure.message().contains("still loading"),
                        "{failure}"
                    );
                    counts.failed += u64::from(!reply.more());
                } else {
                    let y = reply.body_as_infer_reply().unwrap().outputs().unwrap().get(0);
                    assert_eq!(y.data().unwrap().bytes(), (2.0 * x).to_le_bytes());
                    counts.right += 1;
                }
            });
            if read.is_none() {
                continue 'connections;
            }
        }
    }
    counts
}
