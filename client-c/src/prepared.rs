//! A request that can no longer change, and so needs no checking again.

use pillion::raw;

use crate::handle::{create, free, get, pillion_pending, pillion_prepared, pillion_result};
use crate::pending::Pending;
use crate::result::{Answer, Sent};
use crate::status::{guard, pillion_status};

pub struct Prepared {
    pub call: pillion::Prepared,
    pub sent: Sent,
}

/// Runs it on what its inputs hold now, and waits for its answer. `out` may be NULL, as when every
/// output has a place; nothing is allocated then.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_prepared_run(
    prepared: Option<&pillion_prepared>,
    out: Option<&mut *mut pillion_result>,
) -> pillion_status {
    guard(|| match out {
        None => raw::run(&get::<Prepared>(prepared)?.call).map(drop),
        out => create(out, || {
            let Prepared { call, sent } = get(prepared)?;
            Answer::new(raw::run(call)?, sent)
        }),
    })
}

/// Starts a run, and never blocks. It fails if an earlier call may still write one of its tensors.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_prepared_submit(
    prepared: Option<&pillion_prepared>,
    out: Option<&mut *mut pillion_pending>,
) -> pillion_status {
    guard(|| {
        create(out, || {
            let Prepared { call, sent } = get(prepared)?;
            Ok(Pending { call: raw::submit(call)?, sent: sent.clone() })
        })
    })
}

/// Runs in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_prepared_free(prepared: Option<Box<pillion_prepared>>) {
    free(prepared);
}
