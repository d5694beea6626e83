//! Tensors whose types say who may write them.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, atomic};
use std::{fmt, slice};

use pillion_protocol::shape::Shape;
use pillion_protocol::{DType, Result, fail, strings};

use crate::Element;
use crate::buffer::Buffer;

/// A read-only tensor whose type is known at run time. A clone shares its memory.
#[derive(Clone)]
pub struct AnyTensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    /// Aligned for `dtype`, and of the size that `dtype` and `shape` give.
    pub(crate) buffer: Arc<Buffer>,
}

/// A read-only tensor, which dereferences to its elements in row-major order. A clone shares its
/// memory, which stays valid for as long as any clone lives, even after the client is gone.
#[derive(Clone)]
pub struct Tensor<T: Element>(pub(crate) AnyTensor, PhantomData<T>);

/// A tensor that no request is using, and that can therefore be written.
///
/// A request takes it by value, so a write while the daemon reads does not compile:
///
/// ```compile_fail,E0382
/// # fn run(client: pillion::Client, model: pillion::Model) -> pillion::Result<()> {
/// let mut x = client.empty::<f32>(&[4])?;
/// let pending = model.request().input("x", x).submit()?;
/// x[0] = 1.0;
/// # Ok(()) }
/// ```
pub struct TensorMut<T: Element>(pub(crate) Tensor<T>);

impl AnyTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements in row-major order, little-endian.
    pub fn as_bytes(&self) -> &[u8] {
        let span = &self.buffer.span;
        // SAFETY: the buffer keeps the span alive. Only a `TensorMut` writes it, or the daemon
        // while a request owns that `TensorMut`, and neither can exist beside this reference.
        unsafe { slice::from_raw_parts(span.as_ptr(), span.len()) }
    }

    /// The elements of a tensor of byte strings.
    pub fn strings(&self) -> Result<Vec<&[u8]>> {
        self.expect(DType::Bytes)?;
        strings::split(self.as_bytes(), self.shape.iter().product())
    }

    /// The same memory as a typed tensor. Fails unless its elements are `T`.
    pub fn typed<T: Element>(&self) -> Result<Tensor<T>> {
        self.expect(T::DTYPE)?;
        if T::DTYPE == DType::Bool && self.as_bytes().iter().any(|&byte| byte > 1) {
            fail!(ModelError, "a bool tensor holds a byte other than 0 and 1; use `as_bytes`");
        }
        Ok(Tensor(self.clone(), PhantomData))
    }

    fn expect(&self, dtype: DType) -> Result<()> {
        if self.dtype != dtype {
            fail!(InvalidRequest, "asked for {dtype}, but the tensor holds {}", self.dtype);
        }
        Ok(())
    }
}

impl<T: Element> Tensor<T> {
    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Makes it writable again. Gives it back unchanged while a clone or a request holds it. After
    /// a timeout or a cancel, a request holds it until the daemon has let go.
    pub fn try_into_mut(self) -> Result<TensorMut<T>, Self> {
        // `Arc::get_mut` would count the weak reference in `live_buffers`.
        let is_sole = Arc::strong_count(&self.0.buffer) == 1;
        atomic::fence(atomic::Ordering::Acquire);
        if is_sole { Ok(TensorMut(self)) } else { Err(self) }
    }
}

impl<T: Element> TensorMut<T> {
    /// `buffer` must have the size that `T` and `shape` give.
    pub(crate) fn new(shape: &[usize], buffer: Arc<Buffer>) -> Self {
        if T::DTYPE == DType::Bool {
            // Old bytes are valid values of every other type.
            buffer.span.fill(&[0]).expect("one byte divides every length");
        }
        let any = AnyTensor { dtype: T::DTYPE, shape: shape.into(), buffer };
        Self(Tensor(any, PhantomData))
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Makes it read-only, so that many requests can use it.
    pub fn freeze(self) -> Tensor<T> {
        self.0
    }
}

impl<T: Element> Deref for Tensor<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let bytes = self.0.as_bytes();
        // SAFETY: the buffer is aligned for `T`, and `typed` and `TensorMut::new` made sure that
        // it holds valid values.
        unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) }
    }
}

impl<T: Element> Deref for TensorMut<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Element> DerefMut for TensorMut<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let span = &self.0.0.buffer.span;
        // SAFETY: as for `Tensor`, and a `TensorMut` is its buffer's only owner.
        unsafe { slice::from_raw_parts_mut(span.as_ptr().cast(), span.len() / size_of::<T>()) }
    }
}

impl<T: Element> From<Tensor<T>> for AnyTensor {
    fn from(tensor: Tensor<T>) -> Self {
        tensor.0
    }
}

impl fmt::Debug for AnyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?})", self.dtype, self.shape)
    }
}

impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Element> fmt::Debug for TensorMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
