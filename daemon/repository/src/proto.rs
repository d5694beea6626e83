//! The messages in `proto/`, with their text and JSON forms.

use std::sync::LazyLock;

use itertools::Itertools;
use miette::Diagnostic;
use pillion_config::diagnose;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

pub use self::generated::*;
use self::model_config::Scheduling;

#[allow(clippy::enum_variant_names, reason = "the names are Triton's")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
    DescriptorPool::decode(&descriptors[..]).expect("the build has checked them")
});

impl ModelConfig {
    pub fn batching(&self) -> Option<&DynamicBatching> {
        let Some(Scheduling::DynamicBatching(batching)) = &self.scheduling else { return None };
        Some(batching)
    }

    pub fn sequences(&self) -> Option<&SequenceBatching> {
        let Some(Scheduling::SequenceBatching(batching)) = &self.scheduling else { return None };
        Some(batching)
    }

    pub fn is_ensemble(&self) -> bool {
        matches!(self.scheduling, Some(Scheduling::EnsembleScheduling(_)))
    }

    pub fn is_decoupled(&self) -> bool {
        self.model_transaction_policy.is_some_and(|policy| policy.decoupled)
    }
}

/// Of a message that is nested in no other.
fn descriptor<T: Message>() -> MessageDescriptor {
    let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    POOL.get_message_by_name(&format!("inference.{name}")).expect("its type has its name")
}

pub fn reflect<T: Message>(message: &T) -> DynamicMessage {
    let bytes = message.encode_to_vec();
    DynamicMessage::decode(descriptor::<T>(), &bytes[..]).expect("both come from one schema")
}

/// As Triton prints it: with defaults, and with 64-bit integers as numbers.
pub fn to_json<T: Message>(message: &T) -> serde_json::Value {
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    let json = reflect(message).serialize_with_options(serde_json::value::Serializer, &options);
    json.unwrap_or_default()
}

pub fn from_json<T: Message + Default>(json: serde_json::Value) -> Result<T, String> {
    let message = DynamicMessage::deserialize(descriptor::<T>(), json);
    message.map_err(|cause| cause.to_string())?.transcode_to().map_err(|cause| cause.to_string())
}

/// An error starts with its line.
pub fn from_text<T: Message + Default>(text: &str) -> Result<T, String> {
    let lists = lists_without_a_colon(text);
    let ends = lists.iter().copied().chain([text.len()]);
    let pieces = [0].into_iter().chain(lists.iter().copied()).zip(ends);
    let strict = pieces.map(|(start, end)| &text[start..end]).join(":");
    let message =
        DynamicMessage::parse_text_format(descriptor::<T>(), &strict).map_err(|cause| {
            let start = cause.labels().and_then(|labels| labels.map(|label| label.offset()).max());
            let added =
                |end| lists.iter().zip(0..).filter(|&(at, earlier)| at + earlier < end).count();
            let start = start.map_or(text.trim_end().len(), |start| start - added(start));
            let (number, line) = diagnose::quote(text, start);
            format!("line {number}: `{line}`: {}", cause.to_string().replace("'inference.", "'"))
        })?;
    message.transcode_to().map_err(|cause| cause.to_string())
}

/// Where each starts. The format allows `input [ ... ]`, but prost-reflect wants `input: [ ... ]`.
fn lists_without_a_colon(text: &str) -> Vec<usize> {
    let (mut lists, mut follows_a_name, mut bytes) = (Vec::new(), false, text.bytes().enumerate());
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'#' => _ = bytes.find(|&(_, it)| it == b'\n'),
            b'"' | b'\'' => {
                while let Some((_, inner)) = bytes.next().filter(|&(_, it)| it != byte) {
                    if inner == b'\\' {
                        bytes.next();
                    }
                }
            }
            b'[' if follows_a_name => lists.push(at),
            _ => {}
        }
        if byte != b'#' && !byte.is_ascii_whitespace() {
            follows_a_name = byte.is_ascii_alphanumeric() || byte == b'_';
        }
    }
    lists
}

/// For `#[serde(with)]`.
pub mod as_bytes {
    use prost::Message;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(message: &impl Message, to: S) -> Result<S::Ok, S::Error> {
        message.encode_to_vec().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: Message + Default>(
        from: D,
    ) -> Result<T, D::Error> {
        T::decode(&Vec::deserialize(from)?[..]).map_err(de::Error::custom)
    }
}
