//! What the gateway says of the server and its models.

use std::sync::Arc;

use pillion_models::ModelState;
use pillion_models::gpus;
use pillion_repository::proto::{
    Hardware, ModelMetadata, ModelName, ServerMetadata, TensorMetadata,
};
use pillion_repository::{Card, ports};
use pillion_tensor::signature::Port;

use super::call::model_name;
use super::fault::Result;
use super::visitor::Visitor;

/// AMD's examples look for the last, which is a worker's name.
const EXTENSIONS: [&str; 8] = [
    "classification",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "migraphx",
];
const SHARED_MEMORY: [&str; 2] = ["system_shared_memory", "cuda_shared_memory"];

impl Visitor {
    pub fn server_metadata(&self) -> ServerMetadata {
        let shared =
            SHARED_MEMORY.iter().filter(|_| self.gateway.policy().config.gateway.allow_client_shm);
        let extensions = EXTENSIONS.iter().chain(shared).map(|it| it.to_string()).collect();
        ServerMetadata {
            name: "pillion".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            extensions,
        }
    }

    /// Why not, if it is not.
    pub fn unreadiness(&self) -> Option<String> {
        self.gateway.models.unreadiness(|_| false)
    }

    pub fn card_of(&self, ModelName { name, version }: &ModelName) -> Result<Arc<Card>> {
        self.card(&model_name(name, version)?)
    }

    /// Those that it may use, by name and then by version, each with the name that it is served under.
    pub fn served(&self) -> Vec<(String, Arc<Card>)> {
        let (rights, all) = (self.rights(), self.gateway.models.states());
        let served = |(name, state): (String, _)| match state {
            ModelState::Served(card) if rights.may_use(&name) => Some((name, card)),
            _ => None,
        };
        let mut served: Vec<_> = all.into_iter().filter_map(served).collect();
        served.sort_by_cached_key(|(_, card)| (card.listing.name.clone(), card.listing.version));
        served
    }

    /// The versions of a model that a request means: one, or all.
    pub fn versions(&self, model: &ModelName) -> Result<Vec<(String, Arc<Card>)>> {
        let (card, mut served) = (self.card_of(model)?, self.served());
        served.retain(|(_, it)| {
            it.listing.name == card.listing.name
                && (model.version.is_empty() || it.listing.version == card.listing.version)
        });
        Ok(served)
    }

    pub fn model_metadata(&self, model: &ModelName) -> Result<ModelMetadata> {
        let card = self.card_of(model)?;
        let tensor = |port: &Port| {
            let shape =
                port.spec().shape.unwrap_or(vec![-1]).into_iter().skip(card.follows_amd().into());
            TensorMetadata {
                name: port.name.clone(),
                datatype: ports::kserve_name(port.dtype).into(),
                shape: shape.collect(),
            }
        };
        let config = &card.config;
        Ok(ModelMetadata {
            name: config.name.clone(),
            versions: self
                .versions(model)?
                .iter()
                .map(|(_, it)| it.listing.version.to_string())
                .collect(),
            platform: if config.platform.is_empty() { &config.backend } else { &config.platform }
                .clone(),
            inputs: card.inputs.iter().map(tensor).collect(),
            outputs: card.outputs.iter().map(tensor).collect(),
        })
    }

    pub fn model_names(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.served().iter().map(|(_, it)| it.listing.name.clone()).collect();
        names.dedup();
        names
    }
}

/// This may load a driver. AMD's server counts FPGA kernels here, of which we have none.
pub fn has_hardware(Hardware { name, num }: Hardware) -> bool {
    let is_it = |architecture: &str| name.eq_ignore_ascii_case("gpu") || name == architecture;
    let gpus = gpus::of_any_api().unwrap_or_default();
    gpus.iter().filter(|gpu| is_it(&gpu.description().architecture)).count() >= num as usize
}
