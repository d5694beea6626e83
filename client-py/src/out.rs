//! A provider's `out`, which lends it memory for its outputs.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pillion::raw::{self, ForkEpoch, error, fail};
use pillion::{Batch, BatchTensor, DType};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::batch::{Signature, Task};
use crate::errors::OrRaise;

/// It belongs to one call of a function or to one generator, and any thread may use it.
#[pyclass(frozen, module = "pillion._native")]
pub struct Out {
    signature: Arc<Signature>,
    epoch: ForkEpoch,
    /// `None` between tasks.
    loan: Mutex<Option<Loan>>,
}

struct Loan {
    /// The address of the `Batch`.
    batch: usize,
}

/// Ends a loan, also after a panic.
struct Recall<'a, 'py>(&'a Out, Python<'py>);

impl Out {
    pub fn new(signature: Arc<Signature>) -> Self {
        Self { signature, epoch: ForkEpoch::now(), loan: Mutex::new(None) }
    }

    /// Gives memory of this task for as long as `action` runs, which must not use the batch itself.
    pub fn during<T>(&self, py: Python<'_>, task: &Task, action: impl FnOnce() -> T) -> T {
        let batch = ptr::from_ref(task.batch).expose_provenance();
        *self.lock(py) = Some(Loan { batch });
        let _recall = Recall(self, py);
        action()
    }

    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, Option<Loan>> {
        self.loan.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn room(&self, py: Python<'_>, name: &str, shape: &[i64]) -> pillion::Result<BatchTensor> {
        let (dtype, on_device) =
            (self.signature.output(name)?.dtype, self.signature.device.is_some());
        let Ok(shape) =
            shape.iter().map(|&length| length.try_into()).collect::<Result<Vec<_>, _>>()
        else {
            fail!(ModelError, "expected lengths of 0 or more, got {shape:?}");
        };
        if dtype == DType::Bytes {
            fail!(ModelError, "byte strings have no fixed size, so return them as a list");
        }
        self.with_loan(py, |loan| {
            let take = || raw::room(loan.batch(), dtype, &shape, on_device);
            // Mapping more of a GPU's memory can take seconds.
            if on_device { py.detach(take) } else { take() }
        })
    }

    fn with_loan<T>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&Loan) -> pillion::Result<T>,
    ) -> pillion::Result<T> {
        if self.epoch.is_inherited() {
            fail!(ModelError, "it is from before a fork, and is the parent's");
        }
        match &*self.lock(py) {
            Some(loan) => action(loan),
            None => {
                fail!(ModelError, "it works only while the function or generator that got it runs")
            }
        }
    }
}

impl Loan {
    fn batch(&self) -> &Batch<'_> {
        // SAFETY: the batch lives while it is on loan, and only the holder of the lock uses it.
        unsafe { &*ptr::with_exposed_provenance(self.batch) }
    }
}

#[pymethods]
impl Out {
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        shape: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let shape: Vec<i64> =
            shape.extract().or_else(|_| shape.extract().map(|only| vec![only]))?;
        let room = self.room(py, name, &shape);
        let room = room.map_err(|cause| error!(ModelError, "out({name:?}): {}", cause.message()));
        self.signature.view(py, &room.or_raise(py)?, true)
    }

    #[getter]
    fn request_rows(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with_loan(py, |loan| Ok(loan.batch().request_rows().to_vec())).or_raise(py)
    }
}

impl Drop for Recall<'_, '_> {
    fn drop(&mut self) {
        let Self(out, py) = self;
        // In a child of `fork`, the lock may be held by a thread that is gone.
        if !out.epoch.is_inherited() {
            *out.lock(*py) = None;
        }
    }
}
