//! Whether two answers are the same.

use std::fmt;

use pillion_protocol::DType;
use pillion_tensor::{Tensor, values};

/// The pair of values that is furthest beyond rounding.
pub struct Difference {
    expected: f64,
    actual: f64,
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    values::decode(tensor.layout.dtype, &tensor.data.to_vec())
}

/// No two of their finite values differ, so mixing the rows up would not show.
pub fn looks_the_same(a: &Tensor, b: &Tensor) -> bool {
    numbers(a).into_iter().zip(numbers(b)).all(|(a, b)| a == b || !(a - b).is_finite())
}

/// `None` if they are equal but for rounding, of which `slack` times the usual passes. That is
/// measured against each value, or against a typical one where sums have cancelled.
pub fn difference(expected: &Tensor, actual: &Tensor, slack: f64) -> Option<Difference> {
    if expected.data.to_vec() == actual.data.to_vec() {
        return None;
    }
    let (relative, absolute) = match expected.layout.dtype {
        DType::Float64 => (1e-9 * slack, 1e-15 * slack),
        DType::Float32 => (1e-4 * slack, 1e-6 * slack),
        DType::Float16 => (1e-2, 1e-4 * slack),
        DType::BFloat16 => (5e-2, 1e-4 * slack),
        // Large integers can differ and still be the same float, so the bytes have decided.
        _ => (0.0, -f64::MIN_POSITIVE),
    };
    let expected = numbers(expected);
    let typical = upper_quartile(&expected);
    let excess = |&Difference { expected: a, actual: b }: &Difference| match (a - b).abs() {
        gap if gap.is_finite() => gap - absolute - relative * a.abs().max(typical),
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        _ => f64::INFINITY,
    };
    let pairs = expected.into_iter().zip(numbers(actual));
    let pairs = pairs.map(|(expected, actual)| Difference { expected, actual });
    pairs.max_by(|a, b| excess(a).total_cmp(&excess(b))).filter(|worst| excess(worst) > 0.0)
}

/// Of the finite magnitudes. It is never the largest of several, so one huge value cannot raise it.
fn upper_quartile(numbers: &[f64]) -> f64 {
    let mut sizes: Vec<_> = numbers.iter().map(|it| it.abs()).filter(|it| it.is_finite()).collect();
    match sizes.len().checked_sub(1) {
        Some(last) => *sizes.select_nth_unstable_by(last * 3 / 4, f64::total_cmp).1,
        None => 0.0,
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { expected, actual } = self;
        write!(f, "by {:.1e}, from {expected:.4e} to {actual:.4e}", (actual - expected).abs())
    }
}
