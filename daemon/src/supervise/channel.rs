//! The socket between the supervisor and its child. Both ends block.
//!
//! A message is JSON behind its length. Each of its files goes ahead of it, on a length of 0.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// A file that is missing keeps its place.
pub type Files = Vec<Option<OwnedFd>>;
pub type Inbox<T> = UnboundedReceiver<(T, Files)>;

pub fn send(
    mut socket: &UnixStream,
    message: &impl Serialize,
    files: &[Option<Arc<File>>],
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let len = u32::try_from(json.len()).map_err(io::Error::other)?.to_le_bytes();
    for file in files {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let descriptor = file.as_ref().map(AsFd::as_fd);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let no_length = [IoSlice::new(&[0; 4])];
        retry_on_intr(|| sendmsg(socket, &no_length, &mut control, SendFlags::NOSIGNAL))?;
    }
    socket.write_all(&[&len[..], &json].concat())
}

pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Files)> {
    let (mut len, mut files) = ([0; 4], Files::new());
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        let read = || recvmsg(socket, &mut [IoSliceMut::new(&mut len)], &mut control, flags);
        if retry_on_intr(read)?.bytes < len.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        } else if len != [0; 4] {
            break;
        }
        files.push(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        }));
    }
    let mut json = Vec::new();
    socket.take(u32::from_le_bytes(len).into()).read_to_end(&mut json)?;
    Ok((serde_json::from_slice(&json)?, files))
}

/// Has a thread receive, until the first error.
pub fn listen<T: DeserializeOwned + Send + 'static>(socket: UnixStream) -> io::Result<Inbox<T>> {
    let (sender, inbox) = unbounded_channel();
    std::thread::Builder::new().name("link".into()).spawn(move || {
        std::iter::from_fn(|| receive(&socket).ok()).try_for_each(|next| sender.send(next).ok())
    })?;
    Ok(inbox)
}
