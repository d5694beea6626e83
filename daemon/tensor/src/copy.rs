//! Which bytes a copy between two layouts moves.

use pillion_memory::Runs;
use pillion_protocol::{Result, fail};

use super::{Tensor, memory_error};

type Copied<T> = Result<T, pillion_memory::Error>;

/// What is left once some leading indices are fixed.
#[derive(Clone, Copy)]
struct SubTensor<'a> {
    offset: usize,
    len: usize,
    shape: &'a [usize],
}

impl<'a> SubTensor<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        Self { offset: 0, len: tensor.data.len(), shape: &tensor.layout.shape }
    }

    fn at(self, index: usize) -> Self {
        let len = self.len / self.shape[0];
        Self { offset: self.offset + index * len, len, shape: &self.shape[1..] }
    }
}

impl Tensor {
    /// Copies the elements whose indices exist in both tensors, which pads or trims as needed.
    /// Gives the number of bytes copied. Both must lie on the host.
    pub fn copy_from(&self, source: &Tensor) -> Result<usize> {
        each_run(self, source, |runs| self.data.copy_from(&source.data, runs))
    }
}

/// Gives `copy` the elements whose indices exist in both tensors, in as few calls as it can, and
/// gives their size.
pub(crate) fn each_run(
    to: &Tensor,
    from: &Tensor,
    copy: impl Fn(Runs) -> Copied<()>,
) -> Result<usize> {
    let (ours, theirs) = (&to.layout, &from.layout);
    if ours == theirs {
        let runs = Runs::one(0, 0, to.data.len().min(from.data.len()));
        return copy(runs).map(|()| runs.bytes()).map_err(memory_error);
    }
    if ours.dtype != theirs.dtype || ours.shape.len() != theirs.shape.len() {
        fail!(ModelError, "cannot copy {theirs} into {ours}");
    }
    copy_box(SubTensor::of(to), SubTensor::of(from), &copy).map_err(memory_error)
}

fn copy_box(
    to: SubTensor<'_>,
    from: SubTensor<'_>,
    copy: &dyn Fn(Runs) -> Copied<()>,
) -> Copied<usize> {
    let mut differing = (1..to.shape.len()).filter(|&axis| to.shape[axis] != from.shape[axis]);
    let first = differing.next().filter(|_| to.len > 0 && from.len > 0);
    let rows = || to.shape[0].min(from.shape[0]);
    let runs = match (first, differing.next()) {
        (None, _) => Runs::one(to.offset, from.offset, to.len.min(from.len)),
        (Some(axis), None) => {
            let between: usize = to.shape[1..axis].iter().product();
            let (to_step, from_step) = (to.at(0).len / between, from.at(0).len / between);
            Runs {
                count: rows() * between,
                to_step,
                from_step,
                ..Runs::one(to.offset, from.offset, to_step.min(from_step))
            }
        }
        _ => return (0..rows()).map(|index| copy_box(to.at(index), from.at(index), copy)).sum(),
    };
    copy(runs).map(|()| runs.bytes())
}

/// Gathers elements that lie `strides` elements apart into row-major order. `None` if one of
/// them is outside `bytes`.
pub fn pack(bytes: &[u8], shape: &[usize], strides: &[usize], element: usize) -> Option<Vec<u8>> {
    fn append(
        packed: &mut Vec<u8>,
        bytes: &[u8],
        shape: &[usize],
        strides: &[usize],
        element: usize,
    ) -> Option<()> {
        let Some((&length, inner)) = shape.split_first() else {
            packed.extend_from_slice(bytes.get(..element)?);
            return Some(());
        };
        let (&stride, inner_strides) = strides.split_first()?;
        (0..length).try_for_each(|index| {
            append(packed, bytes.get(index * stride * element..)?, inner, inner_strides, element)
        })
    }
    let size = shape.iter().product::<usize>() * element;
    // The other axes of an empty tensor may be long, and their strides point past its end.
    if size == 0 {
        return Some(Vec::new());
    }
    let mut packed = Vec::with_capacity(size);
    append(&mut packed, bytes, shape, strides, element).map(|()| packed)
}

#[cfg(test)]
mod tests {
    use pillion_protocol::DType;
    use proptest::prelude::*;

    use super::*;
    use crate::Layout;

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

    #[test]
    fn an_empty_tensor_packs_whatever_its_other_axes() {
        assert_eq!(pack(b"", &[4, 0], &[1, 4], 2).unwrap(), b"");
        assert_eq!(pack(b"", &[1 << 40, 0], &[0, 1], 1).unwrap(), b"");
    }

    proptest! {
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
