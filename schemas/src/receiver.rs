//! Reads a socket and its ring into private memory, and gives verified messages with their
//! descriptors, in the order in which they were sent.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};

use flatbuffers::VerifierOptions;
use pillion_memory::ring;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};

use crate::{Stats, frame_template, limits, wire};

const PREFIX: usize = 4;
/// The size prefix, the root offset and the file identifier.
const HEADER: usize = 12;
const SMALL_BUFFER: usize = 8 << 10;

const VERIFIER: VerifierOptions = VerifierOptions {
    max_depth: 16,
    max_tables: 16 * limits::TENSORS,
    // Tables may share their parts, so a small frame could stand for a huge message.
    max_apparent_size: 2 * limits::FRAME_BYTES,
    ignore_missing_null_terminator: false,
};

/// A reason to close the connection.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("a frame has {HEADER} to {limit} bytes, got {0}", limit = limits::FRAME_BYTES)]
    FrameSize(usize),
    #[error("the bytes are not a pillion message: {0}")]
    Malformed(String),
    #[error("the connection closed in the middle of a frame")]
    Truncated,
    #[error("a descriptor came that no message takes")]
    StrayDescriptor,
    #[error("a message came without its descriptor")]
    MissingDescriptor,
    #[error("a descriptor was lost: this process has too many files open")]
    LostDescriptor,
    #[error("a frame in the ring follows one that never came through the socket")]
    OutOfOrder,
    #[error(transparent)]
    Overrun(#[from] ring::Overrun),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Frame<'a> {
    pub message: wire::Message<'a>,
    pub descriptor: Option<OwnedFd>,
    /// For [`verify`], if the message is needed again later.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// The socket may hold more.
    Partial,
    /// The socket is empty for now.
    Drained,
    Closed,
}

/// Call [`Receiver::next_frame`] until it gives `None` after each [`Receiver::fill`].
#[derive(Default)]
pub struct Receiver {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Each with the place in `buffer` where its read ended. The kernel ends a read at the bytes
    /// that carried a descriptor, so it belongs to the frame that holds that place.
    descriptors: Vec<(usize, OwnedFd)>,
    ring: Option<ring::Reader>,
    from_ring: Vec<u8>,
    socket_frames: u32,
}

impl Receiver {
    pub fn attach(&mut self, ring: ring::Reader) {
        self.ring = Some(ring);
    }

    pub fn ring(&self) -> Option<&ring::Reader> {
        self.ring.as_ref()
    }

    /// Whether [`Receiver::fill_for_ring`] has something to do.
    #[inline]
    pub fn ring_has_news(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.peek().is_some())
    }

    /// In place of [`Receiver::fill`]: reads the socket only if the ring's next frame waits for it.
    pub fn fill_for_ring(&mut self, socket: BorrowedFd<'_>) -> Result<Fill, Violation> {
        let next = self.ring.as_ref().and_then(ring::Reader::peek);
        if next.is_none_or(|record| record.tag == self.socket_frames) {
            return Ok(Fill::Drained);
        }
        let before = self.end - self.start;
        match self.fill(socket)? {
            Fill::Drained if self.end == before => Err(Violation::OutOfOrder),
            fill => Ok(fill),
        }
    }

    /// Reads once, and never blocks.
    pub fn fill(&mut self, socket: BorrowedFd<'_>) -> Result<Fill, Violation> {
        self.make_room()?;
        let room = self.buffer.len() - self.end;
        // With room for two, one too many is told from one that was lost.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let into = &mut [IoSliceMut::new(&mut self.buffer[self.end..])];
        let received = match rustix::net::recvmsg(socket, into, &mut control, flags) {
            Ok(received) => received,
            Err(Errno::AGAIN) => return Ok(Fill::Drained),
            Err(Errno::INTR) => return Ok(Fill::Partial),
            Err(Errno::CONNRESET) => return Ok(Fill::Closed),
            Err(cause) => return Err(Violation::Io(cause.into())),
        };
        if received.bytes == 0 {
            return if self.end == 0 { Ok(Fill::Closed) } else { Err(Violation::Truncated) };
        }
        self.end += received.bytes;

        let before = self.descriptors.len();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors.map(|descriptor| (self.end, descriptor)));
            }
        }
        match self.descriptors.len() - before {
            0 if received.flags.contains(ReturnFlags::CTRUNC) => Err(Violation::LostDescriptor),
            0 if received.bytes < room => Ok(Fill::Drained),
            1 if received.flags.contains(ReturnFlags::CTRUNC) => Err(Violation::StrayDescriptor),
            0 | 1 => Ok(Fill::Partial),
            _ => Err(Violation::StrayDescriptor),
        }
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Violation> {
        if let Some(ring) = &mut self.ring {
            while let Some(record) = ring.peek().filter(|record| record.tag == self.socket_frames) {
                ring.pop(record, &mut self.from_ring)?;
                if record.len > 0 {
                    let bytes = &self.from_ring[..record.len];
                    let message = verify(bytes)?;
                    if !descriptors_taken(&message).contains(&0) {
                        return Err(Violation::MissingDescriptor);
                    }
                    return Ok(Some(Frame { message, descriptor: None, bytes }));
                }
            }
        }
        let size = self.frame_size()?.filter(|&size| size <= self.end - self.start);
        let Some(size) = size else {
            self.ring.iter_mut().for_each(ring::Reader::free);
            // All that are left belong to the one unfinished frame.
            let stray = self.descriptors.len() > 1;
            return if stray { Err(Violation::StrayDescriptor) } else { Ok(None) };
        };
        let bytes = &self.buffer[self.start..][..size];
        self.start += size;
        self.socket_frames = self.socket_frames.wrapping_add(1);
        let message = verify(bytes)?;

        let count = self.descriptors.partition_point(|&(place, _)| place <= self.start);
        let taken = descriptors_taken(&message);
        if count > *taken.end() {
            return Err(Violation::StrayDescriptor);
        } else if count < *taken.start() {
            return Err(Violation::MissingDescriptor);
        }
        let descriptor = (count == 1).then(|| self.descriptors.remove(0).1);
        Ok(Some(Frame { message, descriptor, bytes }))
    }

    /// Takes the next frame, if that lies in the ring and is a reply to `id` that lists no outputs.
    pub fn take_bare_reply(&mut self, id: u64) -> Option<Stats> {
        let ring = self.ring.as_mut()?;
        let record = ring.peek().filter(|record| record.tag == self.socket_frames)?;
        let frame = ring.copy(record, &mut self.from_ring).ok()?;
        let (_, stats) = frame_template::read_bare_reply(frame).filter(|&(to, _)| to == id)?;
        ring.skip(record);
        ring.free();
        Some(stats)
    }

    fn frame_size(&self) -> Result<Option<usize>, Violation> {
        let Some(prefix) = self.buffer[self.start..self.end].first_chunk() else { return Ok(None) };
        let size = (u32::from_le_bytes(*prefix) as usize).saturating_add(PREFIX);
        if !(HEADER..=limits::FRAME_BYTES).contains(&size) {
            return Err(Violation::FrameSize(size));
        }
        Ok(Some(size))
    }

    fn make_room(&mut self) -> Result<(), Violation> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.descriptors.iter_mut().for_each(|(place, _)| *place -= self.start);
        self.end -= self.start;
        self.start = 0;
        // Grow with the bytes that really come, and not with the size that a prefix claims.
        if self.end == self.buffer.len() {
            self.buffer.resize((2 * self.end).max(SMALL_BUFFER), 0);
        }
        self.frame_size().map(drop)
    }
}

pub fn verify(frame: &[u8]) -> Result<wire::Message<'_>, Violation> {
    if frame_template::matches_template(frame) {
        // SAFETY: it is a frame from our own builder, but for the values of some scalars.
        return Ok(unsafe { wire::size_prefixed_root_as_message_unchecked(frame) });
    } else if frame.len() < HEADER {
        return Err(Violation::FrameSize(frame.len()));
    } else if !wire::message_size_prefixed_buffer_has_identifier(frame) {
        return Err(Violation::Malformed("the file identifier is wrong".into()));
    }
    wire::size_prefixed_root_as_message_with_opts(&VERIFIER, frame)
        .map_err(|cause| Violation::Malformed(cause.to_string()))
}

fn descriptors_taken(message: &wire::Message<'_>) -> RangeInclusive<usize> {
    let registered = message.body_as_register_region().map(|request| request.memory_type());
    let memory = registered.or(message.body_as_allocated_region().map(|reply| reply.memory_type()));
    match (message.body_type(), memory) {
        (wire::Body::GrantRegion | wire::Body::OfferRings | wire::Body::Channel, _)
        | (
            _,
            Some(
                wire::Memory::SealedMemory | wire::Memory::VirtualMemory | wire::Memory::FileMemory,
            ),
        ) => 1..=1,
        (wire::Body::Load, _) => 0..=1,
        // A kind from a later release gets an error reply, whatever it carries.
        (_, Some(memory)) if memory.variant_name().is_none() => 0..=1,
        (body, _) if body.variant_name().is_none() => 0..=1,
        _ => 0..=0,
    }
}
