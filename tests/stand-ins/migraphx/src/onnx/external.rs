//! Moves external weights into the model, finding them the way that MIGraphX does.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use super::wire::{Message, write_bytes};
use super::{
    ATTRIBUTE_GRAPH, ATTRIBUTE_TENSOR, GRAPH_INITIALIZER, GRAPH_NODE, MODEL_GRAPH, NODE_ATTRIBUTE,
};
use crate::MACHINE;
use crate::element::Element;
use crate::error::{Error, Result};

const TENSOR_DIMS: u64 = 1;
const TENSOR_ELEMENT: u64 = 2;
const TENSOR_RAW_DATA: u64 = 9;
const TENSOR_EXTERNAL_DATA: u64 = 13;
const TENSOR_DATA_LOCATION: u64 = 14;
const ENTRY_VALUE: u64 = 2;

#[derive(Clone, Copy)]
enum Kind {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
}

pub fn fold_external_data(model: &[u8], folder: &Path) -> Result<Vec<u8>> {
    Ok(fold(model, Kind::Model, folder)?.unwrap_or_else(|| model.to_vec()))
}

/// `None` if nothing in the message is external.
fn fold(bytes: &[u8], kind: Kind, folder: &Path) -> Result<Option<Vec<u8>>> {
    let message = Message::read(bytes)?;
    if let Kind::Tensor = kind {
        return fold_tensor(&message, folder);
    }
    let mut changes = Vec::new();
    for field in &message.0 {
        let inner = match (kind, field.number) {
            (Kind::Model, MODEL_GRAPH) | (Kind::Attribute, ATTRIBUTE_GRAPH) => Some(Kind::Graph),
            (Kind::Graph, GRAPH_NODE) => Some(Kind::Node),
            (Kind::Node, NODE_ATTRIBUTE) => Some(Kind::Attribute),
            (Kind::Graph, GRAPH_INITIALIZER) | (Kind::Attribute, ATTRIBUTE_TENSOR) => {
                Some(Kind::Tensor)
            }
            _ => None,
        };
        changes.push(inner.map_or(Ok(None), |inner| fold(field.payload, inner, folder))?);
    }
    if changes.iter().all(Option::is_none) {
        return Ok(None);
    }
    let mut folded = Vec::new();
    for (field, change) in message.0.iter().zip(changes) {
        match change {
            Some(payload) => write_bytes(&mut folded, field.number, &payload),
            None => folded.extend_from_slice(field.whole),
        }
    }
    Ok(Some(folded))
}

fn fold_tensor(tensor: &Message, folder: &Path) -> Result<Option<Vec<u8>>> {
    // The keys are never looked at: the entries are taken to be location, offset and length.
    let entries = tensor.messages(TENSOR_EXTERNAL_DATA)?;
    let values: Vec<_> = entries.iter().map(|entry| entry.text(ENTRY_VALUE)).collect();
    let Some(location) = values.first().map(Path::new) else { return Ok(None) };
    if location.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir)) {
        MACHINE.violation(format!("external data at {location:?} is outside the model's folder"));
    }
    let size = Element::from_onnx(tensor.integer(TENSOR_ELEMENT)?)?.size() as u64;
    let needed = tensor.integers(TENSOR_DIMS)?.into_iter().fold(size, u64::saturating_mul);
    let offset = values.get(1).map_or(Ok(0), |text| leading_number(text))?;
    let length = values.get(2).map_or(Ok(needed), |text| leading_number(text))?;

    let data = read_range(&folder.join(location), offset, length)?;
    let Some(data) = data.get(..needed as usize) else {
        MACHINE.violation(format!("{needed} bytes are read from {length} of external data"));
    };
    let mut folded = Vec::new();
    for field in &tensor.0 {
        if ![TENSOR_EXTERNAL_DATA, TENSOR_DATA_LOCATION].contains(&field.number) {
            folded.extend_from_slice(field.whole);
        }
    }
    write_bytes(&mut folded, TENSOR_RAW_DATA, data);
    Ok(Some(folded))
}

fn leading_number(text: &str) -> Result<u64> {
    let digits = text.split(|letter: char| !letter.is_ascii_digit()).next().unwrap();
    digits.parse().map_err(|_| Error::new("onnx/onnx_parser.cpp", "parse_tensor", "stoull"))
}

/// A length of 0 means the rest of the file.
fn read_range(path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
    let error = |what| {
        Error::new("file_buffer.cpp", "generic_read_file", format!("{what}: {}", path.display()))
    };
    let file = File::open(path).map_err(|_| error("Failure opening file"))?;
    let rest = file.metadata().map_or(0, |metadata| metadata.len()).saturating_sub(offset);
    if rest == 0 || length > rest {
        return Err(error("Error reading file"));
    }
    let mut data = vec![0; if length == 0 { rest } else { length } as usize];
    file.read_exact_at(&mut data, offset).map_err(|_| error("Error reading file"))?;
    Ok(data)
}
