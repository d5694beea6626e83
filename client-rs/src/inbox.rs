//! Turns the daemon's messages into replies for the calls that wait.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use pillion_memory::device::Share;
use pillion_memory::sync::Mutex;
use pillion_memory::{Region, Span};
use pillion_protocol::{
    Error, Fill, Frame, ModelInfo, Receiver, Result, device, error, fail, shape, wire,
};

use crate::buffer::{Returns, out_of_memory};
use crate::call::Calls;
use crate::response::Response;

pub(crate) enum Reply {
    Done,
    Model(Box<ModelInfo>),
    Status(String),
    Infer(Response),
    Allocated(Share),
}

pub(crate) struct Inbox {
    receiver: Receiver,
    granted: Granted,
}

/// The regions in which the daemon puts outputs.
pub(crate) struct Granted {
    pub regions: BTreeMap<u64, Span>,
    pub returns: Returns,
}

impl Inbox {
    pub fn new(returns: Returns) -> Self {
        let granted = Granted { regions: BTreeMap::new(), returns };
        Self { receiver: Receiver::default(), granted }
    }

    /// Reads once, and hands over every whole message. An error ends the connection.
    pub fn read(&mut self, socket: BorrowedFd<'_>, calls: &Mutex<Calls>) -> Result<Fill> {
        let fill = self.receiver.fill(socket).map_err(broken)?;
        while let Some(frame) = self.receiver.next_frame().map_err(broken)? {
            dispatch(frame, &mut self.granted, calls)?;
        }
        if fill == Fill::Closed {
            fail!(Unavailable, "the daemon closed the connection; connect again once it is back");
        }
        Ok(fill)
    }
}

fn dispatch(frame: Frame<'_>, granted: &mut Granted, calls: &Mutex<Calls>) -> Result<()> {
    let Frame { message, descriptor } = frame;
    let id = message.id();
    if let (Some(grant), Some(file)) = (message.body_as_grant_region(), &descriptor) {
        let span = Region::map_trusted(file.as_fd(), shape::to_usize(grant.size()));
        granted.regions.insert(grant.region(), span.map_err(out_of_memory)?);
        return Ok(());
    }
    if id == 0 {
        if let Some(release) = message.body_as_release_region() {
            granted.regions.remove(&release.region());
        }
        // A failure that answers nothing says why the daemon is hanging up.
        return message.body_as_failure().map_or(Ok(()), |failure| Err(failure.decode()));
    }

    let mut calls = calls.lock();
    let outcome = if let Some(reply) = message.body_as_infer_reply() {
        let lent = calls.loan(id).ok_or_else(|| broken("a reply answers no request"))?;
        Response::decode(reply, lent, granted).map(Reply::Infer)
    } else if let Some(failure) = message.body_as_failure() {
        Err(failure.decode())
    } else if let Some(info) = message.body_as_model_info() {
        Ok(Reply::Model(Box::new(info.decode())))
    } else if let Some(status) = message.body_as_status() {
        Ok(Reply::Status(status.json().unwrap_or_default().to_owned()))
    } else if let Some(reply) = message.body_as_allocated_region() {
        let share = device::decode_share(
            reply.memory_as_ipc_memory(),
            reply.memory_as_virtual_memory(),
            descriptor,
        );
        share.map(|(_, share)| Reply::Allocated(share))
    } else if message.more() {
        if let Some(text) = message.body_as_progress().as_ref().and_then(wire::Progress::text) {
            calls.report_progress(id, text);
        }
        return Ok(());
    } else {
        Ok(Reply::Done)
    };
    calls.settle(id, outcome);
    if !message.more() {
        calls.release(id);
    }
    Ok(())
}

pub(crate) fn broken(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "the connection to the daemon broke: {cause}")
}

impl Reply {
    pub fn unexpected<T>(self) -> Result<T> {
        Err(broken("a reply is of the wrong kind"))
    }
}
