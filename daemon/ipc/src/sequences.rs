//! One connection's sequences, by the numbers that its client gave them.

use std::collections::BTreeMap;
use std::sync::Arc;

use pillion_models::{Found, Models};
use pillion_protocol::{Result, fail, limits, wire};
use pillion_runtime::sequence::{Sequence, lost};
use pillion_tensor::about;

use super::infer::decode_input;
use super::peer::Peer;
use super::regions::Regions;

/// One that has ended stays until its client ends it too, so that each call is told why.
#[derive(Default)]
pub struct Sequences(BTreeMap<u64, Arc<Sequence>>);

impl Sequences {
    pub fn start(
        &mut self,
        infer: wire::Infer<'_>,
        (models, model): (&Models, Found<'_>),
        regions: &Regions,
        peer: &Peer,
    ) -> Result<()> {
        let (number, limit) = (infer.sequence(), limits::SEQUENCES);
        if number == 0 || self.0.contains_key(&number) {
            fail!(InvalidRequest, "a new sequence needs a number above 0 that no other has");
        } else if self.0.len() >= limit {
            fail!(Overloaded, "a connection has at most {limit} sequences; close one");
        } else if infer.outputs().is_some_and(|outputs| !outputs.is_empty()) {
            fail!(InvalidRequest, "starting a sequence gives no outputs");
        }
        let initial = infer.inputs().into_iter().flatten().map(|input| {
            let (name, decoded) = (input.name(), decode_input(input, regions, peer));
            let (layout, data) = decoded.map_err(|it| about(format_args!("state {name:?}"), it))?;
            Ok((name, layout, data))
        });
        let setup = models.sequence_setup(model, model.state()?, peer.account(), &peer.sequences);
        self.0.insert(number, Sequence::start(setup, initial)?);
        Ok(())
    }

    /// `None` for 0, which a request has outside any sequence.
    #[inline]
    pub fn get(&self, number: u64) -> Result<Option<&Arc<Sequence>>> {
        if number == 0 {
            return Ok(None);
        }
        let gone = || lost(format_args!("the daemon has restarted, or the connection has ended"));
        let sequence = self.0.get(&number).ok_or_else(gone)?;
        sequence.check_live().map(|()| Some(sequence))
    }

    pub fn undo(&self, number: u64, request: u64) {
        self.0.get(&number).into_iter().for_each(|sequence| sequence.undo(request));
    }

    pub fn end(&mut self, number: u64) {
        self.0.remove(&number);
    }
}
