//! A tensor's elements as JSON. Like Triton's, it has the bare words NaN and Infinity.

use std::fmt;
use std::io::Write;

use pillion_protocol::{DType, strings};
use pillion_repository::Metadata;
use pillion_repository::ports::kserve_name;
use pillion_tensor::values;
use serde::de::{self, DeserializeSeed, Unexpected, Visitor};

use crate::call::each_string;
use crate::fault::{Result, invalid, refuse};

const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

struct Reader<'a> {
    dtype: DType,
    /// How many more it takes.
    left: &'a mut usize,
    bytes: &'a mut Vec<u8>,
}

/// Triton has no JSON for these, so its clients must not come to rely on ours.
pub fn check_type(model: &Metadata, dtype: DType) -> Result<()> {
    if matches!(dtype, DType::Float16 | DType::BFloat16) && !model.follows_amd() {
        refuse!("{} cannot be JSON; use the binary format", kserve_name(Some(dtype)));
    }
    Ok(())
}

/// `json` is a list of `count` elements, nested in any way.
pub fn read(json: &str, dtype: DType, count: usize) -> Result<Vec<u8>> {
    let (mut left, mut bytes) =
        (count, Vec::with_capacity(count.min(json.len() / 2) * dtype.size().unwrap_or(1)));
    let reader = Reader { dtype, left: &mut left, bytes: &mut bytes };
    let outcome =
        de::Deserializer::deserialize_seq(&mut serde_json::Deserializer::from_str(json), reader);
    outcome.map_err(|cause| invalid!("its `data`: {cause}"))?;
    if left > 0 {
        refuse!("its shape has {count} elements, but its `data` only {}", count - left);
    }
    Ok(bytes)
}

pub fn write(json: &mut Vec<u8>, dtype: DType, bytes: &[u8]) -> Result<()> {
    fn each<const SIZE: usize>(
        json: &mut Vec<u8>,
        bytes: &[u8],
        write: impl Fn(&mut Vec<u8>, [u8; SIZE]),
    ) {
        for &raw in bytes.as_chunks().0 {
            write(json, raw);
            json.push(b',');
        }
    }
    fn plain(json: &mut Vec<u8>, value: impl serde::Serialize) {
        // Writing to memory cannot fail.
        let _ = serde_json::to_writer(json, &value);
    }
    fn float<T: serde::Serialize + Into<f64> + Copy>(json: &mut Vec<u8>, value: T) {
        let is_it = |word: f64| word == value.into() || (word.is_nan() && value.into().is_nan());
        match NOT_FINITE.iter().find(|&&(_, word)| is_it(word)) {
            Some((word, _)) => _ = json.write_all(word.as_bytes()),
            None => plain(json, value),
        }
    }
    macro_rules! numbers {
        ($write:ident, $type:ty) => {
            each(json, bytes, |json, raw| $write(json, <$type>::from_le_bytes(raw)))
        };
    }
    json.push(b'[');
    match dtype {
        DType::Bool => each(json, bytes, |json, [raw]| plain(json, raw != 0)),
        DType::UInt8 => numbers!(plain, u8),
        DType::UInt16 => numbers!(plain, u16),
        DType::UInt32 => numbers!(plain, u32),
        DType::UInt64 => numbers!(plain, u64),
        DType::Int8 => numbers!(plain, i8),
        DType::Int16 => numbers!(plain, i16),
        DType::Int32 => numbers!(plain, i32),
        DType::Int64 => numbers!(plain, i64),
        DType::Float32 => numbers!(float, f32),
        DType::Bytes => {
            for string in each_string(bytes) {
                let Ok(text) = str::from_utf8(string) else {
                    refuse!(
                        "it has a byte string that is not UTF-8; ask for it with `binary_data`"
                    );
                };
                plain(json, text);
                json.push(b',');
            }
        }
        _ => values::decode(dtype, bytes).into_iter().for_each(|value| {
            float(json, value);
            json.push(b',');
        }),
    }
    json.pop_if(|last| *last == b',');
    json.push(b']');
    Ok(())
}

/// With the bare words in quotes, so that it is JSON. `None` if it has none.
pub fn quote_not_finite(json: &[u8]) -> Option<Vec<u8>> {
    let (mut quoted, mut rest, mut is_in_string) = (Vec::with_capacity(json.len()), json, false);
    while let [first, ..] = rest {
        let word =
            NOT_FINITE.iter().find(|(word, _)| !is_in_string && rest.starts_with(word.as_bytes()));
        let len = word
            .map_or(if *first == b'\\' { rest.len().min(2) } else { 1 }, |(word, _)| word.len());
        let quote = word.map(|_| &b'"');
        quoted.extend(quote.into_iter().chain(&rest[..len]).chain(quote));
        (is_in_string, rest) = (is_in_string ^ (*first == b'"'), &rest[len..]);
    }
    (quoted.len() > json.len()).then_some(quoted)
}

impl Reader<'_> {
    fn push<E: de::Error>(self, element: &[u8]) -> Result<(), E> {
        let left = self.left.checked_sub(1);
        *self.left = left.ok_or_else(|| E::custom("it has more elements than the shape"))?;
        match self.dtype {
            DType::Bytes => strings::push(self.bytes, element).map_err(E::custom),
            _ => self.bytes.write_all(element).map_err(E::custom),
        }
    }

    fn integer<E: de::Error>(self, value: i128, sent: Unexpected<'_>) -> Result<(), E> {
        match values::range(self.dtype).zip(self.dtype.size()) {
            Some((range, size)) if range.contains(&value) => {
                self.push(&value.to_le_bytes()[..size])
            }
            _ if values::is_float(self.dtype) => self.visit_f64(value as f64),
            Some(_) => Err(self.out_of_range(format_args!("{value}"))),
            None => Err(E::invalid_value(sent, &self)),
        }
    }

    fn out_of_range<E: de::Error>(&self, number: fmt::Arguments<'_>) -> E {
        E::custom(format!("{number} is out of the range of {}", kserve_name(Some(self.dtype))))
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {}", kserve_name(Some(self.dtype)))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Self { dtype, left, bytes } = self;
        while list.next_element_seed(Reader { dtype, left, bytes })?.is_some() {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        match self.dtype {
            DType::Bool => self.push(&[value.into()]),
            _ => Err(E::invalid_type(Unexpected::Bool(value), &self)),
        }
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.integer(value.into(), Unexpected::Signed(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.integer(value.into(), Unexpected::Unsigned(value))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        // An integer of more than 64 bits comes as a float.
        let is_too_wide =
            values::range(self.dtype).is_some_and(|it| !it.contains(&(value as i128)));
        match self.dtype {
            dtype if values::overflows(dtype, value) || is_too_wide => {
                Err(self.out_of_range(format_args!("{value:e}")))
            }
            DType::Float32 => self.push(&(value as f32).to_le_bytes()),
            dtype if values::is_float(dtype) => self.push(&values::encode(dtype, value)),
            _ => Err(E::invalid_type(Unexpected::Float(value), &self)),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match NOT_FINITE.iter().find(|(word, _)| *word == text) {
            _ if self.dtype == DType::Bytes => self.push(text.as_bytes()),
            Some(&(_, value)) => self.visit_f64(value),
            None => Err(E::invalid_type(Unexpected::Str(text), &self)),
        }
    }
}
