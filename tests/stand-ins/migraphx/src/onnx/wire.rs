//! Protocol buffers without a schema, so that a model can be rewritten with every field kept.

use crate::error::{Error, Result};

pub struct Message<'a>(pub Vec<Field<'a>>);

pub struct Field<'a> {
    pub number: u64,
    /// Without the key and the length.
    pub payload: &'a [u8],
    pub whole: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Result<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let start = bytes;
            let key = read_varint(&mut bytes)?;
            let length = match key & 7 {
                0 => 1 + bytes.iter().take_while(|&&byte| byte >= 0x80).count(),
                1 => 8,
                2 => read_varint(&mut bytes)? as usize,
                5 => 4,
                _ => return Err(malformed()),
            };
            let payload = bytes.split_off(..length).ok_or_else(malformed)?;
            let whole = &start[..start.len() - bytes.len()];
            fields.push(Field { number: key >> 3, payload, whole });
        }
        Ok(Message(fields))
    }

    pub fn messages(&self, number: u64) -> Result<Vec<Message<'a>>> {
        self.payloads(number).map(Message::read).collect()
    }

    pub fn message(&self, number: u64) -> Result<Message<'a>> {
        Ok(Message(self.messages(number)?.into_iter().flat_map(|part| part.0).collect()))
    }

    pub fn texts(&self, number: u64) -> Vec<String> {
        self.payloads(number).map(|text| String::from_utf8_lossy(text).into_owned()).collect()
    }

    pub fn text(&self, number: u64) -> String {
        self.texts(number).pop().unwrap_or_default()
    }

    /// Packed or not.
    pub fn integers(&self, number: u64) -> Result<Vec<u64>> {
        let mut integers = Vec::new();
        for mut payload in self.payloads(number) {
            while !payload.is_empty() {
                integers.push(read_varint(&mut payload)?);
            }
        }
        Ok(integers)
    }

    pub fn integer(&self, number: u64) -> Result<u64> {
        Ok(self.integers(number)?.pop().unwrap_or_default())
    }

    fn payloads(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |field| field.number == number).map(|field| field.payload)
    }
}

pub fn write_bytes(message: &mut Vec<u8>, number: u64, payload: &[u8]) {
    for varint in [(number << 3 | 2) as usize, payload.len()] {
        prost::encode_length_delimiter(varint, message).unwrap();
    }
    message.extend_from_slice(payload);
}

fn read_varint(bytes: &mut &[u8]) -> Result<u64> {
    prost::decode_length_delimiter(bytes).map(|value| value as u64).map_err(|_| malformed())
}

fn malformed() -> Error {
    Error::new("onnx/onnx_parser.cpp", "parse_from", "Failed reading onnx file.")
}
