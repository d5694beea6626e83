//! The parameters of a request that are for its model, and not for the server.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::fault::{Result, fault};

/// As JSON.
const PARAMETER_BYTES: usize = 64 << 10;
/// Triton keeps these from its models, and all that start with `triton_`.
const RESERVED: [&str; 6] =
    ["priority", "timeout", "binary_data_output", "sequence_id", "sequence_start", "sequence_end"];

pub fn is_for_the_model(key: &str) -> bool {
    !RESERVED.contains(&key) && !key.starts_with("triton_")
}

pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > PARAMETER_BYTES {
        return Err(fault!(
            InvalidArgument,
            "a request's `parameters` have at most {PARAMETER_BYTES} bytes, got {bytes}; send the \
             rest as an input"
        ));
    }
    Ok(())
}

/// As one JSON object, or `None` if there are none.
pub fn for_the_model(mut all: Map<String, Value>) -> Result<Option<Arc<str>>> {
    all.retain(|key, _| is_for_the_model(key));
    if all.is_empty() {
        return Ok(None);
    }
    let json = Value::Object(all).to_string();
    check_size(json.len()).map(|()| Some(json.into()))
}
