//! Who is behind a connection. All are one user, each address counts as a container, and each
//! connection as a process.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pillion_access::{Access, Credentials, GATEWAY_USER, Rights};
use pillion_protocol::Result;
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{ClientStatus, Tally};
use pillion_runtime::quota::{Account, Claim, Resource};

const NAME: &str = "gateway";
/// The socket's connections have the numbers below.
pub const FIRST_CONNECTION: u64 = 1 << 62;
static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_CONNECTION);

pub struct Client {
    pub id: u64,
    pub account: Arc<Account>,
    pub traffic: Arc<Traffic>,
    access: Arc<Access>,
    credentials: Credentials,
    /// With the generation of the rules that they come from.
    rights: Mutex<Option<(u64, Arc<Rights>)>>,
    _connection: Claim,
}

/// The requests of all clients.
pub struct Traffic {
    /// Where they wait.
    pub devices: Arc<Devices>,
    pub totals: Mutex<Totals>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub in_flight: usize,
    pub tally: Tally,
}

impl Traffic {
    pub fn status(&self) -> ClientStatus {
        let (Totals { in_flight, tally }, name) = (*self.totals.lock(), NAME.into());
        ClientStatus { name, uid: GATEWAY_USER, weight: 1, in_flight, tally, ..Default::default() }
    }
}

impl Client {
    pub fn new(access: Arc<Access>, traffic: Arc<Traffic>, address: IpAddr) -> Result<Arc<Self>> {
        let credentials = Credentials {
            uid: GATEWAY_USER,
            container: BuildHasherDefault::<DefaultHasher>::new().hash_one(address),
            // A quarantine outlasts this process, and must not meet another connection.
            process: fastrand::u64(1..),
            ..Credentials::default()
        };
        let account = access.account(&credentials, &access.rights(&credentials, NAME));
        let _connection = account.claim(Resource::Connections, 1)?;
        let (id, rights) = (NEXT_ID.fetch_add(1, Relaxed), Mutex::default());
        Ok(Arc::new(Self { id, account, traffic, access, credentials, rights, _connection }))
    }

    pub fn rights(&self) -> Arc<Rights> {
        let (access, known) = (&self.access, &mut *self.rights.lock());
        let generation = access.generation();
        known.take_if(|(old, _)| *old != generation);
        let (_, rights) = known.get_or_insert_with(|| {
            let mut rights = access.rights(&self.credentials, NAME);
            rights.owner.path[3] = self.id;
            // This sets the limits of the account that it has.
            access.account(&self.credentials, &rights);
            (generation, Arc::new(rights))
        });
        rights.clone()
    }
}
