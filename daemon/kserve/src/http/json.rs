//! The JSON of a request's body.

use std::borrow::Cow;

use pillion_config::diagnose;
use serde::de::DeserializeOwned;

use crate::fault::{Fault, Result, invalid};

/// No body, and `null`, give the default.
pub fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    let body = &*without_mark(body)?;
    let parsed = if body.is_empty() { Ok(None) } else { serde_json::from_slice(body) };
    parsed.map(Option::unwrap_or_default).map_err(bad_json)
}

/// Windows tools put a byte order mark before UTF-8, and before UTF-16.
pub fn without_mark(json: &[u8]) -> Result<Cow<'_, [u8]>> {
    match json {
        [0xef, 0xbb, 0xbf, rest @ ..] => Ok(rest.into()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => match diagnose::decode(json) {
            Ok(text) => Ok(text.into_bytes().into()),
            Err(_) => Err(invalid!("the request's JSON is damaged UTF-16; send UTF-8")),
        },
        _ => Ok(json.into()),
    }
}

pub fn bad_json(cause: serde_json::Error) -> Fault {
    invalid!("the request's JSON: {cause}")
}
