//! Loads a repository's `model.py`: starts its processes, and waits for them to offer it.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pillion_protocol::{ModelInfo, Result, error};
use pillion_repository::proto::ModelConfig;
use pillion_repository::{self as repository, Listing};
use pillion_runtime::alarm;

use super::loader::{LOADED_AGAIN, Loader, Pending, Python};
use crate::load_request::LoadRequest;
use crate::origin::Origin;
use crate::provider::{Processes, python};
use crate::registry::table::Hosted;

/// From when its processes have reported.
const TIME_TO_OFFER: Duration = Duration::from_secs(30);

impl Loader {
    pub fn load_python(&mut self, mut request: LoadRequest) {
        let name = request.name().to_owned();
        match self
            .take_name(&name, &request)
            .and_then(|()| self.start_python(&name, &request.origin))
        {
            Ok(state) => {
                self.cancel(&name, LOADED_AGAIN, true);
                self.report(&mut request, "starting its Python");
                self.pythons.push(Pending::new(name, Some(request), state));
            }
            Err(error) => self.finish([request], &Err(error)),
        }
    }

    fn start_python(&self, name: &str, origin: &Origin) -> Result<Python> {
        let (launcher, listing) = (&self.models.services.launcher, origin.listing.clone());
        let (processes, reports) =
            python::start(launcher, name, origin.path(), &listing.unwrap_or_default())?;
        let ((sender, outcome), review) = (mpsc::channel(), self.models.reviewer());
        let listen = move || sender.send((reports.read(), reports)).is_ok().then(review);
        let thread = std::thread::Builder::new().name("keeper".into()).spawn(listen);
        thread.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        Ok(Python::Starting(processes, outcome))
    }

    pub fn review_pythons(&mut self) {
        for pending in std::mem::take(&mut self.pythons) {
            match self.advance_python(&pending.requests[0], pending.state) {
                Continue(state) => self.pythons.push(Pending { state, ..pending }),
                Break(outcome) => self.finish(pending.requests, &outcome),
            }
        }
    }

    fn advance_python(
        &self,
        load: &LoadRequest,
        state: Python,
    ) -> ControlFlow<Result<ModelInfo>, Python> {
        match state {
            Python::Starting(processes, outcome) => match outcome.try_recv() {
                // Dropping `_reports` lets them offer.
                Ok((config, _reports)) => match self.take_over(load, config, processes) {
                    Ok(due) => Continue(Python::Started(due)),
                    Err(error) => Break(Err(error)),
                },
                Err(_) => Continue(Python::Starting(processes, outcome)),
            },
            Python::Started(due) => match self.offered(load.name()) {
                Some(info) => Break(Ok(info)),
                None if Instant::now() < due => Continue(state),
                None => Break(Err(error!(
                    ModelError,
                    "its Python has started, but has not offered it; see the log"
                ))),
            },
        }
    }

    /// The model's earlier processes serve until this. Gives the time by which to offer it.
    fn take_over(
        &self,
        request: &LoadRequest,
        config: Result<ModelConfig>,
        processes: Processes,
    ) -> Result<Instant> {
        let (name, listed) = (request.name(), request.origin.listing.as_deref().cloned());
        let mut listing = Listing { config: config?, ..listed.unwrap_or_default() };
        listing.gpus = python::gpus_for(&listing.config);
        repository::validate(&mut listing);
        repository::sequences::read_initial_state(&mut listing);
        listing.check()?;
        listing.warnings.iter().for_each(|warning| tracing::warn!(model = name, "{warning}"));
        let hosted = Hosted { listing: Arc::new(listing), _processes: processes };
        let earlier = self.models.table.write().entry_mut(name).hosted.replace(hosted);
        drop(earlier);
        self.models.services.report_serving(name, &request.origin, None);
        let (due, review) = (Instant::now() + TIME_TO_OFFER, self.models.reviewer());
        alarm::after(TIME_TO_OFFER, move |_| review());
        Ok(due)
    }

    /// By the processes that took over last.
    fn offered(&self, name: &str) -> Option<ModelInfo> {
        let table = self.models.table.read();
        let entry = table.by_name.get(name)?;
        let (served, hosted) = entry.model.as_ref().zip(entry.hosted.as_ref())?;
        Arc::ptr_eq(served.listing()?, &hosted.listing).then(|| served.info().clone())
    }
}
