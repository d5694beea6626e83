//! Whether two answers are the same.

use pillion_protocol::DType;
use pillion_tensor::{Tensor, values};

fn numbers(tensor: &Tensor) -> Vec<f64> {
    values::decode(tensor.layout.dtype, &tensor.data.to_vec())
}

/// No two of their finite values differ, so mixing the rows up would not show.
pub fn looks_the_same(a: &Tensor, b: &Tensor) -> bool {
    numbers(a).into_iter().zip(numbers(b)).all(|(a, b)| a == b || !(a - b).is_finite())
}

/// Equal but for rounding, which is measured against the largest value in `expected`.
pub fn agrees(expected: &Tensor, actual: &Tensor) -> bool {
    if expected.data.to_vec() == actual.data.to_vec() {
        return true;
    }
    let (relative, absolute) = match expected.layout.dtype {
        DType::Float64 => (1e-9, 1e-15),
        DType::Float32 => (1e-4, 1e-6),
        DType::Float16 => (1e-2, 1e-4),
        DType::BFloat16 => (5e-2, 1e-4),
        _ => return false,
    };
    let expected = numbers(expected);
    let largest = expected
        .iter()
        .filter(|value| value.is_finite())
        .fold(0.0, |largest, value| value.abs().max(largest));
    let close = |(a, b): (f64, f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= absolute + relative * largest
    };
    expected.into_iter().zip(numbers(actual)).all(close)
}
