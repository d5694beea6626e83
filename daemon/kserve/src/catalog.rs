//! What the gateway says of the server, and of the models that one client may use.

use std::borrow::Cow;
use std::sync::Arc;

use itertools::Itertools;
use pillion_config::versioned;
use pillion_models::{ModelState, Models, gpus};
use pillion_protocol::ErrorKind;
use pillion_repository::{Metadata, ports};
use pillion_tensor::signature::Port;

use crate::client::Client;
use crate::fault::{Result, fault, invalid};
use crate::proto::{Hardware, ModelMetadata, ModelName, ServerMetadata, TensorMetadata};

/// AMD's examples look for the last, which is a worker's name.
const EXTENSIONS: [&str; 9] = [
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "migraphx",
];
const SHARED_MEMORY: [&str; 2] = ["system_shared_memory", "cuda_shared_memory"];

#[derive(Clone)]
pub struct Catalog {
    pub models: Models,
    pub client: Arc<Client>,
}

impl ModelName {
    pub fn any_version(name: impl Into<String>) -> Self {
        Self { name: name.into(), version: String::new() }
    }

    pub fn number(&self) -> Result<Option<u64>> {
        let version = &self.version;
        let number = (!version.is_empty()).then(|| version.parse()).transpose();
        number.map_err(|_| invalid!("expected a number as the version, got {version:?}"))
    }

    /// The name that it is served under.
    pub fn served(&self) -> Result<Cow<'_, str>> {
        Ok(self.number()?.map_or(Cow::from(&self.name), |it| versioned(&self.name, it).into()))
    }
}

impl Catalog {
    /// Why the server is not ready, if it is not.
    pub fn unreadiness(&self) -> Option<String> {
        self.models.unreadiness(|_| false)
    }

    pub fn get(&self, served_name: &str) -> Result<Arc<Metadata>> {
        let rights = self.client.rights();
        let found = self.models.with(served_name, 0, &rights, |found| Ok(found.metadata().clone()));
        // As in Triton, a model that failed to load is not there.
        found.map_err(|error| match error.kind() {
            ErrorKind::ModelError => fault!(NotFound, "{}", error.message()),
            _ => error.into(),
        })
    }

    pub fn find(&self, name: &ModelName) -> Result<Arc<Metadata>> {
        self.get(&name.served()?)
    }

    /// By name and then by version, each with the name that it is served under.
    pub fn served(&self) -> Vec<(String, Arc<Metadata>)> {
        let rights = self.client.rights();
        let served = self.models.states().into_iter().filter_map(|entry| match entry {
            (name, ModelState::Served(model)) if rights.may_use(&name) => Some((name, model)),
            _ => None,
        });
        served.sorted_by_key(|(_, it)| (it.listing.name.clone(), it.listing.version)).collect()
    }

    /// The versions of a model that a request means: one, or all.
    pub fn versions(&self, name: &ModelName) -> Result<Vec<(String, Arc<Metadata>)>> {
        let (model, mut served) = (self.find(name)?, self.served());
        served.retain(|(_, it)| {
            it.listing.name == model.listing.name
                && (name.version.is_empty() || it.listing.version == model.listing.version)
        });
        Ok(served)
    }

    pub fn model_metadata(&self, name: &ModelName) -> Result<ModelMetadata> {
        let (model, versions) = (self.find(name)?, self.versions(name)?);
        let tensor = |port: &Port| {
            let axes = port.spec().shape.unwrap_or(vec![-1]).into_iter();
            let shape = axes.skip(model.follows_amd().into()).collect();
            let datatype = ports::kserve_name(port.dtype).into();
            TensorMetadata { name: port.name.clone(), datatype, shape }
        };
        let config = &model.config;
        let platform = if config.platform.is_empty() { &config.backend } else { &config.platform };
        Ok(ModelMetadata {
            name: config.name.clone(),
            versions: versions.iter().map(|(_, it)| it.listing.version.to_string()).collect(),
            platform: platform.clone(),
            inputs: model.inputs.iter().map(tensor).collect(),
            outputs: model.outputs.iter().map(tensor).collect(),
        })
    }

    pub fn model_names(&self) -> Vec<String> {
        self.served().iter().map(|(_, it)| it.listing.name.clone()).dedup().collect()
    }
}

pub fn server_metadata(has_shared_memory: bool) -> ServerMetadata {
    let shared = SHARED_MEMORY.into_iter().filter(|_| has_shared_memory);
    let extensions = EXTENSIONS.into_iter().chain(shared).map_into().collect();
    ServerMetadata { name: "pillion".into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
}

/// This may load a driver. AMD's server counts FPGA kernels here, of which we have none.
pub fn has_hardware(Hardware { name, num }: Hardware) -> bool {
    let is_it = |architecture: &str| name.eq_ignore_ascii_case("gpu") || name == architecture;
    let gpus = gpus::of_any_api().unwrap_or_default();
    gpus.iter().filter(|gpu| is_it(&gpu.description().architecture)).count() >= num as usize
}
