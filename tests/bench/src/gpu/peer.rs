//! A session of a process's own, bound once to tensors on the GPU and queued on one stream.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pillion_memory::Span;
use pillion_memory::device::Stream;
use pillion_suite::Rig;

use super::subject::Subject;
use super::{cuda, first_gpu, migraphx};

pub trait Engine {
    /// Runs after the work in the stream that it was opened with. It waits for its own work, or
    /// has the stream hold its tensors.
    fn run(&mut self, stream: &mut Stream) -> Result<()>;
}

/// What a peer is opened from.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub subject: &'a Subject,
    pub rows: usize,
    /// The folder for compiled programs, which the peers of one case share.
    pub programs: &'a Path,
}

pub struct Peer {
    engine: Box<dyn Engine>,
    pub stream: Stream,
    pub is_replayed: bool,
}

impl Plan<'_> {
    /// Call it once, before any peer is opened.
    pub fn compile(self, rig: &Rig) -> Result<()> {
        if rig.api == "hip" { migraphx::compile(self, first_gpu(rig)?) } else { Ok(()) }
    }

    pub fn program(self) -> PathBuf {
        self.programs.join(format!("{}-{}.mxr", self.subject.name(), self.rows))
    }
}

impl Peer {
    /// `tensors` lie as the subject's do, and hold valid inputs. A run that the engine cannot
    /// replay is left plain, with the reason on stderr.
    pub fn open(rig: &Rig, plan: Plan<'_>, tensors: &[Span], replays: bool) -> Result<Self> {
        let open = |is_replayed| -> Result<Self> {
            let mut stream = Stream::new(first_gpu(rig)?)?;
            let engine: Box<dyn Engine> = if rig.api == "hip" {
                Box::new(migraphx::Bound::new(plan, tensors, &mut stream, is_replayed)?)
            } else {
                Box::new(cuda::Bound::new(plan, tensors, &stream, is_replayed)?)
            };
            let mut peer = Self { engine, stream, is_replayed };
            // ONNX Runtime captures in its first run.
            peer.run().and_then(|()| peer.finish()).map(|()| peer)
        };
        match open(replays) {
            Err(cause) if replays => {
                eprintln!("the peer cannot replay {}: {cause}", plan.subject.name());
                open(false)
            }
            opened => opened,
        }
    }

    pub fn run(&mut self) -> Result<()> {
        self.engine.run(&mut self.stream)
    }

    /// Leaves the driver alone if there is nothing to wait for, so that it pays for no idle call.
    pub fn finish(&mut self) -> Result<()> {
        if self.stream.has_work() {
            self.stream.wait()?;
        }
        Ok(())
    }
}
