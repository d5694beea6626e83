//! Whatever stands behind a name: a model on an engine, a provided one or a pipeline.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;
use pillion_config::Definition;
use pillion_protocol::{ModelInfo, printable};
use pillion_repository::{Listing, Metadata};
use pillion_runtime::cache::Cache;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{Activity, ModelStatus, why_not_batching};
use pillion_runtime::pipeline::{Interface, Pipeline};
use pillion_runtime::provider::Provided;
use pillion_tensor::signature::Signature;

use crate::configured::{Configured, Sequences};
use crate::running::Model;

pub struct Served {
    pub body: Body,
    /// As in its origin. A provider has none, and its offer is always a swap.
    pub is_swap: bool,
    pub cache: Option<Arc<Cache>>,
    pub version: u64,
    listing: Option<Arc<Listing>>,
    metadata: OnceLock<Arc<Metadata>>,
    configured: OnceLock<Option<Configured>>,
    devices: Arc<Devices>,
}

pub enum Body {
    Engine(Box<Model>),
    Provided(Box<Provided>),
    Pipeline(Box<Pipeline>, Arc<Definition>),
}

impl Served {
    pub fn new(body: Body, cache: Option<ByteSize>, devices: &Arc<Devices>) -> Self {
        let (cache, devices) = (Cache::new(cache, devices), devices.clone());
        let (version, listing, metadata, configured) = Default::default();
        let mut served =
            Self { body, is_swap: true, cache, version, listing, metadata, configured, devices };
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
        if self.listing != listing {
            (self.metadata, self.configured) = Default::default();
        }
        self.listing = listing;
    }

    /// Keeps the sequences of the same model, as it was before a sleep or the end of its check.
    pub fn follow(&mut self, earlier: &Self) {
        let is_the_same = self.info().fingerprint == earlier.info().fingerprint
            && (&self.listing, &self.info().inputs) == (&earlier.listing, &earlier.info().inputs);
        if is_the_same && self.engine().is_some() {
            self.configured = earlier.configured.clone();
        }
    }

    pub fn metadata(&self) -> &Arc<Metadata> {
        self.metadata.get_or_init(|| {
            let of_python = self.listing().map_or(&[][..], |listing| &listing.gpus);
            let gpus = self.engine().map_or(of_python.into(), |model| model.status().devices);
            Arc::new(Metadata::new(self.info(), self.listing()).with_defaults(&gpus))
        })
    }

    /// `None` if its configuration shows it as it is.
    pub fn configured(&self) -> Option<&Configured> {
        let new = || Configured::new(self.metadata(), self.signature(), &self.devices);
        self.configured.get_or_init(new).as_ref()
    }

    /// Those that requests name by a correlation id.
    pub fn sequences(&self) -> Option<&Arc<Sequences>> {
        self.configured.get()?.as_ref()?.sequences()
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
            Body::Engine(model) => &model.info,
            Body::Provided(provided) => &provided.info,
            Body::Pipeline(pipeline, _) => &pipeline.info,
        }
    }

    pub fn interface(&self) -> Interface {
        let ModelInfo { state, streams, .. } = self.info();
        Interface { state: state.clone(), ..Interface::of(self.signature(), *streams) }
    }

    pub fn configured_interface(&self) -> Interface {
        let signature = self.configured().map_or(self.signature(), |it| &it.signature);
        let has_rows = self.metadata().batches_in_triton;
        Interface { has_rows, ..Interface::of(signature, self.info().streams) }
    }

    pub fn definition(&self) -> Option<&Arc<Definition>> {
        if let Body::Pipeline(_, definition) = &self.body { Some(definition) } else { None }
    }

    pub fn signature(&self) -> &Arc<Signature> {
        match &self.body {
            Body::Engine(model) => model.signature(),
            Body::Provided(provided) => &provided.terms.signature,
            Body::Pipeline(pipeline, _) => &pipeline.graph().signature,
        }
    }

    /// The models of its steps, if it is a pipeline.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        self.pipeline().into_iter().flat_map(step_models)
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
        let plain = |counts| ModelStatus { queues: vec![counts], ..ModelStatus::of(self.info()) };
        let mut status = match &self.body {
            Body::Engine(model) => model.status(),
            Body::Provided(it) => ModelStatus {
                instances: it.providers(),
                progress: it.empty_for().map(|_| "waiting for a provider".into()),
                max_wait_us: it.terms.settings.max_wait.unwrap_or_default().as_micros() as u64,
                ..plain(it.counts())
            },
            Body::Pipeline(it, _) => {
                ModelStatus { cached_bytes: it.cached_bytes(), ..plain(it.meter.counts()) }
            }
        };
        status.not_batching = self.info().max_batch.and_then(|_| why_not_batching(&status.queues));
        status.activity = Activity::of(&status.queues);
        if let Some(cache) = &self.cache {
            status.cached_bytes += cache.bytes();
            (status.cache_hits, status.cache_misses) = cache.hits_and_misses();
        }
        if let Some(listing) = self.listing().filter(|_| self.engine().is_none()) {
            status.notes.extend(listing.warnings.iter().map(|warning| printable(warning)));
        }
        status
    }
}

pub fn step_models(pipeline: &Pipeline) -> impl Iterator<Item = &str> {
    pipeline.graph().steps.iter().filter_map(|step| step.model())
}
