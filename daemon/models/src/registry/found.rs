//! A request's way to a model that it has found by name.

use std::sync::Arc;

use pillion_protocol::{ModelInfo, Result, error, fail};
use pillion_repository::{Labels, Metadata, ports};
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::execute::PollGroup;
use pillion_runtime::observe::ModelStatus;
use pillion_runtime::request::{Request, Shared};
use pillion_tensor::signature::Signature;

use super::models::Models;
use super::served::{Body, Served};
use super::table::{Table, step_hash};
use crate::configured::Configured;

/// A model that stays loaded while this lives.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub(super) served: &'a Served,
    pub(super) table: &'a Table,
    pub(crate) models: &'a Models,
    /// Present if requests go through it.
    configured: Option<&'a Configured>,
}

impl<'a> Found<'a> {
    pub(super) fn new(served: &'a Served, table: &'a Table, models: &'a Models) -> Self {
        Self { served, table, models, configured: None }
    }

    /// As Triton's clients and ensembles see it: with the tensors of its [`Metadata`].
    pub fn as_configured(self) -> Self {
        Self { configured: self.served.configured(), ..self }
    }

    /// Its own, or else those of the step that makes the output.
    pub fn labels(&self, output: &str) -> Option<Labels> {
        let of_step = || {
            let graph = self.served.pipeline()?.graph();
            let at = graph.signature.outputs.iter().position(|port| port.name == output)?;
            let step = &graph.steps[graph.values[graph.outputs[at]].maker?];
            let (name, _) = step.outputs.iter().find(|(_, value)| *value == graph.outputs[at])?;
            self.step(step.model()?)?.labels(name)
        };
        self.served.listing().and_then(|it| it.labels.get(output).cloned()).or_else(of_step)
    }

    pub fn metadata(&self) -> &Arc<Metadata> {
        self.served.metadata()
    }

    pub fn status(&self) -> ModelStatus {
        self.served.status()
    }

    /// Only a swap that someone asked for may change what a handle means: a crash or a wake may not.
    /// Describes the model if it was swapped in since `last_seen`, and fails if it differs for any
    /// other reason. A client that has seen nothing takes any model.
    pub fn successor_of(
        &self,
        last_seen: impl ExactSizeIterator<Item = u64> + Clone,
    ) -> Result<Option<&ModelInfo>> {
        let info = self.served.info();
        if last_seen.len() == 0 || info.seen().eq(last_seen.clone()) {
            return Ok(None);
        }
        self.check_swap(last_seen.collect()).map(|()| Some(info))
    }

    #[cold]
    fn check_swap(&self, mut last_seen: Vec<u64>) -> Result<()> {
        let (served, info) = (self.served, self.served.info());
        let other_content = |model: &str| {
            error!(
                NotFound,
                "model {model:?} has other content than this handle was for, as after a restart of \
                 the daemon with other files; to use it, load or look up {:?} again",
                info.name
            )
        };
        if last_seen.swap_remove(0) != info.fingerprint {
            return if served.is_swap { Ok(()) } else { Err(other_content(&info.name)) };
        }
        last_seen.sort_unstable();
        let is_seen =
            |name: &str, step: &Served| last_seen.binary_search(&step_hash(name, step)).is_ok();
        let is_unswapped = |name: &str, step: &Served| !step.is_swap || is_seen(name, step);
        let unswapped = self.table.reached_from(served.steps(), is_unswapped);
        let changed = unswapped.into_iter().find(|(name, step)| !is_seen(name, step));
        changed.map_or(Ok(()), |(name, _)| Err(other_content(name)))
    }

    fn check_manner(&self, request: &Request) -> Result<()> {
        let ModelInfo { name, streams, .. } = self.served.info();
        if self.served.provided().is_some()
            && self.configured.is_none()
            && self.has_sequence_batching()
        {
            fail!(
                InvalidRequest,
                "model {name:?} keeps sequences by their correlation ids; call it through the gateway"
            );
        } else if *streams && request.ticket.window == 0 {
            fail!(InvalidRequest, "model {name:?} gives any number of parts; read it as a stream");
        } else if *streams && request.outputs.iter().any(|asked| asked.place.is_some()) {
            fail!(InvalidRequest, "model {name:?} streams, so its outputs cannot be given places");
        }
        Ok(())
    }

    /// Past its cache. `process` is the one provider that may have the request.
    pub(crate) fn run(
        &self,
        request: Shared,
        process: Option<u32>,
        done: &mut Completions,
    ) -> Option<&'a Arc<PollGroup>> {
        match &self.served.body {
            Body::Engine(model) => return Some(model.submit(request, done)),
            Body::Provided(provided) => {
                let config = self.served.listing().map(|listing| &listing.config);
                let stated = config.filter(|it| it.max_batch_size > 0).map(|config| {
                    || Ok(ports::outputs(config)?.into_iter().map(|it| it.outer).collect())
                });
                provided.submit(request, stated, process, done)
            }
            Body::Pipeline(pipeline, _) => pipeline.submit(request, done),
        }
        self.poll_group()
    }

    /// Of its providers. `None` if it is not provided.
    pub(crate) fn processes(&self) -> Option<Vec<u32>> {
        Some(self.served.provided()?.processes().into_iter().collect())
    }

    /// Whether it has `sequence_batching`, or any of its steps has.
    pub(crate) fn reaches_sequences(&self) -> bool {
        let mut steps = self.served.steps().filter_map(|name| self.step(name));
        self.has_sequence_batching() || steps.any(|step| step.reaches_sequences())
    }

    fn has_sequence_batching(&self) -> bool {
        self.served.listing().is_some_and(|it| it.config.sequences().is_some())
    }

    fn step(&self, name: &str) -> Option<Self> {
        Some(Self::new(self.table.find(name)?, self.table, self.models))
    }

    /// Where its requests start.
    fn poll_group(self) -> Option<&'a Arc<PollGroup>> {
        match &self.served.body {
            Body::Engine(model) => Some(model.runner.poll_group()),
            Body::Provided(provided) => provided.poll_group(),
            Body::Pipeline(..) => self.step(self.served.steps().next()?)?.poll_group(),
        }
    }
}

impl Endpoint for Found<'_> {
    fn signature(&self) -> &Arc<Signature> {
        self.configured.map_or(self.served.signature(), |it| &it.signature)
    }

    fn version(&self) -> u64 {
        let steps = self.served.steps().filter_map(|name| self.step(name));
        steps.map(|step| step.version()).fold(self.served.version, u64::max)
    }

    fn fingerprint(&self) -> u64 {
        self.served.info().seen().fold(0, |all, one| all.rotate_left(1) ^ one)
    }

    fn submit(&self, request: Shared, done: &mut Completions) -> Option<&Arc<PollGroup>> {
        if let Err(error) = self.check_manner(&request) {
            request.reject(error, done);
            return None;
        }
        let own = Self { configured: None, ..*self };
        let request = match self.configured {
            Some(configured) => configured.take(request, own, done)?,
            None => request,
        };
        let request = match &self.served.cache {
            Some(cache) => cache.filter(request, &own, done)?,
            None => request,
        };
        self.run(request, None, done)
    }
}
