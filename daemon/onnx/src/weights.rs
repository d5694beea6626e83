//! Checks a model's stored tensors, which MIGraphX reads without looking at their size or place.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::slice;

use pillion_protocol::{DType, Result, error, fail};
use pillion_tensor::{about, values};

use crate::graph::Graph;
use crate::proto;

/// No analysis follows the values of a larger tensor.
pub const MOST_ELEMENTS: usize = 256;

/// Weights in files beside the model.
#[derive(Default)]
pub struct ExternalData {
    /// Each file, relative to the model's folder, and the length that it must have at least.
    pub files: BTreeMap<PathBuf, u64>,
    /// Some tensor's entries are not location, offset and length, in that order.
    pub has_unusual_order: bool,
    /// Some tensor in them is not an initializer of the main graph.
    pub has_nested_tensors: bool,
}

/// Decoding copies weights that are stored as a list, unlike raw ones, so they would be held twice.
/// Only wide integers are read again, by [`largest_integer`].
pub fn drop_long_lists(tensors: &mut [proto::Tensor], nodes: &mut [proto::Node]) {
    for tensor in tensors {
        let is_long = tensor.float_data.len() + tensor.int32_data.len() > MOST_ELEMENTS;
        if is_long && tensor.dtype() != Some(DType::Int32) {
            (tensor.float_data, tensor.int32_data) = Default::default();
        }
    }
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        attribute.tensor.iter_mut().for_each(|it| drop_long_lists(slice::from_mut(it), &mut []));
        attribute
            .graph
            .iter_mut()
            .for_each(|it| drop_long_lists(&mut it.initializers, &mut it.nodes));
    }
}

pub fn check(graph: &Graph<'_>) -> Result<ExternalData> {
    let mut tensors: Vec<&proto::Tensor> = Vec::new();
    for graph in &graph.graphs {
        tensors.extend(&graph.initializers);
        tensors.extend(graph.sparse_initializers.iter().flat_map(proto::SparseTensor::parts));
    }
    let defaults = graph.functions.iter().flat_map(|function| &function.defaults);
    for attribute in graph.nodes.iter().flat_map(|node| &node.attributes).chain(defaults) {
        tensors.extend(attribute.tensor.as_deref().into_iter().chain(&attribute.tensors));
        tensors.extend(attribute.sparse_tensor.iter().flat_map(|sparse| sparse.parts()));
    }

    // The main graph's initializers come first.
    let mut nested = tensors.iter().skip(graph.main.initializers.len());
    let has_nested_tensors = nested.any(|tensor| !tensor.external_data.is_empty());
    let mut external = ExternalData { has_nested_tensors, ..ExternalData::default() };
    for tensor in tensors {
        check_tensor(tensor, &mut external)
            .map_err(|error| about(format_args!("weight {:?}", tensor.name), error))?;
    }
    Ok(external)
}

fn check_tensor(tensor: &proto::Tensor, external: &mut ExternalData) -> Result<()> {
    let elements = tensor.dims.iter().try_fold(1_u64, |count, &length| {
        count.checked_mul(u64::try_from(length).ok()?).filter(|&count| count < 1 << 48)
    });
    let Some(elements) = elements else { fail!(ModelError, "impossible shape {:?}", tensor.dims) };
    let element = tensor.dtype().and_then(|dtype| dtype.size());
    let size = element.map(|element| element as u64 * elements);

    let stored = if tensor.external_data.is_empty() {
        tensor.raw_data.as_ref().map(|raw| raw.len() as u64)
    } else {
        note_external(&tensor.external_data, size, external)?
    };
    match (size, stored) {
        (Some(size), Some(stored)) if stored < size => {
            fail!(ModelError, "shape {:?} takes {size} bytes, but {stored} are stored", tensor.dims)
        }
        _ => Ok(()),
    }
}

/// Gives the length that the entries state, if they do.
fn note_external(
    entries: &[proto::Entry],
    size: Option<u64>,
    external: &mut ExternalData,
) -> Result<Option<u64>> {
    let value = |key: &str| {
        let mut values = entries.iter().filter(|entry| entry.key == key);
        match (values.next(), values.next()) {
            (first, None) => Ok(first.map(|entry| entry.value.as_str())),
            _ => Err(error!(ModelError, "its external {key} is given twice")),
        }
    };
    let number = |key: &str| {
        let parse = |text: &str| {
            text.parse::<u64>()
                .map_err(|_| error!(ModelError, "its external {key} {text:?} is not a number"))
        };
        value(key)?.map(parse).transpose()
    };

    let location = Path::new(value("location")?.unwrap_or_default());
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if location.file_name().is_none() || !location.components().all(stays_inside) {
        fail!(ModelError, "its data must be a file inside the model's folder, got {location:?}");
    }
    let length = number("length")?;
    let end = number("offset")?.unwrap_or(0).saturating_add(length.or(size).unwrap_or(0));
    let needed = external.files.entry(location.to_owned()).or_default();
    *needed = end.max(*needed);
    let keys = entries.iter().map(|entry| entry.key.as_str());
    external.has_unusual_order |= keys.zip(["location", "offset", "length"]).any(|(a, b)| a != b);
    Ok(length)
}

/// The largest magnitude in a tensor that has passed [`check`]. `None` if it cannot be read.
pub fn largest_integer(tensor: &proto::Tensor, dtype: DType, folder: &Path) -> Option<f64> {
    let entry = |key| Some(&tensor.external_data.iter().find(|entry| entry.key == key)?.value);
    if let Some(location) = entry("location") {
        let len = tensor.dims.iter().product::<i64>() as usize * dtype.size()?;
        let offset = entry("offset").map_or(Some(0), |offset| offset.parse().ok())?;
        let file = File::open(folder.join(location)).ok()?;
        let mut bytes = vec![0; Some(len).filter(|&len| len <= 1 << 30)?];
        file.read_exact_at(&mut bytes, offset).ok()?;
        return Some(values::largest_integer(dtype, &bytes) as f64);
    }
    let listed = tensor.int32_data.iter().map(|&number| number.unsigned_abs().into());
    let listed = listed.chain(tensor.int64_data.iter().map(|number| number.unsigned_abs()));
    let raw = tensor.raw_data.as_ref().map(|raw| values::largest_integer(dtype, raw));
    Some(listed.chain(tensor.uint64_data.iter().copied()).chain(raw).max().unwrap_or(0) as f64)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_decoded_model_holds_no_second_copy_of_its_weights() {
        let raw = proto::Tensor::new(DType::Float32, vec![1000], [0; 4000]);
        let listed = proto::Tensor { raw_data: None, float_data: vec![0.; 1000], ..raw.clone() };
        let graph = Some(proto::Graph { initializers: vec![raw, listed], ..Default::default() });
        let file = proto::Model { graph, ..Default::default() }.encode_to_vec();
        let in_file = file.as_ptr_range();
        let facts = crate::read(file.into()).unwrap();
        assert!(in_file.contains(&facts.main.initializers[0].raw_data.as_ref().unwrap().as_ptr()));
        assert_eq!(facts.main.initializers[1].float_data.capacity(), 0);
    }
}
