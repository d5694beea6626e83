//! A stream of requests whose state the daemon keeps.

use std::sync::Mutex;

use pillion::{Sequence, raw};

use crate::handle::{create, free, get, pillion_model, pillion_request, pillion_sequence};
use crate::model::Model;
use crate::request::Request;
use crate::status::{guard, pillion_status};

/// Starts one stream, such as a voice, through a model that has the setting `state`. The daemon keeps
/// that state, which starts as zeros; pillion_request_start_sequence takes other first values.
///
/// Its calls run in the order sent, one at a time. One that fails, times out or is cancelled leaves
/// the state as it was. If the state is lost, as after a restart of the daemon, every further call
/// fails with PILLION_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_sequence(
    model: Option<&pillion_model>,
    out: Option<&mut *mut pillion_sequence>,
) -> pillion_status {
    guard(|| create(out, || get::<Model>(model)?.inner.sequence()))
}

/// As pillion_request_new, for the calls of this sequence, which give no state as an input. It asks
/// for every output but the state; name one of those to get a copy.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_sequence_request(
    sequence: Option<&pillion_sequence>,
    out: Option<&mut *mut pillion_request>,
) -> pillion_status {
    guard(|| {
        let model = raw::model_of(get::<Sequence>(sequence)?.clone());
        create(out, || Ok(Mutex::new(Request::new(model))))
    })
}

/// Frees its state once the calls that have been sent are answered. Later ones fail.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_sequence_close(sequence: Option<&pillion_sequence>) -> pillion_status {
    guard(|| get::<Sequence>(sequence).map(Sequence::close))
}

/// Unless it is closed, the sequence lasts until its requests and prepared calls are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_sequence_free(sequence: Option<Box<pillion_sequence>>) {
    free(sequence);
}
