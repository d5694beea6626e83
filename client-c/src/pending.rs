//! A call in flight.

use std::time::Duration;

use pillion::raw;

use crate::arguments::{duration, give};
use crate::handle::{create, free, get, pillion_pending, pillion_result};
use crate::result::{Answer, Sent};
use crate::status::{guard, pillion_status};

pub struct Pending {
    pub call: pillion::Pending,
    pub sent: Sent,
}

/// Whether pillion_pending_wait would return at once. This reads nothing: answers arrive during
/// pillion_client_progress, and during any wait on the same connection.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_pending_is_done(
    pending: Option<&pillion_pending>,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Pending>(pending)?.call.is_done())))
}

/// Blocks until it is done or `seconds` have passed, and says whether it is done. The call goes on
/// either way.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_pending_wait_for(
    pending: Option<&pillion_pending>,
    seconds: f64,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| {
        let limit = duration(seconds)?.unwrap_or(Duration::MAX);
        give(out, || get::<Pending>(pending)?.call.wait_for(limit))
    })
}

/// Blocks until it is done, and gives its result or its error, once.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_pending_wait(
    pending: Option<&pillion_pending>,
    out: Option<&mut *mut pillion_result>,
) -> pillion_status {
    guard(|| {
        let Pending { call, sent } = get(pending)?;
        create(out, || Answer::new(raw::take(call)?, sent))
    })
}

/// Unless it is done, fails the call with PILLION_CANCELLED and takes it out of the daemon's queue.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_pending_cancel(pending: Option<&pillion_pending>) -> pillion_status {
    guard(|| get::<Pending>(pending).map(|pending| pending.call.cancel()))
}

/// Cancels the call, unless it is done.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_pending_free(pending: Option<Box<pillion_pending>>) {
    free(pending);
}
