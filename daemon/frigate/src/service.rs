//! What all detectors' connections share.

use std::sync::Arc;

use parking_lot::RwLock;
use pillion_access::Access;
use pillion_config::FrigateSettings;
use pillion_models::Models;
use tokio::sync::watch;

use crate::client::Traffic;
use crate::log::ThrottledLog;
use crate::uploads::Uploads;

pub struct Service {
    pub models: Models,
    pub access: Arc<Access>,
    pub traffic: Arc<Traffic>,
    pub uploads: Uploads,
    pub settings: RwLock<Arc<FrigateSettings>>,
    pub log: ThrottledLog,
    /// Each connection has a receiver.
    pub is_stopping: watch::Sender<bool>,
}

impl Service {
    pub fn settings(&self) -> Arc<FrigateSettings> {
        self.settings.read().clone()
    }

    pub async fn until_stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }
}
