//! A body counts against its caller's quota as it arrives, and not only once it is whole.

use std::sync::Arc;

use parking_lot::Mutex;
use pillion_protocol::Result;
use pillion_runtime::quota::{Account, Claim, Resource};

/// It counts in steps of this, and any less is free.
const STEP: usize = 1 << 20;

pub struct Arriving {
    account: Arc<Account>,
    held: Mutex<(usize, Vec<Claim>)>,
}

impl Arriving {
    pub fn new(account: &Arc<Account>) -> Self {
        Self { account: account.clone(), held: Mutex::default() }
    }

    pub fn add(&self, len: usize) -> Result<()> {
        let (bytes, claims) = &mut *self.held.lock();
        *bytes += len;
        while claims.len() < *bytes / STEP {
            claims.push(self.account.claim(Resource::HeldBytes, STEP)?);
        }
        Ok(())
    }

    /// Those so far. What follows is counted anew.
    pub fn take_claims(&self) -> Vec<Claim> {
        std::mem::take(&mut *self.held.lock()).1
    }
}
