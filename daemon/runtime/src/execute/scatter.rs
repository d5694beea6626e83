//! Puts each request's rows of a run's outputs where its caller will find them.

use std::ops::Range;

use pillion_engine::JobOutput;
use pillion_protocol::{DType, Result};
use pillion_tensor::copy::Rows;
use pillion_tensor::signature::BatchAxis;
use pillion_tensor::{Copier, Tensor};

use super::geometry::{Geometry, SMALL_COPY, share, whole};
use super::worker::Part;
use crate::request::Asked;

pub struct Scatter<'a> {
    pub geometry: Geometry<'a>,
    /// Which outputs are computed, and where they lie.
    pub wanted: &'a [JobOutput],
    pub results: &'a [Tensor],
}

impl Scatter<'_> {
    /// The outputs are in place once `copier` has finished. Adds each part's bytes to `copied`.
    pub fn start(self, parts: &[Part], copied: &mut [usize], copier: &mut Copier) {
        let is_downloaded =
            parts.len() > 1 && self.results.iter().any(|it| it.data.gpu().is_some());
        let mut on_host = vec![None; if is_downloaded { self.results.len() } else { 0 }];
        let mut next = 0;
        for (part, copied) in parts.iter().zip(copied) {
            let in_batch = next..next + part.rows.as_ref().map_or(0, Range::len);
            next = in_batch.end;
            match self.scatter(part, in_batch, &mut on_host, copier) {
                Ok(scattered) => *copied += scattered,
                Err(error) => part.request.fail(error),
            }
        }
    }

    /// Gives the number of bytes copied. `on_host` has a place for a copy of each result, unless
    /// only one part needs them.
    fn scatter(
        &self,
        part: &Part,
        in_batch: Range<usize>,
        on_host: &mut [Option<Tensor>],
        copier: &mut Copier,
    ) -> Result<usize> {
        let (request, mut copied) = (&part.request, 0);
        let first_row = part.rows.as_ref().map_or(0, |rows| rows.start);
        for (slot, (&JobOutput { index, .. }, result)) in
            self.wanted.iter().zip(self.results).enumerate()
        {
            let is_it = |asked: &Asked| asked.index == index;
            let likely = request.outputs.get(slot).is_some_and(is_it).then_some(slot);
            let Some(at) = likely.or_else(|| request.outputs.iter().position(is_it)) else {
                continue;
            };
            let port = &request.signature.outputs[index];
            // Every piece of a split request computes the same.
            if port.batch_axis == BatchAxis::Absent && first_row > 0 {
                continue;
            }
            let axis = self.geometry.rows.and(port.batch_axis.get());
            let mut layout = match axis {
                Some(_) => whole(port, &result.layout, part),
                None => result.layout.clone(),
            };
            if let Some((padding, padded)) = self.geometry.padded {
                let own = padding.measure(&request.inputs).map_or(padded, |(own, _)| own);
                layout = padding.trim(index, &layout, padded, own)?;
            }
            if axis.is_some() && layout.dtype == DType::Bytes {
                let own = result.rows(in_batch.clone())?;
                copied += request.deliver_strings(at, &layout, first_row, own, copier)?;
                continue;
            }
            let size = if layout == result.layout { result.data.len() } else { layout.size()? };
            let mut destination = request.destination(at, &layout, size, result.data.gpu())?;
            let (from, count) = (in_batch.start, in_batch.len());
            let mut rows = axis.map(|axis| Rows { axis, to: first_row, from, count });
            if self.geometry.is_in_place() && rows.take().is_some() {
                destination = share(port, &destination, part)?;
            }
            let own_bytes = || match rows.and(self.geometry.rows) {
                Some(all) => result.data.len() / all.max(1) * count,
                None => result.data.len(),
            };
            let (to, from) = (&destination.data, &result.data);
            let download = from.gpu().filter(|_| to.gpu().is_none() && own_bytes() <= SMALL_COPY);
            copied += match download.zip(on_host.get_mut(slot)) {
                Some((gpu, place)) => {
                    let all = match place {
                        Some(all) => all,
                        None => place.insert(Tensor {
                            data: copier.start_download(gpu, from)?,
                            layout: result.layout.clone(),
                        }),
                    };
                    2 * copier.copy_staged(&destination, all.clone(), rows)
                }
                None if to.is_at(from) => 0,
                None => copier.copy_rows(&destination, result, rows)?,
            };
        }
        Ok(copied)
    }
}
