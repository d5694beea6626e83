//! Loads and wakes the models that run on an engine.

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use pillion_config::Settings;
use pillion_protocol::{ModelInfo, Result, error, fail};
use pillion_runtime::programs::Readiness;
use pillion_tensor::about;

use super::loader::{LOADED_AGAIN, Loader, Pending, return_freed_memory};
use crate::files::{FileHashes, PrivateFolder, Source};
use crate::inspect::{Decision, Inspected, decide};
use crate::load_request::{Cause, LoadRequest};
use crate::origin::Origin;
use crate::registry::budget;
use crate::registry::served::{Body, Served};
use crate::registry::table::Entry;
use crate::running::{Candidate, Identity, Model, model_warmup};
use crate::services::Services;

enum Loaded {
    Served(Box<ModelInfo>),
    /// By its place in `compiling`.
    Compiling(usize),
}

impl Loader {
    /// The steps of a load. [`Loader::publish`] follows once the model can answer.
    fn run_steps(&mut self, request: &mut LoadRequest) -> Result<Loaded> {
        let started = Instant::now();
        let (mut candidate, source, decision) = self.read(request)?;
        if let Some(same) = self.find_same(request, &candidate.identity)? {
            self.adopt(request, &candidate.origin, &same);
            return Ok(same);
        }
        let name = self.choose_name(request)?;
        tracing::info!(model = name, engine = decision.engine.name, "loading: {}", decision.why);
        let hashes = FileHashes::new(source);
        let inspected = self.inspect(request, &mut candidate, decision)?;

        if !request.is_wake() {
            self.cancel(&name, LOADED_AGAIN, false);
        }
        budget::make_room(&self.models, inspected.decision.source.weight_bytes());
        self.report(request, "starting the engine");
        let (services, on_change) = (&self.models.services, Box::new(self.models.reviewer()));
        let model = Model::start(name.clone(), candidate, &inspected, services, on_change)?;
        hashes.confirm(&inspected.decision.source, model.identity.digest)?;
        self.compiling.push(Pending::new(name, None, (model, started)));
        Ok(Loaded::Compiling(self.compiling.len() - 1))
    }

    /// Reads it into private memory, picks its engine and hashes its content.
    fn read(&self, request: &mut LoadRequest) -> Result<(Candidate, Source, Decision)> {
        if let (Some(name), None) = (&request.name, request.rights()) {
            self.take_name(name, request)?;
        }
        self.report(request, "reading the file");
        let (origin, services) = (&request.origin, &self.models.services);
        let settings = Settings::parse(&origin.settings)?;
        let explain = |error| match origin.fingerprint {
            Some(_) => about("its files are no longer as they were loaded", error),
            None => error,
        };
        let (source, folder) = origin.read(&services.scratch).map_err(explain)?;
        let choice = settings.engine.unwrap_or_else(|| self.models.table.read().engine);
        let decision = decide(choice, source.clone(), &settings)?;
        let identity = Identity {
            digest: decision.source.digest()?,
            engine: decision.engine.name,
            settings: Settings { engine: None, text: String::new(), ..settings },
            listing: origin.listing.clone(),
        };
        origin.check_content(identity.fingerprint())?;
        if let Some(reason) = services.access.quarantine().on_model(identity.fingerprint()) {
            fail!(ModelError, "{reason}");
        }
        let origin = origin.holding(&decision.source);
        Ok((Candidate { origin, identity, folder }, source, decision))
    }

    /// A model, served or on its way, that is what the request asks for.
    fn find_same(&mut self, request: &LoadRequest, identity: &Identity) -> Result<Option<Loaded>> {
        let is_same = |model: &&Model| {
            model.identity == *identity
                && request.name.as_ref().is_none_or(|wanted| *wanted == model.info.name)
                && (request.origin.is_unnamed || !model.origin.is_unnamed)
                && request.rights().is_none_or(|rights| rights.may_use(&model.info.name))
        };
        let table = self.models.table.read();
        // One that cannot wake is of no use, whatever it once was.
        let usable = table.by_name.values().filter(|it| it.lost().is_none() && !request.is_wake());
        let served = usable.filter_map(Entry::engine).find(is_same);
        let Some(info) = served.map(|model| Box::new(model.info.clone())) else {
            let at = self.compiling.iter().position(|pending| is_same(&&pending.state.0));
            return Ok(at.map(Loaded::Compiling));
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
    fn choose_name(&self, request: &mut LoadRequest) -> Result<String> {
        if request.name.is_none() {
            let stem = Source::default_name(request.origin.path());
            let mut table = self.models.table.write();
            let numbered = (2..).map(|number| format!("{stem}-{number}"));
            let mut names = std::iter::once(stem.clone()).chain(numbered);
            let name = names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default();
            table.check_room(&name)?;
            request.rights().map(|rights| rights.check_use(&name)).transpose()?;
            table.entry_mut(&name).loads += 1;
            request.name = Some(name);
        }
        self.take_name(request.name(), request).map(|()| request.name().to_owned())
    }

    /// Has a child process open and check it, unless that was done before a crash or a sleep.
    fn inspect(
        &self,
        request: &mut LoadRequest,
        Candidate { origin, identity, folder }: &mut Candidate,
        mut decision: Decision,
    ) -> Result<Inspected> {
        // MIGraphX goes back to external weights for each compile, and ONNX Runtime maps those of
        // nodes and subgraphs.
        if let (Source::Onnx(model), None) = (&decision.source, &folder)
            && decision.source.has_external_weights()
            && (model.facts.external.has_nested_tensors || decision.is_to_compile())
        {
            let scratch = &self.models.services.scratch;
            decision.source = folder.insert(PrivateFolder::new(scratch)?).copy(model)?;
        }
        let (settings, listing) = (identity.settings.clone(), identity.listing.clone());
        let key = (identity.digest.into(), identity.engine.to_owned());
        let earlier = origin.checked.take().filter(|it| it.0 == key).map(|(_, results)| results);
        let progress = &mut |text: &str| self.report(request, text);
        let inspected = Inspected::new(decision, settings, listing, earlier, progress)?;
        origin.checked = Some((key, inspected.results.clone()));
        origin.fingerprint = Some(identity.fingerprint());
        Ok(inspected)
    }

    /// Runs its repository's `model_warmup`, and swaps it in.
    fn publish(&self, (model, started): (Model, Instant)) -> Result<ModelInfo> {
        let (origin, cache) = (model.origin.clone(), model.identity.settings.cache);
        let Services { access, devices, .. } = &*self.models.services;
        origin.listing.iter().try_for_each(|listing| model_warmup::run(&model, listing, access))?;
        let served = Served::new(Body::Engine(Box::new(model)), cache, devices);
        let (info, seconds) = (self.serve(served, &origin), started.elapsed().as_secs_f32());
        tracing::info!(model = info.name, max_batch = info.max_batch, "ready after {seconds:.2} s");
        info.notes.iter().for_each(|note| tracing::warn!(model = info.name, "{note}"));
        Ok(info)
    }

    pub fn load_on_engine(&mut self, mut request: LoadRequest) {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.run_steps(&mut request)));
        let bug = error!(ModelError, "a bug in pillion stopped the load; please report it");
        return_freed_memory();
        match outcome.unwrap_or(Err(bug)) {
            Ok(Loaded::Compiling(at)) => self.compiling[at].requests.push(request),
            Ok(Loaded::Served(info)) => self.finish([request], &Ok(*info)),
            Err(error) => self.finish([request], &Err(error)),
        }
    }

    pub fn wake(&mut self, name: String) {
        let mut table = self.models.table.write();
        let model = table.by_name.get(&name).and_then(Entry::engine);
        let Some(sleeper) = model.filter(|model| model.is_asleep()) else { return };
        let request = LoadRequest::unasked(name, sleeper.origin.clone(), Cause::Wake);
        if table.add_load(&request).is_ok() {
            drop(table);
            self.load_on_engine(request);
        }
    }

    /// Serves the models that can now answer, and takes out those that have failed.
    pub fn review_engines(&mut self) {
        for mut pending in std::mem::take(&mut self.compiling) {
            match self.readiness(&pending) {
                Readiness::Failed(error) => self.finish(pending.requests, &Err(error)),
                Readiness::Ready => self.finish(pending.requests, &self.publish(pending.state)),
                Readiness::Waiting => {
                    let progress = pending.state.0.programs().and_then(|it| it.progress());
                    progress.into_iter().for_each(|text| self.report_all(&mut pending, text));
                    self.compiling.push(pending);
                }
            }
        }
        let mut failed = Vec::new();
        for (name, entry) in &mut self.models.table.write().by_name {
            let programs = entry.engine().and_then(Model::programs);
            if let Some(Readiness::Failed(error)) = programs.map(|it| it.readiness(true)) {
                tracing::error!(model = name, "failed: {}", error.message());
                entry.failure = Some(error);
                failed.push(entry.model.take());
            }
        }
        // Outside the lock: this waits for the requests that they have accepted.
        drop(failed);
    }

    fn readiness(&self, pending: &Pending<(Model, Instant)>) -> Readiness {
        let table = self.models.table.read();
        let old = table.by_name.get(&pending.name).and_then(|entry| entry.model.as_ref());
        if pending.is_wake() && old.is_some_and(|it| !it.engine().is_some_and(Model::is_asleep)) {
            return Readiness::Failed(error!(Cancelled, "it was replaced before it had woken"));
        }
        // One that takes the place of a model with programs is not ready while fallbacks would answer.
        let had_none = old.and_then(|old| old.engine()?.programs()?.bytes()).is_none();
        pending.state.0.programs().map_or(Readiness::Ready, |it| it.readiness(had_none))
    }
}
