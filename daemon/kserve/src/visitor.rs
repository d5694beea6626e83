//! One connection to the gateway. All are one user's, each address counts as a container, and each
//! connection as a process.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pillion_access::{Credentials, GATEWAY_USER, Rights};
use pillion_protocol::Result;
use pillion_runtime::quota::{Account, Claim, Resource};

use super::Gateway;

/// The socket's connections have the numbers below.
static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 62);

pub struct Visitor {
    pub gateway: Arc<Gateway>,
    pub id: u64,
    pub account: Arc<Account>,
    credentials: Credentials,
    /// With the edition of the rules that they come from.
    rights: Mutex<Option<(u64, Arc<Rights>)>>,
    _connection: Claim,
}

impl Visitor {
    pub fn new(gateway: &Arc<Gateway>, address: IpAddr) -> Result<Arc<Self>> {
        let credentials = Credentials {
            uid: GATEWAY_USER,
            container: BuildHasherDefault::<DefaultHasher>::new().hash_one(address),
            // A quarantine outlasts this process, and must not meet another connection.
            process: fastrand::u64(1..),
            ..Credentials::default()
        };
        let access = &gateway.access;
        let account = access.account(&credentials, &access.rights(&credentials, "gateway"));
        let (id, _connection) =
            (NEXT_ID.fetch_add(1, Relaxed), account.claim(Resource::Connections, 1)?);
        let (gateway, rights) = (gateway.clone(), Mutex::default());
        Ok(Arc::new(Self { gateway, id, account, credentials, rights, _connection }))
    }

    pub fn rights(&self) -> Arc<Rights> {
        let (access, known) = (&self.gateway.access, &mut *self.rights.lock());
        let edition = access.edition();
        known.take_if(|(old, _)| *old != edition);
        let (_, rights) = known.get_or_insert_with(|| {
            let mut rights = access.rights(&self.credentials, "gateway");
            rights.owner.path[3] = self.id;
            // This sets the limits of the account that it has.
            access.account(&self.credentials, &rights);
            (edition, Arc::new(rights))
        });
        rights.clone()
    }
}
