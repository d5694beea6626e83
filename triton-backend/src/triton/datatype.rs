//! Triton's numbers and names for the types of elements.

use pillion::DType;

/// Each with its `TRITONSERVER_DataType`, and its name in a configuration.
const TYPES: [(DType, u32, &str); 14] = [
    (DType::Bool, 1, "TYPE_BOOL"),
    (DType::UInt8, 2, "TYPE_UINT8"),
    (DType::UInt16, 3, "TYPE_UINT16"),
    (DType::UInt32, 4, "TYPE_UINT32"),
    (DType::UInt64, 5, "TYPE_UINT64"),
    (DType::Int8, 6, "TYPE_INT8"),
    (DType::Int16, 7, "TYPE_INT16"),
    (DType::Int32, 8, "TYPE_INT32"),
    (DType::Int64, 9, "TYPE_INT64"),
    (DType::Float16, 10, "TYPE_FP16"),
    (DType::Float32, 11, "TYPE_FP32"),
    (DType::Float64, 12, "TYPE_FP64"),
    (DType::Bytes, 13, "TYPE_STRING"),
    (DType::BFloat16, 14, "TYPE_BF16"),
];

pub fn from_name(name: &str) -> Option<DType> {
    TYPES.iter().find(|known| known.2 == name).map(|known| known.0)
}

pub fn name(dtype: DType) -> &'static str {
    TYPES.iter().find(|known| known.0 == dtype).map_or("TYPE_INVALID", |known| known.2)
}

pub(super) fn from_number(number: u32) -> Option<DType> {
    TYPES.iter().find(|known| known.1 == number).map(|known| known.0)
}

pub(super) fn number(dtype: DType) -> u32 {
    TYPES.iter().find(|known| known.0 == dtype).map_or(0, |known| known.1)
}
