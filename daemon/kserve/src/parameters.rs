//! The `parameters` of a request and of its tensors, which are the same in both protocols.

use std::sync::Arc;

use pillion_repository::sequences::{Id, Marks};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fault::{Result, refuse};
use crate::regions::Extent;

/// As JSON.
const PARAMETER_BYTES: usize = 64 << 10;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object as `parameters`")]
pub struct RequestParameters {
    /// 1 is the highest, and 0 the default.
    pub priority: Option<u64>,
    /// In microseconds.
    pub timeout: Option<u64>,
    pub binary_data_output: bool,
    #[serde(deserialize_with = "Id::read")]
    sequence_id: Option<Id>,
    sequence_start: bool,
    sequence_end: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object as `parameters`")]
pub struct TensorParameters {
    pub binary_data_size: Option<usize>,
    pub binary_data: Option<bool>,
    pub classification: Option<usize>,
    shared_memory_region: Option<String>,
    shared_memory_offset: Option<u64>,
    shared_memory_byte_size: Option<u64>,
}

impl RequestParameters {
    /// Those that are not for the server, and any marks of a sequence, as one JSON object. `None` if
    /// there are none.
    pub fn for_the_model(mut self) -> Result<Option<Arc<str>>> {
        // Triton keeps these from its models too.
        self.others.retain(|key, _| !key.starts_with("triton_"));
        let marks =
            Marks { id: self.sequence_id, starts: self.sequence_start, ends: self.sequence_end };
        if !marks.is_empty()
            && let Ok(Value::Object(marks)) = serde_json::to_value(marks)
        {
            self.others.extend(marks);
        }
        if self.others.is_empty() {
            return Ok(None);
        }
        let json = Value::Object(self.others).to_string();
        check_size(json.len()).map(|()| Some(json.into()))
    }
}

impl TensorParameters {
    pub fn extent(self) -> Result<Option<Extent>> {
        match (self.shared_memory_region, self.shared_memory_offset, self.shared_memory_byte_size) {
            (Some(region), offset, Some(size)) => {
                Ok(Some(Extent { region, offset: offset.unwrap_or(0), size }))
            }
            (None, None, None) => Ok(None),
            _ => refuse!("expected both of `shared_memory_region` and `shared_memory_byte_size`"),
        }
    }
}

pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > PARAMETER_BYTES {
        refuse!(
            "a request's `parameters` have at most {PARAMETER_BYTES} bytes, got {bytes}; send the \
             rest as an input"
        );
    }
    Ok(())
}
