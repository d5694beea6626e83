//! What a program holds on its GPU, and how its runs are tied to the caller's stream.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::hip::{self, Device, Memory};
use crate::layout::{Home, Layout};
use crate::signature::{Origin, Signature};
use crate::{MACHINE, release};

pub const SCRATCH_BYTES: usize = 4096;

pub struct Context {
    pub device: Device,
    /// Every run writes it, so HIP notices two runs that nothing orders.
    pub scratch: Memory,
    /// Only takes up the room: the values stay with ONNX Runtime.
    pub weights: Memory,
    /// The constant outputs, by index.
    pub literals: BTreeMap<usize, Memory>,
    begin_event: usize,
    finish_event: usize,
    streams: Mutex<Streams>,
}

#[derive(Default)]
struct Streams {
    private: Option<usize>,
    /// From 7.2.3, the caller's stream from the start of a run until it ends well.
    borrowed: Option<usize>,
}

/// A stream as `run_async` takes it.
pub struct Queue {
    pub stream: usize,
    pub type_name: String,
}

impl Queue {
    fn checked(&self) -> Result<usize> {
        if self.type_name == "ihipStream_t" {
            return Ok(self.stream);
        }
        let text = format!("any_ptr: type mismatch: {} != ihipStream_t", self.type_name);
        Err(Error::new("include/migraphx/any_ptr.hpp", "get", text))
    }
}

fn borrows_streams() -> bool {
    release() >= (7, 2, 3)
}

impl Context {
    pub fn new(signature: &Signature, layout: &Layout, weight_bytes: usize) -> Result<Context> {
        let device = Device::current()?;
        let scratch = Memory::allocate(SCRATCH_BYTES)?;
        hip::synchronize_device()?;
        let weights = Memory::allocate(weight_bytes.max(1))?;
        let mut literals = BTreeMap::new();
        for (index, output) in signature.outputs.iter().enumerate() {
            if let Origin::Constant(values) = &output.origin
                && layout.results[index].home == Home::Literal
            {
                literals.insert(index, Memory::upload(values.clone())?);
            }
        }
        let (mut begin_event, mut finish_event) = (0, 0);
        hip::create_event(&mut begin_event, hip::DISABLE_TIMING)?;
        hip::create_event(&mut finish_event, hip::DISABLE_TIMING)?;
        let streams = Mutex::default();
        Ok(Context { device, scratch, weights, literals, begin_event, finish_event, streams })
    }

    /// Where work goes now. Only the way to the private stream switches the thread's device.
    pub fn stream(&self) -> Result<usize> {
        let mut streams = self.streams.lock();
        if let Some(stream) = streams.borrowed {
            if Device::current()? != self.device {
                MACHINE.violation("a program runs on the caller's stream with another GPU current");
            }
            return Ok(stream);
        }
        hip::set_device(self.device.ordinal)?;
        if streams.private.is_none() {
            let mut stream = 0;
            hip::create_stream(&mut stream, hip::NON_BLOCKING)?;
            streams.private = Some(stream);
        }
        Ok(streams.private.unwrap())
    }

    pub fn open(&self, queue: &Queue) -> Result {
        if !borrows_streams() {
            hip::record_event(self.begin_event, queue.checked()?)?;
            return hip::wait_for_event(self.stream()?, self.begin_event, 0);
        }
        let mut streams = self.streams.lock();
        if streams.borrowed.is_none() && queue.stream != 0 {
            streams.borrowed = Some(queue.checked()?);
        }
        Ok(())
    }

    pub fn close(&self, queue: &Queue) -> Result {
        if borrows_streams() {
            self.streams.lock().borrowed = None;
            return Ok(());
        }
        hip::record_event(self.finish_event, self.stream()?)?;
        hip::wait_for_event(queue.stream, self.finish_event, 0)
    }

    pub fn finish(&self) -> Result {
        let Streams { private, borrowed } = *self.streams.lock();
        let Some(stream) = borrowed.or(private) else { return Ok(()) };
        hip::set_device(self.device.ordinal)?;
        hip::synchronize_stream(stream)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = hip::destroy_event(self.begin_event);
        let _ = hip::destroy_event(self.finish_event);
        let _ = self.streams.get_mut().private.map(hip::destroy_stream);
    }
}
