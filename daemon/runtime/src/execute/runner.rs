//! One model's queues, and the threads that serve them.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, Result};
use pillion_tensor::Tensor;

use super::devices::Devices;
use super::engine_threads::{EngineThreads, Reopen};
use super::executor::Executor;
use super::gpu::{self, Message};
use super::instance::{FallbackEngines, Instance, Label};
use super::launch::Launcher;
use super::model_queue::{Capacity, InlineExecutor, ModelQueue};
use super::plan::Plan;
use super::poll_group::PollGroup;
use super::serve::serve;
use super::worker::cannot_start;
use crate::completions::Completions;
use crate::observe::{Counts, Meter, ReplayStatus};
use crate::programs::ProgramTable;
use crate::request::Shared;

/// Dropping it answers every request that it has accepted, and waits for that.
pub struct Runner {
    plan: Arc<Plan>,
    label: Arc<Label>,
    /// One for each instance on a GPU.
    launchers: Vec<Arc<Launcher>>,
    /// At least one.
    queues: Vec<Arc<ModelQueue>>,
    threads: Vec<Arc<EngineThreads>>,
    programs: Option<Arc<ProgramTable>>,
}

/// What a model's requests run on.
#[derive(Default)]
pub struct Engines {
    /// At least one.
    pub instances: Vec<Instance>,
    pub fallbacks: FallbackEngines,
    /// Each engine runs this first.
    pub sample: Option<Vec<Tensor>>,
    /// Present if the threads of its runs are to be tuned.
    pub reopen: Option<Reopen>,
    /// Those of the runner that this one follows, whose counts go on.
    pub meters: Vec<(Option<Gpu>, Arc<Meter>)>,
}

impl Runner {
    pub fn start(engines: Engines, plan: Plan, label: Label, devices: &Devices) -> Result<Self> {
        let Engines { instances, fallbacks, sample, reopen, meters } = engines;
        let mut runner = Self::new(Arc::new(plan), Arc::new(label));
        runner.programs.clone_from(&fallbacks.programs);
        for instance in &instances {
            let gpu = instance.gpu;
            let queue = match runner.queues.iter().find(|queue| queue.device.gpu == gpu) {
                Some(queue) => queue.clone(),
                None => {
                    let capacity = Capacity {
                        // One batch can fill a GPU.
                        concurrency: if gpu.is_some() { 1 } else { instances.len() },
                        fills_buckets: fallbacks.programs.is_some() || gpu.is_some(),
                        tunes_threads: reopen.is_some(),
                    };
                    let meter = meters.iter().find(|it| it.0 == gpu).map(|it| it.1.clone());
                    runner.add_queue(gpu, devices, capacity, meter)?
                }
            };
            let threads = EngineThreads::new(
                queue.clone(),
                instance.clone(),
                fallbacks.clone(),
                reopen.clone(),
                devices.cores,
            );
            runner.threads.push(threads.clone());
            let Some(gpu) = gpu else {
                threads.add(sample.clone(), None, serve)?;
                continue;
            };
            let inbox = devices.get(Some(gpu))?.1.expect("a GPU has a loop");
            let (launcher, (tasks, receiver)) =
                (Launcher::new(instance, gpu, &runner.plan), mpsc::channel());
            let receiver = Arc::new(Mutex::new(receiver));
            // A batch that the CPU takes must not keep the next from the GPU.
            for _ in 0..1 + usize::from(fallbacks.cpu.is_some()) {
                let (receiver, inbox) = (receiver.clone(), inbox.clone());
                let serve = move |queue: &Arc<ModelQueue>, executor: &mut Executor| {
                    gpu::serve(queue, executor, &receiver, &inbox)
                };
                threads.add(sample.clone(), Some(launcher.clone()), serve)?;
            }
            runner.launchers.push(launcher.clone());
            let fallbacks = fallbacks.clone();
            inbox.post(Message::Serve(gpu::Instance { queue, fallbacks, launcher, tasks }));
        }
        if instances[0].model.has_movable_contexts() {
            *runner.queues[0].inline.lock() =
                Some(InlineExecutor::new(&instances[0], &runner.plan)?);
        }
        Ok(runner)
    }

    /// One that takes the same requests, but has no engine and only holds them.
    pub fn waiting_room(&self, devices: &Devices) -> Result<Self> {
        let mut runner = Self::new(self.plan.clone(), self.label.clone());
        let capacity = Capacity { concurrency: 0, fills_buckets: false, tunes_threads: false };
        runner.add_queue(None, devices, capacity, None)?;
        Ok(runner)
    }

    fn new(plan: Arc<Plan>, label: Arc<Label>) -> Self {
        let (launchers, queues, threads, programs) = Default::default();
        Self { plan, label, launchers, queues, threads, programs }
    }

    fn add_queue(
        &mut self,
        gpu: Option<Gpu>,
        devices: &Devices,
        capacity: Capacity,
        meter: Option<Arc<Meter>>,
    ) -> Result<Arc<ModelQueue>> {
        let (device, shared) = devices.get(gpu)?;
        let own = || PollGroup::new(&devices.reader).map_err(cannot_start);
        let poll_group = shared.map_or_else(own, |inbox| Ok(inbox.poll_group))?;
        let meter = meter.unwrap_or_else(|| Meter::new(&self.label.name, device.name()));
        let queue = ModelQueue::new(device, poll_group, (&self.plan, &self.label), meter, capacity);
        self.queues.push(queue.clone());
        Ok(queue)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Gives the poll group of the threads that will run it.
    pub fn submit(&self, request: Shared, done: &mut Completions) -> &Arc<PollGroup> {
        let stale = self.queues.iter().find_map(|queue| queue.drop_stale(&request, done));
        let queue = match &self.queues[..] {
            [only] => only,
            all => {
                let gpu = request.gpu();
                let obstacle = |gpu| self.programs.as_ref()?.obstacle_on(gpu);
                let usable = || all.iter().filter(|queue| obstacle(queue.device.gpu).is_none());
                let near = usable().find(|queue| queue.device.gpu == gpu);
                near.or_else(|| usable().min_by_key(|queue| queue.load())).unwrap_or(&all[0])
            }
        };
        request.count_in(&queue.meter);
        queue.submit(request, stale, done);
        &queue.poll_group
    }

    pub fn poll_group(&self) -> &Arc<PollGroup> {
        &self.queues[0].poll_group
    }

    /// Takes out all that are queued, oldest first.
    pub fn withdraw_all(&self) -> Vec<Shared> {
        let mut all: Vec<_> = self.queues.iter().flat_map(|queue| queue.withdraw_all()).collect();
        all.sort_by_key(|request| request.urgency.arrived);
        all
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.queues.iter().for_each(|queue| queue.close());
    }

    /// Answers what it has accepted, unless a run goes on for `patience` from now or from its start.
    /// Such a run is stopped, where its engine can, and the queue fails too.
    pub fn drain(&self, patience: Duration, reason: &Error) {
        self.close();
        let called = Instant::now();
        while self.idle_since().is_none() {
            std::thread::sleep(Duration::from_millis(2));
            let limit = Instant::now().checked_sub(patience).filter(|&limit| limit > called);
            if limit.is_some_and(|at| {
                self.queues.iter().filter(|it| it.stop_runs(at, reason)).count() > 0
            }) {
                let queued = self.withdraw_all().into_iter();
                Completions::scope(|done| queued.for_each(|it| it.reject(reason.clone(), done)));
            }
        }
    }

    pub fn meters(&self) -> Vec<(Option<Gpu>, Arc<Meter>)> {
        self.queues.iter().map(|queue| (queue.device.gpu, queue.meter.clone())).collect()
    }

    /// On the CPU: the threads of its next batch, and how many such run side by side.
    pub fn threads(&self) -> Option<(usize, usize)> {
        let queue = self.queues.iter().find(|queue| queue.device.gpu.is_none())?;
        Some(queue.device.state.lock().scheduler.threads(queue.id))
    }

    /// When it last had work. `None` while it has some.
    pub fn idle_since(&self) -> Option<Instant> {
        let times: Option<Vec<_>> = self.queues.iter().map(|queue| queue.idle_since()).collect();
        times?.into_iter().max()
    }

    /// `None` on the CPU.
    pub fn replay_status(&self) -> Option<ReplayStatus> {
        self.launchers.iter().map(|launcher| launcher.status()).reduce(ReplayStatus::plus)
    }

    /// For each of its devices.
    pub fn counts(&self) -> Vec<Counts> {
        self.queues.iter().map(|queue| queue.counts()).collect()
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.close();
        self.threads.iter().for_each(|threads| threads.join());
    }
}
