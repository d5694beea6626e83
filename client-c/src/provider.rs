//! A program's callbacks, served as a model.

use std::ffi::c_void;

use pillion::{Batch, Client, Outcome};

use crate::arguments::{Text, required, text};
use crate::batch::Lender;
use crate::handle::{
    Kind, claim, create, free, get, pillion_batch, pillion_client, pillion_offer, pillion_provider,
};
use crate::offer::Offer;
use crate::sanitizer;
use crate::status::{StatusNumber, guard, pillion_status, run_callback};

/// Reads a batch's inputs, and writes all of its outputs.
pub type pillion_batch_callback =
    Option<extern "C" fn(user: *mut c_void, batch: *mut pillion_batch) -> StatusNumber>;

/// Starts a stream from its request's inputs, which are gone once it returns. It may set `*state`,
/// which starts as `user`.
pub type pillion_open_callback = Option<
    extern "C" fn(
        user: *mut c_void,
        batch: *mut pillion_batch,
        state: *mut *mut c_void,
    ) -> StatusNumber,
>;

/// Writes the outputs of a stream's next part, or else sets `*has_ended`.
pub type pillion_next_callback = Option<
    extern "C" fn(
        state: *mut c_void,
        batch: *mut pillion_batch,
        has_ended: *mut bool,
    ) -> StatusNumber,
>;

/// Called once for each stream that was opened with success, however it ends.
pub type pillion_close_callback = Option<extern "C" fn(state: *mut c_void)>;

pub struct Provider {
    inner: pillion::Provider,
    lender: Lender,
}

/// A stream that is closed when this is dropped.
struct Opened {
    state: *mut c_void,
    close: pillion_close_callback,
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.close.inspect(|close| sanitizer::observed(|| close(self.state)));
    }
}

impl Provider {
    fn call(
        &self,
        batch: &Batch<'_>,
        callback: &mut dyn FnMut(*mut pillion_batch) -> StatusNumber,
    ) -> Outcome {
        Ok(self
            .lender
            .lend(batch, |handle| run_callback(|| sanitizer::observed(|| callback(handle))))?)
    }
}

/// Offers to run a model called `name`, and keeps nothing of `offer`. Requests wait until the
/// provider serves. It works on one batch at a time: for more, offer the same name again.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_provide(
    client: Option<&pillion_client>,
    name: Option<&Text>,
    offer: Option<&pillion_offer>,
    out: Option<&mut *mut pillion_provider>,
) -> pillion_status {
    guard(|| {
        let (client, name) = (get::<Client>(client)?, text(name, "name")?);
        let offer = claim::<Offer>(offer)?.finished();
        create(out, || {
            Ok(Box::new(Provider { inner: client.provide(name, &offer)?, lender: Lender::new() }))
        })
    })
}

/// Calls `callback` for each batch, on this thread, until pillion_provider_stop. If the daemon
/// goes, the offer is made again. It fails if the client's timeout passes first, if the model is
/// unloaded, and while another thread serves this provider.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_provider_serve(
    provider: Option<&pillion_provider>,
    callback: pillion_batch_callback,
    user: *mut c_void,
) -> pillion_status {
    guard(|| {
        let (provider, callback) =
            (get::<Box<Provider>>(provider)?, required(callback, "callback")?);
        provider.inner.serve(|batch| provider.call(batch, &mut |batch| callback(user, batch)))
    })
}

/// The same for an offer that streams. Streams take turns: `next` is called for one whose reader
/// has room. All are closed before it returns. `close` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_provider_serve_streams(
    provider: Option<&pillion_provider>,
    open: pillion_open_callback,
    next: pillion_next_callback,
    close: pillion_close_callback,
    user: *mut c_void,
) -> pillion_status {
    guard(|| {
        let provider = get::<Box<Provider>>(provider)?;
        let (open, next) = (required(open, "open")?, required(next, "next")?);
        provider.inner.serve_streams(|request| {
            let mut state = user;
            provider.call(request, &mut |batch| open(user, batch, &raw mut state))?;
            let opened = Opened { state, close };
            Ok(move |part: &Batch<'_>| {
                // Naming all of it moves all of it into the closure.
                let (opened, mut has_ended) = (&opened, false);
                provider.call(part, &mut |batch| next(opened.state, batch, &raw mut has_ended))?;
                Ok(!has_ended)
            })
        })
    })
}

/// Has serving return once the present batch is answered, and withdraws the offer for good. It is
/// safe in a signal handler, and so leaves pillion_last_error alone when it fails.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_provider_stop(provider: Option<&pillion_provider>) -> pillion_status {
    let Some(provider) = provider.and_then(<Box<Provider>>::inside) else {
        return pillion_status::InvalidRequest;
    };
    provider.inner.stop();
    pillion_status::Ok
}

/// Withdraws the offer.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_provider_free(provider: Option<Box<pillion_provider>>) {
    free(provider);
}
