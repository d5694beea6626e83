//! Writes messages to a socket without ever blocking.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::{limits, wire};

pub type Builder = FlatBufferBuilder<'static>;

/// A message's body, already written into the builder.
pub struct Body(pub wire::Body, pub WIPOffset<UnionWIPOffset>);

/// `body!(builder, Table, TableArgs { fields })` writes a [`Body`].
#[macro_export]
macro_rules! body {
    ($builder:expr, $table:ident, $args:ident { $($fields:tt)* }) => {{
        let args = $crate::wire::$args { $($fields)* };
        let table = $crate::wire::$table::create($builder, &args);
        $crate::Body($crate::wire::Body::$table, table.as_union_value())
    }};
}

/// Everything in a message except its body.
#[derive(Default)]
pub struct Envelope<'a> {
    pub id: u64,
    pub more: bool,
    pub returned: &'a [wire::Extent],
    pub descriptor: Option<BorrowedFd<'a>>,
}

impl Envelope<'_> {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }
}

struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    descriptor: Option<OwnedFd>,
}

/// Keeps what the socket has no room for, in order, until [`Sender::flush`].
#[derive(Default)]
pub struct Sender {
    builder: Builder,
    backlog: VecDeque<Unsent>,
    backlog_bytes: usize,
}

impl Sender {
    /// An oversized message gives `InvalidInput` and leaves the stream usable. Any other error
    /// ends it.
    pub fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        envelope: Envelope<'_>,
        body: impl FnOnce(&mut Builder) -> Body,
    ) -> io::Result<()> {
        let builder = &mut self.builder;
        builder.reset();
        let Body(body_type, body) = body(builder);
        let Envelope { id, more, returned, descriptor } = envelope;
        let returned = (!returned.is_empty()).then(|| builder.create_vector(returned));
        let args = wire::MessageArgs { id, body_type, body: Some(body), more, returned };
        let message = wire::Message::create(builder, &args);
        wire::finish_size_prefixed_message_buffer(builder, message);

        let frame = builder.finished_data();
        if frame.len() > limits::FRAME_BYTES {
            let (limit, size) = (limits::FRAME_BYTES, frame.len());
            self.builder = Builder::new();
            let cause = format!("a message has at most {limit} bytes, this one has {size}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let written = if self.backlog.is_empty() { write(socket, frame, descriptor)? } else { 0 };
        if written < frame.len() {
            let descriptor = descriptor.filter(|_| written == 0);
            let descriptor = descriptor.map(|fd| fd.try_clone_to_owned()).transpose()?;
            self.backlog_bytes += frame.len() - written;
            let bytes = frame[written..].to_vec();
            self.backlog.push_back(Unsent { bytes, written: 0, descriptor });
        }
        Ok(())
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while let Some(next) = self.backlog.front_mut() {
            let descriptor = next.descriptor.as_ref().map(AsFd::as_fd);
            let written = write(socket, &next.bytes[next.written..], descriptor)?;
            if written == 0 {
                break;
            }
            next.descriptor = None;
            next.written += written;
            self.backlog_bytes -= written;
            if next.written == next.bytes.len() {
                self.backlog.pop_front();
            }
        }
        Ok(())
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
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
