//! Tensors inside the daemon: a checked type and shape over memory of that size.

pub mod signature;
pub mod values;

use std::fmt;
use std::ops::Range;

use pillion_memory::Span;
use pillion_protocol::shape::{self, Shape};
use pillion_protocol::{DType, Error, Result, error};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Shape,
}

/// Dense and row-major.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub layout: Layout,
    pub data: Span,
}

impl Layout {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Shape::from_slice(shape) }
    }

    /// Fails for byte strings, and for a shape that is over the limits.
    pub fn size(&self) -> Result<usize> {
        shape::checked_size(self.dtype, &self.shape)?
            .ok_or_else(|| error!(ModelError, "byte strings have no fixed size"))
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn rows(&self) -> Option<usize> {
        self.shape.first().copied()
    }

    pub fn with_axis(&self, axis: usize, length: usize) -> Self {
        let mut changed = self.clone();
        if let Some(slot) = changed.shape.get_mut(axis) {
            *slot = length;
        }
        changed
    }
}

/// The derived one would copy the shape an axis at a time.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Self::new(self.dtype, &self.shape)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl Tensor {
    pub fn zeros(layout: Layout) -> Result<Self> {
        Ok(Self { data: Span::private(layout.size()?).map_err(memory_error)?, layout })
    }

    pub fn from_bytes(layout: Layout, bytes: &[u8]) -> Result<Self> {
        shape::check_len(layout.dtype, &layout.shape, bytes.len())?;
        Ok(Self { layout, data: Span::private_from(bytes).map_err(memory_error)? })
    }

    /// A view of some of its first axis.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let row = self.layout.with_axis(0, 1).size()?;
        let data = self.data.slice(rows.start * row, rows.len() * row).map_err(memory_error)?;
        Ok(Self { layout: self.layout.with_axis(0, rows.len()), data })
    }

    /// Copies the elements whose indices exist in both tensors, which pads or trims as needed.
    /// Gives the number of bytes copied.
    pub fn copy_from(&self, source: &Tensor) -> Result<usize> {
        let (ours, theirs) = (&self.layout, &source.layout);
        if ours.dtype != theirs.dtype || ours.shape.len() != theirs.shape.len() {
            return Err(error!(ModelError, "cannot copy {theirs} into {ours}"));
        }
        let to = Corner { data: &self.data, offset: 0, len: self.data.len(), shape: &ours.shape };
        let from =
            Corner { data: &source.data, len: source.data.len(), shape: &theirs.shape, ..to };
        copy_box(to, from).map_err(memory_error)
    }
}

/// A sub-tensor: what is left once some leading indices are fixed.
#[derive(Clone, Copy)]
struct Corner<'a> {
    data: &'a Span,
    offset: usize,
    len: usize,
    shape: &'a [usize],
}

impl Corner<'_> {
    fn at(self, index: usize) -> Self {
        let len = self.len / self.shape[0];
        Self { offset: self.offset + index * len, len, shape: &self.shape[1..], ..self }
    }
}

fn copy_box(to: Corner<'_>, from: Corner<'_>) -> Result<usize, pillion_memory::Error> {
    if to.len == 0 || from.len == 0 || to.shape.get(1..) == from.shape.get(1..) {
        let len = to.len.min(from.len);
        return to.data.copy_from(to.offset, from.data, from.offset, len).map(|()| len);
    }
    (0..to.shape[0].min(from.shape[0])).map(|index| copy_box(to.at(index), from.at(index))).sum()
}

/// Gathers elements that lie `strides` elements apart into row-major order. `None` if one of
/// them is outside `bytes`.
pub fn pack(bytes: &[u8], shape: &[usize], strides: &[usize], element: usize) -> Option<Vec<u8>> {
    let count: usize = shape.iter().product();
    let mut packed = Vec::with_capacity(count * element);
    for mut position in 0..count {
        let mut index = 0;
        for (length, stride) in shape.iter().zip(strides).rev() {
            index += position % length * stride;
            position /= length;
        }
        packed.extend_from_slice(bytes.get(index * element..(index + 1) * element)?);
    }
    Some(packed)
}

pub fn memory_error(cause: pillion_memory::Error) -> Error {
    use pillion_memory::Error::{OutOfMemory, OverLimit, TooManyRegions};
    use rustix::io::Errno;

    if let pillion_memory::Error::Os { cause: os, .. } = &cause {
        match Errno::from_io_error(os) {
            Some(Errno::NOENT) => return error!(NotFound, "{cause}"),
            Some(Errno::ACCESS | Errno::PERM) => return error!(PermissionDenied, "{cause}"),
            Some(Errno::NOMEM | Errno::MFILE | Errno::NFILE) => {
                return error!(Overloaded, "{cause}");
            }
            _ => {}
        }
    }
    match cause {
        OutOfMemory(_) | OverLimit { .. } | TooManyRegions(_) => error!(Overloaded, "{cause}"),
        _ => error!(InvalidRequest, "{cause}"),
    }
}

/// Puts what an error is about in front of its message.
pub fn about(subject: impl fmt::Display, error: Error) -> Error {
    Error::new(error.kind(), format!("{subject}: {}", error.message()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
        shape.iter().fold(vec![vec![]], |all, &length| {
            all.iter()
                .flat_map(|head| (0..length).map(|last| [head, &[last][..]].concat()))
                .collect()
        })
    }

    #[test]
    fn packing_follows_permuted_and_broadcast_strides() {
        assert_eq!(pack(b"adbecf", &[2, 3], &[1, 2], 1).unwrap(), b"abcdef");
        assert_eq!(pack(b"aabb", &[2, 2], &[1, 0], 2).unwrap(), b"aaaabbbb");
        assert_eq!(pack(b"abc", &[2, 2], &[2, 1], 1), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_copy_moves_exactly_the_shared_indices(axes in prop::collection::vec((0..4_usize, 0..4_usize), 0..4)) {
            let (to_shape, from_shape): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let from_indices = indices(&from_shape);
            let numbers: Vec<u8> = (1..=from_indices.len() as u8).collect();
            let from = Tensor::from_bytes(Layout::new(DType::UInt8, &from_shape), &numbers).unwrap();
            let to = Tensor::zeros(Layout::new(DType::UInt8, &to_shape)).unwrap();
            let copied = to.copy_from(&from).unwrap();

            let number_at = |index| from_indices.iter().position(|other| other == index).map_or(0, |at| numbers[at]);
            let to_indices = indices(&to_shape);
            let expected: Vec<u8> = to_indices.iter().map(number_at).collect();
            prop_assert_eq!(copied, expected.iter().filter(|&&number| number > 0).count());
            prop_assert_eq!(to.data.to_vec(), expected);
        }
    }
}
