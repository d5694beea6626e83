//! Which sequence a request belongs to, and where it stands in it.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

/// As in Triton.
const ID_BYTES: usize = 128;

/// They travel among a request's parameters, and so reach each step of an ensemble.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    #[serde(rename = "sequence_id", deserialize_with = "Id::read")]
    pub id: Option<Id>,
    #[serde(rename = "sequence_start")]
    pub starts: bool,
    #[serde(rename = "sequence_end")]
    pub ends: bool,
}

/// A correlation id. 7 and "7" are different ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Id {
    Number(u64),
    Text(String),
}

impl Marks {
    /// `parameters` are a request's, as the gateway has written them.
    pub fn among(parameters: Option<&str>) -> Self {
        parameters.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.id.is_none() && !self.starts && !self.ends
    }
}

impl Id {
    /// 0 and "" stand for none.
    pub fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        let value = Value::deserialize(from)?;
        // Triton's gRPC client has only signed numbers.
        match (value.as_u64().or(value.as_i64().map(i64::cast_unsigned)), value) {
            (Some(0), _) | (_, Value::Null) => Ok(None),
            (Some(number), _) => Ok(Some(Self::Number(number))),
            (_, Value::String(text)) if text.len() <= ID_BYTES => {
                Ok((!text.is_empty()).then_some(Self::Text(text)))
            }
            _ => Err(de::Error::custom(format!(
                "expected an integer, or a string of up to {ID_BYTES} bytes, as `sequence_id`"
            ))),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}
