//! A tensor's elements in typed fields, which are all that AMD's client reads.

use std::fmt::Display;

use bytes::Bytes;
use pillion_protocol::{DType, strings};
use pillion_repository::ports::kserve_name;
use pillion_tensor::values;

use crate::call::each_string;
use crate::fault::{Fault, Result, invalid, refuse};
use crate::proto::Contents;

/// Those in the wrong field are left out, so the tensor is then too short. Only AMD's client sends
/// half-precision numbers as floats.
pub fn read(contents: Contents, dtype: DType, takes_halves: bool) -> Result<Vec<u8>> {
    fn integers<T: Into<i128>>(all: Vec<T>, dtype: DType) -> Result<Vec<u8>> {
        let (range, size) = (values::range(dtype).unwrap_or(0..=0), dtype.size().unwrap_or(1));
        let mut bytes = Vec::with_capacity(all.len() * size);
        for value in all.into_iter().map(Into::into) {
            if !range.contains(&value) {
                return Err(out_of_range(value, dtype));
            }
            bytes.extend_from_slice(&value.to_le_bytes()[..size]);
        }
        Ok(bytes)
    }
    let Contents { bools, ints, int64s, uints, uint64s, floats, doubles, strings } = contents;
    match dtype {
        DType::Bool => integers(bools, dtype),
        DType::Int8 | DType::Int16 | DType::Int32 => integers(ints, dtype),
        DType::Int64 => integers(int64s, dtype),
        DType::UInt8 | DType::UInt16 | DType::UInt32 => integers(uints, dtype),
        DType::UInt64 => integers(uint64s, dtype),
        DType::Float32 => Ok(floats.into_iter().flat_map(f32::to_le_bytes).collect()),
        DType::Float64 => Ok(doubles.into_iter().flat_map(f64::to_le_bytes).collect()),
        DType::Bytes => {
            let mut bytes = Vec::new();
            strings.iter().try_for_each(|string| strings::push(&mut bytes, string))?;
            Ok(bytes)
        }
        _ if !takes_halves => {
            refuse!("{} has no typed field; use `raw_input_contents`", kserve_name(Some(dtype)))
        }
        _ => match floats.iter().find(|&&it| values::overflows(dtype, it.into())) {
            Some(value) => Err(out_of_range(value, dtype)),
            None => Ok(floats.iter().flat_map(|&it| values::encode(dtype, it.into())).collect()),
        },
    }
}

fn out_of_range(value: impl Display, dtype: DType) -> Fault {
    invalid!("{value} is out of the range of {}", kserve_name(Some(dtype)))
}

pub fn write(dtype: DType, bytes: &Bytes) -> Contents {
    let (mut contents, numbers) =
        (Contents::default(), || values::decode(dtype, bytes).into_iter());
    let words = || bytes.as_chunks().0.iter().copied();
    match dtype {
        DType::Bool => contents.bools = bytes.iter().map(|&byte| byte != 0).collect(),
        DType::Int8 | DType::Int16 | DType::Int32 => {
            contents.ints = numbers().map(|it| it as i32).collect()
        }
        DType::UInt8 | DType::UInt16 | DType::UInt32 => {
            contents.uints = numbers().map(|it| it as u32).collect()
        }
        DType::Int64 => contents.int64s = words().map(i64::from_le_bytes).collect(),
        DType::UInt64 => contents.uint64s = words().map(u64::from_le_bytes).collect(),
        DType::Float64 => contents.doubles = numbers().collect(),
        DType::Bytes => {
            contents.strings = each_string(bytes).map(|it| bytes.slice_ref(it)).collect()
        }
        _ => contents.floats = numbers().map(|it| it as f32).collect(),
    }
    contents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_its_type_cannot_hold_is_refused() {
        let halves = |value| {
            read(Contents { floats: vec![value], ..Contents::default() }, DType::Float16, true)
        };
        assert_eq!(halves(65504.0).unwrap(), [0xff, 0x7b]);
        assert_eq!(halves(f32::INFINITY).unwrap(), [0x00, 0x7c]);
        assert_eq!(halves(70000.0).unwrap_err().message, "70000 is out of the range of FP16");
        let wide = read(Contents { ints: vec![128], ..Contents::default() }, DType::Int8, false);
        assert_eq!(wide.unwrap_err().message, "128 is out of the range of INT8");
    }
}
