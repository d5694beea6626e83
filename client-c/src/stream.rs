//! A call that gives any number of results.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pillion::raw;

use crate::arguments::{duration, give};
use crate::handle::{boxed, free, get, pillion_result, pillion_stream};
use crate::result::{Answer, Sent};
use crate::status::{guard, pillion_status};

pub struct Stream {
    parts: pillion::Stream,
    sent: Sent,
    /// The copies of its inputs, which only the first part counts.
    uncounted: AtomicUsize,
}

impl Stream {
    pub fn new(parts: pillion::Stream, sent: Sent) -> Self {
        Self { parts, uncounted: sent.bytes_copied.into(), sent }
    }
}

/// Blocks until the next part is here, and gives it, or NULL at the end. An error ends the stream,
/// and comes once, after the parts before it.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_stream_next(
    stream: Option<&pillion_stream>,
    out: Option<&mut *mut pillion_result>,
) -> pillion_status {
    guard(|| {
        let Stream { parts, sent, uncounted } = get(stream)?;
        give(out, || {
            let Some(part) = raw::next_part(parts)? else { return Ok(ptr::null_mut()) };
            let sent = Sent { bytes_copied: uncounted.swap(0, Relaxed), ..sent.clone() };
            Answer::new(part, &sent).map(boxed)
        })
    })
}

/// Whether pillion_stream_next would return at once. Like pillion_pending_is_done, this reads
/// nothing.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_stream_is_ready(
    stream: Option<&pillion_stream>,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Stream>(stream)?.parts.is_ready())))
}

/// Blocks until it is ready or `seconds` have passed, and says whether it is ready.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_stream_wait_for(
    stream: Option<&pillion_stream>,
    seconds: f64,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| {
        let limit = duration(seconds)?.unwrap_or(Duration::MAX);
        give(out, || get::<Stream>(stream)?.parts.wait_for(limit))
    })
}

/// Unless it has ended, drops the parts that have not been taken, and fails the stream with
/// PILLION_CANCELLED. The model closes its side.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_stream_cancel(stream: Option<&pillion_stream>) -> pillion_status {
    guard(|| get::<Stream>(stream).map(|stream| stream.parts.cancel()))
}

/// Cancels it, unless it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_stream_free(stream: Option<Box<pillion_stream>>) {
    free(stream);
}
