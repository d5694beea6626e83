//! What a provider takes and gives, while it is being put together.

use std::mem;
use std::sync::Mutex;

use pillion::raw::fail;
use pillion::{DType, Device};

use crate::arguments::{Text, optional_device, read_lengths, read_settings, text};
use crate::dtype::DTypeNumber;
use crate::handle::{change, create, free, pillion_offer};
use crate::status::{guard, pillion_status};

#[derive(Default)]
pub struct Offer {
    tensors: pillion::Offer,
    settings: Option<(String, String)>,
    device: Option<Device>,
    streams: bool,
}

impl Offer {
    pub fn finished(&self) -> pillion::Offer {
        let mut offer = self.tensors.clone();
        if let Some((first_key, rest)) = &self.settings {
            offer = offer.set(first_key, rest);
        }
        if let Some(device) = &self.device {
            offer = offer.on_device(device);
        }
        if self.streams { offer.streams() } else { offer }
    }
}

/// # Safety
/// `shape` must be null, or point to `rank` values.
unsafe fn add_tensor(
    offer: Option<&pillion_offer>,
    add: fn(pillion::Offer, &str, DType, &[i64]) -> pillion::Offer,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
) -> pillion_status {
    change::<Offer>(offer, |offer| {
        let (name, dtype) = (text(name, "name")?, dtype.decode()?);
        // SAFETY: the caller's promise.
        let lengths = unsafe { read_lengths(shape, rank) }?;
        if lengths.iter().any(|&length| length < -1) {
            fail!(InvalidRequest, "expected lengths of -1 or more, got {lengths:?}");
        }
        offer.tensors = add(mem::take(&mut offer.tensors), name, dtype, lengths);
        Ok(())
    })
}

/// An offer to run a model on the host, with no inputs or outputs yet, and no batching.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_offer_new(out: Option<&mut *mut pillion_offer>) -> pillion_status {
    guard(|| create(out, || Ok(Mutex::new(Offer::default()))))
}

/// Adds an input. A free axis has length -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_offer_input(
    offer: Option<&pillion_offer>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
) -> pillion_status {
    // SAFETY: the header's rule for arrays.
    unsafe { add_tensor(offer, pillion::Offer::input, name, dtype, shape, rank) }
}

/// Adds an output. A free axis has length -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_offer_output(
    offer: Option<&pillion_offer>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
) -> pillion_status {
    // SAFETY: the header's rule for arrays.
    unsafe { add_tensor(offer, pillion::Offer::output, name, dtype, shape, rank) }
}

/// Replaces its settings by NULL, or by lines of TOML: "max_batch = 8\nmax_wait = '2ms'". The others
/// are latency_target, run_timeout and cache. max_batch promises that rows do not affect each other.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_offer_settings(
    offer: Option<&pillion_offer>,
    settings: Option<&Text>,
) -> pillion_status {
    change::<Offer>(offer, |offer| {
        read_settings(settings).map(|settings| offer.settings = settings)
    })
}

/// Has its inputs put on a GPU, except for byte strings. NULL, the default, is the host.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_offer_device(
    offer: Option<&pillion_offer>,
    device: Option<&Text>,
) -> pillion_status {
    change::<Offer>(offer, |offer| optional_device(device).map(|device| offer.device = device))
}

/// Whether each request gives any number of parts, through pillion_provider_serve_streams.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_offer_streams(
    offer: Option<&pillion_offer>,
    streams: bool,
) -> pillion_status {
    change::<Offer>(offer, |offer| {
        offer.streams = streams;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pillion_offer_free(offer: Option<Box<pillion_offer>>) {
    free(offer);
}
