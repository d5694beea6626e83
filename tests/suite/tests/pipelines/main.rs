//! Providers, streams, pipelines and the response cache, through real daemons.

mod cache;
mod checks;
mod fan_out;
mod gpu;
mod graphs;
mod launched;
mod misbehaving;
mod providers;
mod streams;
mod tuning;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use pillion::{Batch, Client, DType, Input, Model, Offer, Outcome, Pending, Provider, Response};
use pillion_suite::{Daemon, PATIENCE, assert_fails, eventually, floats, request};

/// A provider on a thread of this process. It stops when dropped.
struct Serving(Arc<Provider>, Option<JoinHandle<pillion::Result<()>>>);

/// Lets a test decide when each batch of a provider ends.
struct Gate {
    arrived: mpsc::Receiver<Vec<f32>>,
    opener: mpsc::Sender<()>,
    _serving: Serving,
}

#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

impl Serving {
    fn start(
        client: &Client,
        name: &str,
        offer: &Offer,
        serve: impl FnOnce(&Provider) -> pillion::Result<()> + Send + 'static,
    ) -> Self {
        let provider = Arc::new(client.provide(name, offer).unwrap());
        Self(provider.clone(), Some(std::thread::spawn(move || serve(&provider))))
    }

    fn batches(
        client: &Client,
        name: &str,
        offer: &Offer,
        function: impl FnMut(&Batch<'_>) -> Outcome + Send + 'static,
    ) -> Self {
        Self::start(client, name, offer, |provider| provider.serve(function))
    }

    /// Applies `function` to each element.
    fn map(
        client: &Client,
        name: &str,
        offer: &Offer,
        function: impl Fn(f32) -> f32 + Send + 'static,
    ) -> Self {
        Self::batches(client, name, offer, move |batch| map(batch, &function))
    }

    fn outcome(mut self) -> pillion::Result<()> {
        self.1.take().unwrap().join().unwrap()
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Gate {
    /// It adds 1 to each element.
    fn new(client: &Client, name: &str, offer: &Offer) -> Self {
        let ((arrive, arrived), (opener, opened)) = (mpsc::channel(), mpsc::channel());
        let _serving = Serving::batches(client, name, offer, move |batch| {
            arrive.send(batch.input::<f32>("x")?.to_vec())?;
            opened.recv()?;
            map(batch, |x| x + 1.)
        });
        Self { arrived, opener, _serving }
    }

    /// Gives the values of the batch that it now holds.
    fn await_batch(&self) -> Vec<f32> {
        self.arrived.recv_timeout(PATIENCE).unwrap()
    }

    fn open(&self) {
        self.opener.send(()).unwrap();
    }

    fn pass(&self) -> Vec<f32> {
        let batch = self.await_batch();
        self.open();
        batch
    }
}

impl Counter {
    fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// From `x` to `y`, as the `double` fixture.
fn rows() -> Offer {
    Offer::new().input("x", DType::Float32, &[-1, -1]).output("y", DType::Float32, &[-1, -1])
}

/// Batches leave only when they are full, so a test decides who shares one.
fn full_batches(offer: Offer, rows: u32) -> Offer {
    offer.max_batch(rows).set("max_wait", "'60s'")
}

fn map(batch: &Batch<'_>, function: impl Fn(f32) -> f32) -> Outcome {
    let y = batch.output::<f32>("y", batch.tensor("x")?.shape())?;
    y.iter_mut().zip(batch.input::<f32>("x")?).for_each(|(y, &x)| *y = function(x));
    Ok(())
}

fn submit(model: &Model, row: &[f32]) -> Pending {
    request(model, row).submit().unwrap()
}

#[track_caller]
fn call(model: &Model, row: &[f32]) -> Vec<f32> {
    floats(&request(model, row).infer().unwrap(), "y")
}

/// A pipeline from `x` to `y`, whose steps each take the last one's output.
fn chain(models: &[&str]) -> String {
    let tensor = |at: usize| if at == 0 { "x".into() } else { format!("s{at}.y") };
    let step = |(at, model)| {
        format!("steps.s{} = {{ model = '{model}', inputs.x = '{}' }}\n", at + 1, tensor(at))
    };
    let steps: String = models.iter().enumerate().map(step).collect();
    format!("inputs = ['x']\noutputs.y = '{}'\n{steps}", tensor(models.len()))
}

/// For each value `n` of its input, a part of `n` elements that are all `n`. With an infinite one,
/// it counts up for ever in parts of a mebibyte.
fn generator(client: &Client, name: &str) -> Generator {
    /// Counts its own drop.
    struct Open(Counter);
    impl Drop for Open {
        fn drop(&mut self) {
            self.0.add();
        }
    }
    let (parts, closed) = (Counter::default(), Counter::default());
    let counters = (parts.clone(), closed.clone());
    let _serving = Serving::start(client, name, &rows().streams(), move |provider| {
        provider.serve_streams(|batch| {
            let (mut left, mut count) = (batch.input::<f32>("x")?.to_vec(), 0.);
            let (parts, open) = (counters.0.clone(), Open(counters.1.clone()));
            Ok(move |part: &Batch<'_>| {
                let _ = &open;
                let (len, value) = match left.first() {
                    None => return Ok(false),
                    Some(&f32::INFINITY) => (1 << 18, count),
                    Some(n) if n.is_nan() => return Err("not a number".into()),
                    Some(&n) => (n as usize, left.remove(0)),
                };
                part.output::<f32>("y", &[1, len])?.fill(value);
                count += 1.;
                parts.add();
                Ok(true)
            })
        })
    });
    Generator { parts, closed, _serving }
}

struct Generator {
    parts: Counter,
    closed: Counter,
    _serving: Serving,
}

/// Returns once the daemon has read all that `client` has sent.
fn synchronise(client: &Client) {
    client.status_json().unwrap();
}
