//! Who is behind a connection: on a Unix socket the kernel's word, and over TCP one user for all.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pillion_access::{Access, Credentials, FRIGATE_USER, Rights};
use pillion_protocol::Result;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{ClientStatus, Tally};
use pillion_runtime::quota::{Account, Claim, Resource};

pub const NAME: &str = "frigate";
/// The socket's connections have the numbers below, and the gateway's start at twice this.
pub const FIRST_CONNECTION: u64 = 1 << 61;
static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_CONNECTION);

pub struct Client {
    pub id: u64,
    pub credentials: Credentials,
    pub account: Arc<Account>,
    pub traffic: Arc<Traffic>,
    access: Arc<Access>,
    _connection: Claim,
}

/// The requests of all detectors.
pub struct Traffic {
    /// Where they wait.
    pub devices: Arc<Devices>,
    /// By user, since a detector connects anew after each timeout.
    pub totals: Mutex<BTreeMap<u32, Totals>>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub in_flight: usize,
    pub tally: Tally,
}

/// Each address counts as a container.
pub fn credentials_over_tcp(address: IpAddr) -> Credentials {
    let container = BuildHasherDefault::<DefaultHasher>::new().hash_one(address);
    Credentials { uid: FRIGATE_USER, container, ..Credentials::default() }
}

impl Traffic {
    pub fn status(&self) -> Vec<ClientStatus> {
        let status = |(&uid, &Totals { in_flight, tally }): (&u32, &Totals)| {
            let (id, name) = (FIRST_CONNECTION - 1 - u64::from(uid), NAME.into());
            ClientStatus { id, name, uid, weight: 1, in_flight, tally, ..Default::default() }
        };
        self.totals.lock().iter().map(status).collect()
    }
}

impl Client {
    pub fn new(
        access: Arc<Access>,
        traffic: Arc<Traffic>,
        mut credentials: Credentials,
    ) -> Result<Arc<Self>> {
        // An upload is one file, and may name no other.
        credentials.shares_mounts = false;
        if credentials.process == 0 {
            // A quarantine outlasts this process, and must not meet another connection.
            credentials.process = fastrand::u64(1..);
        }
        let account = access.account(&credentials, &access.rights(&credentials, NAME));
        let _connection = account.claim(Resource::Connections, 1)?;
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Ok(Arc::new(Self { id, credentials, account, traffic, access, _connection }))
    }

    /// By the rules that are in force now.
    pub fn rights(&self) -> Rights {
        let mut rights = self.access.rights(&self.credentials, NAME);
        rights.owner.path[3] = self.id;
        // This sets the limits of the account that it has.
        self.access.account(&self.credentials, &rights);
        rights
    }

    pub fn count(&self, change: impl FnOnce(&mut Totals)) {
        change(self.traffic.totals.lock().entry(self.credentials.uid).or_default());
    }
}
