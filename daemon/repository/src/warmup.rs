//! The requests of `model_warmup`.

use pillion_protocol::{DType, Result, error, fail, shape};
use pillion_tensor::{Layout, Tensor, about, values};

use super::listing::Listing;
use super::{folders, ports};
use crate::proto::Warmup;
use crate::proto::warmup::Input;
use crate::proto::warmup::input::Data;

const RUNS: usize = 10_000;
const SAMPLE_BYTES: usize = 1 << 30;

/// Each request's inputs by name, and how often it is run.
pub fn samples(listing: &Listing) -> impl Iterator<Item = Result<(Vec<(&str, Tensor)>, usize)>> {
    listing.config.model_warmup.iter().map(|sample| {
        let inputs = sample.inputs.iter().map(|(name, input)| {
            let tensor = tensor(listing, sample, input)
                .map_err(|it| about(format_args!("input {name:?}"), it));
            Ok((name.as_str(), tensor?))
        });
        Ok((inputs.collect::<Result<_>>()?, (sample.count as usize).clamp(1, RUNS)))
    })
}

fn tensor(listing: &Listing, sample: &Warmup, input: &Input) -> Result<Tensor> {
    let dtype =
        ports::dtype(input.data_type).ok_or_else(|| error!(ModelError, "it has no `data_type`"))?;
    let rows = (listing.config.max_batch_size > 0).then_some(sample.batch_size.max(1) as usize);
    let dims = input.dims.iter().map(|&axis| shape::to_usize(axis.cast_unsigned()));
    let layout = Layout { dtype, shape: rows.into_iter().chain(dims).collect() };
    // An empty string takes the four bytes of its length.
    let size = shape::checked_size(dtype, &layout.shape)?.unwrap_or(4 * layout.elements());
    if size > SAMPLE_BYTES {
        fail!(ModelError, "{layout} is larger than {SAMPLE_BYTES} bytes");
    }
    let bytes = match &input.data {
        Some(Data::InputDataFile(name)) => {
            let file = folders::inside(&listing.folder().join("warmup"), name)
                .map_err(|it| error!(ModelError, "{it}"))?;
            let row = std::fs::read(&file)
                .map_err(|it| error!(ModelError, "cannot read {file:?}: {it}"))?;
            let rows = rows.unwrap_or(1);
            if row.len().saturating_mul(rows) > SAMPLE_BYTES {
                fail!(ModelError, "{rows} rows of {file:?} are larger than {SAMPLE_BYTES} bytes");
            }
            row.repeat(rows)
        }
        // Random integers would be refused as indices.
        Some(Data::RandomData(_)) if dtype != DType::Bytes => (0..layout.elements())
            .flat_map(|_| values::encode(dtype, 2.0 * fastrand::f64()))
            .collect(),
        _ => vec![0; size],
    };
    Tensor::from_bytes(layout, &bytes)
}
