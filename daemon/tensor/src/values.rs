//! Single elements as numbers, for checks and made-up inputs.

use std::ops::RangeInclusive;

use half::{bf16, f16};
use pillion_protocol::DType;

pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::Float16 | DType::BFloat16 | DType::Float32 | DType::Float64)
}

/// Engines take indices and shapes in these types only.
pub fn is_index(dtype: DType) -> bool {
    matches!(dtype, DType::Int32 | DType::Int64)
}

/// What a bool or an integer type can hold.
pub fn range(dtype: DType) -> Option<RangeInclusive<i128>> {
    let count = 1 << (8 * dtype.size()?);
    match dtype {
        DType::Bool => Some(0..=1),
        DType::UInt8 | DType::UInt16 | DType::UInt32 | DType::UInt64 => Some(0..=count - 1),
        DType::Int8 | DType::Int16 | DType::Int32 | DType::Int64 => {
            Some(-count / 2..=count / 2 - 1)
        }
        _ => None,
    }
}

/// Whether a finite number would become infinite in this type of floats.
pub fn overflows(dtype: DType, value: f64) -> bool {
    let becomes_infinite = match dtype {
        DType::Float32 => (value as f32).is_infinite(),
        DType::Float16 => f16::from_f64(value).is_infinite(),
        DType::BFloat16 => bf16::from_f64(value).is_infinite(),
        _ => false,
    };
    becomes_infinite && value.is_finite()
}

/// The largest magnitude among elements of an integer type.
pub fn largest_integer(dtype: DType, bytes: &[u8]) -> u64 {
    fn largest<const SIZE: usize>(bytes: &[u8], magnitude: impl Fn([u8; SIZE]) -> u64) -> u64 {
        bytes.as_chunks().0.iter().copied().map(magnitude).max().unwrap_or(0)
    }
    match dtype {
        DType::Int16 => largest(bytes, |raw| i16::from_le_bytes(raw).unsigned_abs().into()),
        DType::Int32 => largest(bytes, |raw| i32::from_le_bytes(raw).unsigned_abs().into()),
        DType::Int64 => largest(bytes, |raw| i64::from_le_bytes(raw).unsigned_abs()),
        DType::UInt16 => largest(bytes, |raw| u16::from_le_bytes(raw).into()),
        DType::UInt32 => largest(bytes, |raw| u32::from_le_bytes(raw).into()),
        DType::UInt64 => largest(bytes, u64::from_le_bytes),
        _ => largest(bytes, |[raw]| {
            if dtype == DType::Int8 { (raw as i8).unsigned_abs() } else { raw }.into()
        }),
    }
}

macro_rules! conversions {
    ($($dtype:ident $type:ty,)*) => {
        /// The bytes of the nearest value of `dtype`. Empty for byte strings.
        pub fn encode(dtype: DType, value: f64) -> Vec<u8> {
            match dtype {
                $(DType::$dtype => (value as $type).to_le_bytes().to_vec(),)*
                DType::Bool => vec![u8::from(value != 0.0)],
                DType::Float16 => f16::from_f64(value).to_le_bytes().to_vec(),
                DType::BFloat16 => bf16::from_f64(value).to_le_bytes().to_vec(),
                _ => Vec::new(),
            }
        }

        /// One element as text. Unlike [`decode`], it is exact for 64-bit integers.
        pub fn show(dtype: DType, bytes: &[u8]) -> String {
            match dtype {
                $(DType::$dtype => each(bytes, |raw| format!("{:?}", <$type>::from_le_bytes(raw))),)*
                _ => decode(dtype, bytes).iter().map(|&value| (value as f32).to_string()).collect(),
            }
            .concat()
        }

        /// Empty for byte strings.
        pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f64> {
            match dtype {
                $(DType::$dtype => each(bytes, |raw| <$type>::from_le_bytes(raw) as f64),)*
                DType::Bool => each(bytes, |[raw]| f64::from(raw)),
                DType::Float16 => each(bytes, |raw| f16::from_le_bytes(raw).to_f64()),
                DType::BFloat16 => each(bytes, |raw| bf16::from_le_bytes(raw).to_f64()),
                _ => Vec::new(),
            }
        }
    };
}

conversions! {
    UInt8 u8, UInt16 u16, UInt32 u32, UInt64 u64,
    Int8 i8, Int16 i16, Int32 i32, Int64 i64,
    Float32 f32, Float64 f64,
}

fn each<T, const SIZE: usize>(bytes: &[u8], convert: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(convert).collect()
}
