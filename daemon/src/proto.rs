//! The messages in `proto/`, with their text and JSON forms.

use std::sync::LazyLock;

use miette::Diagnostic;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

pub use self::generated::*;
use crate::config::diagnose;

#[allow(clippy::enum_variant_names, reason = "the names are Triton's")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
    DescriptorPool::decode(&descriptors[..]).expect("the build has checked them")
});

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
    let message = DynamicMessage::parse_text_format(descriptor::<T>(), text).map_err(|cause| {
        let start = cause.labels().and_then(|labels| labels.map(|label| label.offset()).max());
        let (number, line) = diagnose::quote(text, start.unwrap_or(text.trim_end().len()));
        format!("line {number}: `{line}`: {}", cause.to_string().replace("'inference.", "'"))
    })?;
    message.transcode_to().map_err(|cause| cause.to_string())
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
