//! What all of the gateway's connections share, and what each has for itself.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use pillion_access::Access;
use pillion_config::{Config, UserRule};
use pillion_models::Models;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::ClientStatus;
use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::client::{Client, Traffic};
use crate::control::{ModelControl, Repositories};
use crate::fault::{Result, blocking};
use crate::policy::Policy;
use crate::proto::DeviceRegistration;
use crate::regions::Regions;

/// For connections to send what they have been given, once every request is answered.
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);

pub struct Gateway {
    models: Models,
    access: Arc<Access>,
    repositories: Arc<Repositories>,
    is_on_loopback: bool,
    policy: RwLock<Arc<Policy>>,
    traffic: Arc<Traffic>,
    pub(crate) regions: Regions,
    is_stopping: watch::Sender<bool>,
}

/// Where the routes of both protocols find their services.
pub(crate) struct Connection {
    pub gateway: Arc<Gateway>,
    pub catalog: Catalog,
    _delays_the_drain: watch::Receiver<bool>,
}

impl Gateway {
    pub fn new(
        models: Models,
        access: Arc<Access>,
        devices: Arc<Devices>,
        repositories: Vec<PathBuf>,
        is_on_loopback: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            models,
            access,
            repositories: Arc::new(Repositories::new(repositories)),
            is_on_loopback,
            policy: RwLock::default(),
            traffic: Arc::new(Traffic { devices, totals: Default::default() }),
            regions: Regions::new(),
            is_stopping: watch::Sender::new(false),
        })
    }

    /// Gives the rule for its callers. After an error, nothing has changed.
    pub fn configure(&self, config: &Arc<Config>) -> anyhow::Result<UserRule> {
        let policy = Policy::read(config, self.is_on_loopback)?;
        if !self.is_on_loopback && policy.token.is_none() {
            tracing::warn!("the gateway is open to the network, with no `token_file`");
        }
        self.regions.set_enabled(config.gateway.allow_client_shm);
        *self.policy.write() = Arc::new(policy);
        Ok(config.gateway.rule_for_callers(self.is_on_loopback))
    }

    /// Takes no more connections, ends streams, and returns once all requests are answered.
    pub async fn drain(&self) {
        self.is_stopping.send_replace(true);
        while self.traffic.totals.lock().in_flight > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let _ = tokio::time::timeout(TIME_TO_CLOSE, self.is_stopping.closed()).await;
    }

    pub(crate) async fn until_stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// All its callers, as one client.
    pub fn status(&self) -> ClientStatus {
        let (regions, mapped_bytes) = self.regions.usage();
        let sequences = self.models.sequences_by_id.counts();
        ClientStatus { regions, mapped_bytes, sequences, ..self.traffic.status() }
    }
}

impl Connection {
    pub fn new(gateway: Arc<Gateway>, from: IpAddr) -> pillion_protocol::Result<Arc<Self>> {
        let client = Client::new(gateway.access.clone(), gateway.traffic.clone(), from)?;
        let catalog = Catalog { models: gateway.models.clone(), client };
        Ok(Arc::new(Self { _delays_the_drain: gateway.is_stopping.subscribe(), gateway, catalog }))
    }

    pub async fn register_device(self: Arc<Self>, region: DeviceRegistration) -> Result<()> {
        blocking(move || self.gateway.regions.register_device(&self.catalog.client, region)).await?
    }

    pub fn control(&self) -> ModelControl {
        let (catalog, repositories) = (self.catalog.clone(), self.gateway.repositories.clone());
        ModelControl { catalog, repositories, config: self.gateway.policy().config.clone() }
    }
}
