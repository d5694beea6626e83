//! What loads of all kinds share: waiting, taking a name, and being served, failed or cancelled.

use std::collections::BTreeMap;
use std::slice;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pillion_access::Rights;
use pillion_config::Definition;
use pillion_protocol::{ErrorKind, ModelInfo, Result, error, printable};
use pillion_repository::proto::ModelConfig;
use pillion_runtime::quota::Resource;

use super::backlog::{Backlog, Footprint};
use super::heap::return_freed_memory;
use super::job::Job;
use super::steps::Read;
use crate::load_request::{Cause, Event, LoadRequest};
use crate::origin::Origin;
use crate::provider::Processes;
use crate::provider::python::Reports;
use crate::registry::Models;
use crate::registry::served::{Body, Served};
use crate::registry::table::{Hosted, Owner};
use crate::running::{Identity, Model};
use crate::services::Change;

pub const LOADED_AGAIN: &str = "it was loaded again";
const UNLOADED: &str = "it was unloaded";
/// For a run that an unload meets.
const TIME_TO_FINISH: Duration = Duration::from_secs(1);

pub struct Loader {
    pub models: Models,
    pub backlog: Backlog,
    pub working: Vec<Pending<Work>>,
    /// Models that wait for their programs, each with the time at which its load began.
    pub compiling: Vec<Pending<(Model, Instant)>>,
    /// Pipelines whose models are not all there. One that no client asked for stays after its load
    /// has failed, to be tried again.
    pub pipelines: Vec<Pending<(Arc<Definition>, Origin)>>,
    pub pythons: Vec<Pending<Python>>,
    /// For each pipeline that is served, what stood behind its steps when it was last checked.
    pub bound: BTreeMap<String, Vec<StepState>>,
    /// The models of sessions that nobody holds, each with when that was noticed.
    pub unheld: BTreeMap<String, Instant>,
}

/// A load that is set aside, so that others go on while it waits.
pub struct Pending<State> {
    pub name: String,
    pub requests: Vec<LoadRequest>,
    /// What they were last told.
    pub progress: String,
    pub state: State,
}

/// A load while one of its slow steps runs.
pub struct Work {
    pub job: Job<Stage>,
    pub footprint: Footprint,
    /// Present while it starts, when other loads of the same model can join it.
    pub identity: Option<Identity>,
    pub started: Instant,
}

/// What a slow step gives.
pub enum Stage {
    Read(Box<Read>),
    Started(Box<Model>),
    WarmedUp(Box<Model>),
    /// The model before it has gone.
    Retired(Box<ModelInfo>),
}

/// A model's version and whether another is loading, or else why there is none.
pub type StepState = Result<(u64, bool)>;

/// What has lost its name. Dropping it waits for the requests that it has accepted.
pub struct Replaced(Option<Served>, Option<Hosted>);

impl Replaced {
    pub fn is_empty(&self) -> bool {
        self.0.is_none() && self.1.is_none()
    }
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

    pub fn with<Next>(self, state: Next) -> Pending<Next> {
        Pending { name: self.name, requests: self.requests, progress: self.progress, state }
    }

    pub fn is_renewal(&self) -> bool {
        is_renewal(&self.requests)
    }

    fn take(all: &mut Vec<Self>, ends: Ends<'_>) -> Vec<Vec<LoadRequest>> {
        all.extract_if(.., |it| ends(&it.name, &it.requests)).map(|it| it.requests).collect()
    }
}

/// Is given a pending load's name and requests.
type Ends<'a> = &'a dyn Fn(&str, &[LoadRequest]) -> bool;

fn is_renewal(requests: &[LoadRequest]) -> bool {
    !requests.is_empty() && requests.iter().all(LoadRequest::is_renewal)
}

impl Loader {
    /// Whether a pending load would give this name another model.
    pub fn is_replacing(&self, name: &str) -> bool {
        let is_for = |own: &String, requests| own == name && !is_renewal(requests);
        self.compiling.iter().any(|it| is_for(&it.name, &it.requests))
            || self.pipelines.iter().any(|it| is_for(&it.name, &it.requests))
            || self.pythons.iter().any(|it| is_for(&it.name, &it.requests))
    }

    /// Ends the loads of this name that have begun. Gives whether there were any.
    pub fn cancel(&mut self, name: &str, why: &str, renewals_too: bool) -> bool {
        self.end(why, &|own, requests| own == name && (renewals_too || !is_renewal(requests)))
    }

    /// Ends the loads that nobody waits for any more.
    pub fn end_abandoned(&mut self) {
        let models = self.models.clone();
        let is_abandoned = |name: &str, requests: &[LoadRequest]| {
            !requests.is_empty()
                && requests.iter().all(LoadRequest::is_abandoned)
                && models.table.read().by_name.get(name).is_none_or(|it| it.waiters.is_empty())
        };
        self.end("its client left", &is_abandoned);
        self.end_waiting("its client left", &is_abandoned);
    }

    fn end(&mut self, why: &str, ends: Ends<'_>) -> bool {
        let all = [
            (Pending::take(&mut self.working, ends), "it was ready"),
            (Pending::take(&mut self.compiling, ends), "its programs were compiled"),
            (Pending::take(&mut self.pipelines, ends), "its models were there"),
            (Pending::take(&mut self.pythons, ends), "its Python had started"),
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

    fn end_waiting(&mut self, why: &str, ends: Ends<'_>) -> bool {
        let ended = self
            .backlog
            .0
            .extract_if(.., |it| ends(it.request.name(), slice::from_ref(&it.request)));
        let ended: Vec<_> = ended.map(|it| it.request).collect();
        let were_any = !ended.is_empty();
        self.finish(ended, &Err(error!(Cancelled, "{why} before its load began")));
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
    pub fn serve(&self, mut served: Served, origin: &Origin) -> (ModelInfo, Replaced) {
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
        entry.model.iter().for_each(|earlier| served.follow(earlier));
        let (replaced, hosted) = (entry.model.replace(served), entry.hosted.take());
        (entry.offer_due, entry.failure, entry.failed_fingerprint) = (None, None, None);
        let sleeper = replaced.as_ref().and_then(Served::engine).filter(|old| old.is_asleep());
        sleeper.zip(entry.engine()).into_iter().for_each(|(old, new)| old.hand_over(new));
        if replaced.as_ref().is_some_and(|old| old.info().fingerprint != info.fingerprint) {
            table.renew_step_hashes();
        }
        (info, Replaced(replaced, hosted))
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
                let is_own = request.rights().is_none() && !matches!(request.cause, Cause::Upgrade);
                if failure.is_none() || (is_own && !was_cancelled) {
                    entry.failure = failure.cloned();
                    entry.failed_fingerprint = failure.and(request.origin.fingerprint);
                }
                let unwoken = entry.engine().filter(|_| request.is_wake());
                unwoken.zip(failure).inspect(|(model, error)| model.fail_to_wake(error));
                if let (Some(error), Cause::Upgrade) =
                    (failure.filter(|_| !was_cancelled), &request.cause)
                    && let Some(Served { body: Body::Engine(model), .. }) = &mut entry.model
                {
                    let note = format!(
                        "it has passed its check, and must be loaded again to be batched: {}",
                        error.message()
                    );
                    model.info.notes.push(printable(&note));
                }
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

    /// Gives what is left to do, which can take any time.
    pub fn unload(&mut self, name: &str, rights: Option<&Rights>) -> Result<impl FnOnce() + use<>> {
        let loader = |request: &LoadRequest| request.origin.loader.as_ref().map(|it| it.uid);
        let begun = self.working.iter().flat_map(|it| &it.requests);
        let mut all = begun.chain(self.backlog.0.iter().map(|it| &it.request));
        let first = all.find(|request| request.name() == name).and_then(loader);
        let mut table = self.models.table.write();
        table.tasks -= 1;
        let owner = table.by_name.get(name).and_then(|entry| entry.owner.as_ref());
        let may_end = |uid| rights.map_or(Ok(()), |rights| rights.check_unload(name, uid));
        may_end(owner.map_or(first, |owner| owner.uid))?;
        drop(table);
        let is_own = |own: &str, it: &[LoadRequest]| own == name && may_end(loader(&it[0])).is_ok();
        let was_pending = self.cancel(name, UNLOADED, true) | self.end_waiting(UNLOADED, &is_own);
        (self.models.services.report)(name, Change::Unloaded);
        let mut table = self.models.table.write();
        let replaced = match table.by_name.get_mut(name) {
            Some(entry) => {
                (entry.failure, entry.owner) = (None, None);
                Replaced(entry.model.take(), entry.hosted.take())
            }
            None if was_pending => Replaced(None, None),
            None => return Err(table.not_found(name, rights)),
        };
        table.remove_if_vacant(name);
        self.models.holders.take(name, |_| true);
        let name = name.to_owned();
        Ok(move || {
            let stopped =
                error!(NotFound, "model {name:?} has been unloaded, which stopped its runs");
            let engine = replaced.0.as_ref().and_then(Served::engine).filter(|it| !it.is_asleep());
            engine.inspect(|model| model.drain(TIME_TO_FINISH, &stopped));
            drop(replaced);
            return_freed_memory();
            tracing::info!(model = name, "unloaded");
        })
    }
}
