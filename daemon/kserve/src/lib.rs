//! The gateway: KServe v2 over HTTP and gRPC, with what Triton and AMD Inference Server add.
//! docs/gateway.md gives the routes, and where we differ.
//!
//! It finds an `Endpoint` by name and submits to it. It knows no engine and no other protocol.

mod call;
mod classify;
mod control;
mod describe;
mod exchange;
mod fault;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod grpc;
mod hosts;
mod http;
mod linger;
mod listen;
mod parameters;
mod policy;
mod regions;
mod sample;
mod statistics;
mod visitor;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use pillion_access::{Access, GATEWAY_USER};
use pillion_config::{Config, UserRule};
use pillion_models::Models;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{ClientStatus, Tally};
use tokio::sync::watch;

use self::policy::Policy;
use self::regions::Regions;

/// For connections to send what they have been given, once every request is answered.
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);

pub struct Gateway {
    models: Models,
    access: Arc<Access>,
    devices: Arc<Devices>,
    repositories: Vec<PathBuf>,
    is_on_loopback: bool,
    policy: RwLock<Arc<Policy>>,
    regions: Regions,
    traffic: Mutex<Traffic>,
    /// Held while an endpoint is chosen and loaded.
    workers: tokio::sync::Mutex<()>,
    /// Each connection has a receiver.
    is_stopping: watch::Sender<bool>,
}

#[derive(Clone, Copy, Default)]
struct Traffic {
    in_flight: usize,
    tally: Tally,
}

impl Gateway {
    pub fn new(
        models: Models,
        access: Arc<Access>,
        devices: Arc<Devices>,
        repositories: Vec<PathBuf>,
        is_on_loopback: bool,
    ) -> Arc<Self> {
        let (policy, regions, traffic, workers) = Default::default();
        let is_stopping = watch::Sender::new(false);
        Arc::new(Self {
            models,
            access,
            devices,
            repositories,
            is_on_loopback,
            policy,
            regions,
            traffic,
            workers,
            is_stopping,
        })
    }

    /// Gives the rule for its callers. After an error, nothing has changed.
    pub fn configure(&self, config: &Arc<Config>) -> anyhow::Result<UserRule> {
        let policy = Policy::read(config, self.is_on_loopback)?;
        if !self.is_on_loopback && policy.token.is_none() {
            tracing::warn!("the gateway is open to the network, with no `token_file`");
        }
        if !config.gateway.allow_client_shm {
            self.regions.clear();
        }
        *self.policy.write() = Arc::new(policy);
        Ok(config.gateway.rule_for_callers(self.is_on_loopback))
    }

    /// Takes no more connections, ends streams, and returns once all requests are answered.
    pub async fn drain(&self) {
        self.is_stopping.send_replace(true);
        while self.traffic.lock().in_flight > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let _ = tokio::time::timeout(TIME_TO_CLOSE, self.is_stopping.closed()).await;
    }

    async fn until_stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// All its callers, as one client.
    pub fn status(&self) -> ClientStatus {
        let (Traffic { in_flight, tally }, (regions, mapped_bytes)) =
            (*self.traffic.lock(), self.regions.usage());
        let name = "gateway".into();
        ClientStatus {
            name,
            uid: GATEWAY_USER,
            weight: 1,
            in_flight,
            tally,
            regions,
            mapped_bytes,
            ..ClientStatus::default()
        }
    }
}
