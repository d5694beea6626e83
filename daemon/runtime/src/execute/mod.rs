//! Runs one model: a queue at each place where it has an instance, and the threads that serve them.

mod batch;
mod chain;
mod device;
mod fetch;
mod gather;
mod geometry;
mod gpu;
mod inline;
mod launch;
mod model_queue;
mod plan;
mod poll_group;
mod poller;
mod provider_queue;
mod ring_poller;
mod route;
mod scatter;
mod timer;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_engine::Model;
use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, Result, error};
use pillion_scheduler::{self as schedule, Policy};
use pillion_tensor::Tensor;

pub use self::batch::Executor;
pub use self::device::{Alarm, Devices};
use self::gpu::Message;
use self::inline::InlineExecutor;
pub use self::inline::submit_inline;
use self::launch::Launcher;
use self::model_queue::ModelQueue;
pub use self::plan::Plan;
pub use self::poll_group::PollGroup;
pub use self::poller::{Feed, Poller};
pub use self::provider_queue::ProviderQueue;
pub use self::ring_poller::{CoresTaken, Polled, RingFeed, RingPoller};
use crate::observe::{Counts, Meter, ReplayStatus};
use crate::programs::ProgramTable;
use crate::request::Shared;

/// A batch's rows of up to this many bytes go to and from a GPU together, by way of the host,
/// since starting a copy costs more than moving them does.
const SMALL_COPY: usize = 32 << 10;
/// Or `run_timeout`, if that is longer. A first run can take far longer than any other.
const TIME_TO_WARM_UP: Duration = Duration::from_secs(10 * 60);

pub type Part = schedule::Part<Shared>;

/// What a thread does with the batches of its queue.
pub trait Worker {
    /// Takes all of `parts`, whose requests are answered here or left in [`Worker::served`].
    /// `on_cpu` is called before the CPU stands in for a GPU.
    fn run(&mut self, parts: &mut Vec<Part>, reason: BatchReason, on_cpu: &dyn Fn());

    fn served(&mut self) -> &mut Vec<Shared>;

    /// Whether a request of the last run failed, so that its time is not that of its rows.
    fn take_failure(&mut self) -> bool {
        false
    }

    /// After a panic in [`Worker::run`].
    fn recover(&mut self) {}
}

/// Dropping it answers every request that it has accepted, and waits for that.
pub struct Runner {
    plan: Arc<Plan>,
    label: Arc<Label>,
    /// Each batch is padded to its whole bucket.
    fills_buckets: bool,
    /// One for each instance on a GPU.
    launchers: Vec<Arc<Launcher>>,
    /// At least one.
    queues: Vec<Arc<ModelQueue>>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Instance {
    pub model: Arc<dyn Model>,
    pub gpu: Option<Gpu>,
    /// The most that its graphs take. `None` if nothing is to be replayed.
    pub graph_memory: Option<usize>,
}

/// What a model whose engine cannot run every request has beside its instances.
#[derive(Clone, Default)]
pub struct Reserves {
    /// Present if each shape needs a compiled program.
    pub shelf: Option<Arc<ProgramTable>>,
    pub cpu: Option<Arc<dyn Model>>,
}

/// What the rest of a device must know of a model.
pub struct Label {
    pub name: String,
    pub fingerprint: u64,
    pub max_wait: Option<Duration>,
    pub latency_target: Option<Duration>,
    /// `None` if its batches run in another process, where they can do the daemon no harm.
    pub run_timeout: Option<Duration>,
}

/// What an instance's thread starts from.
#[derive(Clone)]
struct ThreadSetup {
    station: Arc<ModelQueue>,
    instance: Instance,
    reserves: Reserves,
    sample: Option<Vec<Tensor>>,
}

impl Runner {
    /// Each engine first runs `sample`, if there is one.
    pub fn start(
        instances: &[Instance],
        reserves: &Reserves,
        plan: Plan,
        label: Label,
        sample: Option<Vec<Tensor>>,
        devices: &Devices,
    ) -> Result<Self> {
        let mut runner = Self::new(Arc::new(plan), Arc::new(label));
        runner.fills_buckets = reserves.shelf.is_some() || instances[0].gpu.is_some();
        for instance in instances {
            let station =
                match runner.queues.iter().find(|station| station.device.gpu == instance.gpu) {
                    Some(station) => station.clone(),
                    None => runner.add_queue(instance.gpu, devices, instances)?,
                };
            let setup = ThreadSetup {
                station,
                instance: instance.clone(),
                reserves: reserves.clone(),
                sample: sample.clone(),
            };
            match instance.gpu {
                Some(gpu) => runner.add_to_gpu(setup, gpu)?,
                None => runner.add_thread(setup, None, ModelQueue::serve)?,
            }
        }
        if instances[0].model.has_roaming_contexts() {
            *runner.queues[0].guest.lock() =
                Some(InlineExecutor::new(&instances[0], &runner.plan)?);
        }
        Ok(runner)
    }

    /// One that takes the same requests, but has no engine and only holds them.
    pub fn waiting_room(&self, devices: &Devices) -> Result<Self> {
        let mut runner = Self::new(self.plan.clone(), self.label.clone());
        runner.add_queue(None, devices, &[])?;
        Ok(runner)
    }

    fn new(plan: Arc<Plan>, label: Arc<Label>) -> Self {
        let (launchers, queues, threads) = Default::default();
        Self { plan, label, fills_buckets: false, launchers, queues, threads }
    }

    fn add_queue(
        &mut self,
        gpu: Option<Gpu>,
        devices: &Devices,
        instances: &[Instance],
    ) -> Result<Arc<ModelQueue>> {
        let Label { max_wait, latency_target, .. } = *self.label;
        let (max_batch, has_engines) = (self.plan.max_batch.unwrap_or(1), !instances.is_empty());
        // One batch can fill a GPU.
        let abreast = if gpu.is_some() { 1 } else { instances.len().max(1) };
        let policy = Policy { max_batch, max_wait, latency_target, abreast, splits: true };
        let device = devices.get(gpu)?;
        let desk = device
            .desk
            .clone()
            .map_or_else(|| PollGroup::new(&devices.reader), Ok)
            .map_err(cannot_start)?;
        let meter = Meter::new(&self.label.name, device.name());
        let station = ModelQueue::new(device, desk, policy, &self.label, meter, has_engines);
        self.queues.push(station.clone());
        Ok(station)
    }

    fn add_to_gpu(&mut self, setup: ThreadSetup, gpu: Gpu) -> Result<()> {
        let (launcher, (tasks, receiver)) =
            (Launcher::new(&setup.instance, gpu, &self.plan), mpsc::channel());
        let receiver = Arc::new(Mutex::new(receiver));
        // A batch that the CPU takes must not keep the next from the GPU.
        for _ in 0..1 + usize::from(setup.reserves.cpu.is_some()) {
            let receiver = receiver.clone();
            let serve = move |station: &ModelQueue, executor: &mut Executor| {
                gpu::instance::serve(station, executor, &receiver)
            };
            self.add_thread(setup.clone(), Some(launcher.clone()), serve)?;
        }
        self.launchers.push(launcher.clone());
        let (ThreadSetup { station, reserves, .. }, plan) = (setup, self.plan.clone());
        let instance = gpu::Instance { station: station.clone(), plan, reserves, launcher, tasks };
        station.device.post(Message::Serve(instance));
        Ok(())
    }

    fn add_thread(
        &mut self,
        ThreadSetup { station, instance, reserves, sample }: ThreadSetup,
        launcher: Option<Arc<Launcher>>,
        serve: impl FnOnce(&ModelQueue, &mut Executor) + Send + 'static,
    ) -> Result<()> {
        let (plan, (ready, is_ready)) = (self.plan.clone(), mpsc::channel());
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || {
                match Executor::of(&instance, &plan, &reserves, launcher) {
                    Ok(mut executor) => {
                        if let Some(sample) = sample {
                            let bytes = sample.iter().map(|input| input.data.len()).sum();
                            executor
                                .warm_up(&sample)
                                .into_iter()
                                .for_each(|time| station.learn(bytes, time));
                        }
                        let _ = ready.send(Ok(()));
                        serve(&station, &mut executor);
                    }
                    Err(error) => _ = ready.send(Err(error)),
                }
            });
        self.threads.push(thread.map_err(cannot_start)?);
        match is_ready.recv_timeout(self.label.run_timeout.unwrap_or_default().max(TIME_TO_WARM_UP))
        {
            Err(mpsc::RecvTimeoutError::Timeout) => {
                let Label { name, fingerprint, .. } = &*self.label;
                crate::fatal::die(
                    &format!("model {name:?} hung in its warm-up"),
                    Some(*fingerprint),
                )
            }
            outcome => outcome.map_err(|_| error!(ModelError, "the engine failed to start"))?,
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Gives the desk of the threads that will run it.
    pub fn submit(&self, request: Shared) -> &Arc<PollGroup> {
        let stale = self.queues.iter().find_map(|station| station.drop_stale(&request));
        let station = match &self.queues[..] {
            [only] => only,
            all => {
                let gpu = request.gpu();
                let near = all.iter().find(|station| station.device.gpu == gpu);
                near.or_else(|| all.iter().min_by_key(|station| station.load())).unwrap_or(&all[0])
            }
        };
        let (work, since) = (
            self.plan.work(&request, self.fills_buckets),
            stale.unwrap_or(request.urgency.arrived),
        );
        request.count_in(&station.meter);
        station.submit(request, work, since);
        &station.desk
    }

    pub fn desk(&self) -> &Arc<PollGroup> {
        &self.queues[0].desk
    }

    /// Takes out all that are queued, oldest first.
    pub fn withdraw_all(&self) -> Vec<Shared> {
        let mut all: Vec<_> =
            self.queues.iter().flat_map(|station| station.withdraw_all()).collect();
        all.sort_by_key(|request| request.urgency.arrived);
        all
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.queues.iter().for_each(|station| station.close());
    }

    /// When it last had work. `None` while it has some.
    pub fn idle_since(&self) -> Option<Instant> {
        let times: Option<Vec<_>> =
            self.queues.iter().map(|station| station.idle_since()).collect();
        times?.into_iter().max()
    }

    /// `None` on the CPU.
    pub fn replay_status(&self) -> Option<ReplayStatus> {
        self.launchers.iter().map(|launcher| launcher.status()).reduce(ReplayStatus::plus)
    }

    /// For each of its devices.
    pub fn counts(&self) -> Vec<Counts> {
        self.queues.iter().map(|station| station.counts()).collect()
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
