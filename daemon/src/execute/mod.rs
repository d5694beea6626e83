//! Runs one model: a queue at each place where it has an instance, and the threads that serve them.

mod batch;
mod desk;
mod gather;
mod geometry;
mod padding;
mod plan;
mod route;
mod scatter;
mod station;
mod timer;
mod watchlist;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use serde::{Deserialize, Serialize};

use self::batch::Executor;
pub use self::desk::Desk;
pub use self::padding::Padding;
pub use self::plan::Plan;
use self::station::Station;
pub use self::watchlist::{Feed, Watchlist};
use crate::compile::Shelf;
use crate::engine::Opened;
use crate::request::{Request, Ticket};
use crate::schedule::{self, Policy};

/// Threads for an instance on a GPU: one copies in or out while the other's batch computes.
const LANES: usize = 2;
/// A batch's rows of up to this many bytes go to and from a GPU together, by way of the host,
/// since starting a copy costs more than moving them does.
const SMALL_COPY: usize = 32 << 10;

type Part = schedule::Part<Arc<Request>>;

/// Dropping it answers every request that it has accepted, and waits for that.
pub struct Runner {
    plan: Arc<Plan>,
    /// At least one.
    stations: Vec<Arc<Station>>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Instance {
    pub model: Arc<dyn Opened>,
    pub gpu: Option<Gpu>,
}

/// What a model whose engine cannot run every request has beside its instances.
#[derive(Clone, Default)]
pub struct Reserves {
    /// Present if each shape needs a compiled program.
    pub shelf: Option<Arc<Shelf>>,
    pub cpu: Option<Arc<dyn Opened>>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub queued: usize,
    pub requests: u64,
    pub batches: u64,
    pub rows: u64,
    pub largest_batch: usize,
}

impl Runner {
    pub fn start(
        instances: &[Instance],
        reserves: &Reserves,
        plan: Plan,
        max_wait: Duration,
        reader: &Arc<Watchlist>,
    ) -> Result<Self> {
        let policy = Policy { max_batch: plan.max_batch.unwrap_or(1), max_wait };
        let mut runner = Self { plan: Arc::new(plan), stations: Vec::new(), threads: Vec::new() };
        for instance in instances {
            let station = match runner.stations.iter().find(|station| station.gpu == instance.gpu) {
                Some(station) => station.clone(),
                None => {
                    let desk = Desk::new(reader).map_err(cannot_start)?;
                    runner.stations.push(Arc::new(Station::new(instance.gpu, policy, desk)));
                    runner.stations[runner.stations.len() - 1].clone()
                }
            };
            for _ in 0..if instance.gpu.is_some() { LANES } else { 1 } {
                runner.add_thread(station.clone(), instance.clone(), reserves.clone())?;
            }
        }
        Ok(runner)
    }

    fn add_thread(
        &mut self,
        station: Arc<Station>,
        instance: Instance,
        reserves: Reserves,
    ) -> Result<()> {
        let (plan, (ready, is_ready)) = (self.plan.clone(), mpsc::channel());
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || {
                match Executor::new(&instance, &plan, &reserves) {
                    Ok(executor) => {
                        let _ = ready.send(Ok(()));
                        station.serve(executor);
                    }
                    Err(error) => _ = ready.send(Err(error)),
                }
            });
        self.threads.push(thread.map_err(cannot_start)?);
        is_ready.recv().map_err(|_| error!(ModelError, "the engine failed to start"))?
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Gives the desk of the threads that will run it.
    pub fn submit(&self, request: Arc<Request>) -> &Arc<Desk> {
        let station = match &self.stations[..] {
            [only] => only,
            all => {
                let gpu = request.gpu();
                let near = all.iter().find(|station| station.gpu == gpu);
                near.or_else(|| all.iter().min_by_key(|station| station.load())).unwrap_or(&all[0])
            }
        };
        let work = self.plan.work(&request);
        station.submit(request, work);
        &station.desk
    }

    /// Fails the matching requests that are still queued. One that is running is left to finish.
    pub fn cancel(&self, matches: impl Fn(&Ticket) -> bool) {
        self.stations.iter().for_each(|station| station.cancel(&matches));
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.stations.iter().for_each(|station| station.close());
    }

    pub fn activity(&self) -> Activity {
        self.stations.iter().map(|station| station.activity()).fold(
            Activity::default(),
            |all, one| Activity {
                queued: all.queued + one.queued,
                requests: all.requests + one.requests,
                batches: all.batches + one.batches,
                rows: all.rows + one.rows,
                largest_batch: all.largest_batch.max(one.largest_batch),
            },
        )
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.close();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn cannot_start(cause: std::io::Error) -> pillion_protocol::Error {
    error!(Overloaded, "cannot start an engine thread: {cause}")
}
