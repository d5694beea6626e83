//! Puts the daemon's status together.

use std::sync::Arc;
use std::time::Instant;

use pillion_access::Access;
use pillion_frigate::Frigate;
use pillion_ipc::Clients;
use pillion_kserve::Gateway;
use pillion_models::{Models, gpus};
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::Status;

pub struct StatusParts {
    pub models: Models,
    pub access: Arc<Access>,
    pub devices: Arc<Devices>,
    pub clients: Arc<Clients>,
    pub gateway: Option<Arc<Gateway>>,
    pub frigate: Option<Arc<Frigate>>,
    pub started: Instant,
    pub exits_when_idle: bool,
    /// What became of this daemon's earlier serving processes.
    pub restarts: u64,
    pub last_crash: Option<String>,
}

impl StatusParts {
    pub fn status(&self, may_see: &dyn Fn(&str) -> bool) -> Status {
        let Self { restarts, last_crash, .. } = self;
        let reason = self.models.unreadiness(may_see).map(|reason| match last_crash {
            Some(crash) if reason != "stopping" => format!("{reason} again: {crash}"),
            _ => reason,
        });
        let (devices, models) = (gpus::status(), self.models.status());
        let gateway = self.gateway.iter().map(|it| it.status());
        let others = gateway.chain(self.frigate.iter().flat_map(|it| it.status()));
        let (clients, names) = self.clients.status(others.collect());
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::os::unix::process::parent_id(),
            serving_pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs(),
            ready: reason.is_none(),
            reason,
            exits_when_idle: self.exits_when_idle,
            restarts: *restarts,
            last_crash: last_crash.clone(),
            quarantined: self
                .access
                .quarantine()
                .quarantined()
                .filter(|entry| may_see(&entry.model))
                .cloned()
                .collect(),
            resident_bytes: resident_bytes().unwrap_or(0),
            devices,
            usage: self.devices.usage(),
            pinned_bytes: pillion_memory::device::pinned_bytes(),
            models: models.into_iter().filter(|model| may_see(&model.name)).collect(),
            running: self.devices.runs().into_iter().filter(|run| may_see(&run.model)).collect(),
            clients,
            names,
        }
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
