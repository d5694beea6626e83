//! The parameters of the requests that a provider's thread is working on. They are no argument of
//! its function, where an input could have that name.

use std::cell::RefCell;

use pillion::Batch;
use pyo3::prelude::*;

thread_local! {
    static PARAMETERS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn take_from(batch: &Batch<'_>) {
    PARAMETERS.with_borrow_mut(|own| batch.request_parameters().clone_into(own));
}

#[pyfunction]
pub fn request_parameters() -> Vec<String> {
    PARAMETERS.with_borrow(Clone::clone)
}
