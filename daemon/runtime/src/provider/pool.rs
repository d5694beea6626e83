//! The providers of one model, as they come, work and go.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ModelInfo, Result, error, fail};

use super::channel::{Channel, Loss};
use super::relay::Relay;
use super::streams::{self, Roster, Turns};
use super::{OnLoss, Terms};
use crate::alarm;
use crate::completions::Completions;
use crate::execute::{Devices, EventSource, Executor, Label, Plan, ProviderQueue};
use crate::observe::Meter;
use crate::request::Shared;

const MEMBERS: usize = 256;

/// Batches wait in one queue, with a thread for each provider. A stream must stay with the provider
/// that has its generator, so each of those has a queue of its own.
pub(super) struct ProviderPool {
    /// Streams wait here only while there is no provider.
    pub queue: ProviderQueue,
    pub meter: Arc<Meter>,
    pub gpu: Option<Gpu>,
    pub devices: Arc<Devices>,
    plan: Arc<Plan>,
    label: Arc<Label>,
    streams: bool,
    on_loss: OnLoss,
    state: Mutex<State>,
    /// Signalled when a member is free, or none will ever be.
    changed: Condvar,
}

struct State {
    members: Vec<Arc<Member>>,
    /// The one that worked last, and so is the quickest to wake, comes last.
    free: Vec<Arc<Member>>,
    last_loss: Instant,
    is_disbanded: bool,
}

pub(super) struct Member {
    pub channel: Channel,
    /// Present if it streams.
    pub queue: Option<ProviderQueue>,
    pub roster: Roster,
    pool: Weak<ProviderPool>,
    this: Weak<Self>,
}

impl ProviderPool {
    pub fn new(
        info: &ModelInfo,
        terms: &Terms,
        gpu: Option<Gpu>,
        devices: &Arc<Devices>,
        on_loss: OnLoss,
    ) -> Result<Arc<Self>> {
        let Terms { signature, settings, streams, .. } = terms.clone();
        let (max_batch, splits) = (settings.max_batch, settings.splits);
        let plan = Arc::new(Plan {
            signature,
            max_batch,
            splits,
            has_fixed_rows: false,
            conditions: Some(Default::default()),
            padding: None,
            is_provided: true,
        });
        let label = Arc::new(Label {
            name: info.name.clone(),
            fingerprint: info.fingerprint,
            max_wait: settings.max_wait,
            latency_target: settings.latency_target,
            run_timeout: None,
            threads: 1,
        });
        let meter = Meter::new(&info.name, info.engine.clone());
        let (members, free) = Default::default();
        Ok(Arc::new(Self {
            queue: ProviderQueue::new(&plan, &label, &meter, devices)?,
            meter,
            gpu,
            devices: devices.clone(),
            plan,
            label,
            streams,
            on_loss,
            state: Mutex::new(State {
                members,
                free,
                last_loss: Instant::now(),
                is_disbanded: false,
            }),
            changed: Condvar::new(),
        }))
    }

    pub fn add(self: &Arc<Self>, channel: Channel, done: &mut Completions) -> Result<()> {
        let own_queue = || ProviderQueue::new(&self.plan, &self.label, &self.meter, &self.devices);
        let queue = self.streams.then(own_queue).transpose()?;
        let (pool, roster) = (Arc::downgrade(self), Roster::default());
        let member =
            Arc::new_cyclic(|this| Member { channel, queue, roster, pool, this: this.clone() });
        let mut state = self.state.lock();
        if state.members.len() >= MEMBERS {
            fail!(
                Overloaded,
                "{MEMBERS} providers offer {:?}, which is the limit",
                self.label.name
            );
        }
        (self.devices.reader.await_hang_up(member.channel.as_fd(), member.this.clone()))
            .map_err(|cause| error!(Overloaded, "cannot watch the channel: {cause}"))?;
        let (pool, own) = (self.clone(), member.clone());
        match &member.queue {
            Some(queue) => queue.add_thread(|| Turns::new(pool, own))?,
            None => {
                self.queue
                    .add_thread(move || Executor::new(Box::new(Relay::new(&pool)), &pool.plan))?;
                state.free.push(own);
            }
        }
        state.members.push(member);
        self.queue.set_concurrency(state.members.len());
        self.changed.notify_one();
        drop(state);
        if self.streams {
            self.queue.withdraw_all().into_iter().for_each(|request| self.assign(request, done));
        }
        Ok(())
    }

    /// Does nothing the second time.
    pub fn remove(&self, member: &Arc<Member>) {
        let mut state = self.state.lock();
        let Some(at) = state.members.iter().position(|it| Arc::ptr_eq(it, member)) else { return };
        state.members.remove(at);
        state.free.retain(|other| !Arc::ptr_eq(other, member));
        state.last_loss = Instant::now();
        self.queue.set_concurrency(state.members.len());
        self.changed.notify_all();
        drop(state);
        self.devices.reader.remove(member.channel.as_fd());
        let loss = member.channel.close();
        match &member.queue {
            // Its thread passes on the streams that have not started.
            Some(queue) => {
                alarm::deliver_elsewhere(|done| member.roster.fail_started(done));
                queue.close();
            }
            None => self.queue.remove_thread(),
        }
        let (model, pid) = (&self.label.name, member.channel.pid);
        match &loss {
            Loss::Withdrew => tracing::info!(model, pid, "a provider has stopped"),
            Loss::Died => tracing::warn!(model, pid, "a provider has died"),
            Loss::Hung => tracing::warn!(model, pid, "a provider has passed its `run_timeout`"),
            Loss::Misbehaved(how) => {
                tracing::warn!(model, pid, "a provider broke the protocol: {how}")
            }
        }
        (self.on_loss)(pid, &loss);
    }

    /// Waits for a free provider of batches, until the model is taken away.
    pub fn take_member(&self) -> Result<Arc<Member>> {
        let mut state = self.state.lock();
        loop {
            if let Some(member) = state.free.pop() {
                return Ok(member);
            } else if state.is_disbanded && state.members.is_empty() {
                return Err(self.vacancy());
            }
            self.changed.wait(&mut state);
        }
    }

    pub fn give_back(&self, member: Arc<Member>) {
        let mut state = self.state.lock();
        if state.members.iter().any(|other| Arc::ptr_eq(other, &member)) {
            state.free.push(member);
            self.changed.notify_one();
        }
    }

    /// Gives a stream that has not started to the provider that has the fewest.
    pub fn assign(&self, request: Shared, done: &mut Completions) {
        let state = self.state.lock();
        // One process may offer it many times over.
        let mut by_process = BTreeMap::<u32, usize>::new();
        for member in &state.members {
            *by_process.entry(member.channel.pid).or_default() += member.roster.len();
        }
        let load = |member: &&Arc<Member>| (member.roster.len(), by_process[&member.channel.pid]);
        match state.members.iter().min_by_key(load) {
            _ if state.is_disbanded => request.reject(self.vacancy(), done),
            Some(member) => streams::move_to(member, request, done),
            None => self.queue.submit_again(request, done),
        }
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        self.state.lock().members.clone()
    }

    pub fn vacant_for(&self) -> Option<Duration> {
        let state = self.state.lock();
        state.members.is_empty().then(|| state.last_loss.elapsed())
    }

    pub fn disband(&self, done: &mut Completions) {
        self.state.lock().is_disbanded = true;
        self.changed.notify_all();
        self.queue.close();
        let members = self.members();
        if members.is_empty() {
            self.queue.withdraw_all().into_iter().for_each(|it| it.reject(self.vacancy(), done));
        }
        for member in &members {
            member
                .roster
                .fail_all(&error!(NotFound, "model {:?} has been unloaded", self.label.name), done);
            member.queue.iter().for_each(ProviderQueue::close);
        }
    }

    fn vacancy(&self) -> Error {
        error!(Unavailable, "no process provides {:?} any more", self.label.name)
    }
}

impl EventSource for Member {
    fn read(&self) {
        if let Some((pool, this)) = self.pool.upgrade().zip(self.this.upgrade()) {
            pool.remove(&this);
        }
    }
}
