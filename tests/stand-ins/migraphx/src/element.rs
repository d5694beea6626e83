//! Element types: their numbers in each release, and the precision that they lose on the GPU.

use std::ffi::c_uint;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::{UNKNOWN_RELEASE, release};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Element {
    Tuple,
    Bool,
    Half,
    Float,
    Double,
    Uint8,
    Int8,
    Uint16,
    Int16,
    Int32,
    Int64,
    Uint32,
    Uint64,
    /// The 8-bit floats before it are left out.
    Bf16 = 16,
}

use Element::*;

const ONNX_NUMBERS: [(Element, u64); 13] = [
    (Float, 1),
    (Uint8, 2),
    (Int8, 3),
    (Uint16, 4),
    (Int16, 5),
    (Int32, 6),
    (Int64, 7),
    (Bool, 9),
    (Half, 10),
    (Double, 11),
    (Uint32, 12),
    (Uint64, 13),
    (Bf16, 16),
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Precision {
    Fp32,
    Fp16,
    Bf16,
}

macro_rules! convert_each {
    ($bytes:expr, $kind:ty, $convert:expr) => {
        for value in $bytes.as_chunks_mut().0 {
            *value = <$kind>::to_ne_bytes($convert(<$kind>::from_ne_bytes(*value)));
        }
    };
}

impl Element {
    fn known() -> impl Iterator<Item = (Element, u64)> {
        ONNX_NUMBERS.into_iter().filter(|(element, _)| *element != Bf16 || release() >= (6, 4, 0))
    }

    pub fn from_onnx(number: u64) -> Result<Element> {
        let found = Element::known().find(|known| known.1 == number);
        found.map(|known| known.0).ok_or_else(|| {
            let text = format!("Prototensor data type {number} not supported");
            Error::new("onnx/onnx_parser.cpp", "get_type", text)
        })
    }

    pub fn onnx_number(self) -> u64 {
        ONNX_NUMBERS.iter().find(|known| known.0 == self).unwrap().1
    }

    /// From 7.1, number 1 is a packed 4-bit float.
    pub fn number(self) -> c_uint {
        let moves = [(7, 1, 0), UNKNOWN_RELEASE].into_iter().filter(|&from| release() >= from);
        self as c_uint + if self == Tuple { 0 } else { moves.count() as c_uint }
    }

    pub fn from_number(number: c_uint) -> Result<Element> {
        let found = Element::known().find(|known| known.0.number() == number);
        found.map(|known| known.0).ok_or_else(|| {
            Error::new("api/api.cpp", "to_shape_type", format!("Unknown type {number}"))
        })
    }

    pub fn name(self) -> String {
        format!("{self:?}_type").to_lowercase()
    }

    pub fn size(self) -> usize {
        match self {
            Tuple => 0,
            Bool | Uint8 | Int8 => 1,
            Half | Bf16 | Uint16 | Int16 => 2,
            Float | Int32 | Uint32 => 4,
            Double | Int64 | Uint64 => 8,
        }
    }

    pub fn one(self) -> Vec<u8> {
        match self {
            Half => f16::ONE.to_le_bytes().into(),
            Bf16 => bf16::ONE.to_le_bytes().into(),
            Float => 1f32.to_le_bytes().into(),
            Double => 1f64.to_le_bytes().into(),
            _ => 1u64.to_le_bytes()[..self.size()].into(),
        }
    }

    /// The `gpu` target has no kernels for the wide types. 16-bit integers come through unharmed.
    pub fn round_through_fp32(self, bytes: &mut [u8]) {
        match self {
            Double => convert_each!(bytes, f64, |value| value as f32 as f64),
            Int64 => convert_each!(bytes, i64, |value| value as f32 as i64),
            Uint32 => convert_each!(bytes, u32, |value| value as f32 as u32),
            Uint64 => convert_each!(bytes, u64, |value| value as f32 as u64),
            _ => {}
        }
    }

    pub fn add_to_floats(self, term: f32, bytes: &mut [u8]) {
        match self {
            Half => convert_each!(bytes, f16, |value| value + f16::from_f32(term)),
            Bf16 => convert_each!(bytes, bf16, |value| value + bf16::from_f32(term)),
            Float => convert_each!(bytes, f32, |value| value + term),
            Double => convert_each!(bytes, f64, |value| value + f64::from(term)),
            _ => {}
        }
    }

    pub fn quantize(self, precision: Precision, bytes: &mut [u8]) {
        let round: fn(f32) -> f32 = match precision {
            Precision::Fp32 => return,
            Precision::Fp16 => |value| f16::from_f32(value).into(),
            Precision::Bf16 => |value| bf16::from_f32(value).into(),
        };
        match self {
            Float => convert_each!(bytes, f32, round),
            Double => convert_each!(bytes, f64, |value| round(value as f32).into()),
            _ => {}
        }
    }
}
