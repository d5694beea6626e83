//! Kernels: host functions that compute, and real code objects that do not.

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use stand_in_machine::{Buffer, Event, Kernel};

use crate::access::{Access, Place, Rows};
use crate::pages::PAGE;
use crate::worker::{Job, Run};
use crate::{Error, Gpu, Result, State};

const POINTS: [&str; 2] = ["launch", "kernel"];

/// The bytes that real GPU code is given.
#[derive(Clone, Copy)]
pub enum Arguments<'a> {
    /// Whatever looks like a device address is one, and must be valid.
    Packed(&'a [u8]),
    /// Padding may hold scraps of old pointers, so only those into live memory count.
    Padded(&'a [u8]),
}

impl Gpu {
    /// The body of `stand_in_launch`.
    ///
    /// # Safety
    /// `name` is a C string, and `buffers` has `count` elements.
    pub unsafe fn launch(
        &'static self,
        stream: usize,
        name: *const c_char,
        buffers: *const Buffer,
        count: usize,
        kernel: Kernel,
        context: usize,
    ) -> Result {
        // SAFETY: as the caller says.
        let (name, buffers) = unsafe {
            let buffers = if count == 0 { &[] } else { slice::from_raw_parts(buffers, count) };
            (CStr::from_ptr(name).to_string_lossy(), buffers)
        };
        let uses =
            buffers.iter().map(|it| (Rows::one(it.pointer as usize, it.bytes), it.is_written));
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.bytes).collect();
        let run = Box::new(move |accesses: Option<&[Access]>| {
            let Some(accesses) = accesses else {
                return kernel(context as *mut c_void, ptr::null());
            };
            // An empty buffer has no access, and gets an address that is merely aligned.
            let mut starts = accesses.iter().map(|access| access.rows.start);
            let host =
                sizes.iter().map(|&bytes| if bytes == 0 { PAGE } else { starts.next().unwrap() });
            let host: Vec<_> = host.map(|address| address as *mut u8).collect();
            kernel(context as *mut c_void, host.as_ptr());
        });
        self.queue_kernel(stream, POINTS, &name, &uses.collect::<Vec<_>>(), run)
    }

    /// Queues real GPU code, which is not run. Each pointer counts as a read of one byte.
    pub fn launch_code(&'static self, stream: usize, name: &str, arguments: Arguments) -> Result {
        let is_pointer = |&word: &usize| match arguments {
            Arguments::Packed(_) => self.addresses.contains(word) || self.is_pinned(word),
            Arguments::Padded(_) => self.address_range(word).is_ok(),
        };
        let (Arguments::Packed(bytes) | Arguments::Padded(bytes)) = arguments;
        let words = bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        let uses: Vec<_> =
            words.filter(is_pointer).map(|word| (Rows::one(word, 1), false)).collect();
        self.queue_kernel(stream, POINTS, name, &uses, Box::new(|_| {}))
    }

    /// `uses` says where the kernel reaches, and whether it writes there.
    pub(crate) fn queue_kernel(
        &'static self,
        stream: usize,
        [when_queued, when_run]: [&str; 2],
        name: &str,
        uses: &[(Rows, bool)],
        run: Run,
    ) -> Result {
        let (device, places): (_, Vec<_>) = {
            let mut state = self.state.lock();
            let stream = self.find_stream(&mut state, stream)?;
            let places = uses.iter().map(|(rows, _)| state.place_at(rows.start)).collect();
            (state.stream(stream).device, places)
        };
        let event = |point| {
            let bytes = uses.iter().fold(0, |sum, (rows, _)| rows.width.saturating_add(sum));
            let pointers = uses.iter().map(|(rows, _)| rows.start);
            let event = Event::new(point).device(device).bytes(bytes).detail(name);
            event.pointers(pointers).places(places.iter().copied())
        };
        self.pass(event(when_queued), Error::LaunchFailure)?;

        let mut state = self.state.lock();
        let stream = self.find_stream(&mut state, stream)?;
        let used = uses.iter().filter(|(rows, _)| rows.width > 0);
        let accesses = used.map(|&used| self.reach(&state, device, name, used)).collect();
        let job = Job::OnDevice { announcement: event(when_run), run };
        self.enqueue(&mut state, stream, format!("kernel {name}"), accesses, job);
        Ok(())
    }

    fn reach(
        &self,
        state: &State,
        device: usize,
        name: &str,
        (rows, is_written): (Rows, bool),
    ) -> Access {
        let access = self.resolve(state, device, rows, is_written);
        let what = match access.place {
            Place::Device { is_reachable: false, .. } => "another device's memory",
            Place::Pinned { is_reachable: false } => {
                "pinned memory, but not by this device's address for it"
            }
            Place::Pageable => "host memory that is not pinned",
            _ => return access,
        };
        self.machine.violation(format!("kernel {name} is given {:#x}, which is {what}", rows.start))
    }
}
