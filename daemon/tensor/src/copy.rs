//! Which bytes a copy between two layouts moves.

use pillion_memory::Runs;
use pillion_protocol::shape::Shape;
use pillion_protocol::{Result, fail};

use super::{Layout, Tensor, memory_error};

type Copied<T> = Result<T, pillion_memory::Error>;

/// Limits a copy to `count` places of one axis, and says where they start in each tensor.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub axis: usize,
    pub to: usize,
    pub from: usize,
    pub count: usize,
}

/// One axis of a copy, or several that lie one after another in both tensors. Steps are in bytes.
#[derive(Clone, Copy)]
struct Stride {
    count: usize,
    to_step: usize,
    from_step: usize,
}

impl Tensor {
    /// Copies the elements whose indices exist in both tensors, which pads or trims as needed.
    /// Gives the number of bytes copied. Both must lie on the host.
    pub fn copy_from(&self, source: &Tensor) -> Result<usize> {
        self.copy_rows_from(source, None)
    }

    /// As [`Tensor::copy_from`], for only these rows if any are named.
    pub fn copy_rows_from(&self, source: &Tensor, rows: Option<Rows>) -> Result<usize> {
        each_run(self, source, rows, |runs| self.data.copy_from(&source.data, runs))
    }
}

/// The layout of what a copy moves.
pub(crate) fn common(to: &Layout, from: &Layout, rows: Option<Rows>) -> Layout {
    let shape: Shape = to.shape.iter().zip(&from.shape).map(|(&to, &from)| to.min(from)).collect();
    let all = Layout { dtype: from.dtype, shape };
    rows.map_or_else(|| all.clone(), |rows| all.with_axis(rows.axis, rows.count))
}

/// Gives `copy` the elements whose indices exist in both tensors, in as few calls as it can, and
/// gives their size.
pub(crate) fn each_run(
    to: &Tensor,
    from: &Tensor,
    rows: Option<Rows>,
    copy: impl Fn(Runs) -> Copied<()>,
) -> Result<usize> {
    let (ours, theirs) = (&to.layout, &from.layout);
    if rows.is_none() && ours == theirs {
        let runs = Runs::one(0, 0, to.data.len().min(from.data.len()));
        return copy(runs).map(|()| runs.bytes()).map_err(memory_error);
    }
    let has_rows = |Rows { axis, to, from, count }: Rows| {
        ours.shape.get(axis) >= Some(&(to + count)) && theirs.shape[axis] >= from + count
    };
    let fits = ours.dtype == theirs.dtype && ours.shape.len() == theirs.shape.len();
    let Some(element) = ours.dtype.size().filter(|_| fits && rows.is_none_or(has_rows)) else {
        fail!(ModelError, "cannot copy {theirs} into {ours}");
    };
    // The other axes of an empty tensor may be long.
    if to.data.is_empty() || from.data.is_empty() || rows.is_some_and(|rows| rows.count == 0) {
        return Ok(0);
    }
    let (mut first, mut to_step, mut from_step) = (Runs::one(0, 0, element), element, element);
    let mut strides = smallvec::SmallVec::<[Stride; 4]>::new();
    for (axis, (&ours, &theirs)) in ours.shape.iter().zip(&theirs.shape).enumerate().rev() {
        let own = rows.filter(|rows| rows.axis == axis);
        let Rows { to, from, count, .. } =
            own.unwrap_or(Rows { axis, to: 0, from: 0, count: ours.min(theirs) });
        (first.to, first.from) = (first.to + to * to_step, first.from + from * from_step);
        let steps = (to_step, from_step);
        match strides.last_mut() {
            _ if count == 1 => {}
            None if steps == (first.len, first.len) => first.len *= count,
            Some(it) if steps == (it.count * it.to_step, it.count * it.from_step) => {
                it.count *= count;
            }
            _ => strides.push(Stride { count, to_step, from_step }),
        }
        (to_step, from_step) = (to_step * ours, from_step * theirs);
    }
    repeat(Runs::one(first.to, first.from, first.len), &strides, &copy).map_err(memory_error)
}

/// `strides` has the innermost first.
fn repeat(run: Runs, strides: &[Stride], copy: &impl Fn(Runs) -> Copied<()>) -> Copied<usize> {
    let runs = match *strides {
        [] => run,
        [Stride { count, to_step, from_step }] => Runs { count, to_step, from_step, ..run },
        [ref inner @ .., Stride { count, to_step, from_step }] => {
            let moved =
                |at| Runs { to: run.to + at * to_step, from: run.from + at * from_step, ..run };
            return (0..count).map(|at| repeat(moved(at), inner, copy)).sum();
        }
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

        #[test]
        fn a_copy_of_rows_moves_exactly_those(
            axes in prop::collection::vec((1..4_usize, 1..4_usize), 1..5),
            (axis, to, from, count) in (0..4_usize, 0..3_usize, 0..3_usize, 0..4_usize),
        ) {
            let (to_shape, from_shape): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let rows = Rows { axis: axis % to_shape.len(), to, from, count };
            let from_indices = indices(&from_shape);
            let numbers: Vec<u8> = (1..=from_indices.len() as u8).collect();
            let source = Tensor::from_bytes(Layout::new(DType::UInt8, &from_shape), &numbers).unwrap();
            let block = Tensor::zeros(Layout::new(DType::UInt8, &to_shape)).unwrap();
            let copied = block.copy_rows_from(&source, Some(rows));
            let fits = to + count <= to_shape[rows.axis] && from + count <= from_shape[rows.axis];
            prop_assert_eq!(copied.is_ok(), fits);

            let number_at = |mut index: Vec<usize>| {
                index[rows.axis] = from + index[rows.axis].checked_sub(to).filter(|&it| fits && it < count)?;
                Some(numbers[from_indices.iter().position(|other| *other == index)?])
            };
            let expected: Vec<_> = indices(&to_shape).into_iter().map(|it| number_at(it).unwrap_or(0)).collect();
            prop_assert_eq!(copied.unwrap_or(0), expected.iter().filter(|&&number| number > 0).count());
            prop_assert_eq!(block.data.to_vec(), expected);
        }
    }
}
