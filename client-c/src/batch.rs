//! What a provider's callback reads and writes.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use pillion::raw::{self, error, fail};
use pillion::{Batch, Result};

use crate::arguments::{Text, give, item, offer, read_shape, read_strings, text};
use crate::dtype::DTypeNumber;
use crate::handle::{Handle, Kind, claim, pillion_batch};
use crate::sanitizer;
use crate::status::{guard, pillion_status};

/// A batch, for as long as its callback runs.
pub struct Lent {
    batch: NonNull<Batch<'static>>,
    /// The inputs of byte strings that have been split, by name.
    strings: Vec<(String, Vec<*const [u8]>)>,
}

// SAFETY: it lives under a lock, and the batch's own thread leaves the batch alone meanwhile.
unsafe impl Send for Lent {}

/// The one handle of all of a provider's batches. It outlasts each, so a late use can be reported.
pub struct Lender(Handle);

impl Lender {
    pub fn new() -> Self {
        Self(Mutex::new(None::<Lent>).wrap())
    }

    /// `borrower` must not unwind.
    pub fn lend<T>(&self, batch: &Batch<'_>, borrower: impl FnOnce(*mut Handle) -> T) -> T {
        self.set(Some(Lent { batch: NonNull::from(batch).cast(), strings: Vec::new() }));
        sanitizer::memory_taken();
        let outcome = borrower(ptr::from_ref(&self.0).cast_mut());
        sanitizer::memory_returned();
        self.set(None);
        outcome
    }

    fn set(&self, lent: Option<Lent>) {
        if let Some(slot) = Mutex::<Option<Lent>>::inside(&self.0) {
            *slot.lock().unwrap_or_else(PoisonError::into_inner) = lent;
        }
    }
}

impl Lent {
    fn batch(&self) -> &Batch<'_> {
        // SAFETY: `lend` drops `self` before its borrow of the batch ends.
        unsafe { self.batch.cast().as_ref() }
    }

    fn string(&mut self, name: &str, index: usize) -> Result<*const [u8]> {
        let known = self.strings.iter().position(|(known, _)| known == name);
        let place = known.unwrap_or(self.strings.len());
        if known.is_none() {
            let strings = self.batch().strings(name)?.into_iter().map(ptr::from_ref).collect();
            self.strings.push((name.to_owned(), strings));
        }
        item(&self.strings[place].1, index, "strings").copied()
    }
}

fn with_tensor(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    apply: &mut dyn FnMut(&mut Lent, &str) -> Result<()>,
) -> pillion_status {
    guard(|| {
        let mut lent = claim::<Option<Lent>>(batch)?;
        let late = || error!(InvalidRequest, "a pillion_batch lasts only while its callback runs");
        apply(lent.as_mut().ok_or_else(late)?, text(name, "name")?)
    })
}

/// An input's type, its shape, and whether it lies on the provider's GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_batch_describe(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    mut dtype: Option<&mut DTypeNumber>,
    mut shape: Option<&mut *const i64>,
    mut rank: Option<&mut usize>,
    mut is_on_device: Option<&mut bool>,
) -> pillion_status {
    const { assert!(size_of::<usize>() == size_of::<i64>(), "a shape is handed out in place") };
    with_tensor(batch, name, &mut |lent, name| {
        let input = lent.batch().tensor(name)?;
        offer(dtype.take(), DTypeNumber::of(Some(input.dtype())));
        offer(shape.take(), input.shape().as_ptr().cast());
        offer(rank.take(), input.shape().len());
        offer(is_on_device.take(), input.is_on_device());
        Ok(())
    })
}

/// An input's elements, on the provider's GPU if it has one, and how many there are. It fails
/// unless they are numbers of type `dtype`.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_batch_data(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    mut data: Option<&mut *const c_void>,
    mut count: Option<&mut usize>,
) -> pillion_status {
    with_tensor(batch, name, &mut |lent, name| {
        let (input, dtype) = (lent.batch().tensor(name)?, dtype.decode()?);
        if input.dtype() != dtype {
            fail!(ModelError, "asked for {dtype}, but input {name:?} holds {}", input.dtype());
        } else if dtype.size().is_none() {
            fail!(ModelError, "input {name:?} is byte strings; use pillion_batch_string");
        }
        offer(data.take(), input.as_ptr().cast_const());
        offer(count.take(), input.shape().iter().product());
        Ok(())
    })
}

/// One element of an input of byte strings. It does not end in NUL.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_batch_string(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    index: usize,
    mut data: Option<&mut *const c_char>,
    mut size: Option<&mut usize>,
) -> pillion_status {
    with_tensor(batch, name, &mut |lent, name| {
        let string = lent.string(name, index)?;
        offer(data.take(), string.cast());
        offer(size.take(), string.len());
        Ok(())
    })
}

/// # Safety
/// `shape` must be null, or point to `rank` values.
unsafe fn add_output(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    on_device: bool,
    mut out: Option<&mut *mut c_void>,
) -> pillion_status {
    with_tensor(batch, name, &mut |lent, name| {
        // SAFETY: the caller's promise.
        let (dtype, shape) = (dtype.decode()?, unsafe { read_shape(shape, rank) }?);
        give(out.take(), || Ok(raw::output(lent.batch(), name, dtype, &shape, on_device)?.as_ptr()))
    })
}

/// Adds an output of numbers on the host, to be written in place. It starts as zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_batch_output(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    out: Option<&mut *mut c_void>,
) -> pillion_status {
    // SAFETY: the header's rule for arrays.
    unsafe { add_output(batch, name, dtype, shape, rank, false, out) }
}

/// The same on the provider's GPU. The callback may return with work still queued there: the
/// library waits for all of this process's work on that GPU before it answers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_batch_output_on_device(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    dtype: DTypeNumber,
    shape: *const i64,
    rank: usize,
    out: Option<&mut *mut c_void>,
) -> pillion_status {
    // SAFETY: the header's rule for arrays.
    unsafe { add_output(batch, name, dtype, shape, rank, true, out) }
}

/// Adds an output of byte strings, which are copied. They are given as to
/// pillion_tensor_from_strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_batch_output_strings(
    batch: Option<&pillion_batch>,
    name: Option<&Text>,
    shape: *const i64,
    rank: usize,
    strings: *const *const c_char,
    sizes: *const usize,
) -> pillion_status {
    with_tensor(batch, name, &mut |lent, name| {
        // SAFETY: the header's rule for arrays.
        let shape = unsafe { read_shape(shape, rank) }?;
        // SAFETY: the same rule, for the lengths that this function's comment gives.
        lent.batch().output_strings(name, &shape, unsafe { read_strings(&shape, strings, sizes) }?)
    })
}
