//! Loads pipelines, and checks them again as their models come, go and change.

use std::collections::BTreeMap;
use std::sync::Arc;

use pillion_config::{Definition, without_version};
use pillion_protocol::{Error, Result, error};
use pillion_runtime::pipeline::{Graph, Pipeline, in_step};

use super::loader::{Loader, report};
use super::served::{Body, Served};
use super::table::Table;
use super::{Cause, Order, Origin};
use crate::pipeline;

pub(super) struct Waiting {
    name: String,
    definition: Arc<Definition>,
    origin: Origin,
    /// `None` once its load has failed. One that no client asked for is still tried again.
    order: Option<Order>,
    progress: String,
}

enum Outcome {
    Bound(Graph),
    /// For this model.
    Waits(String),
}

impl Loader {
    pub fn load_pipeline(&mut self, order: Order) {
        let name = order.name.clone().unwrap_or_default();
        match self.read_pipeline(&name, &order) {
            Ok(definition) => {
                self.abandon_all(&name, "it was loaded again");
                let (definition, origin) = (Arc::new(definition), order.origin.clone());
                let (order, progress) = (Some(order), String::new());
                self.waiting.push(Waiting { name, definition, origin, order, progress });
            }
            Err(error) => self.finish(order, &Err(error)),
        }
    }

    fn read_pipeline(&self, name: &str, order: &Order) -> Result<Definition> {
        let definition = Definition::parse(&order.origin.settings)?;
        pipeline::bind(&definition, &|_| None)?;
        for (step, model) in definition.models() {
            order
                .rights()
                .map(|rights| rights.check_use(model))
                .transpose()
                .map_err(|it| in_step(step, it))?;
        }
        self.take_name(name, order).map(|()| definition)
    }

    /// Gives whether one of this name was waiting.
    pub fn abandon_pipeline(&mut self, name: &str, why: &str) -> bool {
        let at = self.waiting.iter().position(|waiting| waiting.name == name);
        let Some(Waiting { order, .. }) = at.map(|at| self.waiting.remove(at)) else {
            return false;
        };
        let outcome = Err(error!(Cancelled, "{why} before its models were there"));
        order.into_iter().for_each(|order| self.finish(order, &outcome));
        true
    }

    /// Not one that would end a waiting load of its name, which the review may yet serve.
    pub fn can_share_a_review(&self, order: &Order) -> bool {
        order.origin.is_pipeline()
            && order.rights().is_none()
            && self.waiting.iter().all(|waiting| order.name.as_ref() != Some(&waiting.name))
    }

    pub fn review_pipelines(&mut self) {
        // One may be another's step.
        while self.serve_waiting() | self.bind_again() {}
        self.entries.0.write().renew_step_hashes();
    }

    /// Gives whether any has been served or has failed.
    fn serve_waiting(&mut self) -> bool {
        let mut has_changed = false;
        let coming: BTreeMap<_, _> =
            self.waiting.iter().map(|it| (it.name.clone(), it.definition.clone())).collect();
        for mut waiting in std::mem::take(&mut self.waiting) {
            let outcome = bind(&waiting.name, &waiting.definition, &self.entries.0.read(), &coming);
            match outcome {
                Ok(Outcome::Bound(graph)) => {
                    let served = self.pipeline(&waiting.name, waiting.definition, graph);
                    let info = self.serve(served, &waiting.origin, None);
                    tracing::info!(pipeline = info.name, "ready");
                    waiting
                        .order
                        .into_iter()
                        .for_each(|order| self.finish(order, &Ok(info.clone())));
                    has_changed = true;
                    continue;
                }
                Ok(Outcome::Waits(model)) => {
                    if waiting.order.is_none() {
                        let again = Order::unasked(
                            waiting.name.clone(),
                            waiting.origin.clone(),
                            Cause::Reload,
                        );
                        waiting.order =
                            self.entries.0.write().add_load(&again).ok().map(|()| again);
                        waiting.progress.clear();
                    }
                    let text = format!("waiting for model {model:?}");
                    if let Some(order) = waiting.order.as_mut().filter(|_| waiting.progress != text)
                    {
                        report(&self.entries, order, &text);
                        waiting.progress = text;
                    }
                }
                Err(error) => {
                    let order = waiting.order.take();
                    let is_a_clients = order.as_ref().is_some_and(|order| order.rights().is_some());
                    has_changed |= order.is_some();
                    match order {
                        Some(order) => self.finish(order, &Err(error)),
                        None => self.note_failure(&waiting.name, Some(error)),
                    }
                    if is_a_clients {
                        continue;
                    }
                }
            }
            self.waiting.push(waiting);
        }
        has_changed
    }

    /// For those whose models have been replaced. Gives whether any has changed.
    fn bind_again(&self) -> bool {
        let table = self.entries.0.read();
        let is_settled = |(it, _): &(&Pipeline, _)| {
            self.waiting.iter().all(|waiting| waiting.name != it.info.name)
        };
        let again = |(old, definition): (&Pipeline, &Arc<Definition>)| {
            let (name, definition) = (old.info.name.clone(), definition.clone());
            let graph =
                bind(&name, &definition, &table, &BTreeMap::new()).map(|outcome| match outcome {
                    Outcome::Bound(graph) if graph != *old.graph() => Some(graph),
                    _ => None,
                });
            (name, definition, graph)
        };
        let all = table.served().filter_map(|it| it.pipeline().zip(it.definition()));
        let all: Vec<_> = all.filter(is_settled).map(again).collect();
        drop(table);
        let mut has_changed = false;
        for (name, definition, graph) in all {
            self.note_failure(&name, graph.as_ref().err().cloned());
            if let Ok(Some(graph)) = graph {
                let mut served = self.pipeline(&name, definition, graph);
                let mut table = self.entries.0.write();
                let slot = &mut table.by_name.entry(name).or_default().model;
                served.set_listing(slot.as_ref().and_then(Served::listing).cloned());
                served.is_swap = slot.as_ref().is_some_and(|old| old.is_swap);
                *slot = Some(served);
                has_changed = true;
            }
        }
        has_changed
    }

    fn pipeline(&self, name: &str, definition: Arc<Definition>, graph: Graph) -> Served {
        let (devices, cache) = (&self.around.devices, definition.cache);
        let pipeline =
            Pipeline::new(name, &format!("{definition:?}"), graph, self.models.clone(), devices);
        let mut served =
            Served::new(Body::Pipeline(Box::new(pipeline), definition), cache, devices);
        let steps = self.entries.0.read().step_hashes(&served);
        if let Body::Pipeline(pipeline, _) = &mut served.body {
            pipeline.info.steps = steps;
        }
        served
    }

    fn note_failure(&self, name: &str, failure: Option<Error>) {
        let is_news =
            self.entries.0.read().by_name.get(name).is_some_and(|it| it.failure != failure);
        if is_news {
            failure.iter().for_each(|error| tracing::warn!(pipeline = name, "{}", error.message()));
            self.entries.0.write().by_name.entry(name.to_owned()).or_default().failure = failure;
        }
    }
}

/// `coming` has the pipelines that are waiting, this one among them.
fn bind(
    name: &str,
    definition: &Definition,
    table: &Table,
    coming: &BTreeMap<String, Arc<Definition>>,
) -> Result<Outcome> {
    let served = |model: &str| table.entry(model)?.model.as_ref();
    let definitions = |model: &str| {
        let present = served(model).and_then(Served::definition).map(|it| &**it);
        let plain = without_version(model);
        present.into_iter().chain(coming.get(model).or(coming.get(plain)).map(|it| &**it)).collect()
    };
    pipeline::check_nesting(name, definition, &definitions)?;
    for (step, model) in definition.models() {
        // The model that is loading may be the one that this pipeline was written for.
        if table.entry(model).is_some_and(|entry| entry.is_coming() || entry.loads > 0) {
            return Ok(Outcome::Waits(model.to_owned()));
        }
        table.model(model, None).map_err(|error| in_step(step, error))?;
    }
    pipeline::bind(definition, &|model| served(model).map(Served::interface)).map(Outcome::Bound)
}
