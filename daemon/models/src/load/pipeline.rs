//! Loads pipelines, and checks them again as their models come, go and change.

use std::collections::BTreeMap;
use std::sync::Arc;

use pillion_config::{Definition, without_version};
use pillion_protocol::{Error, Result};
use pillion_repository::Listing;
use pillion_runtime::endpoint::Directory;
use pillion_runtime::pipeline::{Graph, Pipeline, in_step};

use super::job::in_background;
use super::loader::{LOADED_AGAIN, Loader, Pending};
use crate::load_request::{Cause, LoadRequest};
use crate::pipeline;
use crate::registry::AsConfigured;
use crate::registry::served::{Body, Served};

enum Outcome {
    Bound(Graph),
    /// For this model.
    Waits(String),
}

type Definitions = BTreeMap<String, Arc<Definition>>;

impl Loader {
    pub fn load_pipeline(&mut self, request: LoadRequest) {
        match self.read_pipeline(&request) {
            Ok(definition) => {
                let (name, origin) = (request.name().to_owned(), request.origin.clone());
                self.cancel(&name, LOADED_AGAIN, true);
                self.pipelines.push(Pending::new(name, Some(request), (definition, origin)));
            }
            Err(error) => self.finish([request], &Err(error)),
        }
    }

    fn read_pipeline(&self, request: &LoadRequest) -> Result<Arc<Definition>> {
        let definition = Definition::parse(&request.origin.settings)?;
        pipeline::bind(&definition, &|_| None)?;
        for (step, model) in definition.models() {
            let right = request.rights().map_or(Ok(()), |rights| rights.check_use(model));
            right.map_err(|error| in_step(step, error))?;
        }
        self.take_name(request.name(), request).map(|()| Arc::new(definition))
    }

    pub fn waits(&self, name: &str) -> bool {
        self.pipelines.iter().any(|pending| pending.name == name)
    }

    pub fn review_pipelines(&mut self) {
        // One may be another's step.
        while self.serve_pending() | self.bind_again() {}
    }

    /// Gives whether any has been served or has failed.
    fn serve_pending(&mut self) -> bool {
        let mut has_changed = false;
        let coming =
            self.pipelines.iter().map(|it| (it.name.clone(), it.state.0.clone())).collect();
        for mut pending in std::mem::take(&mut self.pipelines) {
            let (name, (definition, origin)) = (&pending.name, &pending.state);
            let listing = origin.listing.as_deref();
            match self.bind(name, definition, listing, &coming) {
                Ok(Outcome::Bound(graph)) => {
                    let (info, replaced) =
                        self.serve(self.pipeline(name, definition, listing, graph), origin);
                    self.bound.remove(name);
                    if !replaced.is_empty() {
                        in_background(move || drop(replaced));
                    }
                    tracing::info!(pipeline = name, "ready");
                    self.finish(pending.requests, &Ok(info));
                    has_changed = true;
                    continue;
                }
                Ok(Outcome::Waits(model)) => {
                    if pending.requests.is_empty() {
                        let again =
                            LoadRequest::unasked(name.clone(), origin.clone(), Cause::Reload);
                        let added = self.models.table.write().add_load(&again);
                        pending.requests.extend(added.map(|()| again));
                        pending.progress.clear();
                    }
                    self.report_all(&mut pending, format!("waiting for model {model:?}"));
                }
                Err(error) if pending.requests.is_empty() => self.note_failure(name, Some(error)),
                Err(error) => {
                    let is_a_clients = pending.requests[0].rights().is_some();
                    self.finish(pending.requests.drain(..), &Err(error));
                    has_changed = true;
                    if is_a_clients {
                        continue;
                    }
                }
            }
            self.pipelines.push(pending);
        }
        has_changed
    }

    /// For those whose models have been replaced. Gives whether any has changed.
    fn bind_again(&mut self) -> bool {
        let (table, before) = (self.models.table.read(), std::mem::take(&mut self.bound));
        let state = |model: &str| {
            let is_loading = table.entry(model).is_some_and(|it| it.is_coming() || it.loads > 0);
            table.model(model, None).map(|it| (it.version, is_loading))
        };
        let mut changed = Vec::new();
        for (name, definition, listing) in
            table.served().filter_map(|it| Some((&it.info().name, it.definition()?, it.listing())))
        {
            if !self.waits(name) {
                let states: Vec<_> = definition.models().map(|(_, model)| state(model)).collect();
                if before.get(name) != Some(&states) {
                    changed.push((name.clone(), definition.clone(), listing.cloned()));
                }
                self.bound.insert(name.clone(), states);
            }
        }
        drop(table);
        let mut has_changed = false;
        for (name, definition, listing) in &changed {
            let outcome = self.bind(name, definition, listing.as_deref(), &Definitions::new());
            self.note_failure(name, outcome.as_ref().err().cloned());
            let Ok(Outcome::Bound(graph)) = outcome else { continue };
            let is_stale = |it: &Served| it.pipeline().is_some_and(|it| *it.graph() != graph);
            if self.models.table.read().find(name).is_some_and(is_stale) {
                let mut new = self.pipeline(name, definition, listing.as_deref(), graph);
                if let Some(old) = self.models.table.write().served_mut(name) {
                    new.set_listing(old.listing().cloned());
                    new.is_swap = old.is_swap;
                    (*old, has_changed) = (new, true);
                }
            }
        }
        if !changed.is_empty() {
            self.models.table.write().renew_step_hashes();
        }
        has_changed
    }

    /// `coming` has the pipelines that are pending, this one among them.
    fn bind(
        &self,
        name: &str,
        definition: &Definition,
        listing: Option<&Listing>,
        coming: &Definitions,
    ) -> Result<Outcome> {
        let table = self.models.table.read();
        let definitions = |model: &str| {
            let coming = coming.get(model).or(coming.get(without_version(model)));
            let present = table.find(model).and_then(Served::definition);
            present.into_iter().chain(coming).map(|it| &**it).collect()
        };
        pipeline::check_nesting(name, definition, &definitions)?;
        for (step, model) in definition.models() {
            // The model that is loading may be the one that this pipeline was written for.
            if table.entry(model).is_some_and(|entry| entry.is_coming() || entry.loads > 0) {
                return Ok(Outcome::Waits(model.to_owned()));
            }
            table.model(model, None).map_err(|error| in_step(step, error))?;
        }
        let interface =
            if is_ensemble(listing) { Served::configured_interface } else { Served::interface };
        pipeline::bind_listed(definition, listing, &|it| table.find(it).map(interface))
            .map(Outcome::Bound)
    }

    fn pipeline(
        &self,
        name: &str,
        definition: &Arc<Definition>,
        listing: Option<&Listing>,
        graph: Graph,
    ) -> Served {
        let (devices, models) = (&self.models.services.devices, self.models.clone());
        let models: Arc<dyn Directory> = match is_ensemble(listing) {
            true => Arc::new(AsConfigured(models)),
            false => Arc::new(models),
        };
        let mut pipeline = Pipeline::new(name, &format!("{definition:?}"), graph, models, devices);
        pipeline.info.steps = self.models.table.read().step_hashes(&pipeline);
        Served::new(
            Body::Pipeline(Box::new(pipeline), definition.clone()),
            definition.cache,
            devices,
        )
    }

    fn note_failure(&self, name: &str, failure: Option<Error>) {
        if self.models.table.read().by_name.get(name).is_some_and(|it| it.failure != failure) {
            failure.iter().for_each(|error| tracing::warn!(pipeline = name, "{}", error.message()));
            self.models.table.write().entry_mut(name).failure = failure;
        }
    }
}

fn is_ensemble(listing: Option<&Listing>) -> bool {
    listing.is_some_and(|listing| listing.config.is_ensemble())
}
