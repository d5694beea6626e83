//! A queue whose work is done in other processes, and whose threads come and go with those.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use pillion_protocol::Result;
use pillion_scheduler::Policy;

use super::model_queue::ModelQueue;
use super::{Devices, Label, Plan, PollGroup, Worker, cannot_start};
use crate::observe::Meter;
use crate::request::Shared;

/// It shares its time among its callers, and takes none from any other model. So its work can
/// wait for other models. Dropping it closes it.
pub struct ProviderQueue {
    station: Arc<ModelQueue>,
    plan: Arc<Plan>,
}

impl ProviderQueue {
    pub fn new(
        plan: &Arc<Plan>,
        label: &Arc<Label>,
        meter: &Arc<Meter>,
        devices: &Devices,
    ) -> Result<Self> {
        let Label { max_wait, latency_target, .. } = **label;
        let max_batch = plan.max_batch.unwrap_or(1);
        let policy =
            Policy { max_batch, max_wait, latency_target, abreast: 1, splits: plan.splits };
        let device = devices.make_private().map_err(cannot_start)?;
        let desk = PollGroup::new(&devices.reader).map_err(cannot_start)?;
        let station = ModelQueue::new(device, desk, policy, label, meter.clone(), true);
        Ok(Self { station, plan: plan.clone() })
    }

    /// Adds a thread, which runs until it is dismissed, or the booth is closed and empty.
    pub fn hire<W: Worker>(&self, worker: impl FnOnce() -> W + Send + 'static) -> Result<()> {
        let station = self.station.clone();
        let thread = thread::Builder::new().name("provider".into());
        thread.spawn(move || station.serve(&mut worker())).map(drop).map_err(cannot_start)
    }

    /// Whichever thread is next free goes.
    pub fn dismiss(&self) {
        self.station.dismiss();
    }

    pub fn set_abreast(&self, batches: usize) {
        self.station.set_abreast(batches);
    }

    pub fn submit(&self, request: Shared) {
        let since = self.station.drop_stale(&request).unwrap_or(request.urgency.arrived);
        self.submit_as_of(request, since);
    }

    /// For a stream's turn, which replaces no other request.
    pub fn submit_again(&self, request: Shared) {
        self.submit_as_of(request, Instant::now());
    }

    fn submit_as_of(&self, request: Shared, since: Instant) {
        let work = self.plan.work(&request, false);
        self.station.submit(request, work, since);
    }

    pub fn withdraw_all(&self) -> Vec<Shared> {
        self.station.withdraw_all()
    }

    pub fn desk(&self) -> &Arc<PollGroup> {
        &self.station.desk
    }

    pub fn queued(&self) -> usize {
        self.station.queued()
    }

    /// Takes no more requests.
    pub fn close(&self) {
        self.station.close();
    }
}

impl Drop for ProviderQueue {
    fn drop(&mut self) {
        self.close();
    }
}
