//! The providers of one model, and which of them are free.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pillion_engine::Context;
use pillion_memory::device::Gpu;
use pillion_protocol::{Error, ModelInfo, Result, error, fail};
use pillion_scheduler::Split;

use super::channel::{Channel, Loss};
use super::streams::{self, StreamQueue};
use super::terms::Terms;
use crate::alarm;
use crate::completions::Completions;
use crate::execute::{Devices, EventSource, Label, Plan, ProviderQueue};
use crate::observe::Meter;
use crate::request::Shared;
use crate::sequence::lost;

const PROVIDERS: usize = 256;

/// Is told the process id of a provider that has gone, and how it went. It must not block.
pub type OnLoss = Box<dyn Fn(u32, &Loss) + Send + Sync>;

/// Batches wait in one queue, with a thread for each provider. A provider of streams has a
/// queue of its own.
pub(super) struct ProviderPool {
    /// Streams wait here only while there is no provider.
    pub queue: ProviderQueue,
    pub meter: Arc<Meter>,
    pub gpu: Option<Gpu>,
    devices: Arc<Devices>,
    plan: Arc<Plan>,
    label: Arc<Label>,
    streams: bool,
    on_loss: OnLoss,
    state: Mutex<State>,
    /// Signalled when a provider is free, or none will ever be.
    changed: Condvar,
}

struct State {
    providers: Vec<Arc<Provider>>,
    /// The one that worked last, and so is the quickest to wake, comes last.
    free: Vec<Arc<Provider>>,
    last_loss: Instant,
    is_shut_down: bool,
}

pub(super) struct Provider {
    pub channel: Arc<Channel>,
    pub streams: Option<Arc<StreamQueue>>,
    /// For the batches that no other may run. The first of their requests makes it.
    own_queue: OnceLock<ProviderQueue>,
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
        let split = if settings.splits { Split::AtMaxBatch } else { Split::Never };
        let plan = Arc::new(Plan {
            signature,
            max_batch: settings.max_batch,
            split,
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
            is_elastic: false,
        });
        let meter = Meter::new(&info.name, info.engine.clone());
        let (providers, free) = Default::default();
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
                providers,
                free,
                last_loss: Instant::now(),
                is_shut_down: false,
            }),
            changed: Condvar::new(),
        }))
    }

    /// `new_context` makes what a thread runs batches with.
    pub fn add<C: Context + Send + 'static>(
        self: &Arc<Self>,
        channel: Channel,
        new_context: fn(&Arc<Self>, Option<u32>) -> C,
        done: &mut Completions,
    ) -> Result<()> {
        let (pool, channel) = (Arc::downgrade(self), Arc::new(channel));
        let streams = self.streams.then(|| self.new_queue()).transpose()?;
        let streams = streams.map(|queue| StreamQueue::new(queue, &channel));
        let provider = Arc::new_cyclic(|this| Provider {
            channel,
            streams,
            own_queue: OnceLock::new(),
            pool,
            this: this.clone(),
        });
        let mut state = self.state.lock();
        if state.providers.len() >= PROVIDERS {
            fail!(
                Overloaded,
                "{PROVIDERS} providers offer {:?}, which is the limit",
                self.label.name
            );
        }
        (self.devices.reader.await_hang_up(provider.channel.as_fd(), provider.this.clone()))
            .map_err(|cause| error!(Overloaded, "cannot watch the channel: {cause}"))?;
        let (pool, own) = (self.clone(), provider.clone());
        match &provider.streams {
            Some(streams) => streams.start(move |unstarted, done| {
                pool.remove(&own);
                unstarted.into_iter().for_each(|request| pool.assign(request, done));
            })?,
            None => {
                self.queue.add_thread(move || Box::new(new_context(&pool, None)))?;
                state.free.push(own);
            }
        }
        state.providers.push(provider);
        self.queue.set_concurrency(state.providers.len());
        self.changed.notify_one();
        drop(state);
        if self.streams {
            self.queue.withdraw_all().into_iter().for_each(|request| self.assign(request, done));
        }
        Ok(())
    }

    /// Does nothing the second time.
    pub fn remove(&self, provider: &Arc<Provider>) {
        let mut state = self.state.lock();
        let Some(at) = state.providers.iter().position(|it| Arc::ptr_eq(it, provider)) else {
            return;
        };
        state.providers.remove(at);
        state.free.retain(|other| !Arc::ptr_eq(other, provider));
        state.last_loss = Instant::now();
        self.queue.set_concurrency(state.providers.len());
        self.changed.notify_all();
        drop(state);
        self.devices.reader.remove(provider.channel.as_fd());
        let loss = provider.channel.close();
        match &provider.streams {
            // Its thread passes on the streams that have not started.
            Some(streams) => {
                alarm::deliver_elsewhere(|done| streams.fail_started(done));
                streams.queue.close();
            }
            None => self.queue.remove_thread(),
        }
        provider.own_queue.get().inspect(|queue| queue.close());
        let (model, pid) = (&self.label.name, provider.channel.pid);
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
    pub fn acquire(&self, process: Option<u32>) -> Result<Arc<Provider>> {
        let mut state = self.state.lock();
        let will_do = |it: &Arc<Provider>| process.is_none_or(|pid| pid == it.channel.pid);
        loop {
            if let Some(at) = state.free.iter().rposition(will_do) {
                return Ok(state.free.remove(at));
            } else if process.is_some() && !state.providers.iter().any(will_do) {
                return Err(process_has_gone());
            } else if state.is_shut_down && state.providers.is_empty() {
                return Err(self.no_provider());
            }
            self.changed.wait(&mut state);
        }
    }

    pub fn release(&self, provider: Arc<Provider>) {
        let mut state = self.state.lock();
        if state.providers.iter().any(|other| Arc::ptr_eq(other, &provider)) {
            match provider.own_queue.get() {
                Some(_) => _ = self.changed.notify_all(),
                None => _ = self.changed.notify_one(),
            }
            state.free.push(provider);
        }
    }

    /// For a request that only this process may run, in batches with others of its own.
    pub fn submit_to<C: Context + Send + 'static>(
        self: &Arc<Self>,
        process: u32,
        request: Shared,
        new_context: fn(&Arc<Self>, Option<u32>) -> C,
        done: &mut Completions,
    ) {
        // Under the lock, no queue is made after its provider's have been closed.
        let state = self.state.lock();
        let provider = state.providers.iter().find(|it| it.channel.pid == process);
        let queue = provider.filter(|_| !state.is_shut_down).ok_or_else(process_has_gone).and_then(
            |provider| {
                if let Some(queue) = provider.own_queue.get() {
                    return Ok(queue);
                }
                let (queue, pool) = (self.new_queue()?, self.clone());
                queue.add_thread(move || Box::new(new_context(&pool, Some(process))))?;
                Ok(provider.own_queue.get_or_init(|| queue))
            },
        );
        match queue {
            Ok(queue) => queue.submit(request, done),
            Err(error) => request.reject(error, done),
        }
    }

    /// Gives a stream that has not started to the provider that has the fewest.
    pub fn assign(&self, request: Shared, done: &mut Completions) {
        let state = self.state.lock();
        let process = streams::process_of(&request);
        let all =
            state.providers.iter().filter(|it| process.is_none_or(|pid| pid == it.channel.pid));
        let all = all.filter_map(|it| Some((it.channel.pid, it.streams.as_ref()?)));
        // One process may offer it many times over.
        let mut by_process = BTreeMap::<u32, usize>::new();
        all.clone().for_each(|(pid, streams)| *by_process.entry(pid).or_default() += streams.len());
        match all.min_by_key(|(pid, streams)| (streams.len(), by_process[pid])) {
            _ if state.is_shut_down => request.reject(self.no_provider(), done),
            Some((_, streams)) => streams.add(request, done),
            None if process.is_some() => request.reject(process_has_gone(), done),
            None => self.queue.submit_again(request, done),
        }
    }

    pub fn providers(&self) -> Vec<Arc<Provider>> {
        self.state.lock().providers.clone()
    }

    pub fn empty_for(&self) -> Option<Duration> {
        let state = self.state.lock();
        state.providers.is_empty().then(|| state.last_loss.elapsed())
    }

    pub fn shut_down(&self, done: &mut Completions) {
        self.state.lock().is_shut_down = true;
        self.changed.notify_all();
        self.queue.close();
        let providers = self.providers();
        if providers.is_empty() {
            self.queue
                .withdraw_all()
                .into_iter()
                .for_each(|it| it.reject(self.no_provider(), done));
        }
        let unloaded = error!(NotFound, "model {:?} has been unloaded", self.label.name);
        for streams in providers.iter().flat_map(|provider| &provider.streams) {
            streams.fail_all(&unloaded, done);
        }
        providers.iter().filter_map(|provider| provider.queue()).for_each(ProviderQueue::close);
    }

    fn new_queue(&self) -> Result<ProviderQueue> {
        ProviderQueue::new(&self.plan, &self.label, &self.meter, &self.devices)
    }

    fn no_provider(&self) -> Error {
        error!(Unavailable, "no process provides {:?} any more", self.label.name)
    }
}

impl Provider {
    /// Of the work that is for it alone.
    pub fn queue(&self) -> Option<&ProviderQueue> {
        self.streams.as_ref().map(|streams| &streams.queue).or(self.own_queue.get())
    }
}

fn process_has_gone() -> Error {
    lost(format_args!("the process that had it has ended"))
}

impl EventSource for Provider {
    fn read(&self) {
        if let Some((pool, this)) = self.pool.upgrade().zip(self.this.upgrade()) {
            pool.remove(&this);
        }
    }
}
