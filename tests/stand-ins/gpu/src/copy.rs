//! Copies and fills.

use std::ptr;

use stand_in_machine::Event;

use crate::access::{Access, Place, Rows};
use crate::worker::Job;
use crate::{Error, Gpu, Result, State, is_set};

impl Gpu {
    /// Queues a copy. With pageable memory, it also waits for it.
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
        let plan = |state: &mut State| {
            let stream = self.find_stream(state, stream)?;
            let device = state.stream(stream).device;
            let ends =
                [self.resolve(state, device, to, true), self.resolve(state, device, from, false)];
            Ok((stream, device, ends))
        };
        let (_, device, ends) = plan(&mut self.state.lock())?;
        let is_pageable = ends.iter().any(|end| matches!(end.place, Place::Pageable));
        let detail = self.direction(ends).to_owned() + if is_pageable { " pageable" } else { "" };
        if is_pageable {
            self.check_may_block(&format!("the copy {detail}"));
        }
        let pointers = [to.start, from.start];
        let places = pointers.map(|pointer| self.state.lock().place_at(pointer));
        let event = |point| {
            let event = Event::new(point).device(device).bytes(to.width * to.height);
            event.pointers(pointers).places(places).detail(&detail)
        };
        self.pass(event("copy"), Error::InvalidValue)?;

        let run = Box::new(|ends: Option<&[Access]>| {
            let Some([to, from]) = ends else { return };
            for (to, from) in to.rows.each().zip(from.rows.each()) {
                // SAFETY: `resolve` has checked device and pinned memory; the caller vouches for the rest.
                unsafe { ptr::copy(from.start as *const u8, to.start as *mut u8, to.len()) };
            }
        });
        // Anything may have been freed while the event was held.
        let mut state = self.state.lock();
        let (stream, _, ends) = plan(&mut state)?;
        let job = Job::OnDevice { announcement: event("copy_runs"), run };
        let end = self.enqueue(&mut state, stream, format!("copy {detail}"), ends.into(), job);
        if is_pageable { self.wait(&mut state, &end) } else { Ok(()) }
    }

    pub fn fill(&'static self, address: usize, value: u8, bytes: usize, stream: usize) -> Result {
        if bytes == 0 {
            return Ok(());
        }
        let run = Box::new(move |accesses: Option<&[Access]>| {
            let Some([access]) = accesses else { return };
            // SAFETY: a kernel's accesses are checked to lie in device or pinned memory.
            unsafe { (access.rows.start as *mut u8).write_bytes(value, bytes) };
        });
        self.queue_kernel(
            stream,
            ["fill", "fill_runs"],
            "fill",
            &[(Rows::one(address, bytes), true)],
            run,
        )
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
