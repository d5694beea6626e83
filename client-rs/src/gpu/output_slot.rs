//! Memory for an output that stays on a GPU, and whose size only the run will tell.
//!
//! The client guesses. If that is too little, the output comes by way of the host.

use std::sync::Arc;

use pillion_memory::sync::Mutex;
use pillion_protocol::{DType, ModelInfo, Result, TensorSpec, limits, shape};

use super::pool::Block;
use super::{DeviceTensor, Pool};
use crate::errors::{broken, device_error};
use crate::message::Placed;
use crate::{Device, Model, Response, View};

/// For each of a model's outputs, how large it has lately been where its signature did not tell.
#[derive(Default)]
pub(crate) struct OutputSizes(Mutex<Vec<usize>>);

pub(crate) struct OutputSlot {
    model: Model,
    /// Among the request's outputs.
    at: usize,
    /// Among the model's. The daemon refuses a name that it lacks.
    index: Option<usize>,
    device: Device,
    stream: usize,
    declared: usize,
    block: Option<Arc<Block>>,
}

impl OutputSizes {
    fn get(&self, index: usize) -> usize {
        self.0.lock().get(index).copied().unwrap_or(0)
    }

    /// One large output is slowly forgotten.
    fn update(&self, index: usize, size: usize) {
        let mut sizes = self.0.lock();
        let len = sizes.len().max(index + 1);
        sizes.resize(len, 0);
        sizes[index] = size.max(sizes[index] - sizes[index] / 256);
    }
}

impl OutputSlot {
    #[cold]
    pub fn new(
        model: &Model,
        at: usize,
        name: &str,
        inputs: &[Placed<'_>],
        device: Device,
        stream: usize,
    ) -> Result<Self> {
        model.link.check_open()?;
        let info = model.info();
        let index = info.outputs.iter().position(|spec| spec.name == name);
        let declared = index.and_then(|index| declared_size(info, &info.outputs[index], inputs));
        let declared = declared.unwrap_or(0);
        let guess = declared.max(index.map_or(0, |index| model.sizes.get(index)));
        // The parts of a stream take no places.
        let block = (guess > 0 && !info.streams)
            .then(|| Pool::allocate(&model.link, &device, Some(stream), guess))
            .transpose()?;
        Ok(Self { model: model.clone(), at, index, device, stream, declared, block })
    }

    pub fn view(&self) -> Option<View> {
        self.block.as_ref().and_then(|block| block.view(DType::UInt8, &[block.len()]).ok())
    }

    /// Makes its output in `response` a tensor on the GPU, unless that is byte strings.
    #[cold]
    pub(super) fn settle(&self, response: &mut Response) -> Result<()> {
        let missing = || broken("an output is missing, or does not fit its place");
        let (dtype, shape) = response.extras().layouts.get(self.at).cloned().ok_or_else(missing)?;
        let Some(size) = shape::checked_size(dtype, &shape)? else { return Ok(()) };
        if let Some(index) = self.index {
            self.model.sizes.update(index, if size > self.declared { size } else { 0 });
        }
        let block = match response.own[self.at].1.take() {
            None => self.block.clone().filter(|block| size <= block.len()).ok_or_else(missing)?,
            Some(on_host) => {
                let link = &self.model.link;
                let block = Pool::allocate(link, &self.device, Some(self.stream), size)?;
                // Its last user's stream may be gone by now, so that cannot be waited for alone.
                self.device.0.wait_for_all().map_err(device_error)?;
                block.write(on_host.as_bytes())?;
                response.stats.bytes_copied += size as u64;
                block
            }
        };
        block.truncate(size);
        response.extras().on_device.push((self.at, DeviceTensor::new(block, dtype, shape, size)));
        Ok(())
    }
}

/// Its size, if each free axis has the name of one of an input's.
fn declared_size(info: &ModelInfo, output: &TensorSpec, inputs: &[Placed<'_>]) -> Option<usize> {
    let length_of = |axis: &String| {
        inputs.iter().find_map(|input| {
            let spec = info.inputs.iter().find(|spec| spec.name == input.name)?;
            input.shape.get(spec.axis_names.iter().position(|other| other == axis)?).copied()
        })
    };
    let mut size = output.dtype?.size()?;
    for (at, &length) in output.shape.as_ref()?.iter().enumerate() {
        let named = || length_of(output.axis_names.get(at).filter(|axis| !axis.is_empty())?);
        size = size.checked_mul(usize::try_from(length).ok().or_else(named)?)?;
    }
    Some(size).filter(|&size| size <= limits::TENSOR_BYTES)
}
