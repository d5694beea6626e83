//! What loads of all kinds share: waiting, taking a name, and being served, failed or cancelled.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use pillion_access::Rights;
use pillion_config::Definition;
use pillion_protocol::{ErrorKind, ModelInfo, Result, error};
use pillion_repository::proto::ModelConfig;
use pillion_runtime::quota::Resource;

use crate::load_request::{Cause, Event, LoadRequest};
use crate::origin::Origin;
use crate::provider::Processes;
use crate::provider::python::Reports;
use crate::registry::Models;
use crate::registry::served::Served;
use crate::registry::table::Owner;
use crate::running::Model;
use crate::services::Change;

pub const LOADED_AGAIN: &str = "it was loaded again";

pub struct Loader {
    pub models: Models,
    /// Models that wait for their programs, each with the time at which its load began.
    pub compiling: Vec<Pending<(Model, Instant)>>,
    /// Pipelines whose models are not all there. One that no client asked for stays after its load
    /// has failed, to be tried again.
    pub pipelines: Vec<Pending<(Arc<Definition>, Origin)>>,
    pub pythons: Vec<Pending<Python>>,
}

/// A load that is set aside, so that others go on while it waits.
pub struct Pending<State> {
    pub name: String,
    pub requests: Vec<LoadRequest>,
    /// What they were last told.
    pub progress: String,
    pub state: State,
}

/// How far the processes of a `model.py` have come.
pub enum Python {
    Starting(Processes, mpsc::Receiver<(Result<ModelConfig>, Reports)>),
    /// They have until then to offer it.
    Started(Instant),
}

impl<State> Pending<State> {
    pub fn new(name: String, request: Option<LoadRequest>, state: State) -> Self {
        Self { name, requests: Vec::from_iter(request), progress: String::new(), state }
    }

    pub fn is_wake(&self) -> bool {
        !self.requests.is_empty() && self.requests.iter().all(LoadRequest::is_wake)
    }

    fn is_for(&self, name: &str, counts_wakes: bool) -> bool {
        self.name == name && (counts_wakes || !self.is_wake())
    }

    fn take(all: &mut Vec<Self>, name: &str, counts_wakes: bool) -> Vec<Vec<LoadRequest>> {
        all.extract_if(.., |it| it.is_for(name, counts_wakes)).map(|it| it.requests).collect()
    }
}

impl Loader {
    /// Whether a pending load would give this name another model.
    pub fn is_replacing(&self, name: &str) -> bool {
        self.compiling.iter().any(|it| it.is_for(name, false))
            || self.pipelines.iter().any(|it| it.is_for(name, false))
            || self.pythons.iter().any(|it| it.is_for(name, false))
    }

    /// Ends the pending loads of this name. Gives whether there were any.
    pub fn cancel(&mut self, name: &str, why: &str, wakes_too: bool) -> bool {
        let all = [
            (Pending::take(&mut self.compiling, name, wakes_too), "its programs were compiled"),
            (Pending::take(&mut self.pipelines, name, wakes_too), "its models were there"),
            (Pending::take(&mut self.pythons, name, wakes_too), "its Python had started"),
        ];
        let were_any = all.iter().any(|(loads, _)| !loads.is_empty());
        for (loads, what) in all {
            self.finish(
                loads.into_iter().flatten(),
                &Err(error!(Cancelled, "{why} before {what}")),
            );
        }
        were_any
    }

    /// Tells the request's client and `status` what is being done.
    pub fn report(&self, request: &mut LoadRequest, text: &str) {
        if let Some(entry) = self.models.table.write().by_name.get_mut(request.name()) {
            entry.progress = Some(text.to_owned());
        }
        (request.listener)(Event::Progress(text));
    }

    pub fn report_all<State>(&self, pending: &mut Pending<State>, text: String) {
        if pending.progress != text {
            pending.requests.iter_mut().for_each(|request| self.report(request, &text));
            pending.progress = text;
        }
    }

    /// Fails if the name is another's to give up, or if the request's client has too many.
    pub fn take_name(&self, name: &str, request: &LoadRequest) -> Result<()> {
        let (mut table, access) = (self.models.table.write(), &self.models.services.access);
        let (owner, rights) = (&mut table.entry_mut(name).owner, request.rights());
        if let Some(owner) = owner {
            return rights.map_or(Ok(()), |rights| rights.check_unload(name, owner.uid));
        }
        let claim = request.origin.loader.as_ref().map(|loader| {
            access.account(loader, &access.rights(loader, "")).claim(Resource::Models, 1)
        });
        // One that was served before a restart stays, even if its loader's quota has shrunk.
        let claim = if rights.is_some() { claim.transpose()? } else { claim.and_then(Result::ok) };
        owner.insert(Owner::new(None, claim)).pass_to(&request.origin);
        Ok(())
    }

    /// Puts it in the place of whatever has its name.
    pub fn serve(&self, mut served: Served, origin: &Origin) -> ModelInfo {
        served.set_listing(origin.listing.clone());
        served.is_swap = origin.is_swap;
        let info = served.info().clone();
        let engine = served.engine().map(|_| info.engine.clone());
        self.models.services.report_serving(&info.name, origin, engine);
        let mut table = self.models.table.write();
        if table.is_closed {
            table.close_unless_a_step(&served);
        }
        let entry = table.entry_mut(&info.name);
        entry.owner.iter_mut().for_each(|owner| owner.pass_to(origin));
        let (replaced, hosted) = (entry.model.replace(served), entry.hosted.take());
        (entry.offer_due, entry.failure, entry.failed_fingerprint) = (None, None, None);
        let sleeper = replaced.as_ref().and_then(Served::engine).filter(|old| old.is_asleep());
        sleeper.zip(entry.engine()).into_iter().for_each(|(old, new)| old.hand_over(new));
        if replaced.as_ref().is_some_and(|old| old.info().fingerprint != info.fingerprint) {
            table.renew_step_hashes();
        }
        drop(table);
        // Outside the lock: this waits for the requests that the old model has accepted.
        drop((replaced, hosted));
        return_freed_memory();
        info
    }

    /// Answers the requests, and the lookups that have waited for them.
    pub fn finish(&self, all: impl IntoIterator<Item = LoadRequest>, outcome: &Result<ModelInfo>) {
        let (failure, result) = (outcome.as_ref().err(), || outcome.as_ref().map_err(Clone::clone));
        let was_cancelled = failure.is_some_and(|error| error.kind() == ErrorKind::Cancelled);
        for mut request in all {
            let (name, path) = (request.name(), &*request.origin.path.to_string_lossy());
            failure.inspect(|error| tracing::error!(path, "cannot load: {}", error.message()));
            let mut table = self.models.table.write();
            table.tasks -= 1;
            let (mut waiters, mut absence) = (Vec::new(), None);
            if let Some(entry) = table.by_name.get_mut(name) {
                (entry.loads, entry.progress) = (entry.loads - 1, None);
                if failure.is_none() || (request.rights().is_none() && !was_cancelled) {
                    entry.failure = failure.cloned();
                    entry.failed_fingerprint = failure.and(request.origin.fingerprint);
                }
                let unwoken = entry.engine().filter(|_| request.is_wake());
                unwoken.zip(failure).inspect(|(model, error)| model.fail_to_wake(error));
                if !entry.is_coming() {
                    waiters = std::mem::take(&mut entry.waiters);
                    absence = failure.map(|_| entry.absence(name));
                }
                table.remove_if_vacant(name);
                table.starting.retain(|it| it != name || !matches!(request.cause, Cause::Start));
            }
            drop(table);
            waiters.into_iter().for_each(|waiter| waiter(absence.clone().map_or_else(result, Err)));
            // Its place among the waiting loads is free before the client hears.
            drop(request.cause);
            (request.listener)(Event::Done(result()));
        }
    }

    pub fn unload(&mut self, name: &str, rights: Option<&Rights>) -> Result<()> {
        let mut table = self.models.table.write();
        table.tasks -= 1;
        let owner = table.by_name.get(name).and_then(|entry| entry.owner.as_ref()?.uid);
        rights.map(|rights| rights.check_unload(name, owner)).transpose()?;
        drop(table);
        let was_pending = self.cancel(name, "it was unloaded", true);
        (self.models.services.report)(name, Change::Unloaded);
        let mut table = self.models.table.write();
        let Some(entry) = table.by_name.get_mut(name) else {
            return if was_pending { Ok(()) } else { Err(table.not_found(name, rights)) };
        };
        let model = (entry.model.take(), entry.hosted.take());
        (entry.failure, entry.owner) = (None, None);
        table.remove_if_vacant(name);
        drop((table, model));
        return_freed_memory();
        tracing::info!(model = name, "unloaded");
        Ok(())
    }
}

/// A load passes several copies of the weights through the heap, which glibc would keep.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
