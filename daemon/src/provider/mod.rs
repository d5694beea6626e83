//! Models that clients run. The daemon queues and batches for them as for any other.

mod channel;
mod crew;
mod launch;
mod no_rows;
mod offer;
pub mod python;
mod relay;
mod streams;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use pillion_memory::device::Gpu;
use pillion_protocol::{ModelInfo, Result};

use self::channel::Channel;
pub use self::channel::Loss;
use self::crew::Crew;
pub use self::launch::{Kept, Launcher};
pub use self::offer::{Offer, Terms};
use crate::access::Account;
use crate::config::RUN_TIMEOUT;
use crate::execute::{Desk, Devices};
use crate::observe::Counts;
use crate::repository::Listing;
use crate::request::Shared;

/// Is told the process id of a provider that has gone, and how it went. It must not block.
pub type OnLoss = Box<dyn Fn(u32, &Loss) + Send + Sync>;

/// Dropping it ends its streams, and its providers' offers once its queue is empty.
pub struct Provided {
    pub info: ModelInfo,
    pub terms: Terms,
    crew: Arc<Crew>,
}

impl Provided {
    /// It has no provider yet.
    pub fn new(
        offer: &Offer,
        gpu: Option<Gpu>,
        devices: &Arc<Devices>,
        on_loss: OnLoss,
    ) -> Result<Self> {
        let info = offer.describe();
        let crew = Crew::new(&info, &offer.terms, gpu, devices, on_loss)?;
        Ok(Self { info, terms: offer.terms.clone(), crew })
    }

    /// Gives the new provider's end of its channel.
    pub fn join(&self, pid: u32, account: &Arc<Account>) -> Result<OwnedFd> {
        let run_timeout = self.terms.settings.run_timeout.unwrap_or(RUN_TIMEOUT);
        let (channel, socket) =
            Channel::open(&self.terms.signature, self.crew.gpu, run_timeout, pid, account)?;
        self.crew.add(channel).map(|()| socket)
    }

    /// `listing` is that of a repository's `model.py`.
    pub fn submit(&self, request: Shared, listing: Option<&Arc<Listing>>) {
        request.count_in(&self.crew.meter);
        let config = listing.map(|listing| &listing.config).filter(|it| it.max_batch_size > 0);
        let takes_rows = self.terms.settings.max_batch.is_some() || config.is_some();
        if self.terms.streams {
            streams::open(&self.crew, request);
        } else if takes_rows && no_rows::is_empty(&request) {
            no_rows::answer(&request, config).unwrap_or_else(|error| request.fail(error));
        } else {
            self.crew.booth.submit(request);
        }
    }

    pub fn desk(&self) -> Option<&Arc<Desk>> {
        (!self.terms.streams).then(|| self.crew.booth.desk())
    }

    pub fn providers(&self) -> usize {
        self.crew.members().len()
    }

    /// `None` while it has a provider.
    pub fn vacant_for(&self) -> Option<Duration> {
        self.crew.vacant_for()
    }

    pub fn counts(&self) -> Counts {
        let members = self.crew.members();
        let booths = members.iter().filter_map(|member| member.booth.as_ref());
        let queued = booths.chain([&self.crew.booth]).map(|booth| booth.queued()).sum();
        Counts { queued, ..self.crew.meter.counts() }
    }

    /// Takes no more requests, and runs those that it has without waiting for fuller batches.
    pub fn close(&self) {
        self.crew.booth.close();
    }
}

impl Drop for Provided {
    fn drop(&mut self) {
        self.crew.disband();
    }
}
