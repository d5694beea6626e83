//! Whatever stands behind a name, and a request's way to it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;
use pillion_config::Definition;
use pillion_protocol::{ModelInfo, Result, fail, printable};
use pillion_repository::{Card, Listing, ports};
use pillion_runtime::cache::Cache;
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::execute::{Devices, PollGroup};
use pillion_runtime::observe::{Activity, ModelStatus, why_not_batching};
use pillion_runtime::pipeline::{Interface, Pipeline};
use pillion_runtime::provider::Provided;
use pillion_runtime::request::{Request, Shared};
use pillion_tensor::signature::Signature;

use super::Model;
use super::table::Table;

pub(super) struct Served {
    pub body: Body,
    /// As in its origin. A provider has none, and its offer is always a swap.
    pub is_swap: bool,
    cache: Option<Arc<Cache>>,
    version: u64,
    listing: Option<Arc<Listing>>,
    card: OnceLock<Arc<Card>>,
}

pub(super) enum Body {
    Engine(Box<Model>),
    Provided(Box<Provided>),
    Pipeline(Box<Pipeline>, Arc<Definition>),
}

/// A model that stays loaded while this lives.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub(super) served: &'a Served,
    pub(super) table: &'a Table,
}

impl Served {
    pub fn new(body: Body, cache: Option<ByteSize>, devices: &Arc<Devices>) -> Self {
        let (cache, card) = (Cache::new(cache, devices), OnceLock::new());
        let mut served = Self { body, is_swap: true, cache, version: 0, listing: None, card };
        served.renew();
        served
    }

    /// Makes every answer stale that any cache has from it.
    pub fn renew(&mut self) {
        static VERSION: AtomicU64 = AtomicU64::new(1);
        self.version = VERSION.fetch_add(1, Relaxed);
        self.cache.iter().for_each(|cache| cache.renew(self.version));
    }

    pub fn listing(&self) -> Option<&Arc<Listing>> {
        self.listing.as_ref()
    }

    pub fn set_listing(&mut self, listing: Option<Arc<Listing>>) {
        (self.listing, self.card) = (listing, OnceLock::new());
    }

    /// Its number in its repository.
    pub fn listed_version(&self) -> u64 {
        self.listing().map_or(1, |listing| listing.version)
    }

    pub fn card(&self) -> &Arc<Card> {
        self.card.get_or_init(|| Arc::new(Card::new(self.info(), self.listing())))
    }

    pub fn engine(&self) -> Option<&Model> {
        if let Body::Engine(model) = &self.body { Some(model) } else { None }
    }

    pub fn provided(&self) -> Option<&Provided> {
        if let Body::Provided(provided) = &self.body { Some(provided) } else { None }
    }

    pub fn pipeline(&self) -> Option<&Pipeline> {
        if let Body::Pipeline(pipeline, _) = &self.body { Some(pipeline) } else { None }
    }

    pub fn info(&self) -> &ModelInfo {
        match &self.body {
            Body::Engine(model) => model.info(),
            Body::Provided(provided) => &provided.info,
            Body::Pipeline(pipeline, _) => &pipeline.info,
        }
    }

    pub fn interface(&self) -> Interface {
        Interface::of(self.signature(), self.info().streams)
    }

    pub fn definition(&self) -> Option<&Arc<Definition>> {
        if let Body::Pipeline(_, definition) = &self.body { Some(definition) } else { None }
    }

    fn signature(&self) -> &Arc<Signature> {
        match &self.body {
            Body::Engine(model) => model.signature(),
            Body::Provided(provided) => &provided.terms.signature,
            Body::Pipeline(pipeline, _) => &pipeline.graph().signature,
        }
    }

    /// The models of its steps, if it is a pipeline.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        let steps = self.pipeline().into_iter().flat_map(|pipeline| &pipeline.graph().steps);
        steps.filter_map(|step| step.model())
    }

    /// Has it run what is queued without waiting for fuller batches, and then stop.
    pub fn close(&self) {
        match &self.body {
            Body::Engine(model) => model.runner.close(),
            Body::Provided(provided) => provided.close(),
            Body::Pipeline(_, _) => {}
        }
    }

    pub fn status(&self) -> ModelStatus {
        let plain = |queues: Vec<_>| ModelStatus {
            not_batching: self.info().max_batch.and_then(|_| why_not_batching(&queues)),
            activity: Activity::of(&queues),
            queues,
            ..ModelStatus::of(self.info())
        };
        let mut status = match &self.body {
            Body::Engine(model) => model.status(),
            Body::Provided(provided) => ModelStatus {
                instances: provided.providers(),
                progress: provided.vacant_for().map(|_| "waiting for a provider".into()),
                max_wait_us: provided.terms.settings.max_wait.unwrap_or_default().as_micros()
                    as u64,
                ..plain(vec![provided.counts()])
            },
            Body::Pipeline(pipeline, _) => ModelStatus {
                cached_bytes: pipeline.cached_bytes(),
                ..plain(vec![pipeline.meter.counts()])
            },
        };
        if let Some(cache) = &self.cache {
            status.cached_bytes += cache.bytes();
            (status.cache_hits, status.cache_misses) = cache.hits_and_misses();
        }
        if let Some(listing) = self.listing().filter(|_| self.engine().is_none()) {
            status.notes.extend(listing.warnings.iter().map(|warning| printable(warning)));
        }
        status
    }

    fn check_stream(&self, request: &Request) -> Result<()> {
        let name = &self.info().name;
        if request.ticket.window == 0 {
            fail!(InvalidRequest, "model {name:?} gives any number of parts; read it as a stream");
        } else if request.outputs.iter().any(|asked| asked.place.is_some()) {
            fail!(InvalidRequest, "model {name:?} streams, so its outputs cannot be given places");
        }
        Ok(())
    }
}

impl<'a> Found<'a> {
    pub fn card(&self) -> &Arc<Card> {
        self.served.card()
    }

    pub fn status(&self) -> ModelStatus {
        self.served.status()
    }

    fn step(&self, name: &str) -> Option<Self> {
        Some(Self { served: self.table.entry(name)?.model.as_ref()?, ..*self })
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
        self.served.signature()
    }

    fn version(&self) -> u64 {
        let steps = self.served.steps().filter_map(|name| self.step(name));
        steps.map(|step| step.version()).fold(self.served.version, u64::max)
    }

    fn submit(&self, request: Shared, done: &mut Completions) -> Option<&Arc<PollGroup>> {
        if self.served.info().streams
            && let Err(error) = self.served.check_stream(&request)
        {
            request.reject(error, done);
            return None;
        }
        let request = match &self.served.cache {
            Some(cache) => cache.filter(request, self, done)?,
            None => request,
        };
        match &self.served.body {
            Body::Engine(model) => return Some(model.submit(request, done)),
            Body::Provided(provided) => {
                let config = self.served.listing().map(|listing| &listing.config);
                let stated = config.filter(|it| it.max_batch_size > 0).map(|config| {
                    || Ok(ports::outputs(config)?.into_iter().map(|it| it.outer).collect())
                });
                provided.submit(request, stated, done)
            }
            Body::Pipeline(pipeline, _) => pipeline.submit(request, done),
        }
        self.poll_group()
    }
}
