//! Implicit state, and its first value.

use std::io::Read;
use std::sync::Arc;

use pillion_protocol::{DType, Result, error, fail, limits, shape, strings};
use pillion_tensor::signature::Port;
use pillion_tensor::{Layout, Tensor};

use crate::listing::Listing;
use crate::proto::sequence_batching;
use crate::proto::sequence_batching::initial_state::Data;
use crate::{folders, ports};

/// It travels with the model's load.
const FILE_BYTES: usize = 16 << 20;

pub struct State {
    pub input: String,
    pub output: String,
    /// Of its first value.
    pub(super) layout: Layout,
    /// In the model's folder `initial_state`. With none, it starts as zeros.
    pub(super) file: Option<String>,
}

impl State {
    pub(super) fn new(written: &sequence_batching::State, has_rows: bool) -> Result<Self> {
        let sequence_batching::State { input_name, output_name, data_type, dims, .. } = written;
        let Some(dtype) = ports::dtype(*data_type) else {
            fail!(ModelError, "it has no `data_type`")
        };
        Port::described(output_name, None, None)?;
        let port = Port::described(input_name, Some(dtype), Some(dims))?;
        let (first, file) = match &written.initial_state[..] {
            [] => (port.layout(|_, _| Some(1)), None),
            [first] if first.data_type != *data_type => {
                fail!(ModelError, "its `initial_state` has another `data_type`")
            }
            [first] => {
                let file = match &first.data {
                    Some(Data::DataFile(file)) => Some(file.clone()),
                    Some(Data::ZeroData(_)) => None,
                    None => {
                        fail!(ModelError, "its `initial_state` needs `zero_data` or `data_file`")
                    }
                };
                let given = Port::described(input_name, Some(dtype), Some(&first.dims))?;
                (given.layout(|_, _| None).filter(|it| port.accepts(it)), file)
            }
            _ => fail!(ModelError, "it has at most one `initial_state`"),
        };
        let unfit =
            || error!(ModelError, "its `initial_state` needs fixed `dims` that fit {dims:?}");
        let mut layout = first.ok_or_else(unfit)?;
        layout.shape.insert_many(0, has_rows.then_some(1));
        let state = Self { input: input_name.clone(), output: output_name.clone(), layout, file };
        if state.size_of_zeros()? > limits::PRIVATE_BYTES {
            fail!(ModelError, "its first value has at most {} bytes", limits::PRIVATE_BYTES);
        }
        Ok(state)
    }

    pub(super) fn fit(&mut self, input: &Port, output: &Port) -> Result<()> {
        if input.shape.as_ref().is_some_and(Vec::is_empty) && self.layout.elements() == 1 {
            self.layout.shape.clear();
        }
        if output.dtype.is_some_and(|dtype| dtype != self.layout.dtype) {
            fail!(ModelError, "it is {}, but the model gives {}", self.layout, output.spec());
        }
        input.check(&self.layout)
    }

    pub fn first_value(&self, listing: &Listing) -> Result<Tensor> {
        let zeros = || self.size_of_zeros().map(|size| vec![0; size].into());
        let bytes = listing.initial_state.get(&self.input).cloned().map_or_else(zeros, Ok)?;
        Tensor::from_bytes(self.layout.clone(), &bytes)
    }

    /// As in Triton, a file may be longer than its tensor.
    pub(super) fn read(&self, listing: &Listing, name: &str) -> Result<Arc<[u8]>> {
        let folder = listing.folder().join("initial_state");
        let path = folders::inside(&folder, name).map_err(|it| error!(ModelError, "{it}"))?;
        let (size, mut bytes) =
            (shape::checked_size(self.layout.dtype, &self.layout.shape)?, Vec::new());
        if !path.is_file() {
            fail!(ModelError, "there is no file {path:?}");
        }
        let most = size.unwrap_or(usize::MAX).min(FILE_BYTES + 1) as u64;
        (std::fs::File::open(&path).and_then(|file| file.take(most).read_to_end(&mut bytes)))
            .map_err(|cause| error!(ModelError, "cannot read {path:?}: {cause}"))?;
        match size {
            _ if bytes.len() > FILE_BYTES => {
                fail!(ModelError, "{path:?} is over {FILE_BYTES} bytes")
            }
            Some(size) if bytes.len() < size => {
                fail!(
                    ModelError,
                    "{} takes {size} bytes, but {path:?} has {}",
                    self.layout,
                    bytes.len()
                )
            }
            Some(_) => {}
            None => drop(strings::split(&bytes, self.layout.elements())?),
        }
        Ok(bytes.into())
    }

    /// An empty string takes the four bytes of its length.
    fn size_of_zeros(&self) -> Result<usize> {
        let Layout { dtype, shape } = &self.layout;
        let dtype = if *dtype == DType::Bytes { DType::UInt32 } else { *dtype };
        Ok(shape::checked_size(dtype, shape)?.unwrap_or(0))
    }
}
