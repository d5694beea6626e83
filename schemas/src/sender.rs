//! Writes messages without ever blocking: to a ring while its reader is awake, else to the socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pillion_memory::ring;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::message::{Body, Builder, Envelope, finish};
use crate::{FixedFrame, limits};

struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    descriptor: Option<OwnedFd>,
}

/// Keeps what the socket has no room for, in order, until [`Sender::flush`].
#[derive(Default)]
pub struct Sender {
    builder: Builder,
    transport: Transport,
}

#[derive(Default)]
struct Transport {
    backlog: VecDeque<Unsent>,
    backlog_bytes: usize,
    ring: Option<ring::Writer>,
    /// Each frame in the ring is tagged with this, which keeps the two ways in one order.
    socket_frames: u32,
    /// See [`Sender::cork`].
    is_corked: bool,
    has_unannounced: bool,
}

impl Sender {
    pub fn attach(&mut self, ring: ring::Writer) {
        self.transport.ring = Some(ring);
    }

    /// Whether the other side has taken up the ring.
    pub fn has_ring(&self) -> bool {
        self.transport.ring.as_ref().is_some_and(ring::Writer::is_accepted)
    }

    /// An oversized message gives `InvalidInput` and leaves the stream usable. Any other error
    /// ends it.
    #[inline]
    pub fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        envelope: Envelope<'_>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) -> io::Result<()> {
        self.builder.reset();
        let body = body(&mut self.builder);
        self.finish_and_send(socket, envelope, body)
    }

    fn finish_and_send(
        &mut self,
        socket: BorrowedFd<'_>,
        envelope: Envelope<'_>,
        body: Body,
    ) -> io::Result<()> {
        finish(&mut self.builder, &envelope, body);
        let frame = self.builder.finished_data();
        if frame.len() > limits::FRAME_BYTES {
            let (limit, size) = (limits::FRAME_BYTES, frame.len());
            self.builder = Builder::new();
            let cause = format!("a message has at most {limit} bytes, this one has {size}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        self.transport.send(socket, frame, envelope.descriptor)
    }

    /// An error ends the stream.
    pub fn send_fixed(&mut self, socket: BorrowedFd<'_>, frame: &FixedFrame) -> io::Result<()> {
        self.transport.send(socket, frame.bytes(), None)
    }

    /// While it is corked, frames go in the ring of a reader that sleeps, and do not wake it.
    pub fn cork(&mut self, is_corked: bool) {
        self.transport.is_corked = is_corked;
    }

    /// Whether [`Sender::announce`] must follow.
    pub fn has_unannounced(&self) -> bool {
        self.transport.has_unannounced
    }

    /// Wakes the reader for what was sent while corked. An error ends the stream.
    pub fn announce(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let transport = &mut self.transport;
        match std::mem::take(&mut transport.has_unannounced)
            && transport.ring.as_ref().is_some_and(ring::Writer::must_wake)
        {
            true => transport.send_by_socket(socket, FixedFrame::nothing().bytes(), None),
            false => Ok(()),
        }
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while let Some(next) = self.transport.backlog.front_mut() {
            let descriptor = next.descriptor.as_ref().map(AsFd::as_fd);
            let written = write(socket, &next.bytes[next.written..], descriptor)?;
            if written == 0 {
                break;
            }
            next.descriptor = None;
            next.written += written;
            self.transport.backlog_bytes -= written;
            if next.written == next.bytes.len() {
                self.transport.backlog.pop_front();
            }
        }
        Ok(())
    }

    pub fn backlog_bytes(&self) -> usize {
        self.transport.backlog_bytes
    }
}

impl Transport {
    fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        frame: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let Some(ring) = self.ring.as_mut().filter(|_| self.backlog.is_empty()) else {
            return self.send_by_socket(socket, frame, descriptor);
        };
        let is_read = ring.is_awake() || (self.is_corked && ring.is_accepted());
        let is_pushed = descriptor.is_none() && is_read && ring.push(frame, self.socket_frames);
        if is_pushed && self.is_corked {
            self.has_unannounced = true;
            return Ok(());
        }
        // From here on the reader counts as awake, so one wake-up serves all that follow.
        match (is_pushed, ring.must_wake()) {
            (true, false) => Ok(()),
            (true, true) => self.send_by_socket(socket, FixedFrame::nothing().bytes(), None),
            (false, _) => self.send_by_socket(socket, frame, descriptor),
        }
    }

    fn send_by_socket(
        &mut self,
        socket: BorrowedFd<'_>,
        frame: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let written = if self.backlog.is_empty() { write(socket, frame, descriptor)? } else { 0 };
        self.socket_frames = self.socket_frames.wrapping_add(1);
        if written < frame.len() {
            let descriptor = descriptor.filter(|_| written == 0);
            let descriptor = descriptor.map(|fd| fd.try_clone_to_owned()).transpose()?;
            self.backlog_bytes += frame.len() - written;
            let bytes = frame[written..].to_vec();
            self.backlog.push_back(Unsent { bytes, written: 0, descriptor });
        } else if let Some(ring) = self.ring.as_mut().filter(|ring| ring.is_polled()) {
            // An empty frame sends the reader to the socket.
            ring.push(&[], self.socket_frames);
        }
        Ok(())
    }
}

/// Gives 0 when the socket is full.
pub(crate) fn write(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let result = rustix::io::retry_on_intr(|| match descriptor {
        None => rustix::net::send(socket, bytes, flags),
        Some(descriptor) => {
            let descriptors = [descriptor];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)
        }
    });
    match result {
        Err(Errno::AGAIN) => Ok(0),
        other => Ok(other?),
    }
}
