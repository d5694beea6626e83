//! The daemon's status, as much of it as the asker may see.

use std::sync::Arc;

use pillion_models::gpus;
use pillion_protocol::{Builder, Result, body, error};
use pillion_runtime::observe::Status;
use pillion_runtime::quota::Resource;

use super::Server;
use super::peer::Peer;

/// What became of this daemon's earlier serving processes.
pub struct History {
    pub restarts: u64,
    pub last_crash: Option<String>,
}

impl Server {
    pub fn status(&self) -> Status {
        self.status_of(|_| true)
    }

    /// It takes too long for a thread that also reads requests.
    pub(super) fn send_status(self: &Arc<Self>, id: u64, peer: &Arc<Peer>) -> Result<()> {
        let claim = peer.account().claim(Resource::Requests, 1)?;
        let (server, asker) = (self.clone(), Arc::downgrade(peer));
        peer.runtime.spawn(async move {
            let Some(peer) = asker.upgrade() else { return };
            let _turn = peer.status_turn.lock().await;
            tokio::task::yield_now().await;
            if peer.is_closed() {
                return;
            }
            let json = serde_json::to_string(&server.status_for(&peer))
                .map_err(|cause| error!(Unavailable, "{cause}"));
            drop(claim);
            peer.reply(
                id,
                json.map(|json| {
                    move |builder: &mut Builder| {
                        body!(
                            builder,
                            Status,
                            StatusArgs { json: Some(builder.create_string(&json)) }
                        )
                    }
                }),
            );
        });
        Ok(())
    }

    fn status_for(&self, peer: &Peer) -> Status {
        let (rights, uid) = (peer.rights(), peer.uid);
        let mut status = self.status_of(|model| rights.may_use(model));
        if !rights.sees_others {
            status.clients.retain(|client| client.uid == uid);
            status.names.retain(|name| name.uid == Some(uid));
            status.quarantined.retain(|entry| entry.uid.is_none_or(|other| other == uid));
            status.models.iter_mut().for_each(|model| model.path = None);
        }
        status
    }

    fn status_of(&self, may_see: impl Fn(&str) -> bool) -> Status {
        let History { restarts, last_crash } = &self.history;
        let reason = self.models.unreadiness(&may_see).map(|reason| match last_crash {
            Some(crash) if reason != "stopping" => format!("{reason} again: {crash}"),
            _ => reason,
        });
        let (devices, models) = (gpus::status(), self.models.status());
        let (gateway, mut known) =
            (self.gateway_status.get().and_then(|it| it()), self.clients.lock());
        gateway.iter().for_each(|gateway| known.names.arrive(gateway.uid, &gateway.name));
        let clients: Vec<_> =
            known.sessions.values().map(|session| session.peer.status()).chain(gateway).collect();
        let names = known.names.sums(&clients);
        drop(known);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::os::unix::process::parent_id(),
            serving_pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs(),
            ready: reason.is_none(),
            reason,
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
