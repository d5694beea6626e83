//! A listener whose every message a test writes, for moments that a real daemon passes too fast.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use pillion::{Client, ConnectOptions, Error, Model, ModelInfo};
use pillion_protocol::{Body, Builder, Envelope, Receiver, Sender, VERSION, body, wire};
use pillion_suite::eventually;
use tempfile::TempDir;

pub struct Puppet {
    folder: TempDir,
    listener: UnixListener,
}

/// The daemon's end of a connection.
pub struct Peer {
    pub socket: UnixStream,
    receiver: Receiver,
    /// Makes progress while this end waits.
    client: Option<Client>,
}

impl Puppet {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { folder, listener }
    }

    /// A client that has found each of these models.
    pub fn connect<const N: usize>(
        &self,
        patience: Duration,
        names: [&str; N],
    ) -> (Client, [Model; N], Peer) {
        thread::scope(|scope| {
            let connecting = scope.spawn(|| {
                let options = ConnectOptions::new().socket(self.folder.path().join("socket"));
                let client = options.timeout(patience).connect().unwrap();
                (names.map(|name| client.model(name).unwrap()), client)
            });
            let mut peer = self.accept(None).welcome();
            names.iter().for_each(|name| peer.give_model(name));
            let (models, client) = connecting.join().unwrap();
            peer.client = Some(client.clone());
            (client, models, peer)
        })
    }

    pub fn accept(&self, client: Option<&Client>) -> Peer {
        let mut accepted = None;
        eventually("a client connects", || {
            client.into_iter().for_each(|client| client.progress().unwrap());
            accepted = self.listener.accept().ok();
            accepted.is_some()
        });
        Peer { socket: accepted.unwrap().0, receiver: Receiver::default(), client: client.cloned() }
    }
}

impl Peer {
    /// Gives the id of the next message, which must be of this kind.
    #[track_caller]
    pub fn expect(&mut self, kind: wire::Body) -> u64 {
        let mut found = None;
        eventually("a message comes", || {
            found = self.receiver.next_frame().unwrap().map(|frame| {
                let hello = frame.message.body_as_hello();
                assert!(hello.is_none_or(|hello| hello.process() == std::process::id()));
                (frame.message.id(), frame.message.body_type())
            });
            if found.is_none() {
                self.client.iter().for_each(|client| client.progress().unwrap());
                self.receiver.fill(self.socket.as_fd()).unwrap();
            }
            found.is_some()
        });
        assert_eq!(found.unwrap().1, kind);
        found.unwrap().0
    }

    pub fn send(&self, envelope: Envelope<'_>, body: impl FnOnce(&mut Builder) -> Body) {
        Sender::default().send(self.socket.as_fd(), envelope, body).unwrap();
    }

    pub fn fail(&self, envelope: Envelope<'_>, error: Error) {
        self.send(envelope, |builder| wire::Failure::encode(builder, &error));
    }

    pub fn welcome(mut self) -> Self {
        let id = self.expect(wire::Body::Hello);
        self.send(Envelope::new(id), |builder| {
            body!(builder, Welcome, WelcomeArgs { version: VERSION, daemon_version: None })
        });
        self
    }

    #[track_caller]
    pub fn give_model(&mut self, name: &str) {
        let (id, mut info) = (self.expect(wire::Body::GetModel), ModelInfo::default());
        info.name = name.into();
        self.send(Envelope::new(id), |builder| wire::ModelInfo::encode(builder, &info));
    }
}
