//! The provider's end of its channel. It is read and written by one thread, which blocks.

use std::os::fd::{AsFd, OwnedFd};

use pillion_memory::device::{Gpu, Stream};
use pillion_memory::{Error as MemoryError, Region, Runs, Span};
use pillion_protocol::channel::Rooms;
use pillion_protocol::shape::Shape;
use pillion_protocol::{
    Body, Builder, Envelope, Error, Fill, Frame, Receiver, Result, Sender, body, device, error,
    fail, shape, wire,
};
use rustix::event::{PollFd, PollFlags};

use super::keeping::{InputLoans, OutputRoom};
use super::tensor::BatchTensor;
use crate::errors::{broken, device_error, out_of_memory};
use crate::event_fd::EventFd;

/// The id of every `NeedRoom`.
const ROOM: u64 = 1;

pub(super) struct Channel {
    socket: OwnedFd,
    sender: Sender,
    receiver: Receiver,
    pub gpu: Option<Gpu>,
    pub rooms: Rooms,
    loans: InputLoans,
    /// On the host, and on the GPU.
    pub outputs: [OutputRoom; 2],
    /// Made when it is first needed.
    stream: Option<Stream>,
    /// Streams that the daemon has ended.
    pub closed: Vec<u64>,
}

pub(super) struct Task {
    pub id: u64,
    pub stream: u64,
    pub resumes: bool,
    pub inputs: Vec<(String, BatchTensor)>,
    pub rows: Shape,
    pub parameters: Vec<String>,
}

enum Event {
    Task(Task),
    Room(Result<(u64, Span)>),
    Other,
}

impl Channel {
    pub fn new(socket: OwnedFd, gpu: Option<Gpu>) -> Self {
        let (sender, receiver, rooms, loans, outputs, stream, closed) = Default::default();
        Self { socket, sender, receiver, gpu, rooms, loans, outputs, stream, closed }
    }

    /// `None` after any other message, or once `stop` is signalled.
    pub fn next_task(&mut self, stop: &EventFd) -> Result<Option<Task>> {
        let Event::Task(task) = self.receive(Some(stop))? else { return Ok(None) };
        // A further task shows that the daemon is done with the last one's outputs.
        let spent: Vec<_> = self.outputs.iter_mut().flat_map(OutputRoom::reset).collect();
        for region in spent {
            self.rooms.0.remove(&region);
            self.send(0, |builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region }))?;
        }
        Ok(Some(task))
    }

    /// Makes a task's inputs safe to keep.
    pub fn lend(&mut self, inputs: &mut [(String, BatchTensor)]) -> Result<()> {
        let lease = self.loans.lend().cloned();
        for (_, input) in inputs {
            match &lease {
                Some(lease) => input._lease = Some(lease.clone()),
                None => input.span = self.duplicate(&input.span)?,
            }
        }
        Ok(())
    }

    /// Comes between a task's work and its answer.
    pub fn recall(&mut self) -> Result<()> {
        match self.loans.recall() {
            true => self.send(0, |builder| body!(builder, Keep, KeepArgs {})),
            false => Ok(()),
        }
    }

    /// Zeroed memory of this process's own.
    pub fn private_room(&mut self, len: usize, on_device: bool) -> Result<Span> {
        let Some(gpu) = self.gpu.filter(|_| on_device) else {
            return Span::private(len).map_err(out_of_memory);
        };
        let span = gpu.allocate(len).map_err(device_error)?;
        self.zero(&span).map(|()| span)
    }

    pub fn zero(&mut self, span: &Span) -> Result<()> {
        match span.gpu() {
            Some(gpu) => self.on_stream(gpu, |stream| stream.zero(span)),
            None => {
                // SAFETY: it is host memory of that length, which nobody else has been given yet.
                unsafe { span.as_ptr().write_bytes(0, span.len()) };
                Ok(())
            }
        }
    }

    /// For an output of the present task. It holds what an earlier one left.
    pub fn room(&mut self, len: usize, on_device: bool) -> Result<Span> {
        loop {
            let size = match self.outputs[usize::from(on_device)].bump.take(len) {
                Ok(span) => return Ok(span),
                Err(size) => size as u64,
            };
            self.send(ROOM, |builder| body!(builder, NeedRoom, NeedRoomArgs { size, on_device }))?;
            let (region, span) = loop {
                if let Event::Room(room) = self.receive(None)? {
                    break room?;
                }
            };
            self.outputs[usize::from(on_device)].bump.add(region, span);
        }
    }

    pub fn send(&mut self, id: u64, body: impl FnOnce(&mut Builder) -> Body) -> Result<()> {
        let socket = self.socket.as_fd();
        self.sender.send(socket, Envelope::new(id), body).map_err(broken)?;
        while self.sender.backlog_bytes() > 0 {
            let _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::OUT)], None);
            self.sender.flush(socket).map_err(broken)?;
        }
        Ok(())
    }

    fn duplicate(&mut self, span: &Span) -> Result<Span> {
        let Some(gpu) = span.gpu() else { return span.to_private().map_err(out_of_memory) };
        let copy = gpu.allocate(span.len()).map_err(device_error)?;
        self.on_stream(gpu, |stream| stream.copy(&copy, span, Runs::one(0, 0, span.len())))?;
        Ok(copy)
    }

    /// Waits for the work, since the function may use any other stream.
    fn on_stream(
        &mut self,
        gpu: Gpu,
        work: impl FnOnce(&mut Stream) -> Result<(), MemoryError>,
    ) -> Result<()> {
        let stream = self.stream.take().map_or_else(|| Stream::new(gpu), Ok);
        let stream = self.stream.insert(stream.map_err(device_error)?);
        work(stream).and(stream.wait()).map_err(device_error)
    }

    fn receive(&mut self, stop: Option<&EventFd>) -> Result<Event> {
        loop {
            if let Some(frame) = self.receiver.next_frame().map_err(broken)? {
                return decode(frame, &mut self.rooms, &mut self.closed, self.gpu);
            }
            let socket = self.socket.as_fd();
            let mut sources = [socket, stop.map_or(socket, EventFd::as_fd)]
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            let _ = rustix::event::poll(&mut sources, None);
            if stop.is_some() && !sources[1].revents().is_empty() {
                return Ok(Event::Other);
            }
            if self.receiver.fill(socket).map_err(broken)? == Fill::Closed {
                fail!(Unavailable, "the daemon closed the provider's channel");
            }
        }
    }
}

fn decode(
    Frame { message, descriptor, .. }: Frame<'_>,
    rooms: &mut Rooms,
    closed: &mut Vec<u64>,
    gpu: Option<Gpu>,
) -> Result<Event> {
    if let Some(task) = message.body_as_task() {
        let input = |tensor: wire::Tensor<'_>| {
            let (dtype, shape, span) = rooms.resolve(tensor)?;
            if !span.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1)) {
                return Err(broken("an input is not aligned"));
            }
            Ok((tensor.name().to_owned(), BatchTensor { dtype, shape, span, _lease: None }))
        };
        let inputs = task.inputs().iter().flatten().map(input).collect::<Result<_, Error>>()?;
        let (id, stream, resumes) = (message.id(), task.stream(), task.resumes());
        let rows = shape::decode(task.rows());
        let parameters = task.parameters().iter().flatten().map(str::to_owned).collect();
        return Ok(Event::Task(Task { id, stream, resumes, inputs, rows, parameters }));
    } else if let Some(room) = message.body_as_register_region() {
        let span = map(room, descriptor, gpu);
        span.iter().for_each(|span| _ = rooms.0.insert(room.region(), span.clone()));
        return match message.id() {
            ROOM => Ok(Event::Room(span.map(|span| (room.region(), span)))),
            _ => span.map(|_| Event::Other),
        };
    } else if let Some(failure) = message.body_as_failure() {
        let error = failure.decode();
        return if message.id() == ROOM { Ok(Event::Room(Err(error))) } else { Err(error) };
    } else if let Some(release) = message.body_as_release_region() {
        rooms.0.remove(&release.region());
    }
    closed.extend(message.body_as_cancel().map(|cancel| cancel.request()));
    Ok(Event::Other)
}

fn map(room: wire::RegisterRegion<'_>, file: Option<OwnedFd>, gpu: Option<Gpu>) -> Result<Span> {
    let size = shape::to_usize(room.size());
    if let Some(file) = file.as_ref().filter(|_| room.memory_type() == wire::Memory::SealedMemory) {
        return Region::map_trusted(file.as_fd(), size).map_err(out_of_memory);
    }
    let gpu = gpu.ok_or_else(|| error!(InvalidRequest, "the provider is not on a GPU"))?;
    let (_, share) =
        device::decode_share(room.memory_as_ipc_memory(), room.memory_as_virtual_memory(), file)?;
    let span = gpu.import(&share).and_then(|whole| whole.slice(0, size));
    // Unlike a lost channel, this would be no better with another.
    span.map_err(|cause| error!(ModelError, "{}", device_error(cause).message()))
}
