//! All devices: the CPU, each GPU with its loop, and one for each queue of a provider's.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};

use super::device::Device;
use super::gpu::{Inbox, Loop};
use super::poller::Poller;
use crate::alarm;
use crate::completions::Completions;
use crate::observe::{RunStatus, Usage};
use crate::request::RequestKey;

pub struct Devices {
    /// Its thread reads the sockets that no model's thread does.
    pub reader: Arc<Poller>,
    pub cores: usize,
    state: Mutex<State>,
}

struct State {
    slice: Duration,
    shared: Vec<(Arc<Device>, Option<Inbox>)>,
    private: Vec<Weak<Device>>,
}

impl Devices {
    /// `cores` are the threads that the CPU runs at once.
    pub fn start(slice: Duration, cores: usize) -> io::Result<Arc<Self>> {
        alarm::start()?;
        let state = Mutex::new(State { slice, shared: Vec::new(), private: Vec::new() });
        Ok(Arc::new(Self { reader: Poller::start("reader")?, cores, state }))
    }

    pub fn set_slice(&self, slice: Duration) {
        self.state.lock().slice = slice;
        self.all().iter().for_each(|device| device.state.lock().scheduler.slice = slice);
    }

    /// With the inbox of its loop, if it is a GPU.
    pub(super) fn get(&self, gpu: Option<Gpu>) -> Result<(Arc<Device>, Option<Inbox>)> {
        let State { slice, shared, .. } = &mut *self.state.lock();
        if let Some(known) = shared.iter().find(|(device, _)| device.gpu == gpu) {
            return Ok(known.clone());
        }
        let device = Device::new(gpu, *slice, if gpu.is_some() { 1 } else { self.cores });
        let inbox = gpu.map(|gpu| Loop::start(gpu, &device, &self.reader)).transpose()?;
        shared.push((device.clone(), inbox.clone()));
        Ok((device, inbox))
    }

    /// One that nobody else waits for, so that a provider can call other models without holding theirs.
    pub(super) fn make_private(&self) -> Arc<Device> {
        let State { slice, private, .. } = &mut *self.state.lock();
        let device = Device::new(None, *slice, usize::MAX);
        private.retain(|device| device.strong_count() > 0);
        private.push(Arc::downgrade(&device));
        device
    }

    /// Fails these requests on a connection's share, and stops the runs that only they waited for.
    pub fn cancel(&self, connection: u64, key: RequestKey, done: &mut Completions) {
        for device in self.all() {
            let mut state = device.state.lock();
            for request in state.scheduler.withdraw(connection, |it| key.covers(it.key())) {
                request.reject(error!(Cancelled, "the request was cancelled"), done);
            }
            state.callers.leave(key);
            state.wake(None, Instant::now());
        }
    }

    /// The longest first.
    pub fn runs(&self) -> Vec<RunStatus> {
        let mut runs: Vec<_> = self.all().iter().flat_map(|device| device.runs()).collect();
        runs.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        runs
    }

    pub fn usage(&self) -> Vec<Usage> {
        let usage = |(device, _): &(Arc<Device>, _)| Usage {
            device: device.name(),
            busy_s: device.state.lock().scheduler.busy_time(Instant::now()),
        };
        self.state.lock().shared.iter().map(usage).collect()
    }

    fn all(&self) -> Vec<Arc<Device>> {
        let State { shared, private, .. } = &*self.state.lock();
        let shared = shared.iter().map(|(device, _)| device.clone());
        shared.chain(private.iter().filter_map(Weak::upgrade)).collect()
    }
}
