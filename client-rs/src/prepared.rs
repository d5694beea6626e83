//! A request that is bound once and run many times.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};
use std::{fmt, slice};

use pillion_protocol::{Result, error, fail};

use crate::input::Held;
use crate::link::{Calls, Link, Timing};
use crate::loan::{Kept, Loan};
use crate::message::Message;
use crate::pending::{GpuStream, deadline};
use crate::region::ViewState;
use crate::{AnyTensor, Element, Pending, Response};

/// A call whose inputs and outputs are bound, from [`crate::Request::prepare`]. Each run reads
/// what the inputs hold then. The daemon checks it at the first run, and not again.
///
/// A run writes over the last one's outputs if they were given tensors, so it fails while such a
/// tensor or its [`Response`] is still held.
pub struct Prepared {
    link: Arc<Link>,
    message: Message<'static>,
    /// Each run shares it until the daemon has let go.
    loan: Arc<Loan>,
    owns_outputs: bool,
    timeout: Option<Duration>,
    after: Option<GpuStream>,
}

impl Prepared {
    pub(crate) fn new(
        link: Arc<Link>,
        message: Message<'static>,
        loan: Loan,
        timeout: Option<Duration>,
        after: Option<GpuStream>,
    ) -> Self {
        let id = link.new_id();
        let bound = message.outputs.iter().zip(&loan.destinations).map(|(placed, held)| {
            Some((placed.name.to_string(), tensor_of(held.as_ref()?).cloned()))
        });
        let bound = bound.collect::<Option<Vec<_>>>().filter(|outputs| !outputs.is_empty());
        let loan = Loan {
            kept: Some(Kept { link: Arc::downgrade(&link), id }),
            bound_outputs: bound.map(Arc::new),
            bytes_copied: 0,
            ..loan
        };
        let owns_outputs = owned_outputs(&loan).next().is_some();
        let message = Message { keep_as: id, ..message };
        let loan = Arc::new(loan);
        views(&loan).for_each(|view| view.prepared.lock().push(Arc::downgrade(&loan)));
        Self { link, message, loan, owns_outputs, timeout, after }
    }

    /// An input's elements, to write before the next run. It must have been given as a
    /// [`crate::TensorMut`] or as ordinary memory. This waits while a run may still read it.
    pub fn input_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        let Some(at) = self.message.inputs.iter().position(|input| input.name == name) else {
            fail!(InvalidRequest, "this call has no input {name:?}");
        };
        self.await_idle(|| deadline(self.timeout))?;
        let tensor =
            tensor_of(&self.loan.inputs[at]).filter(|tensor| has_owners(&tensor.buffer, 1));
        let tensor = tensor.ok_or_else(|| {
            error!(InvalidRequest, "input {name:?} is a view, or a tensor that others hold too")
        })?;
        let len = tensor.typed::<T>()?.len();
        // SAFETY: `typed` found `len` valid values there, this call is the buffer's only owner, and
        // none of its runs is in flight.
        Ok(unsafe { slice::from_raw_parts_mut(tensor.buffer.span.as_ptr().cast(), len) })
    }

    /// Runs it, and waits for its answer. If an earlier run may still write its outputs, it waits
    /// for that first.
    pub fn run(&mut self) -> Result<Response> {
        self.send(true)?.wait()
    }

    /// Starts a run, and never blocks. It fails if an earlier one may still write its outputs.
    pub fn submit(&mut self) -> Result<Pending> {
        self.send(false)
    }

    pub(crate) fn send(&self, may_block: bool) -> Result<Pending> {
        let (Self { link, loan, .. }, deadline) = (self, deadline(self.timeout));
        if self.owns_outputs {
            if may_block {
                self.await_idle(|| deadline)?;
            }
            self.check_outputs_are_free()?;
        }
        let (timing, after) = (Timing { deadline, may_block }, self.after.as_ref());
        Pending::start(link, &self.message, loan.clone(), timing, after, Vec::new())
    }

    fn await_idle(&self, deadline: impl FnOnce() -> Option<Instant>) -> Result<()> {
        let is_idle = || has_owners(&self.loan, 1);
        if is_idle() {
            return Ok(());
        }
        let look = |calls: &mut Calls| match &calls.closed {
            Some(error) => Some(Err(error.clone())),
            None => is_idle().then_some(Ok(())),
        };
        self.link.wait(deadline(), look)?.unwrap_or_else(|| {
            Err(error!(DeadlineExceeded, "an earlier run kept its tensors until the timeout"))
        })
    }

    /// A run makes its response before it gives up the loan, so the loan is looked at first.
    fn check_outputs_are_free(&self) -> Result<()> {
        let (loan, bound) = (&self.loan, &self.loan.bound_outputs);
        if !has_owners(loan, 1) {
            self.link.progress()?;
        }
        if !has_owners(loan, 1) {
            fail!(Overloaded, "an earlier run may still write its outputs; wait for that first");
        }
        let is_free = |tensor: &AnyTensor| has_owners(&tensor.buffer, 1 + bound.iter().len());
        if !(bound.iter().all(|outputs| has_owners(outputs, 1)) && owned_outputs(loan).all(is_free))
        {
            fail!(
                InvalidRequest,
                "this run would write over an output that is still held; drop the last response \
                 and its tensors first"
            );
        }
        Ok(())
    }
}

fn tensor_of(held: &Held) -> Option<&AnyTensor> {
    if let Held::Tensor(tensor) = held { Some(tensor) } else { None }
}

fn views(loan: &Loan) -> impl Iterator<Item = &Arc<ViewState>> {
    loan.held().filter_map(|held| if let Held::View(view) = held { Some(view) } else { None })
}

fn owned_outputs(loan: &Loan) -> impl Iterator<Item = &AnyTensor> {
    loan.destinations.iter().flatten().filter_map(tensor_of)
}

/// If so, all that earlier owners did with it has happened.
fn has_owners<T>(shared: &Arc<T>, count: usize) -> bool {
    let owners = Arc::strong_count(shared);
    fence(Ordering::Acquire);
    owners == count
}

impl Drop for Prepared {
    fn drop(&mut self) {
        // After a fork, a thread that is gone may hold the lock.
        if !self.link.epoch.is_inherited() {
            for view in views(&self.loan) {
                view.prepared.lock().retain(|loan| loan.as_ptr() != Arc::as_ptr(&self.loan));
            }
        }
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").finish_non_exhaustive()
    }
}
