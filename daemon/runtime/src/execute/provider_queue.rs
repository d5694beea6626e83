//! A queue whose work is done in other processes, and whose threads come and go with those.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use pillion_engine::Context;
use pillion_protocol::Result;

use super::devices::Devices;
use super::executor::Executor;
use super::instance::Label;
use super::model_queue::ModelQueue;
use super::plan::Plan;
use super::poll_group::PollGroup;
use super::serve::serve;
use super::worker::{Worker, cannot_start};
use crate::completions::Completions;
use crate::observe::Meter;
use crate::request::Shared;

/// It shares its time among its callers, and takes none from any other model. So its work can
/// wait for other models. Dropping it closes it.
pub struct ProviderQueue {
    queue: Arc<ModelQueue>,
}

impl ProviderQueue {
    pub fn new(
        plan: &Arc<Plan>,
        label: &Arc<Label>,
        meter: &Arc<Meter>,
        devices: &Devices,
    ) -> Result<Self> {
        let (device, meter) = (devices.make_private(), meter.clone());
        let poll_group = PollGroup::new(&devices.reader).map_err(cannot_start)?;
        Ok(Self { queue: ModelQueue::new(device, poll_group, (plan, label), meter, 1, false) })
    }

    /// Adds a thread that runs batches, until it is removed or the queue is closed and empty.
    pub fn add_thread(
        &self,
        new_context: impl Fn() -> Box<dyn Context + Send> + Send + Sync + 'static,
    ) -> Result<()> {
        let queue = self.queue.clone();
        spawn(move || serve(&queue, &mut Executor::new(new_context(), &queue.plan)))
    }

    /// As [`ProviderQueue::add_thread`], for work that no other thread can do.
    pub fn add_worker(&self, mut worker: impl Worker + Send + 'static) -> Result<()> {
        let queue = self.queue.clone();
        spawn(move || serve(&queue, &mut worker))
    }

    /// Whichever thread is next free goes.
    pub fn remove_thread(&self) {
        self.queue.remove_thread();
    }

    pub fn set_concurrency(&self, batches: usize) {
        self.queue.set_concurrency(batches);
    }

    pub fn submit(&self, request: Shared, done: &mut Completions) {
        let stale = self.queue.drop_stale(&request, done);
        self.queue.submit(request, stale, done);
    }

    /// For a stream's next task, which replaces no other request.
    pub fn submit_again(&self, request: Shared, done: &mut Completions) {
        self.queue.submit(request, Some(Instant::now()), done);
    }

    pub fn withdraw_all(&self) -> Vec<Shared> {
        self.queue.withdraw_all()
    }

    pub fn poll_group(&self) -> &Arc<PollGroup> {
        &self.queue.poll_group
    }

    pub fn queued(&self) -> usize {
        self.queue.queued()
    }

    /// Takes no more requests.
    pub fn close(&self) {
        self.queue.close();
    }
}

impl Drop for ProviderQueue {
    fn drop(&mut self) {
        self.close();
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name("provider".into()).spawn(work).map(drop).map_err(cannot_start)
}
