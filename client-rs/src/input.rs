//! What a request can read from and write to.

use std::borrow::Cow;
use std::sync::Arc;

use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Error, strings, wire};

use crate::buffer::Returns;
use crate::element::as_bytes;
use crate::gpu::Staging;
use crate::region::ViewState;
use crate::{AnyTensor, Device, DeviceTensor, Element, Tensor, TensorMut, View};

/// Memory that stays reserved until the daemon is done with a request.
pub(crate) enum Held {
    Tensor(AnyTensor),
    View(Arc<ViewState>),
}

impl Held {
    pub fn layout(&self) -> (DType, &[usize]) {
        match self {
            Self::Tensor(tensor) => (tensor.dtype, &tensor.shape),
            Self::View(view) => (view.dtype, &view.shape),
        }
    }

    pub fn staging(&self) -> Option<&Staging> {
        if let Self::View(view) = self { view.staging.as_deref() } else { None }
    }

    /// Where the daemon at the end of `connection` finds this memory, if it can.
    pub fn extent(&self, connection: &Returns) -> Option<wire::Extent> {
        match self {
            Self::Tensor(tensor) => tensor.buffer.extent(connection),
            Self::View(view) => view.extent(connection),
        }
    }
}

pub(crate) enum Source<'a> {
    Held(Held),
    Plain { dtype: DType, shape: Shape, bytes: Cow<'a, [u8]> },
    Refused(Error),
}

/// One input of a request.
///
/// A tensor or a [`View`] converts into one, and is read where it lies. The functions here take
/// ordinary memory, which costs a copy.
pub struct Input<'a>(pub(crate) Source<'a>);

/// Where an output must land: a [`TensorMut`], which comes back in the response, or a [`View`].
///
/// A [`Device`] stands for any place on that GPU, and the response then has a [`DeviceTensor`].
pub struct Destination(pub(crate) Place);

pub(crate) enum Place {
    Held(Held),
    On(Device),
}

impl<'a> Input<'a> {
    /// Values in row-major order. An empty `shape` makes a scalar.
    pub fn slice<T: Element>(shape: &[usize], values: &'a [T]) -> Self {
        Self::bytes(T::DTYPE, shape, as_bytes(values))
    }

    /// Values of any type, as [`AnyTensor::as_bytes`] gives them.
    pub fn bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self::plain(dtype, shape, Cow::Borrowed(bytes))
    }

    /// Byte strings in row-major order.
    pub fn strings(shape: &[usize], values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let mut bytes = Vec::new();
        match values.into_iter().try_for_each(|value| strings::push(&mut bytes, value.as_ref())) {
            Ok(()) => Self::plain(DType::Bytes, shape, Cow::Owned(bytes)),
            Err(error) => Self(Source::Refused(error)),
        }
    }

    pub(crate) fn plain(dtype: DType, shape: &[usize], bytes: Cow<'a, [u8]>) -> Self {
        Self(Source::Plain { dtype, shape: shape.into(), bytes })
    }
}

impl From<AnyTensor> for Input<'_> {
    fn from(tensor: AnyTensor) -> Self {
        Self(Source::Held(Held::Tensor(tensor)))
    }
}

impl From<&AnyTensor> for Input<'_> {
    fn from(tensor: &AnyTensor) -> Self {
        tensor.clone().into()
    }
}

impl<T: Element> From<Tensor<T>> for Input<'_> {
    fn from(tensor: Tensor<T>) -> Self {
        tensor.0.into()
    }
}

impl<T: Element> From<&Tensor<T>> for Input<'_> {
    fn from(tensor: &Tensor<T>) -> Self {
        tensor.clone().into()
    }
}

impl<T: Element> From<TensorMut<T>> for Input<'_> {
    fn from(tensor: TensorMut<T>) -> Self {
        tensor.freeze().into()
    }
}

impl From<&View> for Input<'_> {
    fn from(view: &View) -> Self {
        Self(Source::Held(Held::View(view.0.clone())))
    }
}

impl From<&DeviceTensor> for Input<'_> {
    fn from(tensor: &DeviceTensor) -> Self {
        (&tensor.view()).into()
    }
}

impl<T: Element> From<TensorMut<T>> for Destination {
    fn from(tensor: TensorMut<T>) -> Self {
        Self(Place::Held(Held::Tensor(tensor.freeze().into())))
    }
}

impl From<&View> for Destination {
    fn from(view: &View) -> Self {
        Self(Place::Held(Held::View(view.0.clone())))
    }
}

impl From<&Device> for Destination {
    fn from(device: &Device) -> Self {
        Self(Place::On(device.clone()))
    }
}
