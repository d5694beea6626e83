//! Who a client is, what it may do, and how much it may hold. docs/security.md has the reasons.
//!
//! It asks the kernel about clients and applies the configured rules. It knows models only by name.

mod credentials;
mod files;
mod quarantine;
mod rights;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::RwLock;
use pillion_config::Rules;
use pillion_runtime::quota::{Account, Ledger};

pub use self::credentials::{Credentials, FRIGATE_USER, GATEWAY_USER};
pub use self::files::{Mode, open_as};
pub use self::quarantine::QuarantineList;
pub use self::rights::Rights;

/// The rules in force, and everyone's accounts.
#[derive(Default)]
pub struct Access {
    rules: RwLock<Rules>,
    quarantine: RwLock<QuarantineList>,
    generation: AtomicU64,
    ledger: Ledger,
}

impl Access {
    pub fn set_rules(&self, rules: Rules) {
        *self.rules.write() = rules;
        self.generation.fetch_add(1, Release);
    }

    pub fn set_quarantine(&self, quarantine: QuarantineList) {
        *self.quarantine.write() = quarantine;
        self.generation.fetch_add(1, Release);
    }

    /// It rises whenever anyone's rights may have changed.
    pub fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub fn quarantine(&self) -> QuarantineList {
        self.quarantine.read().clone()
    }

    /// `name` is the one that the client gave itself.
    pub fn rights(&self, credentials: &Credentials, name: &str) -> Rights {
        Rights::new(&self.rules.read(), &self.quarantine.read(), credentials, name)
    }

    /// Of its user, its container and its process. Their limits become those of `rights`.
    pub fn account(&self, credentials: &Credentials, rights: &Rights) -> Arc<Account> {
        self.ledger.open(&credentials.keys(), &rights.quotas)
    }

    /// Of its user alone, for a client that has not said more yet.
    pub fn user_account(&self, credentials: &Credentials, rights: &Rights) -> Arc<Account> {
        self.ledger.open(&credentials.keys()[..1], &rights.quotas)
    }
}
