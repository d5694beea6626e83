//! Puts each request's rows of a finished run where its caller will find them.

use std::ops::Range;
use std::time::{Duration, Instant};

use pillion_memory::device::Gpu;
use pillion_protocol::{BatchReason, DType, Fallback, Result};

use super::geometry::{Geometry, share, whole};
use super::{Part, SMALL_COPY};
use crate::engine::Wanted;
use crate::request::Served;
use crate::tensor::{Mover, Tensor};

pub struct Run<'a> {
    pub geometry: Geometry<'a>,
    /// Which outputs were computed, and their results.
    pub wanted: &'a [Wanted],
    pub results: &'a [Tensor],
    /// For each part, the bytes that were copied on the way in.
    pub gathered: &'a [usize],
    pub batch_size: usize,
    pub started: Instant,
    pub compute: Duration,
    pub fallback: Option<Fallback>,
    pub gpu: Option<Gpu>,
}

impl Run<'_> {
    pub fn deliver(self, parts: &[Part], reason: BatchReason, mover: &mut Mover) {
        let (mut next, mut unfinished, is_shared) = (0, Vec::new(), parts.len() > 1);
        let is_downloaded = is_shared && self.gpu.is_some();
        let copies = if is_downloaded { self.results.len() } else { 0 };
        let mut on_host = vec![None; copies];
        for (part, gathered) in parts.iter().zip(self.gathered) {
            let rows = part.rows.as_ref().map(Range::len);
            let in_batch = next..next + rows.unwrap_or(0);
            next = in_batch.end;
            match self.scatter(part, in_batch, &mut on_host, mover) {
                Ok(scattered) => {
                    let Self { batch_size, started, compute, fallback, gpu, .. } = self;
                    let bytes_copied = gathered + scattered;
                    part.request.record(Served {
                        rows,
                        batch_size,
                        reason,
                        started,
                        compute,
                        bytes_copied,
                        fallback,
                        gpu,
                        replay: None,
                    });
                }
                Err(error) => part.request.fail(error),
            }
            if !mover.is_idle() {
                unfinished.push(part);
            }
        }
        if let Err(error) = mover.finish() {
            unfinished.iter().for_each(|part| part.request.fail(error.clone()));
        }
    }

    /// Gives the number of bytes copied. `on_host` has a place for a copy of each result, unless
    /// only one part needs them.
    fn scatter(
        &self,
        part: &Part,
        in_batch: Range<usize>,
        on_host: &mut [Option<Tensor>],
        mover: &mut Mover,
    ) -> Result<usize> {
        let request = &part.request;
        let own_rows = |result: &Tensor| match self.geometry.rows {
            Some(_) => result.rows(in_batch.clone()),
            None => Ok(result.clone()),
        };
        let mut copied = 0;
        for (slot, (&Wanted { index, .. }, result)) in
            self.wanted.iter().zip(self.results).enumerate()
        {
            let Some(at) = request.outputs.iter().position(|asked| asked.index == index) else {
                continue;
            };
            let source = own_rows(result)?;
            let mut layout = whole(source.layout.clone(), part);
            if let Some((padding, padded)) = self.geometry.padded {
                let length = padding.measure(&request.inputs).map_or(padded, |(length, _)| length);
                layout = padding.trim(index, &layout, padded, length)?;
            }
            if layout.dtype == DType::Bytes && layout.rows() != source.layout.rows() {
                let first_row = part.rows.as_ref().map_or(0, |rows| rows.start);
                copied += request.deliver_strings(at, &layout, first_row, source, mover)?;
                continue;
            }
            let size = if layout == source.layout { source.data.len() } else { layout.size()? };
            let destination = request.destination(at, &layout, size, source.data.gpu())?;
            let destination = share(&destination, part)?;
            let (to, from) = (&destination.data, &source.data);
            let is_small_download =
                to.gpu().is_none() && from.gpu().is_some() && from.len() <= SMALL_COPY;
            copied += match on_host.get_mut(slot).filter(|_| is_small_download) {
                Some(Some(result)) => 2 * destination.copy_from(&own_rows(result)?)?,
                Some(place) => {
                    let result = place.insert(Tensor {
                        data: mover.download(&result.data)?,
                        layout: result.layout.clone(),
                    });
                    2 * destination.copy_from(&own_rows(result)?)?
                }
                None if to.is_at(from) => 0,
                None => mover.copy(&destination, &source)?,
            };
        }
        Ok(copied)
    }
}
