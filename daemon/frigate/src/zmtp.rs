//! The replying end of one ZeroMQ connection, over a stream that has been accepted.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use omq_proto::proto::{Connection, ConnectionConfig, Role};
use omq_proto::{Message, SocketType};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// For a peer to finish sending a message that has been refused.
const LINGER: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 256 << 10;
/// With those of its envelope.
const FRAMES: usize = 16;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub struct Socket {
    stream: Box<dyn Stream>,
    codec: Connection,
    buffer: BytesMut,
    /// Nothing is read while there is one.
    next: Option<Message>,
    /// What the last request had in front of its body, and its reply must have too.
    envelope: Vec<Bytes>,
}

/// Why a connection can take no further request.
pub enum Broken {
    Closed,
    /// It can still take a reply.
    TooLarge,
    Protocol(String),
}

impl From<io::Error> for Broken {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl From<omq_proto::Error> for Broken {
    fn from(error: omq_proto::Error) -> Self {
        match error {
            omq_proto::Error::MessageTooLarge { .. } => Self::TooLarge,
            other => Self::Protocol(other.to_string()),
        }
    }
}

impl Socket {
    pub async fn greet(stream: Box<dyn Stream>, message_bytes: usize) -> Result<Self, Broken> {
        let config = ConnectionConfig::new(Role::Server, SocketType::Rep);
        let codec = Connection::new(config.max_message_size(message_bytes));
        let mut socket =
            Self { stream, codec, buffer: BytesMut::new(), next: None, envelope: Vec::new() };
        let greeting = async {
            while !socket.codec.is_ready() {
                socket.advance().await?;
            }
            Ok::<_, Broken>(())
        };
        let late = |_| Broken::Protocol(format!("no greeting came in {GREETING_TIMEOUT:?}"));
        timeout(GREETING_TIMEOUT, greeting).await.map_err(late)??;
        Ok(socket)
    }

    /// Gives a request's body, which is empty if it has no envelope or too many frames. It loses
    /// nothing if it is dropped.
    pub async fn receive(&mut self) -> Result<Vec<Bytes>, Broken> {
        self.envelope = vec![Bytes::new()];
        self.fill().await?;
        let message = self.next.take().filter(|message| message.len() <= FRAMES);
        let mut frames: Vec<_> = message.iter().flat_map(Message::iter).collect();
        let Some(last) = frames.iter().position(Bytes::is_empty) else { return Ok(Vec::new()) };
        self.envelope = frames.drain(..=last).collect();
        Ok(frames)
    }

    pub async fn reply(&mut self, body: Bytes) -> Result<(), Broken> {
        self.codec.send_message(&Message::multipart(self.envelope.drain(..).chain([body])))?;
        self.flush().await
    }

    /// Never returns if the peer sends its next request first.
    pub async fn until_broken(&mut self) -> Broken {
        match self.fill().await {
            Ok(()) => std::future::pending().await,
            Err(broken) => broken,
        }
    }

    /// Closing with unread bytes resets the connection, and the peer might never read our reply.
    pub async fn discard_rest(mut self) {
        let _ = timeout(LINGER, tokio::io::copy(&mut self.stream, &mut tokio::io::sink())).await;
    }

    async fn fill(&mut self) -> Result<(), Broken> {
        loop {
            self.next = self.next.take().or_else(|| self.codec.poll_message());
            if self.next.is_some() {
                return Ok(());
            }
            self.advance().await?;
        }
    }

    async fn advance(&mut self) -> Result<(), Broken> {
        self.flush().await?;
        if self.codec.has_pending_input() {
            self.codec.resume_input()?;
        } else {
            if self.buffer.capacity() == 0 {
                self.buffer.reserve(READ_BYTES);
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(Broken::Closed);
            }
            self.codec.handle_input(self.buffer.split().freeze())?;
        }
        // No command means anything to us, but they would pile up.
        while self.codec.poll_event().is_some() {}
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Broken> {
        while self.codec.has_pending_transmit() {
            let bytes = self.codec.poll_transmit();
            match self.stream.write(&bytes).await? {
                0 => return Err(Broken::Closed),
                written => self.codec.advance_transmit(written),
            }
        }
        Ok(())
    }
}
