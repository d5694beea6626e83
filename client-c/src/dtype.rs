//! The numbers that C knows element types by.

use std::ffi::c_int;

use pillion::raw::{DTYPES, error};
use pillion::{DType, Result};

/// The type of a tensor's elements.
#[repr(C)]
#[expect(dead_code, reason = "it is for the header, and has the order of `DTYPES`")]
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

/// A `pillion_dtype` in C's memory, which may hold any number.
#[repr(transparent)]
pub struct DTypeNumber(c_int);

impl DTypeNumber {
    pub fn of(dtype: Option<DType>) -> Self {
        let index = DTYPES.iter().position(|&known| Some(known) == dtype);
        Self(index.map_or(pillion_dtype::Any as c_int, |index| index as c_int + 1))
    }

    pub fn decode(&self) -> Result<DType> {
        DTYPES.get((self.0 as usize).wrapping_sub(1)).copied().ok_or_else(|| {
            error!(InvalidRequest, "expected a pillion_dtype from 1 to 14, got {}", self.0)
        })
    }
}
