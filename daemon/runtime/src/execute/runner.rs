//! One model's queues, and the threads that serve them.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use pillion_tensor::Tensor;

use super::devices::Devices;
use super::executor::Executor;
use super::gpu::{self, Message};
use super::instance::{FallbackEngines, Instance, Label};
use super::launch::Launcher;
use super::model_queue::{InlineExecutor, ModelQueue};
use super::plan::Plan;
use super::poll_group::PollGroup;
use super::serve::serve;
use super::worker::cannot_start;
use crate::completions::Completions;
use crate::observe::{Counts, Meter, ReplayStatus};
use crate::request::Shared;

/// Or `run_timeout`, if that is longer. A first run can take far longer than any other.
const TIME_TO_WARM_UP: Duration = Duration::from_secs(10 * 60);

/// Dropping it answers every request that it has accepted, and waits for that.
pub struct Runner {
    plan: Arc<Plan>,
    label: Arc<Label>,
    /// One for each instance on a GPU.
    launchers: Vec<Arc<Launcher>>,
    /// At least one.
    queues: Vec<Arc<ModelQueue>>,
    threads: Vec<JoinHandle<()>>,
}

/// What an instance's thread starts from.
#[derive(Clone)]
struct ThreadSetup {
    queue: Arc<ModelQueue>,
    instance: Instance,
    fallbacks: FallbackEngines,
    sample: Option<Vec<Tensor>>,
}

impl Runner {
    /// Each engine first runs `sample`, if there is one.
    pub fn start(
        instances: &[Instance],
        fallbacks: &FallbackEngines,
        plan: Plan,
        label: Label,
        sample: Option<Vec<Tensor>>,
        devices: &Devices,
    ) -> Result<Self> {
        let mut runner = Self::new(Arc::new(plan), Arc::new(label));
        for instance in instances {
            let queue = match runner.queues.iter().find(|queue| queue.device.gpu == instance.gpu) {
                Some(queue) => queue.clone(),
                None => {
                    // One batch can fill a GPU.
                    let concurrency = if instance.gpu.is_some() { 1 } else { instances.len() };
                    let fills_buckets = fallbacks.programs.is_some() || instance.gpu.is_some();
                    runner.add_queue(instance.gpu, devices, concurrency, fills_buckets)?
                }
            };
            let setup = ThreadSetup {
                queue,
                instance: instance.clone(),
                fallbacks: fallbacks.clone(),
                sample: sample.clone(),
            };
            match instance.gpu {
                Some(gpu) => runner.add_to_gpu(setup, gpu, devices)?,
                None => runner.add_thread(setup, None, serve)?,
            }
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
        runner.add_queue(None, devices, 0, false)?;
        Ok(runner)
    }

    fn new(plan: Arc<Plan>, label: Arc<Label>) -> Self {
        let (launchers, queues, threads) = Default::default();
        Self { plan, label, launchers, queues, threads }
    }

    fn add_queue(
        &mut self,
        gpu: Option<Gpu>,
        devices: &Devices,
        concurrency: usize,
        fills_buckets: bool,
    ) -> Result<Arc<ModelQueue>> {
        let (device, shared) = devices.get(gpu)?;
        let own = || PollGroup::new(&devices.reader).map_err(cannot_start);
        let poll_group = shared.map_or_else(own, |inbox| Ok(inbox.poll_group))?;
        let (plan, label, meter) =
            (&self.plan, &self.label, Meter::new(&self.label.name, device.name()));
        let queue =
            ModelQueue::new(device, poll_group, (plan, label), meter, concurrency, fills_buckets);
        self.queues.push(queue.clone());
        Ok(queue)
    }

    fn add_to_gpu(&mut self, setup: ThreadSetup, gpu: Gpu, devices: &Devices) -> Result<()> {
        let inbox = devices.get(Some(gpu))?.1.expect("a GPU has a loop");
        let (launcher, (tasks, receiver)) =
            (Launcher::new(&setup.instance, gpu, &self.plan), mpsc::channel());
        let receiver = Arc::new(Mutex::new(receiver));
        // A batch that the CPU takes must not keep the next from the GPU.
        for _ in 0..1 + usize::from(setup.fallbacks.cpu.is_some()) {
            let (receiver, inbox) = (receiver.clone(), inbox.clone());
            let serve = move |queue: &Arc<ModelQueue>, executor: &mut Executor| {
                gpu::serve(queue, executor, &receiver, &inbox)
            };
            self.add_thread(setup.clone(), Some(launcher.clone()), serve)?;
        }
        self.launchers.push(launcher.clone());
        let ThreadSetup { queue, fallbacks, .. } = setup;
        inbox.post(Message::Serve(gpu::Instance { queue, fallbacks, launcher, tasks }));
        Ok(())
    }

    fn add_thread(
        &mut self,
        ThreadSetup { queue, instance, fallbacks, sample }: ThreadSetup,
        launcher: Option<Arc<Launcher>>,
        serve: impl FnOnce(&Arc<ModelQueue>, &mut Executor) + Send + 'static,
    ) -> Result<()> {
        let (plan, (ready, is_ready)) = (self.plan.clone(), mpsc::channel());
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || {
                match Executor::of(&instance, &plan, &fallbacks, launcher) {
                    Ok(mut executor) => {
                        if let Some(sample) = sample {
                            let bytes = sample.iter().map(|input| input.data.len()).sum();
                            executor
                                .warm_up(&sample)
                                .into_iter()
                                .for_each(|time| queue.learn(bytes, time));
                        }
                        let _ = ready.send(Ok(()));
                        serve(&queue, &mut executor);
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

    /// Gives the poll group of the threads that will run it.
    pub fn submit(&self, request: Shared, done: &mut Completions) -> &Arc<PollGroup> {
        let stale = self.queues.iter().find_map(|queue| queue.drop_stale(&request, done));
        let queue = match &self.queues[..] {
            [only] => only,
            all => {
                let gpu = request.gpu();
                let near = all.iter().find(|queue| queue.device.gpu == gpu);
                near.or_else(|| all.iter().min_by_key(|queue| queue.load())).unwrap_or(&all[0])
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
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
