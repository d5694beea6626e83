//! Copies, fills, and the writing of one word.

use crate::access::{Access, Place, Rows};
use crate::operation::{Action, Operation};
use crate::{Api, Error, Gpu, Result, is_set};

impl Gpu {
    /// Queues a copy. With pageable memory, it also waits for it, unless it is captured.
    ///
    /// # Safety
    /// Host memory among the rows must be fit for the copy until it is done.
    pub unsafe fn copy(&'static self, to: Rows, from: Rows, stream: usize) -> Result {
        if to.width == 0 || to.height == 0 {
            return Ok(());
        }
        if to.start == 0 || from.start == 0 {
            return Err(Error::InvalidValue);
        }
        let uses = [(to, true), (from, false)];
        let (ends, is_captured) = {
            let mut state = self.state.lock();
            let stream = self.find_stream(&mut state, stream)?;
            let device = state.stream(stream).device;
            let ends =
                uses.map(|(rows, is_written)| self.resolve(&state, device, rows, is_written));
            (ends, state.capture_of(stream).is_some())
        };
        let is_pageable = ends.iter().any(|end| matches!(end.place, Place::Pageable));
        let detail = self.direction(ends).to_owned() + if is_pageable { " pageable" } else { "" };
        let blocks = is_pageable && !is_captured;
        if blocks {
            self.check_may_block(&format!("the copy {detail}"));
        }
        let copy = Operation { action: Action::Copy, uses: uses.into(), detail };
        self.submit(stream, copy, Error::InvalidValue)?;
        if !blocks {
            return Ok(());
        }
        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let end = state.stream(stream).clock.clone();
        self.wait(&mut state, &end)
    }

    pub fn fill(&'static self, address: usize, value: u8, bytes: usize, stream: usize) -> Result {
        if bytes == 0 {
            return Ok(());
        }
        let uses = vec![(Rows::one(address, bytes), true)];
        let fill = Operation { action: Action::Fill(value), uses, detail: "fill".to_owned() };
        self.submit(stream, fill, Error::LaunchFailure)
    }

    /// Writes a word once the stream's earlier work is done, and never after a fault.
    pub fn signal(&'static self, stream: usize, address: usize, value: u32) -> Result {
        let is_known = self.addresses.contains(address) || self.is_pinned(address);
        if !is_known || !address.is_multiple_of(4) {
            return Err(Error::InvalidValue);
        }
        if self.api == Api::Hip && self.capture_status(stream)? != 0 {
            self.machine.violation("HIP does not record a signal in a capture, but writes it now");
        }
        let uses = vec![(Rows::one(address, 4), true)];
        let signal = Operation { action: Action::Signal(value), uses, detail: value.to_string() };
        self.submit(stream, signal, Error::InvalidValue)
    }

    pub fn check_may_block(&self, what: &str) {
        if is_set("STAND_IN_FORBID_PAGEABLE") {
            self.machine.violation(format!("{what} blocks its caller"));
        }
    }

    /// Between two devices the runtime needs no peer access, so a stream on either will do.
    fn direction(&self, [to, from]: [Access; 2]) -> &'static str {
        use Place::Device;
        let (direction, is_reachable) = match (from.place, to.place) {
            (Device { block: from, is_reachable: a }, Device { block: to, is_reachable: b }) => {
                if from.entry.device == to.entry.device {
                    ("d2d", a && b)
                } else {
                    ("peer", a || b)
                }
            }
            (Device { is_reachable, .. }, _) => ("d2h", is_reachable),
            (_, Device { is_reachable, .. }) => ("h2d", is_reachable),
            _ => ("h2h", true),
        };
        if !is_reachable {
            self.machine.violation(format!("copy {direction} touches another device's memory"));
        }
        direction
    }
}
