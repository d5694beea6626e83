//! The numbers that C knows element types by.

use std::ffi::c_int;

use pillion::raw::error;
use pillion::{DType, Result};

/// The type of a tensor's elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum pillion_dtype {
    /// Only in a model's description: it takes every type.
    Any = 0,
    Bool = 1,
    Uint8 = 2,
    Uint16 = 3,
    Uint32 = 4,
    Uint64 = 5,
    Int8 = 6,
    Int16 = 7,
    Int32 = 8,
    Int64 = 9,
    Float16 = 10,
    Bfloat16 = 11,
    Float32 = 12,
    Float64 = 13,
    /// Byte strings, each laid out as a little-endian uint32_t length and then its bytes.
    Bytes = 14,
}

const PAIRS: [(pillion_dtype, DType); 14] = [
    (pillion_dtype::Bool, DType::Bool),
    (pillion_dtype::Uint8, DType::UInt8),
    (pillion_dtype::Uint16, DType::UInt16),
    (pillion_dtype::Uint32, DType::UInt32),
    (pillion_dtype::Uint64, DType::UInt64),
    (pillion_dtype::Int8, DType::Int8),
    (pillion_dtype::Int16, DType::Int16),
    (pillion_dtype::Int32, DType::Int32),
    (pillion_dtype::Int64, DType::Int64),
    (pillion_dtype::Float16, DType::Float16),
    (pillion_dtype::Bfloat16, DType::BFloat16),
    (pillion_dtype::Float32, DType::Float32),
    (pillion_dtype::Float64, DType::Float64),
    (pillion_dtype::Bytes, DType::Bytes),
];

/// A `pillion_dtype` in C's memory, which may hold any number.
#[repr(transparent)]
pub struct DTypeNumber(c_int);

impl DTypeNumber {
    pub fn of(dtype: Option<DType>) -> Self {
        let pair = PAIRS.iter().find(|pair| Some(pair.1) == dtype);
        Self(pair.map_or(pillion_dtype::Any, |pair| pair.0) as c_int)
    }

    pub fn decode(&self) -> Result<DType> {
        let pair = PAIRS.iter().find(|pair| pair.0 as c_int == self.0);
        pair.map(|pair| pair.1).ok_or_else(|| {
            error!(InvalidRequest, "expected a pillion_dtype from 1 to 14, got {}", self.0)
        })
    }
}
