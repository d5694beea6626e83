//! What both ends of a provider's channel do alike.

use flatbuffers::WIPOffset;
use litemap::LiteMap;
use pillion_memory::Span;
use pillion_memory::device::Gpu;

use crate::shape::{self, Shape};
use crate::{Builder, DType, Result, error, wire};

/// The regions that the daemon has made for one provider, by id.
#[derive(Default)]
pub struct Rooms(pub LiteMap<u64, Span>);

impl Rooms {
    /// `None` unless all of these bytes lie in one of them.
    pub fn locate(&self, start: *const u8, len: usize, gpu: Option<Gpu>) -> Option<wire::Extent> {
        self.0.iter().filter(|(_, span)| span.gpu() == gpu).find_map(|(&region, span)| {
            let offset = start.addr().checked_sub(span.as_ptr().addr())?;
            (offset.checked_add(len)? <= span.len())
                .then(|| wire::Extent::new(region, offset as u64, len as u64))
        })
    }

    /// A tensor from the other end, whose size fits its type and shape.
    pub fn resolve(&self, tensor: wire::Tensor<'_>) -> Result<(DType, Shape, Span)> {
        let span = tensor.extent().and_then(|extent| {
            let (offset, size) = (shape::to_usize(extent.offset()), shape::to_usize(extent.size()));
            self.0.get(&extent.region())?.slice(offset, size).ok()
        });
        let span = span.ok_or_else(|| error!(ModelError, "it lies in no region of the channel"))?;
        let dtype = tensor.dtype().decode();
        let dtype = dtype.ok_or_else(|| error!(ModelError, "its type is unknown"))?;
        let shape = shape::decode(tensor.shape());
        shape::check_len(dtype, &shape, span.len())?;
        Ok((dtype, shape, span))
    }
}

pub fn encode_tensor(
    builder: &mut Builder,
    name: &str,
    dtype: DType,
    shape: &[usize],
    extent: &wire::Extent,
) -> WIPOffset<wire::Tensor<'static>> {
    let args = wire::TensorArgs {
        name: Some(builder.create_string(name)),
        dtype: wire::DType::encode(dtype),
        shape: Some(shape::encode(builder, shape)),
        extent: Some(extent),
        data: None,
    };
    wire::Tensor::create(builder, &args)
}
