//! The thread that loads and unloads, so that no request waits for either.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pillion_protocol::{ModelInfo, Result, error, fail};

use super::hosted::{Awaited, Started};
use super::model::{Identity, Start};
use super::origin::Known;
use super::pipelines::Waiting;
use super::served::{Body, Served};
use super::{
    Cause, Change, Entries, Event, Inspected, Model, Models, Order, Origin, Surroundings, Tenure,
    budget, decide, rehearsal,
};
use crate::access::{Resource, Rights};
use crate::compile::Readiness;
use crate::config::Settings;
use crate::engine::{Kind, Source};
use crate::request::later;
use crate::uplink;

/// How often models that are over their budget, but all busy, are looked at again.
const GLANCE: Duration = Duration::from_secs(1);

pub(super) enum Task {
    Load(Box<Order>),
    Unload(String, Option<Arc<Rights>>, Box<dyn FnOnce(Result<()>) + Send>),
    Wake(String),
    /// The processes of a `model.py` have all started, or one has failed to.
    Started(Box<Started>),
    /// Some model's programs have changed, a provided one has come or gone, or the budget has changed.
    Review,
}

pub(super) struct Loader {
    pub entries: Arc<Entries>,
    pub around: Surroundings,
    pub models: Arc<Models>,
    /// Pipelines whose models are not all there.
    pub waiting: Vec<Waiting>,
    /// Loads of a `model.py` that wait for its offer.
    pub awaited: Vec<Awaited>,
    on_change: Arc<dyn Fn() + Send + Sync>,
    warming: Vec<Warming>,
}

/// A model that cannot answer until it has programs. Other loads go on meanwhile.
struct Warming {
    model: Model,
    started: Instant,
    orders: Vec<Order>,
    progress: Option<String>,
}

enum Installed {
    Already(ModelInfo),
    /// By its place in `warming`.
    Warming(usize),
}

pub(super) fn start(
    models: &Models,
    around: Surroundings,
    tasks: mpsc::Receiver<Task>,
) -> std::io::Result<()> {
    let (entries, reviews, models) =
        (models.entries.clone(), models.tasks.clone(), Arc::new(models.clone()));
    let on_change = Arc::new(move || _ = reviews.send(Task::Review));
    let (waiting, awaited, warming) = Default::default();
    let loader = Loader { entries, around, models, waiting, awaited, on_change, warming };
    std::thread::Builder::new().name("loader".into()).spawn(move || loader.run(&tasks)).map(drop)
}

impl Loader {
    fn run(mut self, tasks: &mpsc::Receiver<Task>) {
        let (mut backlog, mut patience) = (VecDeque::new(), Duration::MAX);
        loop {
            if backlog.is_empty() {
                backlog.extend(tasks.recv_timeout(patience));
            }
            backlog.extend(tasks.try_iter());
            match backlog.remove(self.most_urgent(&backlog)) {
                Some(Task::Load(order)) => self.load_any(*order),
                Some(Task::Started(started)) => self.take_over(*started),
                Some(Task::Unload(name, rights, done)) => {
                    done(self.unload(&name, rights.as_deref()))
                }
                Some(Task::Wake(name)) => self.wake(name),
                Some(Task::Review) | None => {}
            }
            self.review();
            self.review_hosted();
            self.review_pipelines();
            let fits = budget::make_room(&self.entries, 0, &self.around.devices);
            patience = if fits { Duration::MAX } else { GLANCE };
            return_freed_memory();
        }
    }

    /// What a client is waiting for goes first, where that changes no outcome.
    fn most_urgent(&self, backlog: &VecDeque<Task>) -> usize {
        let table = self.entries.0.read();
        let is_awaited =
            |name: &String| table.by_name.get(name).is_some_and(|entry| !entry.waiters.is_empty());
        let mut later = backlog.iter().enumerate().filter(
            |(_, task)| !matches!(task, Task::Load(order) if matches!(order.cause, Cause::Start)),
        );
        // After a restart, a client asks again for a model that it had loaded with no name.
        let asked = match later.next() {
            Some((at, Task::Load(order))) if order.name.is_none() => {
                Some((at, order.origin.path()))
            }
            _ => None,
        };
        let is_urgent = |(at, task): (usize, &Task)| match task {
            Task::Load(order) if matches!(order.cause, Cause::Start) => {
                order.name.iter().any(is_awaited)
                    || asked.is_some_and(|(_, path)| path == order.origin.path())
            }
            Task::Load(_) => asked.is_some_and(|asked| {
                table.models().any(|model| asked == (at, model.origin.path()))
            }),
            Task::Unload(..) => false,
            Task::Wake(_) | Task::Started(_) | Task::Review => true,
        };
        backlog.iter().enumerate().position(is_urgent).unwrap_or(0)
    }

    fn load_any(&mut self, order: Order) {
        let listing = order.origin.listing.clone();
        match listing.as_ref().map(|listing| (listing.check(), listing.is_python())) {
            Some((Err(refusal), _)) => self.finish(order, &Err(refusal)),
            Some((_, true)) => self.host(order),
            _ if order.origin.is_pipeline() => self.load_pipeline(order),
            _ => self.load(order),
        }
    }

    fn load(&mut self, mut order: Order) {
        let started = Instant::now();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.install(&mut order, started)))
            .unwrap_or_else(|_| {
                Err(error!(ModelError, "a bug in pillion stopped the load; please report it"))
            });
        return_freed_memory();
        match outcome {
            Ok(Installed::Warming(at)) => self.warming[at].orders.push(order),
            Ok(Installed::Already(info)) => self.finish(order, &Ok(info)),
            Err(error) => self.finish(order, &Err(error)),
        }
    }

    fn wake(&mut self, name: String) {
        let mut table = self.entries.0.write();
        let model = table.by_name.get(&name).and_then(|entry| entry.engine());
        let Some(origin) =
            model.filter(|model| model.is_asleep()).map(|model| model.origin.clone())
        else {
            return;
        };
        let order = Order::unasked(name, origin, Cause::Wake);
        if table.add_load(&order).is_ok() {
            drop(table);
            self.load(order);
        }
    }

    /// Serves the models that can now answer, and takes out those that have failed.
    fn review(&mut self) {
        for mut warming in std::mem::take(&mut self.warming) {
            let table = self.entries.0.read();
            let serving = table
                .by_name
                .get(&warming.model.info().name)
                .and_then(|entry| entry.model.as_ref());
            let engine = serving.and_then(Served::engine);
            let readiness = match serving {
                Some(_) if !engine.is_some_and(Model::is_asleep) && warming.is_only_waking() => {
                    Readiness::Failed(error!(Cancelled, "it was replaced before it had woken"))
                }
                _ => warming.model.readiness(engine.is_some_and(Model::has_programs)),
            };
            drop(table);
            let outcome = match readiness {
                Readiness::Failed(error) => Err(error),
                Readiness::Ready => self.publish(warming.model, warming.started),
                Readiness::Waiting => {
                    if let Some(text) = warming
                        .model
                        .progress()
                        .filter(|text| warming.progress.as_ref() != Some(text))
                    {
                        warming
                            .orders
                            .iter_mut()
                            .for_each(|order| report(&self.entries, order, &text));
                        warming.progress = Some(text);
                    }
                    self.warming.push(warming);
                    continue;
                }
            };
            warming.orders.into_iter().for_each(|order| self.finish(order, &outcome));
        }

        let mut failed = Vec::new();
        for (name, entry) in &mut self.entries.0.write().by_name {
            if let Some(Readiness::Failed(error)) =
                entry.engine().map(|model| model.readiness(false))
            {
                tracing::error!(model = name, "failed: {}", error.message());
                entry.failure = Some(error);
                failed.push(entry.model.take());
            }
        }
        // Outside the lock: this waits for the requests that they have accepted.
        drop(failed);
    }

    fn publish(&self, model: Model, started: Instant) -> Result<ModelInfo> {
        let rehearse = |listing| rehearsal::run(&model, listing, &self.around.access);
        model.origin.listing.as_deref().map(rehearse).transpose()?;
        let (origin, engine, cache) =
            (model.origin.clone(), model.engine, model.identity.settings.cache);
        let served = Served::new(Body::Engine(Box::new(model)), cache, &self.around.devices);
        let (info, seconds) =
            (self.serve(served, &origin, Some(engine)), started.elapsed().as_secs_f32());
        tracing::info!(model = info.name, max_batch = info.max_batch, "ready after {seconds:.2} s");
        info.notes.iter().for_each(|note| tracing::warn!(model = info.name, "{note}"));
        Ok(info)
    }

    /// Puts it in the place of whatever has its name.
    pub fn serve(&self, mut served: Served, origin: &Origin, engine: Option<Kind>) -> ModelInfo {
        served.set_listing(origin.listing.clone());
        let info = served.info().clone();
        uplink::report(
            &Change::Serving { name: info.name.clone(), origin: Box::new(origin.clone()), engine },
            origin.file.as_ref().map(AsFd::as_fd),
        );
        let hold = later::hold();
        let mut table = self.entries.0.write();
        if table.is_closed {
            table.close_unless_a_step(&served);
        }
        let entry = table.by_name.entry(info.name.clone()).or_default();
        let loader = origin.loader.as_ref().map(|loader| loader.uid);
        if let Some(tenure) = &mut entry.tenure {
            (tenure.loader, tenure.is_by_default) = (loader, origin.is_unnamed);
        }
        let (replaced, hosted) = (entry.model.replace(served), entry.hosted.take());
        (entry.awaited, entry.failure) = (None, None);
        let sleeper = replaced.as_ref().and_then(Served::engine).filter(|old| old.is_asleep());
        sleeper.zip(entry.engine()).into_iter().for_each(|(old, new)| old.hand_over(new));
        drop(table);
        drop(hold);
        // Outside the lock: this waits for the requests that the old model has accepted.
        drop((replaced, hosted));
        return_freed_memory();
        info
    }

    /// Ends every earlier load under this name that is still on its way. Gives whether there were any.
    pub fn abandon_all(&mut self, name: &str, why: &str) -> bool {
        self.abandon(|warming| warming.model.info().name == name, why)
            | self.abandon_pipeline(name, why)
            | self.abandon_hosting(name)
    }

    /// Ends the earlier loads that match and are still warming. Gives whether there were any.
    fn abandon(&mut self, matches: impl Fn(&Warming) -> bool, why: &str) -> bool {
        let abandoned: Vec<_> = self.warming.extract_if(.., |warming| matches(warming)).collect();
        let outcome = Err(error!(Cancelled, "{why} before its programs were compiled"));
        let orders: Vec<_> = abandoned.into_iter().flat_map(|warming| warming.orders).collect();
        orders.into_iter().map(|order| self.finish(order, &outcome)).count() > 0
    }

    pub fn finish(&self, mut order: Order, outcome: &Result<ModelInfo>) {
        let failure = outcome.as_ref().err();
        if let Some(error) = failure {
            tracing::error!(
                path = &*order.origin.path.to_string_lossy(),
                "cannot load: {}",
                error.message()
            );
        }
        let was_abandoned =
            failure.is_some_and(|error| error.kind() == pillion_protocol::ErrorKind::Cancelled);
        let _hold = later::hold();
        let mut guard = self.entries.0.write();
        let table = &mut *guard;
        table.tasks -= 1;
        let (mut waiters, mut absence) = (Vec::new(), None);
        if let Some((name, entry)) =
            order.name.as_ref().and_then(|name| Some((name, table.by_name.get_mut(name)?)))
        {
            entry.loads -= 1;
            entry.progress = None;
            if failure.is_none() || (order.rights().is_none() && !was_abandoned) {
                entry.failure = failure.cloned();
            }
            if let Some((error, model)) =
                failure.zip(entry.engine()).filter(|_| matches!(order.cause, Cause::Wake))
            {
                model.fail_to_wake(error);
            }
            if !entry.is_coming() {
                waiters = std::mem::take(&mut entry.waiters);
                absence = failure.map(|_| entry.absence(name));
            }
            if entry.is_vacant() {
                table.by_name.remove(name);
            }
            if matches!(order.cause, Cause::Start) {
                table.starting.retain(|other| other != name);
            }
        }
        drop(guard);
        let result = || outcome.as_ref().map_err(Clone::clone);
        waiters.into_iter().for_each(|waiter| waiter(absence.clone().map_or_else(result, Err)));
        // Its place among the waiting loads is free before the client hears.
        drop(order.cause);
        (order.listener)(Event::Done(result()));
    }

    fn install(&mut self, order: &mut Order, started: Instant) -> Result<Installed> {
        if let (Some(name), None) = (&order.name, order.rights()) {
            self.take_name(name, order)?;
        }
        report(&self.entries, order, "reading the file");
        let listing = order.origin.listing.clone();
        let settings = Settings::parse(&order.origin.settings)?;
        let (source, folder) = order.origin.read(&self.around.scratch)?;
        let engine = settings.engine.unwrap_or_else(|| self.entries.0.read().engine);
        let decision = decide(engine, source, &settings)?;
        let identity = Identity::new(&decision, &settings, listing.clone())?;
        if let Some(reason) = self.around.access.verdicts().on_model(identity.fingerprint()) {
            fail!(ModelError, "{reason}");
        }
        if let Some(installed) = self.find_same(order, &identity)? {
            return Ok(installed);
        }
        let name = order.name.clone().map_or_else(|| self.reserve_name(order), Ok)?;
        self.take_name(&name, order)?;

        tracing::info!(model = name, engine = decision.kind.name(), "loading: {}", decision.why);
        let known = order
            .origin
            .known
            .take()
            .filter(|known| (known.digest, known.kind) == (identity.digest, identity.kind));
        let inspected = match known {
            Some(known) => Inspected::again(decision, &settings, listing, known.findings)?,
            None => Inspected::new(decision, &settings, listing, &mut |text| {
                report(&self.entries, order, text)
            })?,
        };
        if !matches!(order.cause, Cause::Wake) {
            self.abandon(|warming| warming.would_replace(&name), "it was loaded again");
            self.abandon_pipeline(&name, "it was loaded again");
            self.abandon_hosting(&name);
        }
        budget::make_room(
            &self.entries,
            inspected.decision.source.weight_bytes(),
            &self.around.devices,
        );
        report(&self.entries, order, "starting the engine");
        let known = Known {
            digest: identity.digest,
            kind: identity.kind,
            findings: inspected.findings.clone(),
        };
        // The open file is this very version, whatever is saved under its name later.
        let source = &inspected.decision.source;
        let is_whole = source.facts().is_some_and(|facts| facts.external.files.is_empty());
        let read = source.file().filter(|file| is_whole && file.path == order.origin.path());
        let file = order.origin.file.clone().or(read.map(|file| file.file.clone()));
        let origin = Origin { file, known: Some(known), ..order.origin.clone() };
        let start = Start { name, origin, identity, folder, on_change: self.on_change.clone() };
        let model = Model::start(start, &inspected, &self.around)?;
        self.warming.push(Warming { model, started, orders: Vec::new(), progress: None });
        Ok(Installed::Warming(self.warming.len() - 1))
    }

    /// A model, served or on its way, that is what the order asks for.
    fn find_same(&mut self, order: &Order, identity: &Identity) -> Result<Option<Installed>> {
        let is_same = |model: &Model| {
            let name = &model.info().name;
            model.identity == *identity
                && order.name.as_ref().is_none_or(|wanted| wanted == name)
                && order.rights().is_none_or(|rights| rights.may_use(name))
        };
        let is_waking = matches!(order.cause, Cause::Wake);
        let table = self.entries.0.read();
        let served = table
            .models()
            .find(|model| !is_waking && is_same(model))
            .map(|model| model.info().clone());
        drop(table);
        let Some(info) = served else {
            return Ok(self
                .warming
                .iter()
                .position(|warming| is_same(&warming.model))
                .map(Installed::Warming));
        };
        let is_other =
            |warming: &Warming| order.name.is_some() && warming.would_replace(&info.name);
        if self.warming.iter().any(is_other) {
            self.take_name(&info.name, order)?;
            self.abandon(is_other, "it was loaded again");
        }
        if order.name.is_some() {
            self.abandon_pipeline(&info.name, "it was loaded again");
            let mut table = self.entries.0.write();
            table
                .by_name
                .get_mut(&info.name)
                .and_then(|entry| entry.model.as_mut())
                .map(Served::renew);
        }
        Ok(Some(Installed::Already(info)))
    }

    /// For an order that has none.
    fn reserve_name(&self, order: &mut Order) -> Result<String> {
        let (mut table, stem) = (self.entries.0.write(), Source::default_name(order.origin.path()));
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = std::iter::once(stem.clone()).chain(numbered);
        let name = names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default();
        table.check_room(&name)?;
        order.rights().map(|rights| rights.check_use(&name)).transpose()?;
        table.by_name.entry(name.clone()).or_default().loads += 1;
        Ok(order.name.insert(name).clone())
    }

    /// Fails if the name is another's to give up, or if the order's client has too many.
    pub fn take_name(&self, name: &str, order: &Order) -> Result<()> {
        let mut table = self.entries.0.write();
        let tenure = &mut table.by_name.entry(name.to_owned()).or_default().tenure;
        if let Some(tenure) = tenure {
            return order
                .rights()
                .map_or(Ok(()), |rights| rights.check_unload(name, tenure.loader));
        }
        let access = &self.around.access;
        let claim = order.origin.loader.as_ref().map(|loader| {
            access.account(loader, &access.rights(loader, "")).claim(Resource::Models, 1)
        });
        // One that was served before a restart stays, even if its loader's quota has shrunk.
        let claim =
            if order.rights().is_some() { claim.transpose()? } else { claim.and_then(Result::ok) };
        *tenure = Some(Tenure {
            loader: order.loader(),
            is_by_default: order.origin.is_unnamed,
            _claim: claim,
        });
        Ok(())
    }

    fn unload(&mut self, name: &str, rights: Option<&Rights>) -> Result<()> {
        let mut table = self.entries.0.write();
        table.tasks -= 1;
        let loader = table.by_name.get(name).and_then(|entry| entry.tenure.as_ref()?.loader);
        rights.map(|rights| rights.check_unload(name, loader)).transpose()?;
        drop(table);
        let was_warming = self.abandon_all(name, "it was unloaded");
        uplink::report(&Change::Unloaded(name.to_owned()), None);
        let mut table = self.entries.0.write();
        let Some(entry) = table.by_name.get_mut(name) else {
            return if was_warming { Ok(()) } else { Err(table.not_found(name, rights)) };
        };
        let model = (entry.model.take(), entry.hosted.take());
        (entry.failure, entry.tenure) = (None, None);
        if entry.is_vacant() {
            table.by_name.remove(name);
        }
        drop(table);
        drop(model);
        return_freed_memory();
        tracing::info!(model = name, "unloaded");
        Ok(())
    }
}

impl Warming {
    fn is_only_waking(&self) -> bool {
        self.orders.iter().all(|order| matches!(order.cause, Cause::Wake))
    }

    fn would_replace(&self, name: &str) -> bool {
        self.model.info().name == name && !self.is_only_waking()
    }
}

pub(super) fn report(entries: &Entries, order: &mut Order, text: &str) {
    if let Some(name) = &order.name
        && let Some(entry) = entries.0.write().by_name.get_mut(name)
    {
        entry.progress = Some(text.to_owned());
    }
    (order.listener)(Event::Progress(text));
}

/// A load passes several copies of the weights through the heap, which glibc would keep.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
