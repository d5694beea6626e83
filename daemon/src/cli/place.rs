//! The flags that `serve`, `check` and `compile` share.

use std::path::PathBuf;

use pillion_config::{Config, Selector};
use pillion_models::compile::Cache;
use pillion_models::gpus;

#[derive(clap::Args)]
pub struct PlaceFlags {
    /// The GPUs to use, by number or PCI address, such as 0,2 [default: all, but no integrated
    /// GPU beside a discrete one]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Option<Vec<Selector>>,
    /// Where compiled programs are kept [default: $PILLION_CACHE_DIR, else ~/.cache/pillion]
    #[arg(long, value_name = "FOLDER")]
    cache_dir: Option<PathBuf>,
}

impl PlaceFlags {
    /// Selects the GPUs, and gives the cache. A flag wins over the configuration.
    pub fn apply(&self, config: &Config) -> Cache {
        self.devices.clone().or_else(|| config.devices.clone()).into_iter().for_each(gpus::select);
        let folder = self.cache_dir.clone().or_else(|| config.cache_dir.clone());
        let cache = Cache::new(folder, config.cache_size);
        cache.close_to_others();
        cache
    }
}
