//! Models that clients run. The daemon queues and batches for them as for any other.

mod channel;
mod context;
mod no_rows;
mod pool;
mod streams;
mod terms;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use pillion_memory::device::Gpu;
use pillion_protocol::{ModelInfo, Result};
use pillion_tensor::signature::Port;

use self::channel::Channel;
pub use self::channel::Loss;
use self::context::ProviderContext;
pub use self::pool::OnLoss;
use self::pool::ProviderPool;
pub use self::terms::{Settings, Terms};
use crate::alarm;
use crate::completions::Completions;
use crate::execute::{Devices, PollGroup};
use crate::observe::Counts;
use crate::quota::Account;
use crate::request::Shared;
use crate::sequence::StateMap;

/// Dropping it ends its streams, and its providers' offers once its queue is empty.
pub struct Provided {
    pub info: ModelInfo,
    pub terms: Terms,
    pub state: Option<Arc<StateMap>>,
    pool: Arc<ProviderPool>,
}

impl Provided {
    /// It has no provider yet.
    pub fn new(
        name: &str,
        terms: &Terms,
        gpu: Option<Gpu>,
        devices: &Arc<Devices>,
        on_loss: OnLoss,
    ) -> Result<Self> {
        let info = terms.describe(name);
        let state = StateMap::of(&terms.signature, &terms.settings.state)?;
        let pool = ProviderPool::new(&info, terms, gpu, devices, on_loss)?;
        Ok(Self { info, terms: terms.clone(), state, pool })
    }

    /// Gives the new provider's end of its channel.
    pub fn join(&self, pid: u32, account: &Arc<Account>) -> Result<OwnedFd> {
        let run_timeout = self.terms.settings.run_timeout;
        let (channel, socket) =
            Channel::open(&self.terms.signature, self.pool.gpu, run_timeout, pid, account)?;
        alarm::deliver_elsewhere(|done| self.pool.add(channel, ProviderContext::new, done))
            .map(|()| socket)
    }

    /// `stated` gives the outputs of a model whose configuration says that it has rows. With
    /// a `process`, no other may have the request.
    pub fn submit(
        &self,
        request: Shared,
        stated: Option<impl FnOnce() -> Result<Vec<Port>>>,
        process: Option<u32>,
        done: &mut Completions,
    ) {
        request.count_in(&self.pool.meter);
        let takes_rows = self.terms.settings.max_batch.is_some() || stated.is_some();
        if self.terms.streams {
            streams::open(&request, process, done);
            self.pool.assign(request, done);
        } else if let Some(process) = process {
            self.pool.submit_to(process, request, ProviderContext::new, done);
        } else if takes_rows && no_rows::is_empty(&request) {
            let stated = stated.map_or(Ok(Vec::new()), |stated| stated());
            stated
                .and_then(|stated| no_rows::answer(&request, &stated))
                .unwrap_or_else(|error| request.fail(error));
            request.finish(done);
        } else {
            self.pool.queue.submit(request, done);
        }
    }

    pub fn poll_group(&self) -> Option<&Arc<PollGroup>> {
        (!self.terms.streams).then(|| self.pool.queue.poll_group())
    }

    pub fn providers(&self) -> usize {
        self.pool.providers().len()
    }

    /// Each process that offers it.
    pub fn processes(&self) -> BTreeSet<u32> {
        self.pool.providers().iter().map(|it| it.channel.pid).collect()
    }

    /// For how long it has had no provider. `None` while it has one.
    pub fn empty_for(&self) -> Option<Duration> {
        self.pool.empty_for()
    }

    pub fn counts(&self) -> Counts {
        let providers = self.pool.providers();
        let queues = providers.iter().filter_map(|provider| provider.queue());
        let queued = queues.chain([&self.pool.queue]).map(|queue| queue.queued()).sum();
        Counts { queued, ..self.pool.meter.counts() }
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.pool.queue.close();
    }
}

impl Drop for Provided {
    fn drop(&mut self) {
        alarm::deliver_elsewhere(|done| self.pool.shut_down(done));
    }
}
