//! The reading side of one connection.

use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pillion_protocol::{
    Builder, Fill, Frame, ModelInfo, Receiver, Result, VERSION, body, error, fail, limits,
    printable, wire,
};
use tokio::io::unix::AsyncFd;

use super::peer::Peer;
use super::regions::Regions;
use super::{Server, infer};
use crate::config::Settings;
use crate::engine::Source;
use crate::models::{Event, Order};

const TIME_TO_GREET: Duration = Duration::from_secs(10);

struct Session {
    server: Arc<Server>,
    peer: Arc<Peer>,
    regions: Regions,
    is_greeted: bool,
}

pub async fn serve(server: Arc<Server>, peer: Arc<Peer>) {
    let mut session = Session { server, peer, regions: Regions::default(), is_greeted: false };
    if let Err(error) = session.run().await {
        tracing::warn!(client = session.peer.id, "closing: {}", error.message());
        session.peer.hang_up(&error);
    }
}

/// However the session ends, the client's queued work and its memory go with it.
impl Drop for Session {
    fn drop(&mut self) {
        let owner = self.peer.id;
        self.peer.close();
        self.server.models.cancel(|ticket| ticket.owner == owner);
        self.server.peers.lock().remove(&owner);
    }
}

impl Session {
    async fn run(&mut self) -> Result<()> {
        let socket = self.peer.watch_for_bytes().map_err(violation)?;
        let mut receiver = Receiver::default();
        let greeting = async {
            while !self.is_greeted && self.read(&socket, &mut receiver).await? {}
            Ok(())
        };
        let late = |_| error!(InvalidRequest, "no Hello came within {} s", TIME_TO_GREET.as_secs());
        tokio::time::timeout(TIME_TO_GREET, greeting).await.map_err(late)??;
        while self.read(&socket, &mut receiver).await? {}
        Ok(())
    }

    /// Reads once and handles what came. Gives whether the connection is still open.
    async fn read(&mut self, socket: &AsyncFd<Arc<Peer>>, receiver: &mut Receiver) -> Result<bool> {
        let ready = poll_fn(|context| socket.poll_read_ready(context)).await;
        let mut ready = ready.map_err(violation)?;
        let fill = receiver.fill(self.peer.as_fd(), false).map_err(violation)?;
        while let Some(frame) = receiver.next_frame().map_err(violation)? {
            self.handle(frame)?;
        }
        match fill {
            Fill::Drained => ready.clear_ready(),
            // A client that never stops sending must not keep the others from being read.
            Fill::Partial => tokio::task::yield_now().await,
            Fill::Closed => return Ok(false),
        }
        Ok(true)
    }

    /// An error ends the connection. A request's own faults go in its reply.
    fn handle(&mut self, Frame { message, descriptor }: Frame<'_>) -> Result<()> {
        let id = message.id();
        if !self.is_greeted {
            return self.greet(id, message.body_as_hello());
        }
        if let Some(returned) = message.returned() {
            self.peer.take_back(returned.iter());
        }
        if let Err(error) = self.dispatch(message, descriptor) {
            self.peer.reply_done(id, Err(error));
        }
        Ok(())
    }

    fn greet(&mut self, id: u64, hello: Option<wire::Hello<'_>>) -> Result<()> {
        let Some(hello) = hello.filter(|hello| hello.version() > 0 && id != 0) else {
            fail!(
                InvalidRequest,
                "expected a Hello first, with an id, and a version from 1 to {VERSION}"
            );
        };
        let name = hello.name().unwrap_or_default();
        self.peer.description.lock().name =
            printable(&name[..name.floor_char_boundary(limits::CLIENT_NAME_BYTES)]);
        self.is_greeted = true;
        let welcome = |builder: &mut Builder| {
            let daemon_version = Some(builder.create_string(env!("CARGO_PKG_VERSION")));
            body!(
                builder,
                Welcome,
                WelcomeArgs { version: hello.version().min(VERSION), daemon_version }
            )
        };
        self.peer.reply(id, Ok(welcome));
        Ok(())
    }

    /// After an error, the caller replies.
    fn dispatch(&mut self, message: wire::Message<'_>, descriptor: Option<OwnedFd>) -> Result<()> {
        let Self { server, peer, regions, .. } = self;
        let id = message.id();
        if let Some(request) = message.body_as_register_region() {
            peer.reply_done(id, regions.register(request, descriptor, peer));
        } else if let Some(request) = message.body_as_release_region() {
            peer.reply_done(id, regions.release(request.region(), peer));
        } else if let Some(cancel) = message.body_as_cancel() {
            server.models.cancel(|ticket| (ticket.owner, ticket.id) == (peer.id, cancel.request()));
        } else if message.body_as_return().is_some() || id == 0 {
            // What follows is only of use with its reply.
        } else if let Some(request) = message.body_as_infer() {
            server
                .models
                .with(request.model(), |model| infer::submit(id, request, model, regions, peer))?;
        } else if let Some(request) = message.body_as_get_model() {
            let peer = Arc::downgrade(peer);
            server.models.when_loaded(
                request.name(),
                Box::new(move |info| reply_with_model(&peer, id, info)),
            );
        } else if let Some(request) = message.body_as_load() {
            server.models.load(order(id, request, descriptor, peer)?)?;
        } else if let Some(request) = message.body_as_unload() {
            let peer = Arc::downgrade(peer);
            server.models.unload(request.name(), move |outcome| {
                _ = peer.upgrade().map(|peer| peer.reply_done(id, outcome))
            })?;
        } else if message.body_as_get_status().is_some() {
            let json = serde_json::to_string(&server.status())
                .map_err(|cause| error!(Unavailable, "{cause}"))?;
            let status = |builder: &mut Builder| {
                body!(builder, Status, StatusArgs { json: Some(builder.create_string(&json)) })
            };
            peer.reply(id, Ok(status));
        } else {
            fail!(
                InvalidRequest,
                "this daemon takes no message of kind {:?} here",
                message.body_type()
            );
        }
        Ok(())
    }
}

fn order(
    id: u64,
    request: wire::Load<'_>,
    descriptor: Option<OwnedFd>,
    peer: &Arc<Peer>,
) -> Result<Order> {
    let path = PathBuf::from(request.path());
    if !(path.is_absolute() || Source::is_builtin(&path))
        || request.path().len() > libc::PATH_MAX as usize
    {
        fail!(InvalidRequest, "expected an absolute path or builtin:NAME, got {path:?}");
    }
    let peer = Arc::downgrade(peer);
    Ok(Order {
        name: request.name().map(str::to_owned),
        path,
        file: descriptor.map(Into::into),
        settings: Settings::parse(request.settings().unwrap_or_default())?,
        is_from_start: false,
        listener: Box::new(move |event| match event {
            Event::Progress(text) => _ = peer.upgrade().map(|peer| peer.report_progress(id, text)),
            Event::Done(info) => reply_with_model(&peer, id, info),
        }),
    })
}

/// The reference is weak so that a slow load keeps nothing of a client that has left.
fn reply_with_model(peer: &std::sync::Weak<Peer>, id: u64, info: Result<&ModelInfo>) {
    if let Some(peer) = peer.upgrade() {
        peer.reply(
            id,
            info.map(|info| |builder: &mut Builder| wire::ModelInfo::encode(builder, info)),
        );
    }
}

fn violation(cause: impl std::fmt::Display) -> pillion_protocol::Error {
    error!(InvalidRequest, "{cause}")
}
