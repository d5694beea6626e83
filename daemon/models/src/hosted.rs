//! Loads a repository's `model.py`: starts its processes, and waits for them to offer it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_protocol::{Result, error};
use pillion_repository::proto::ModelConfig;
use pillion_repository::{self as repository, Listing};
use pillion_runtime::alarm;

use super::loader::{Loader, Task, report};
use super::served::Served;
use super::{Change, Order, Origin};
use crate::provider::Kept;
use crate::provider::python::{self, Reports};
use crate::supervisor_link;

/// From when its processes have reported.
const TIME_TO_OFFER: Duration = Duration::from_secs(30);

pub(super) struct Hosted {
    /// With what `auto_complete_config` has added.
    pub listing: Arc<Listing>,
    _processes: Kept,
}

pub(super) struct Started {
    id: u64,
    outcome: Result<ModelConfig>,
    reports: Reports,
}

pub(super) struct Awaited {
    id: u64,
    order: Order,
    /// Until they have all reported.
    processes: Option<Kept>,
    offer_due: Option<Instant>,
}

impl Loader {
    pub fn host(&mut self, mut order: Order) {
        let (name, id) = (order.name.clone().unwrap_or_default(), fastrand::u64(..));
        let started = self.take_name(&name, &order).and_then(|()| {
            let listing = order.origin.listing.clone().unwrap_or_default();
            let (processes, mut reports) =
                python::start(&self.around.launcher, &name, order.origin.path(), &listing)?;
            let models = self.models.clone();
            let listen = move || {
                models.send(Task::Started(Box::new(Started {
                    id,
                    outcome: reports.read(),
                    reports,
                })))
            };
            let thread = std::thread::Builder::new().name("keeper".into()).spawn(listen);
            thread
                .map(|_| processes)
                .map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))
        });
        match started {
            Ok(processes) => {
                self.abandon_all(&name, "it was loaded again");
                report(&self.entries, &mut order, "starting its Python");
                self.awaited.push(Awaited {
                    id,
                    order,
                    processes: Some(processes),
                    offer_due: None,
                });
            }
            Err(error) => self.finish(order, &Err(error)),
        }
    }

    /// The model's earlier processes serve until this.
    pub fn take_over(&mut self, Started { id, outcome, reports }: Started) {
        let Some(at) = self.awaited.iter().position(|awaited| awaited.id == id) else { return };
        let Awaited { order, processes: Some(processes), .. } = self.awaited.swap_remove(at) else {
            return;
        };
        let (name, origin) = (order.name.clone().unwrap_or_default(), order.origin.clone());
        let listing = match outcome.and_then(|config| completed(&origin, config)) {
            Ok(listing) => Arc::new(listing),
            Err(error) => {
                drop(processes);
                return self.finish(order, &Err(error));
            }
        };
        listing.warnings.iter().for_each(|warning| tracing::warn!(model = name, "{warning}"));
        let hosted = Hosted { listing, _processes: processes };
        let earlier =
            self.entries.0.write().by_name.entry(name.clone()).or_default().hosted.replace(hosted);
        drop(earlier);
        supervisor_link::report(
            &Change::Serving { name, origin: Box::new(origin), engine: None },
            None,
        );
        // This lets them offer.
        drop(reports);
        let models = self.models.clone();
        let offer_due = Some(Instant::now() + TIME_TO_OFFER);
        alarm::after(TIME_TO_OFFER, move |_| _ = models.send(Task::Review));
        self.awaited.push(Awaited { id, order, processes: None, offer_due });
    }

    pub fn review_hosted(&mut self) {
        for awaited in std::mem::take(&mut self.awaited) {
            let table = self.entries.0.read();
            let entry = awaited.order.name.as_ref().and_then(|name| table.by_name.get(name));
            let offered = entry.and_then(|entry| {
                let (served, hosted) = entry.model.as_ref().zip(entry.hosted.as_ref())?;
                Arc::ptr_eq(served.listing()?, &hosted.listing).then_some(served)
            });
            let offered = offered.map(Served::info).cloned();
            drop(table);
            match (awaited.offer_due, offered) {
                (Some(_), Some(info)) => self.finish(awaited.order, &Ok(info)),
                (Some(due), None) if due <= Instant::now() => {
                    let late = error!(
                        ModelError,
                        "its Python has started, but has not offered it; see the log"
                    );
                    self.finish(awaited.order, &Err(late));
                }
                _ => self.awaited.push(awaited),
            }
        }
    }

    /// Gives whether a load of this name was waiting.
    pub fn abandon_hosting(&mut self, name: &str) -> bool {
        let is_its = |awaited: &mut Awaited| awaited.order.name.as_deref() == Some(name);
        let abandoned: Vec<_> = self.awaited.extract_if(.., is_its).collect();
        let outcome =
            Err(error!(Cancelled, "it was unloaded or loaded again before its Python had started"));
        abandoned.into_iter().map(|awaited| self.finish(awaited.order, &outcome)).count() > 0
    }
}

fn completed(origin: &Origin, config: ModelConfig) -> Result<Listing> {
    let mut listing = Listing { config, ..origin.listing.as_deref().cloned().unwrap_or_default() };
    repository::judge(&mut listing);
    listing.check().map(|()| listing)
}
