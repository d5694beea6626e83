//! A client that speaks the protocol itself.

use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pillion_memory::{Region, Span, ring};
use pillion_protocol::{Body, Builder, Envelope, Fill, Receiver, Result, Sender, body, wire};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::{Daemon, PATIENCE, eventually};

/// The frames that [`Raw::with_rings`] sends through the socket.
pub const SENT_WITH_RINGS: u32 = 2;

pub struct Raw {
    pub socket: UnixStream,
    receiver: Receiver,
}

pub fn frame(id: u64, body: impl FnOnce(&mut Builder) -> Body) -> Vec<u8> {
    let (near, mut far) = UnixStream::pair().unwrap();
    Sender::default().send(near.as_fd(), Envelope::new(id), body).unwrap();
    drop(near);
    let mut bytes = Vec::new();
    far.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn hello(version: u32) -> Vec<u8> {
    frame(1, |builder| {
        body!(
            builder,
            Hello,
            HelloArgs {
                version,
                name: Some(builder.create_string("raw\x1b[2J")),
                ..Default::default()
            }
        )
    })
}

pub fn get_status() -> Vec<u8> {
    frame(2, |builder| body!(builder, GetStatus, GetStatusArgs {}))
}

pub fn get_model(name: &str) -> Vec<u8> {
    frame(6, |builder| {
        body!(builder, GetModel, GetModelArgs { name: Some(builder.create_string(name)) })
    })
}

pub fn register(region: u64, size: u64) -> Vec<u8> {
    frame(3, |builder| {
        let memory =
            Some(wire::SealedMemory::create(builder, &wire::SealedMemoryArgs {}).as_union_value());
        body!(
            builder,
            RegisterRegion,
            RegisterRegionArgs {
                region,
                memory_type: wire::Memory::SealedMemory,
                memory,
                offset: 0,
                size
            }
        )
    })
}

/// A call to `double`.
#[derive(Default)]
pub struct Infer<'a> {
    pub shape: &'a [u64],
    pub extent: Option<wire::Extent>,
    pub data: Option<&'a [u8]>,
    pub output: Option<wire::Extent>,
    pub dtype: Option<wire::DType>,
    pub timeout_us: u64,
    pub keep_as: u64,
}

impl Infer<'_> {
    pub fn frame(&self) -> Vec<u8> {
        self.numbered(4)
    }

    pub fn numbered(&self, id: u64) -> Vec<u8> {
        frame(id, |builder| {
            let input = wire::TensorArgs {
                name: Some(builder.create_string("x")),
                dtype: self.dtype.unwrap_or(wire::DType::Float32),
                shape: Some(builder.create_vector(self.shape)),
                extent: self.extent.as_ref(),
                data: self.data.map(|data| builder.create_vector(data)),
            };
            let input = wire::Tensor::create(builder, &input);
            let output = wire::OutputArgs {
                name: Some(builder.create_string("y")),
                extent: self.output.as_ref(),
                ..Default::default()
            };
            let output = wire::Output::create(builder, &output);
            body!(
                builder,
                Infer,
                InferArgs {
                    model: Some(builder.create_string("double")),
                    inputs: Some(builder.create_vector(&[input])),
                    outputs: Some(builder.create_vector(&[output])),
                    inline_limit: u32::MAX,
                    timeout_us: self.timeout_us,
                    keep_as: self.keep_as,
                    ..Default::default()
                }
            )
        })
    }
}

impl Raw {
    pub fn connect(daemon: &Daemon) -> Self {
        Self::at(&daemon.socket())
    }

    pub fn at(socket: &Path) -> Self {
        Self::over(UnixStream::connect(socket).unwrap())
    }

    pub fn over(socket: UnixStream) -> Self {
        Self { socket, receiver: Receiver::default() }
    }

    pub fn greeted(daemon: &Daemon) -> Self {
        let mut raw = Self::connect(daemon);
        assert_eq!(raw.call(&hello(1), &[]), Ok(wire::Body::Welcome));
        raw
    }

    /// With the ring for its requests, and that ring's memory. Replies still come by the socket.
    pub fn with_rings(daemon: &Daemon) -> (Self, ring::Writer, Span) {
        let (raw, (file, region)) =
            (Self::greeted(daemon), Region::create(ring::RINGS_BYTES).unwrap());
        let offer = frame(0, |builder| body!(builder, OfferRings, OfferRingsArgs {}));
        raw.send(&offer, &[file.as_fd()]);
        let (writer, _) = ring::of_client(&region).unwrap();
        eventually("the rings are taken up", || writer.is_accepted());
        (raw, writer, region)
    }

    pub fn wake(&self) {
        self.send(&frame(0, |builder| body!(builder, Return, ReturnArgs {})), &[]);
    }

    pub fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(200))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        rustix::net::sendmsg(
            &self.socket,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .unwrap();
    }

    /// `None` once the daemon has closed the connection.
    pub fn receive<T>(&mut self, read: impl FnOnce(wire::Message<'_>) -> T) -> Option<T> {
        loop {
            if let Some(frame) = self.receiver.next_frame().unwrap() {
                return Some(read(frame.message));
            }
            let ready = rustix::event::poll(
                &mut [PollFd::new(&self.socket, PollFlags::IN)],
                Some(&PATIENCE.try_into().unwrap()),
            );
            assert_eq!(ready, Ok(1), "the daemon is silent");
            if self.receiver.fill(self.socket.as_fd()).unwrap() == Fill::Closed {
                return None;
            }
        }
    }

    pub fn call(&mut self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<wire::Body> {
        self.send(bytes, descriptors);
        self.receive(|message| {
            message
                .body_as_failure()
                .map_or(Ok(message.body_type()), |failure| Err(failure.decode()))
        })
        .unwrap()
    }
}
