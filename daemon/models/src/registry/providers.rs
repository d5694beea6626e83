//! The names that providers offer: whose each is, and how long it waits for one that is missing.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_access::Credentials;
use pillion_config::{Config, START_TIMEOUT};
use pillion_protocol::device::Address;
use pillion_protocol::{Result, error, fail};
use pillion_repository::ports;
use pillion_runtime::alarm;
use pillion_runtime::provider::{Loss, OnLoss, Provided, Terms};
use pillion_runtime::quota::{Account, Resource};

use super::models::Models;
use super::served::{Body, Served};
use super::table::{Entry, Owner, Table};
use crate::gpus;
use crate::load_request::Task;
use crate::services::Change;

/// How long a model outlasts the last of its providers, unless that one stopped in good order.
pub const LINGER: Duration = Duration::from_secs(30);

pub struct Offer {
    pub name: String,
    pub terms: Terms,
    pub device: Option<Address>,
}

impl Models {
    /// Gives the provider's end of its channel. This may load a GPU's driver.
    pub fn provide(
        &self,
        mut offer: Offer,
        provider: &Credentials,
        account: &Arc<Account>,
    ) -> Result<OwnedFd> {
        let gpu = offer.device.as_ref().map(gpus::find).transpose()?;
        let mut table = self.table.write();
        if let Some(hosted) = table.by_name.get(&offer.name).and_then(|it| it.hosted.as_ref()) {
            let signature = Arc::make_mut(&mut offer.terms.signature);
            ports::mark_optional(&hosted.listing.config, &mut signature.inputs);
        }
        let (name, uid, devices) = (&offer.name, provider.uid, &self.services.devices);
        table.check_room(name)?;
        if table.is_closed {
            fail!(Unavailable, "the daemon is stopping");
        }
        let known = table.by_name.get(name);
        let is_joining = known.map_or(Ok(false), |entry| entry.check_offer(&offer, provider))?;
        let has_owner = known.is_some_and(|entry| entry.owner.is_some());
        let claim = (!has_owner).then(|| account.claim(Resource::Models, 1)).transpose()?;
        let new = || Provided::new(name, &offer.terms, gpu, devices, self.on_loss(name));
        let new = (!is_joining).then(new).transpose()?;
        let provided = new.as_ref().or_else(|| known?.model.as_ref()?.provided());
        let socket = provided.expect("it joins one that is there").join(provider.pid, account)?;

        let entry = table.entry_mut(name);
        let cache = offer.terms.settings.cache;
        let new = new.map(|new| Served::new(Body::Provided(Box::new(new)), cache, devices));
        let replaced = new.and_then(|new| entry.model.replace(new));
        // The newcomer may run newer code.
        entry.model.iter_mut().for_each(Served::renew);
        let listing = entry.hosted.as_ref().map(|hosted| hosted.listing.clone());
        entry.model.iter_mut().for_each(|served| served.set_listing(listing.clone()));
        entry.owner.get_or_insert(Owner::new(Some(uid), claim));
        (entry.offer_due, entry.failure, entry.progress) = (None, None, None);
        let (waiters, info) = (std::mem::take(&mut entry.waiters), offer.terms.describe(name));
        if listing.is_none() {
            (self.services.report)(name, Change::Offered(uid));
        }
        drop((table, replaced));
        tracing::info!(model = name, pid = provider.pid, "a provider has joined");
        waiters.into_iter().for_each(|waiter| waiter(Ok(&info)));
        alarm::deliver_elsewhere(|done| self.admit_sequences(name, done));
        self.send(Task::Review).map(|()| socket)
    }

    /// Starts the configuration's providers, and keeps their names for them.
    pub fn launch(&self, config: &Config) {
        let own_offers: BTreeMap<_, _> =
            config.offers().map(|(name, _, program)| (name, program.start_timeout())).collect();
        let old = std::mem::replace(&mut self.table.write().own_offers, own_offers.clone());
        for name in old.keys().filter(|name| !own_offers.contains_key(*name)) {
            self.give_up(name, |_| true);
        }
        self.services.launcher.configure(config);
        own_offers.into_iter().for_each(|(name, time)| self.expect(name, None, time));
    }

    pub fn stop_providers(&self) {
        self.services.launcher.stop_all();
    }

    /// Has lookups of a name wait for a provider of user `uid`, or else of the daemon's.
    pub fn expect(&self, name: String, uid: Option<u32>, time: Duration) {
        let mut table = self.table.write();
        if let Err(error) = table.check_room(&name) {
            return tracing::error!("no provider can offer it: {}", error.message());
        }
        let (entry, until) = (table.entry_mut(&name), Instant::now() + time);
        if entry.model.is_none() && !entry.is_coming() {
            (entry.offer_due, entry.failure) = (Some(until), None);
            entry.progress = Some("waiting for its provider".into());
            entry.owner = Some(Owner::new(uid, None));
            let models = self.clone();
            alarm::after(time, move |_| models.give_up(&name, |it| it.offer_due == Some(until)));
        }
    }

    fn on_loss(&self, name: &str) -> OnLoss {
        let (models, name) = (self.clone(), name.to_owned());
        Box::new(move |pid, loss| {
            if matches!(loss, Loss::Hung | Loss::Misbehaved(_)) {
                models.services.launcher.kill(pid);
            }
            let (own, name, has_withdrawn) =
                (models.clone(), name.clone(), *loss == Loss::Withdrew);
            // This thread may hold the table's lock.
            alarm::after(Duration::ZERO, move |_| own.linger(name, has_withdrawn));
        })
    }

    fn linger(&self, name: String, has_withdrawn: bool) {
        let of_a_client = if has_withdrawn { Duration::ZERO } else { LINGER };
        let time = self.table.read().time_to_start(&name).unwrap_or(of_a_client);
        let is_over = move |entry: &Entry| {
            let empty_for = entry.model.as_ref().and_then(|served| served.provided()?.empty_for());
            empty_for.is_some_and(|empty_for| empty_for >= time)
        };
        let models = self.clone();
        alarm::after(time, move |_| models.give_up(&name, is_over));
    }

    /// Stops waiting for a provider, if `is_over` and none is there.
    fn give_up(&self, name: &str, is_over: impl Fn(&Entry) -> bool) {
        let mut table = self.table.write();
        let time_to_start = table.time_to_start(name);
        let Some(entry) = table.by_name.get_mut(name).filter(|it| is_over(it)) else { return };
        let gone = entry.model.take_if(|it| it.provided().is_some_and(|it| it.providers() == 0));
        entry.offer_due = None;
        if entry.model.is_some() || entry.loads > 0 {
            return;
        }
        entry.progress = None;
        entry.failure = time_to_start.map(|time| {
            error!(
                Unavailable,
                "no provider has offered it within {}; see the log, and `offers` and `start_timeout` \
                 in pillion.toml",
                humantime::format_duration(time)
            )
        });
        let (waiters, absence) = (std::mem::take(&mut entry.waiters), entry.absence(name));
        if entry.hosted.is_none() {
            (self.services.report)(name, Change::Unloaded);
        }
        table.remove_if_vacant(name);
        drop((table, gone));
        tracing::info!(model = name, "nobody provides it");
        waiters.into_iter().for_each(|waiter| waiter(Err(absence.clone())));
        let _ = self.send(Task::Review);
    }
}

impl Table {
    /// For a name whose providers the daemon starts.
    fn time_to_start(&self, name: &str) -> Option<Duration> {
        let is_hosted = self.by_name.get(name).is_some_and(|entry| entry.hosted.is_some());
        self.own_offers.get(name).copied().or(is_hosted.then_some(START_TIMEOUT))
    }
}

impl Entry {
    /// Gives whether the offer joins the model that is there.
    fn check_offer(&self, Offer { name, terms, .. }: &Offer, by: &Credentials) -> Result<bool> {
        let provided = self.model.as_ref().and_then(Served::provided);
        let is_loaded = self.loads > 0 || (self.model.is_some() && provided.is_none());
        let is_the_daemons = by.is_operator() && by.uid == rustix::process::geteuid().as_raw();
        let is_own = |it: &Owner| it.uid.map_or(is_the_daemons, |uid| uid == by.uid);
        if (is_loaded && self.hosted.is_none()) || !self.owner.as_ref().is_none_or(is_own) {
            fail!(
                PermissionDenied,
                "the name {name:?} is another model's; unload that, or choose another name"
            );
        }
        let Some(provided) = provided else { return Ok(false) };
        match provided.terms.difference(terms) {
            Some(what) if provided.providers() > 0 => fail!(
                InvalidRequest,
                "another process provides {name:?}, and differs in its {what}; stop that one first"
            ),
            difference => Ok(difference.is_none()),
        }
    }
}
