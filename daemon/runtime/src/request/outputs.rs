//! Where a request's outputs go.

use pillion_memory::Span;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, Stats, fail};
use pillion_tensor::{Copier, Layout, Tensor, memory_error};

use super::checks;
use super::sink::{Asked, Home, Placed, Room, StepTally};
use super::state::{Piece, Request};

impl Request {
    /// The place of output `at`, if it turns out to have `layout`. It is made on `gpu`.
    pub fn offer(&self, at: usize, layout: &Layout, gpu: Option<Gpu>) -> Option<Tensor> {
        self.place(Room { at, layout, size: layout.size().ok()?, gpu, is_real: false }).ok()
    }

    /// The place of output `at`, now that its layout and size are known.
    pub fn destination(
        &self,
        at: usize,
        layout: &Layout,
        size: usize,
        gpu: Option<Gpu>,
    ) -> Result<Tensor> {
        self.place(Room { at, layout, size, gpu, is_real: true })
    }

    /// Gives it all of its outputs, from work that was not a batch of its own, or else fails it.
    pub fn fill<'a>(
        &self,
        outputs: impl IntoIterator<Item = &'a Tensor>,
        mut stats: Stats,
        compute_us: f64,
        steps: Vec<StepTally>,
    ) {
        match self.deliver_all(outputs) {
            Ok(copied) => {
                stats.bytes_copied += copied as u64;
                self.record_whole(stats, compute_us, steps);
            }
            Err(error) => self.fail(error),
        }
    }

    /// Puts each output that was asked for in its place, unless it lies there. Gives the bytes copied.
    pub fn deliver_all<'a>(&self, outputs: impl IntoIterator<Item = &'a Tensor>) -> Result<usize> {
        Copier::with(|copier| {
            let deliver = |(at, output): (usize, &Tensor)| {
                let from = &output.data;
                let to = self.destination(at, &output.layout, from.len(), from.gpu())?;
                if to.data.is_at(from) { Ok(0) } else { copier.copy(&to, output) }
            };
            outputs.into_iter().enumerate().map(deliver).sum()
        })
    }

    /// Delivers some rows of byte strings, of an output that has `layout` in all.
    pub fn deliver_strings(
        &self,
        at: usize,
        layout: &Layout,
        first_row: usize,
        rows: Tensor,
        copier: &mut Copier,
    ) -> Result<usize> {
        let mut state = self.state.lock();
        state.pieces.push(Piece { at, first_row, rows });
        let own = state.pieces.iter().filter(|piece| piece.at == at);
        if Some(own.filter_map(|piece| piece.rows.layout.rows()).sum()) != layout.rows() {
            return Ok(0);
        }
        let mut pieces: Vec<_> = state.pieces.extract_if(.., |piece| piece.at == at).collect();
        drop(state);
        pieces.sort_by_key(|piece| piece.first_row);
        if let Some(odd) = pieces.iter().find(|it| it.rows.layout.shape[1..] != layout.shape[1..]) {
            fail!(ModelError, "{}", self.disagreement(at, &odd.rows.layout, layout));
        }
        let spans = pieces.iter().map(|piece| &piece.rows.data);
        let to = self.destination(at, layout, spans.clone().map(Span::len).sum(), None)?;
        copier.join(&to.data, spans)
    }

    pub fn place(&self, room: Room<'_>) -> Result<Tensor> {
        let Room { at, layout, size, is_real, .. } = room;
        let name = &self.signature.outputs[self.outputs[at].index].name;
        let slot = &mut self.state.lock().placed[at];
        match slot {
            Some((placed, was_real)) if placed.tensor.layout == *layout => {
                *was_real |= is_real;
                return Ok(placed.tensor.clone());
            }
            Some((placed, true)) => {
                fail!(ModelError, "{}", self.disagreement(at, &placed.tensor.layout, layout))
            }
            _ => {}
        }
        let Asked { place, expected, .. } = &self.outputs[at];
        if let Some(expected) = expected.as_ref().filter(|&expected| expected != layout) {
            fail!(
                InvalidRequest,
                "output {name:?}: the model gives {layout}, but {expected} was asked for"
            );
        }
        let place = place.as_ref().filter(|place| size <= place.len() || !self.ticket.may_move);
        let (data, home) = match place {
            Some(place) if place.len() < size => fail!(
                InvalidRequest,
                "output {name:?}: {layout} takes {size} bytes, but its place has {}",
                place.len()
            ),
            Some(place) => {
                checks::check_alignment(place, layout.dtype)?;
                (place.slice(0, size).map_err(memory_error)?, Home::Given)
            }
            None if size <= self.inline_limit => {
                (Span::private(size).map_err(memory_error)?, Home::Inline)
            }
            None => self.sink.make_room(self.ticket, room)?,
        };
        let tensor = Tensor { layout: layout.clone(), data };
        *slot = Some((Placed { tensor: tensor.clone(), home }, is_real));
        Ok(tensor)
    }

    fn disagreement(&self, at: usize, one: &Layout, other: &Layout) -> String {
        let name = &self.signature.outputs[self.outputs[at].index].name;
        format!(
            "output {name:?} is {one} for some rows and {other} for others; set max_batch above the \
             request's rows"
        )
    }
}
