use std::fmt;

use crate::wire;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $size:expr,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// The name that NumPy uses, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Bytes in one element. Byte strings have no fixed size.
            pub const fn size(self) -> Option<usize> {
                match self {
                    $(Self::$variant => $size,)*
                }
            }
        }

        impl wire::DType {
            pub fn encode(dtype: DType) -> Self {
                match dtype {
                    $(DType::$variant => Self::$variant,)*
                }
            }

            /// `None` for `Any`, and for a type from a later release.
            pub fn decode(self) -> Option<DType> {
                match self {
                    $(Self::$variant => Some(DType::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

dtypes! {
    Bool "bool" Some(1),
    UInt8 "uint8" Some(1),
    UInt16 "uint16" Some(2),
    UInt32 "uint32" Some(4),
    UInt64 "uint64" Some(8),
    Int8 "int8" Some(1),
    Int16 "int16" Some(2),
    Int32 "int32" Some(4),
    Int64 "int64" Some(8),
    Float16 "float16" Some(2),
    BFloat16 "bfloat16" Some(2),
    Float32 "float32" Some(4),
    Float64 "float64" Some(8),
    /// Byte strings: each element is a little-endian `u32` length, then that many bytes.
    Bytes "bytes" None,
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
