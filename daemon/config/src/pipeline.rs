//! `[pipelines.NAME]`, as it is written.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use itertools::Itertools;
use pillion_protocol::{DType, Result, fail, wire};
use pillion_tensor::signature::Port;
use serde::{Deserialize, Deserializer, de};

use super::diagnose::FILE_BYTES;
use super::values::{self, size, time};

/// For each name, a tensor: an input of the pipeline, or `STEP.OUTPUT`.
pub type Wiring = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `inputs`, `outputs` and `steps`")]
pub struct Definition {
    #[serde(default, deserialize_with = "inputs")]
    pub inputs: Vec<Port>,
    pub outputs: Wiring,
    pub steps: BTreeMap<String, StepDefinition>,
    #[serde(default, deserialize_with = "size")]
    pub cache: Option<ByteSize>,
    /// As in [`super::Settings`].
    #[serde(default)]
    pub state: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "time")]
    pub sequence_timeout: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { inputs = { x = \"step.y\" } }"
)]
pub struct StepDefinition {
    pub model: Option<String>,
    pub inputs: Wiring,
    pub when: Option<String>,
    pub unless: Option<String>,
    pub otherwise: Wiring,
    pub collect: Option<Wiring>,
    #[serde(deserialize_with = "size")]
    pub cache: Option<ByteSize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { dtype = \"uint8\", shape = [-1, 3] }")]
struct Described {
    #[serde(default, deserialize_with = "dtype")]
    dtype: Option<DType>,
    shape: Option<Vec<i64>>,
}

impl Definition {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() as u64 > FILE_BYTES {
            fail!(InvalidRequest, "a pipeline has at most {FILE_BYTES} bytes");
        }
        values::parse(text)
    }

    /// Each step that runs a model, with that model.
    pub fn models(&self) -> impl Iterator<Item = (&str, &str)> {
        let running = self.steps.iter().filter(|(_, step)| step.collect.is_none());
        running.map(|(name, step)| (name.as_str(), step.model.as_deref().unwrap_or(name)))
    }
}

fn inputs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Port>, D::Error> {
    struct Inputs;
    impl<'de> de::Visitor<'de> for Inputs {
        type Value = Vec<Result<Port>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of names, or a table of types and shapes by name")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, names: A) -> Result<Self::Value, A::Error> {
            let names = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(names))?;
            Ok(names.iter().map(|name| Port::described(name, None, None)).collect())
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Self::Value, A::Error> {
            let mut ports = Vec::new();
            while let Some((name, Described { dtype, shape })) = table.next_entry::<String, _>()? {
                ports.push(Port::described(&name, dtype, shape.as_deref()));
            }
            Ok(ports)
        }
    }
    let ports: Result<_> = deserializer.deserialize_any(Inputs)?.into_iter().collect();
    ports.map_err(|error| de::Error::custom(error.message()))
}

fn dtype<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<DType>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let all = || wire::DType::ENUM_VALUES.iter().filter_map(|dtype| dtype.decode());
    all().find(|dtype| dtype.name() == name).map(Some).ok_or_else(|| {
        let names = all().map(DType::name).join(", ");
        de::Error::custom(format!("unknown type {name:?}; the types are {names}"))
    })
}
