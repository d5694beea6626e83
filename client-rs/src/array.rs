//! `ndarray` views of tensors, and arrays as inputs.

use std::borrow::Cow;

use ndarray::{ArrayBase, ArrayViewD, ArrayViewMutD, Data, Dimension, IxDyn};

use crate::element::as_bytes;
use crate::{Element, Input, Tensor, TensorMut};

const FITS: &str = "a tensor's length is the product of its shape";

impl<T: Element> Tensor<T> {
    /// Its memory as an array, with no copy.
    pub fn view(&self) -> ArrayViewD<'_, T> {
        ArrayViewD::from_shape(self.shape(), self).expect(FITS)
    }
}

impl<T: Element> TensorMut<T> {
    /// Its memory as a writable array, with no copy.
    pub fn view_mut(&mut self) -> ArrayViewMutD<'_, T> {
        ArrayViewMutD::from_shape(IxDyn(self.shape()), self).expect(FITS)
    }
}

/// An array of any layout, at one copy, or at two if it is not row-major.
impl<'a, T: Element, S: Data<Elem = T>, D: Dimension> From<&'a ArrayBase<S, D>> for Input<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        let bytes = match array.as_slice() {
            Some(values) => Cow::Borrowed(as_bytes(values)),
            None => {
                let values = array.iter().map(std::slice::from_ref);
                Cow::Owned(values.flat_map(as_bytes).copied().collect())
            }
        };
        Input::plain(T::DTYPE, array.shape(), bytes)
    }
}
