//! Loads and wakes the models that run on an engine. The loader's thread decides on names, and
//! leaves each slow step to a job.

use std::time::Instant;

use pillion_protocol::{ModelInfo, Result, error};
use pillion_runtime::programs::Readiness;

use super::backlog::{Footprint, check_descriptors};
use super::heap::return_freed_memory;
use super::job::{Event, Job, in_background};
use super::loader::{LOADED_AGAIN, Loader, Pending, Stage, Work};
use super::sessions;
use super::steps::{self, Circumstances, Read};
use crate::files::Source;
use crate::inspect::{Decision, FREED_NOTE};
use crate::load_request::{Cause, LoadRequest};
use crate::origin::Origin;
use crate::registry::Models;
use crate::registry::served::{Body, Served};
use crate::registry::table::Entry;
use crate::running::{Identity, Model, Start, model_warmup};

enum Loaded {
    Served(Box<ModelInfo>),
    /// By its place in `compiling`.
    Compiling(usize),
    /// By its place in `working`.
    Starting(usize),
}

impl Loader {
    /// The first step of a load. [`Loader::advance`] has the others.
    pub fn load_on_engine(&mut self, request: LoadRequest, footprint: Footprint) {
        let own = request.name.as_ref().filter(|_| request.rights().is_none());
        let named = own.map_or(Ok(()), |name| self.take_name(name, &request));
        if let Err(error) = named.and_then(|()| check_descriptors(self.working.len())) {
            return self.finish([request], &Err(error));
        }
        let origin = request.origin.clone();
        let job = Job::start(&self.models, move |models, observer| {
            observer.progress("reading the file");
            steps::read(models, &origin).map(|read| Stage::Read(Box::new(read)))
        });
        let work = Work { job, footprint, identity: None, started: Instant::now() };
        self.working.push(Pending::new(request.name().into(), Some(request), work));
    }

    /// What follows each job.
    fn advance(&mut self, pending: Pending<Work>, stage: Stage) {
        match stage {
            Stage::Read(read) => self.start(pending, *read),
            Stage::Started(model) => {
                if !pending.is_renewal() {
                    self.cancel(&pending.name, LOADED_AGAIN, false);
                }
                let started = pending.state.started;
                self.compiling.push(pending.with((*model, started)));
            }
            Stage::WarmedUp(model) => {
                let started = pending.state.started;
                self.publish(pending.with((*model, started)));
            }
            Stage::Retired(info) => self.finish(pending.requests, &Ok(*info)),
        }
    }

    /// Unless the same model is there, or on its way.
    fn start(&mut self, mut pending: Pending<Work>, read: Read) {
        let (request, identity) = (&mut pending.requests[0], &read.candidate.identity);
        let name = match self.find_same(request, identity) {
            Ok(Some(same)) => {
                self.adopt(request, &read.candidate.origin, &same);
                if let Loaded::Served(info) = &same {
                    let mut table = self.models.table.write();
                    table
                        .engine_mut(&info.name)
                        .into_iter()
                        .filter(|it| it.identity == *identity)
                        .for_each(|it| it.note_file(read.stamps.clone()));
                }
                return self.join(pending.requests, same);
            }
            Ok(None) => self.choose_name(request, identity),
            Err(error) => Err(error),
        };
        let name = match name {
            Ok(name) => name,
            Err(error) => return self.finish(pending.requests, &Err(error)),
        };
        let Decision { engine, why, .. } = &read.decision;
        let table = self.models.table.read();
        let old = table.by_name.get(&name).and_then(|entry| entry.model.as_ref());
        let start = match (&request.cause, old.and_then(Served::engine), &request.origin.checked) {
            (Cause::Upgrade, Some(old), Some((_, results))) => old.pass_on(results),
            (cause, ..) => {
                let engine = engine.name;
                tracing::info!(model = name, engine, "loading on {engine}, as {why}");
                Start {
                    is_awaited: matches!(cause, Cause::Client(..)) && old.is_none(),
                    ..Start::default()
                }
            }
        };
        let other_bytes = self.working.iter().map(|it| it.state.footprint.bytes as usize).sum();
        let circumstances =
            Circumstances { name: name.clone(), start, replaces: old.is_some(), other_bytes };
        drop(table);
        (pending.name, pending.state.identity) = (name, Some(identity.clone()));
        pending.state.job = Job::start(&self.models, move |models, observer| {
            let outcome = steps::start(models, read, circumstances, observer);
            return_freed_memory();
            outcome.map(|model| Stage::Started(Box::new(model)))
        });
        self.working.push(pending);
    }

    fn join(&mut self, requests: Vec<LoadRequest>, same: Loaded) {
        match same {
            Loaded::Served(info) => {
                let mut table = self.models.table.write();
                if let Some(model) = table.engine_mut(&info.name)
                    && keep_for(&requests, model)
                {
                    let (origin, engine) = (model.origin.clone(), Some(model.info.engine.clone()));
                    self.models.services.report_serving(&info.name, &origin, engine);
                }
                drop(table);
                self.finish(requests, &Ok(*info));
            }
            Loaded::Compiling(at) => self.compiling[at].requests.extend(requests),
            Loaded::Starting(at) => self.working[at].requests.extend(requests),
        }
    }

    /// The identity of a served model, if the request's file is known to hold it.
    pub fn recognise(&self, request: &LoadRequest) -> Option<Identity> {
        let Origin { file: Some(file), loader, listing, .. } = &request.origin else { return None };
        let is_at_home = loader.as_ref().is_none_or(|loader| loader.is_at_home());
        let folder = request.origin.path().parent().filter(|_| is_at_home);
        let (settings, choice) = steps::settings(&self.models, &request.origin).ok()?;
        let table = self.models.table.read();
        let is_it = |model: &&Model| {
            (&model.identity.settings, &model.identity.listing) == (&settings, listing)
                && (model.known_files.iter())
                    .any(|it| it.1 == choice && it.0.are_those_of(file, folder))
        };
        let identity = &table.models().filter(|_| request.rights().is_some()).find(is_it)?.identity;
        let is_served = table
            .models()
            .any(|it| is_wanted(request, identity, &it.identity, &it.info.name, &it.origin));
        is_served.then(|| identity.clone())
    }

    /// Answers a request that [`Loader::recognise`] has taken, with no reading. Gives it back if its
    /// model turns out to be of no use.
    pub fn share(&mut self, request: LoadRequest, identity: &Identity) -> Option<LoadRequest> {
        let allowed = steps::check_identity(&self.models, &request.origin, identity);
        match allowed.and_then(|()| self.find_same(&request, identity)) {
            Ok(Some(same)) => {
                self.adopt(&request, &request.origin, &same);
                self.join(vec![request], same);
            }
            Ok(None) => return Some(request),
            Err(error) => self.finish([request], &Err(error)),
        }
        None
    }

    /// A model, served or on its way, that is what the request asks for.
    fn find_same(&mut self, request: &LoadRequest, identity: &Identity) -> Result<Option<Loaded>> {
        let is_same = |model: &&Model| {
            is_wanted(request, identity, &model.identity, &model.info.name, &model.origin)
        };
        let table = self.models.table.read();
        if let Some(info) = sessions::find_configured(&table, request, identity) {
            return Ok(Some(Loaded::Served(Box::new(info))));
        }
        // One that cannot wake is of no use, whatever it once was.
        let usable =
            table.by_name.values().filter(|it| it.lost().is_none() && !request.is_renewal());
        let served = usable.filter_map(Entry::engine).find(is_same);
        let Some(info) = served.map(|model| Box::new(model.info.clone())) else {
            let compiling = self.compiling.iter().position(|pending| is_same(&&pending.state.0));
            let starting =
                self.working.iter().position(|Pending { name, requests, state, .. }| {
                    let is_it = |own| is_wanted(request, identity, own, name, &requests[0].origin);
                    request.name.is_none() && state.identity.as_ref().is_some_and(is_it)
                });
            return Ok(compiling.map(Loaded::Compiling).or(starting.map(Loaded::Starting)));
        };
        drop(table);
        if let Some(name) = &request.name {
            if self.is_replacing(name) {
                self.take_name(name, request)?;
                self.cancel(name, LOADED_AGAIN, false);
            }
            self.models.table.write().served_mut(name).map(Served::renew);
        }
        Ok(Some(Loaded::Served(info)))
    }

    /// A swap for the same content keeps the engines, but is a swap to handles and after a crash.
    fn adopt(&mut self, request: &LoadRequest, origin: &Origin, same: &Loaded) {
        let is_swap = origin.is_swap && origin.fingerprint.is_none();
        let Some(name) = request.name.as_ref().filter(|_| is_swap) else { return };
        if self.take_name(name, request).is_err() {
            return;
        } else if let &Loaded::Compiling(at) = same {
            return self.compiling[at].state.0.adopt(origin);
        }
        let mut table = self.models.table.write();
        if let Some(Entry { model: Some(served), owner, .. }) = table.by_name.get_mut(name)
            && let Body::Engine(model) = &mut served.body
        {
            served.is_swap = true;
            owner.iter_mut().for_each(|owner| owner.pass_to(origin));
            model.adopt(origin);
            let (origin, engine) = (model.origin.clone(), model.info.engine.clone());
            drop(table);
            self.models.services.report_serving(name, &origin, Some(engine));
        }
    }

    /// The request's own, or else one that is free, made of its file's.
    fn choose_name(&self, request: &mut LoadRequest, identity: &Identity) -> Result<String> {
        if request.name.is_none() {
            let Origin { is_session, .. } = request.origin;
            let name_for = if is_session { sessions::name_for } else { Source::default_name };
            let stem = name_for(request.origin.path());
            let mut table = self.models.table.write();
            // Unlike a number, it does not depend on what else was loaded first.
            let hashed = is_session.then(|| format!("{stem}-{:.8}", identity.digest.to_hex()));
            let numbered = (2..).map(|number| format!("{stem}-{number}"));
            let mut names = std::iter::once(stem.clone()).chain(hashed).chain(numbered);
            let name = names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default();
            table.check_room(&name)?;
            request.rights().map(|rights| rights.check_use(&name)).transpose()?;
            table.entry_mut(&name).loads += 1;
            request.name = Some(name);
        }
        self.take_name(request.name(), request).map(|()| request.name().to_owned())
    }

    /// Runs its repository's `model_warmup`, if it has one.
    fn warm_up(&mut self, pending: Pending<(Model, Instant)>) {
        let listing = pending.state.0.origin.listing.clone();
        let Some(listing) = listing.filter(|it| !it.config.model_warmup.is_empty()) else {
            return self.publish(pending);
        };
        self.continue_with(pending, move |models, model| {
            model_warmup::run(&model, &listing, &models.services.access)?;
            Ok(Stage::WarmedUp(Box::new(model)))
        });
    }

    /// Swaps it in. The load ends once the model before it has answered what it had accepted.
    fn publish(
        &mut self,
        Pending { name, requests, progress, state: (mut model, started) }: Pending<(
            Model,
            Instant,
        )>,
    ) {
        let is_renewal = requests.iter().all(LoadRequest::is_renewal);
        // It may have been asked for since its renewal began.
        if is_renewal && let Some(old) = self.models.table.write().engine_mut(&name) {
            model.origin.is_session &= old.origin.is_session;
        }
        keep_for(&requests, &mut model);
        let of_swap = if is_renewal { Vec::new() } else { self.succeed(&mut model) };
        let (origin, cache) = (model.origin.clone(), model.identity.settings.cache);
        let served =
            Served::new(Body::Engine(Box::new(model)), cache, &self.models.services.devices);
        let ((mut info, replaced), seconds) =
            (self.serve(served, &origin), started.elapsed().as_secs_f32());
        info.notes.extend(of_swap);
        tracing::info!(model = info.name, max_batch = info.max_batch, "ready after {seconds:.2} s");
        info.notes.iter().for_each(|note| log_note(&info.name, note));
        if replaced.is_empty() {
            return self.finish(requests, &Ok(info));
        }
        self.continue_with(
            Pending { name, requests, progress, state: (replaced, started) },
            |_, replaced| {
                drop(replaced);
                return_freed_memory();
                Ok(Stage::Retired(Box::new(info)))
            },
        );
    }

    fn continue_with<T: Send + 'static>(
        &mut self,
        Pending { name, requests, progress, state: (state, started) }: Pending<(T, Instant)>,
        step: impl FnOnce(&Models, T) -> Result<Stage> + Send + 'static,
    ) {
        let job = Job::start(&self.models, move |models, _| step(models, state));
        let state = Work { job, footprint: Footprint::default(), identity: None, started };
        self.working.push(Pending { name, requests, progress, state });
    }

    /// Has the model of that name started again from its own files.
    pub fn renew(&mut self, name: String, cause: Cause) {
        let mut table = self.models.table.write();
        let model = table.by_name.get(&name).and_then(Entry::engine);
        let Some(model) = model.filter(|it| it.is_asleep() == matches!(cause, Cause::Wake)) else {
            return;
        };
        let request = LoadRequest::unasked(name, model.origin.clone(), cause);
        if table.add_load(&request).is_ok() {
            self.backlog.push(request);
        }
    }

    pub fn review_jobs(&mut self) {
        let next = |this: &Self| {
            let mut all = this.working.iter().enumerate();
            all.find_map(|(at, pending)| Some((at, pending.state.job.next_event()?)))
        };
        while let Some((at, event)) = next(self) {
            let mut pending = self.working.remove(at);
            match event {
                Event::Progress(text) => {
                    self.report_all(&mut pending, text);
                    self.working.insert(at, pending);
                }
                Event::Done(Ok(stage)) => self.advance(pending, stage),
                Event::Done(Err(error)) => self.finish(pending.requests, &Err(error)),
            }
        }
    }

    /// Serves the models that can now answer, takes out those that have failed, and applies the
    /// checks that have ended.
    pub fn review_engines(&mut self) {
        for mut pending in std::mem::take(&mut self.compiling) {
            match self.readiness(&pending) {
                Readiness::Failed(error) => self.finish(pending.requests, &Err(error)),
                Readiness::Ready => self.warm_up(pending),
                Readiness::Waiting => {
                    let progress = pending.state.0.programs().and_then(|it| it.progress());
                    progress.into_iter().for_each(|text| self.report_all(&mut pending, text));
                    self.compiling.push(pending);
                }
            }
        }
        let (mut failed, mut checked) = (Vec::new(), Vec::new());
        for (name, entry) in &mut self.models.table.write().by_name {
            let programs = entry.engine().and_then(Model::programs);
            if let Some(Readiness::Failed(error)) = programs.map(|it| it.readiness(true)) {
                tracing::error!(model = name, "failed: {}", error.message());
                entry.failure = Some(error);
                failed.push(entry.model.take());
            } else if let Some(Served { body: Body::Engine(model), .. }) = &mut entry.model
                && let Some(outcome) = model.check.as_ref().and_then(|it| it.take_outcome())
            {
                let is_better = model.conclude_check(outcome);
                checked.push((
                    name.clone(),
                    model.origin.clone(),
                    model.info.engine.clone(),
                    is_better,
                ));
            }
        }
        if !failed.is_empty() {
            in_background(move || drop(failed));
        }
        for (name, origin, engine, is_better) in checked {
            self.models.services.report_serving(&name, &origin, Some(engine));
            if is_better {
                self.renew(name, Cause::Upgrade);
            }
        }
    }

    fn readiness(&self, pending: &Pending<(Model, Instant)>) -> Readiness {
        let table = self.models.table.read();
        let old = table.by_name.get(&pending.name).and_then(|entry| entry.model.as_ref());
        let is_own = |it: &Model| match pending.requests.iter().any(LoadRequest::is_wake) {
            true => it.is_asleep(),
            false => it.identity == pending.state.0.identity && !it.is_asleep(),
        };
        if pending.is_renewal() && old.is_some_and(|it| !it.engine().is_some_and(is_own)) {
            return Readiness::Failed(error!(Cancelled, "it was replaced before it was back"));
        }
        // One that takes the place of a model with programs is not ready while fallbacks would answer.
        let had_none = old.and_then(|old| old.engine()?.programs()?.bytes()).is_none();
        pending.state.0.programs().map_or(Readiness::Ready, |it| it.readiness(had_none))
    }
}

fn log_note(model: &str, note: &str) {
    match note {
        FREED_NOTE => tracing::info!(model, "{note}"),
        _ => tracing::warn!(model, "{note}"),
    }
}

/// A client that is no session expects it to stay. Gives whether that is new.
fn keep_for(requests: &[LoadRequest], model: &mut Model) -> bool {
    let is_kept = requests.iter().any(|it| it.rights().is_some() && !it.origin.is_session);
    is_kept && std::mem::take(&mut model.origin.is_session)
}

/// Whether a model of this identity, name and origin is what `request` asks for by `wanted`.
fn is_wanted(
    request: &LoadRequest,
    wanted: &Identity,
    identity: &Identity,
    name: &str,
    origin: &Origin,
) -> bool {
    identity == wanted
        && request.name.as_ref().is_none_or(|wanted| wanted == name)
        && (request.origin.is_unnamed || !origin.is_unnamed)
        && request.rights().is_none_or(|rights| rights.may_use(name))
}
