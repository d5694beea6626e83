//! Puts each request's rows of a run's outputs where its caller will find them.

use std::ops::Range;

use pillion_engine::JobOutput;
use pillion_protocol::{DType, Result};
use pillion_tensor::{Copier, Tensor};

use super::geometry::{Geometry, SMALL_COPY, share, whole};
use super::worker::Part;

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
        let request = &part.request;
        let own_rows = |result: &Tensor| match self.geometry.rows {
            Some(_) => result.rows(in_batch.clone()),
            None => Ok(result.clone()),
        };
        let mut copied = 0;
        for (slot, (&JobOutput { index, .. }, result)) in
            self.wanted.iter().zip(self.results).enumerate()
        {
            let Some(at) = request.outputs.iter().position(|asked| asked.index == index) else {
                continue;
            };
            let source = own_rows(result)?;
            let mut layout = whole(source.layout.clone(), part);
            if let Some((padding, padded)) = self.geometry.padded {
                let own = padding.measure(&request.inputs).map_or(padded, |(own, _)| own);
                layout = padding.trim(index, &layout, padded, own)?;
            }
            if layout.dtype == DType::Bytes && layout.rows() != source.layout.rows() {
                let first_row = part.rows.as_ref().map_or(0, |rows| rows.start);
                copied += request.deliver_strings(at, &layout, first_row, source, copier)?;
                continue;
            }
            let size = if layout == source.layout { source.data.len() } else { layout.size()? };
            let destination = request.destination(at, &layout, size, source.data.gpu())?;
            let destination = share(&destination, part)?;
            let (to, from) = (&destination.data, &source.data);
            let download = from.gpu().filter(|_| to.gpu().is_none() && from.len() <= SMALL_COPY);
            copied += match download.zip(on_host.get_mut(slot)) {
                Some((gpu, place)) => {
                    let all = match place {
                        Some(all) => all,
                        None => place.insert(Tensor {
                            data: copier.start_download(gpu, &result.data)?,
                            layout: result.layout.clone(),
                        }),
                    };
                    2 * copier.copy_staged(&destination, own_rows(all)?)
                }
                None if to.is_at(from) => 0,
                None => copier.copy(&destination, &source)?,
            };
        }
        Ok(copied)
    }
}
