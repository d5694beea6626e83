//! A request to infer, in neither protocol's form.

use bytes::Bytes;
use pillion_protocol::limits::{RANK, TENSORS};
use pillion_protocol::{DType, shape};
use pillion_repository::{Labels, Metadata, ports};
use pillion_tensor::Layout;

use crate::fault::{Fault, Result, invalid, refuse};
use crate::parameters::{RequestParameters, TensorParameters};
use crate::regions::Extent;

pub struct Call {
    pub inputs: Vec<Input>,
    /// None stands for all.
    pub outputs: Vec<Output>,
    pub parameters: RequestParameters,
}

pub struct Input {
    pub name: String,
    pub layout: Layout,
    pub content: Content,
}

pub enum Content {
    Inline(Bytes),
    Shared(Extent),
}

#[derive(Default)]
pub struct Output {
    pub name: String,
    /// Unless 0, this many of the best classes stand in for it.
    pub classes: usize,
    /// Of those classes, once the call has been submitted.
    pub labels: Option<Labels>,
    pub extent: Option<Extent>,
    /// Over HTTP, it follows the JSON.
    pub is_binary: bool,
}

impl Input {
    pub fn new(name: String, decoded: Result<(Layout, Content)>) -> Result<Self> {
        let (layout, content) = decoded.map_err(|fault| fault.about("input", &name))?;
        Ok(Self { name, layout, content })
    }
}

impl Output {
    pub fn new(name: String, parameters: TensorParameters) -> Result<Self> {
        let classes = parameters.classification.unwrap_or(0);
        let is_binary = parameters.binary_data.unwrap_or(false);
        Ok(Self { name, classes, labels: None, is_binary, extent: parameters.extent()? })
    }
}

pub fn layout(model: &Metadata, datatype: &str, axes: &[i64]) -> Result<Layout> {
    let dtype = ports::kserve_type(datatype)?;
    // AMD's client sends one string, with its length as the shape.
    let axes = if model.follows_amd() && dtype == DType::Bytes { &[1] } else { axes };
    let lengths = axes.iter().take(RANK + 1).map(|&axis| usize::try_from(axis).ok());
    let Some(shape) = lengths.collect() else { refuse!("a shape has a negative length") };
    let layout = Layout { dtype, shape };
    shape::checked_size(dtype, &layout.shape)?;
    Ok(layout)
}

pub fn too_many_tensors() -> Fault {
    invalid!("a request has at most {TENSORS} inputs, and as many outputs")
}

/// Of a tensor of byte strings that has been checked.
pub fn each_string(mut encoded: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = encoded.split_first_chunk()?;
        let (string, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        encoded = rest;
        Some(string)
    })
}
