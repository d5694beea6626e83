//! A tensor in a program's own GPU memory, registered by IPC handle.

use pillion::{Client, DType, Device, View};
use pillion_memory::device::{Api, Gpu, Stream};
use pillion_memory::{Runs, Span};

use crate::Rig;

/// How far into its allocation a tensor lies, unless a test says otherwise.
const OFFSET: usize = 512;

pub struct OnDevice {
    pub view: View,
    pub span: Span,
    pub gpu: Gpu,
}

impl Rig {
    pub fn gpus(&self) -> &'static [Gpu] {
        if self.api == "cuda" { Api::Cuda } else { Api::Hip }.gpus().unwrap()
    }
}

impl OnDevice {
    /// It holds junk.
    pub fn empty(client: &Client, gpu: Gpu, dtype: DType, shape: &[usize]) -> Self {
        Self::at(OFFSET, client, gpu, dtype, shape)
    }

    pub fn at(offset: usize, client: &Client, gpu: Gpu, dtype: DType, shape: &[usize]) -> Self {
        let size = shape.iter().product::<usize>() * dtype.size().unwrap();
        let span = gpu.allocate(offset + size).unwrap().slice(offset, size).unwrap();
        let region =
            client.register_device(&Self::device(gpu), span.as_ptr().cast(), size).unwrap();
        Self { view: region.view(0, dtype, shape).unwrap(), span, gpu }
    }

    pub fn floats(client: &Client, gpu: Gpu, shape: &[usize], values: &[f32]) -> Self {
        Self::empty(client, gpu, DType::Float32, shape)
            .holding(values.iter().map(|value| value.to_le_bytes()))
    }

    pub fn integers(client: &Client, gpu: Gpu, shape: &[usize], values: &[i64]) -> Self {
        Self::empty(client, gpu, DType::Int64, shape)
            .holding(values.iter().map(|value| value.to_le_bytes()))
    }

    pub fn device(gpu: Gpu) -> Device {
        Device::open(&format!("{}:{}", gpu.description().api.name(), gpu.description().pci))
            .unwrap()
    }

    pub fn holding(self, elements: impl IntoIterator<Item: IntoIterator<Item = u8>>) -> Self {
        self.start_writing(elements).wait().unwrap();
        self
    }

    /// Gives the stream that has the copy.
    pub fn start_writing(
        &self,
        elements: impl IntoIterator<Item: IntoIterator<Item = u8>>,
    ) -> Stream {
        let staged = self.gpu.allocate_pinned(self.span.len()).unwrap();
        staged.write(0, &elements.into_iter().flatten().collect::<Vec<_>>()).unwrap();
        let mut stream = Stream::new(self.gpu).unwrap();
        stream.copy(&self.span, &staged, Runs::one(0, 0, staged.len())).unwrap();
        stream
    }

    pub fn read(&self) -> Vec<f32> {
        let staged = self.gpu.allocate_pinned(self.span.len()).unwrap();
        let mut stream = Stream::new(self.gpu).unwrap();
        stream.copy(&staged, &self.span, Runs::one(0, 0, staged.len())).unwrap();
        stream.wait().unwrap();
        staged.to_vec().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }
}
