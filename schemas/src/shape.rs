//! Shapes, and the one place that checks their size.

use flatbuffers::{Vector, WIPOffset};
use smallvec::SmallVec;

use crate::{Builder, DType, Result, fail, limits};

pub type Shape = SmallVec<[usize; 5]>;

/// Checks a shape against the limits, after which no product of its axes overflows. Gives the
/// tensor's size in bytes, or `None` for byte strings.
pub fn checked_size(dtype: DType, shape: &[usize]) -> Result<Option<usize>> {
    if shape.len() > limits::RANK {
        fail!(InvalidRequest, "a shape has at most {} axes, got {}", limits::RANK, shape.len());
    }
    let most = dtype.size().map_or(limits::STRINGS_PER_TENSOR, |size| limits::TENSOR_BYTES / size);
    // An empty axis counts as 1, or the others could be of any length.
    let bound = shape.iter().try_fold(1_usize, |count, &axis| count.checked_mul(axis.max(1)));
    if bound.is_none_or(|count| count > most) {
        fail!(InvalidRequest, "a {dtype} tensor has at most {most} elements, got shape {shape:?}");
    }
    Ok(dtype.size().map(|size| size * shape.iter().product::<usize>()))
}

/// [`checked_size`], and that `len` bytes are that size.
pub fn check_len(dtype: DType, shape: &[usize], len: usize) -> Result<()> {
    match checked_size(dtype, shape)? {
        Some(size) if size != len => {
            fail!(InvalidRequest, "{dtype} {shape:?} takes {size} bytes, got {len}")
        }
        _ => Ok(()),
    }
}

pub fn encode(builder: &mut Builder, shape: &[usize]) -> WIPOffset<Vector<'static, u64>> {
    builder.create_vector_from_iter(shape.iter().map(|&axis| axis as u64))
}

/// The result still needs [`checked_size`].
pub fn decode(shape: Option<Vector<'_, u64>>) -> Shape {
    shape.iter().flatten().map(to_usize).collect()
}

/// A number too large for this machine becomes one that fails every bounds check.
pub fn to_usize(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_of_scalars_empty_tensors_and_strings() {
        assert_eq!(checked_size(DType::Float64, &[]), Ok(Some(8)));
        assert_eq!(checked_size(DType::Float32, &[3, 0, 5]), Ok(Some(0)));
        assert_eq!(checked_size(DType::Bytes, &[3]), Ok(None));
    }

    #[test]
    fn an_empty_axis_does_not_hide_an_overflow() {
        assert!(checked_size(DType::UInt8, &[usize::MAX, 0, 2]).is_err());
        assert!(checked_size(DType::UInt8, &[1 << 32, 1 << 32]).is_err());
        assert!(checked_size(DType::UInt8, &[1; 33]).is_err());
    }
}
