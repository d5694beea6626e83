//! What each message from a client means.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pillion_access::Access;
use pillion_memory::{Region, ring};
use pillion_models::Models;
use pillion_protocol::{Builder, Frame, Result, VERSION, body, fail, limits, printable, wire};
use pillion_runtime::execute::Devices;
use pillion_runtime::observe::{Status, trace};
use pillion_runtime::quota::Resource;

use super::calls::Calls;
use super::clients::Clients;
use super::importer::Importer;
use super::loads::{find_model, load_request};
use super::peer::Peer;
use super::regions::Regions;

/// Gives the daemon's status, with the models that pass the test.
pub type StatusSource = Arc<dyn Fn(&dyn Fn(&str) -> bool) -> Status + Send + Sync>;

/// What clients' messages can reach.
pub struct Services {
    pub models: Models,
    pub access: Arc<Access>,
    pub devices: Arc<Devices>,
    pub clients: Arc<Clients>,
    pub status: StatusSource,
    /// Whether rings that clients offer are taken up.
    pub takes_rings: AtomicBool,
}

pub struct Dispatcher {
    services: Arc<Services>,
    peer: Arc<Peer>,
    regions: Arc<Mutex<Regions>>,
    importer: Importer,
    pub calls: Calls,
    is_greeted: bool,
    has_rings: bool,
    new_ring: Option<ring::Reader>,
}

impl Dispatcher {
    pub fn new(services: Arc<Services>, peer: Arc<Peer>) -> Self {
        let regions = Arc::default();
        Self {
            importer: Importer::new(&regions, &peer),
            calls: Calls::new(&peer, &regions),
            services,
            peer,
            regions,
            is_greeted: false,
            has_rings: false,
            new_ring: None,
        }
    }

    pub fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    pub fn take_new_ring(&mut self) -> Option<ring::Reader> {
        self.new_ring.take()
    }

    /// An error ends the connection. A request's own faults go in its reply.
    pub fn handle(&mut self, frame: Frame<'_>) -> Result<()> {
        let (message, id) = (frame.message, frame.message.id());
        if !self.is_greeted {
            return self.greet(id, message.body_as_hello());
        }
        if let Some(returned) = message.returned() {
            self.peer.take_back(returned.iter());
        }
        if let Err(error) = self.dispatch(frame) {
            self.peer.reply_done(id, Err(error));
        }
        self.calls.deliver();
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
        let name = printable(name);
        let name = &name[..name.floor_char_boundary(limits::CLIENT_NAME_BYTES)];
        self.peer.introduce(name, hello.container(), hello.process(), &self.services.access)?;
        self.services.clients.note_name(self.peer.uid, name);
        trace::client(self.peer.id, name);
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

    /// A refusal needs no reply: the client goes on using the socket.
    fn take_up_rings(&mut self, file: Option<OwnedFd>) -> Option<()> {
        let is_welcome = self.services.takes_rings.load(Ordering::Relaxed) && !self.has_rings;
        let file = file.filter(|_| is_welcome)?;
        let region = Region::map_sealed(file.as_fd(), 0, ring::RINGS_BYTES).ok()?;
        let (writer, reader) = ring::of_daemon(&region).ok()?;
        self.peer.attach(writer);
        (self.has_rings, self.new_ring) = (true, Some(reader));
        self.peer.description.lock().0.fast_lane = true;
        Some(())
    }

    /// After an error, the caller replies.
    fn dispatch(&mut self, Frame { message, descriptor, bytes }: Frame<'_>) -> Result<()> {
        let Self { services, peer, regions, importer, calls, .. } = self;
        let id = message.id();
        if let Some(again) = message.body_as_repeat().filter(|_| id != 0) {
            (calls.repeat(id, again.call(), again.timeout_us(), &services.models))
                .inspect_err(|_| peer.count_refusal())?;
        } else if let Some(request) = message.body_as_infer().filter(|_| id != 0) {
            (calls.infer(id, request, bytes, &services.models))
                .inspect_err(|_| peer.count_refusal())?;
        } else if let Some(request) = message.body_as_forget() {
            calls.forget(request.call());
        } else if let Some(request) = message.body_as_release_model() {
            services.models.release(peer.id, Some(request.name()));
        } else if message.body_as_offer_rings().is_some() {
            self.take_up_rings(descriptor);
        } else if let Some(request) = message.body_as_register_region() {
            match request.memory_type() {
                wire::Memory::IpcMemory | wire::Memory::VirtualMemory => {
                    importer.register(id, request, descriptor)?
                }
                _ => peer.reply_done(id, regions.lock().register(request, descriptor, peer)),
            }
        } else if let Some(request) = message.body_as_allocate_region().filter(|_| id != 0) {
            importer.allocate(id, request)?;
        } else if let Some(request) = message.body_as_release_region() {
            calls.check_again();
            peer.reply_done(id, regions.lock().release(request.region(), peer));
        } else if let Some(cancel) = message.body_as_cancel() {
            peer.cancel(Some(cancel.request()), &services.devices);
            calls.sequences.undo(cancel.sequence(), cancel.request());
        } else if let Some(request) = message.body_as_end_sequence() {
            calls.sequences.end(request.sequence());
        } else if let Some(credit) = message.body_as_credit() {
            peer.credit(credit.request(), credit.parts() as usize);
        } else if message.body_as_return().is_some() || id == 0 {
            // What follows is only of use with its reply.
        } else if let Some(request) = message.body_as_get_model() {
            find_model(id, request.name(), &services.models, peer)?;
        } else if let Some(request) = message.body_as_load() {
            let stays = |name: &&str| services.models.has_precedence(name, request.fingerprint());
            match request.name().filter(|_| request.if_absent()).filter(stays) {
                Some(name) => find_model(id, name, &services.models, peer)?,
                None => services.models.load(load_request(
                    id,
                    request,
                    descriptor,
                    peer,
                    &services.models,
                )?)?,
            }
        } else if let Some(request) = message.body_as_provide() {
            provide(id, request, services, peer)?;
        } else if let Some(request) = message.body_as_unload() {
            let (claim, asker) = (peer.account().claim(Resource::Loads, 1)?, Arc::downgrade(peer));
            services.models.unload(request.name(), Some(peer.rights()), move |outcome| {
                drop(claim);
                _ = asker.upgrade().map(|peer| peer.reply_done(id, outcome))
            })?;
        } else if message.body_as_get_status().is_some() {
            send_status(id, services, peer)?;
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

/// It takes too long for a thread that also reads requests.
fn send_status(id: u64, services: &Services, peer: &Arc<Peer>) -> Result<()> {
    let claim = peer.account().claim(Resource::Requests, 1)?;
    let (source, asker) = (services.status.clone(), Arc::downgrade(peer));
    peer.runtime.spawn(async move {
        let Some(peer) = asker.upgrade() else { return };
        let _turn = peer.status_turn.lock().await;
        tokio::task::yield_now().await;
        if peer.is_closed() {
            return;
        }
        let rights = peer.rights();
        let mut status = source(&|model| rights.may_use(model));
        if !rights.sees_others {
            status.keep_to_user(peer.uid);
        }
        let json = serde_json::to_string(&status).expect("its keys are all strings");
        drop(claim);
        peer.reply_with(id, None, |it| {
            body!(it, Status, StatusArgs { json: Some(it.create_string(&json)) })
        });
    });
    Ok(())
}

fn provide(
    id: u64,
    request: wire::Provide<'_>,
    services: &Services,
    peer: &Arc<Peer>,
) -> Result<()> {
    let rights = peer.rights();
    rights.check_load().and(rights.check_use(request.name()))?;
    let (offer, account) = (crate::offer::decode(request)?, peer.account());
    let claim = account.claim(Resource::Loads, 1)?;
    let (models, credentials, asker) =
        (services.models.clone(), peer.credentials(), Arc::downgrade(peer));
    // Finding its GPU may load a driver.
    peer.runtime.spawn_blocking(move || {
        let outcome = models.provide(offer, &credentials, &account);
        drop(claim);
        let Some(peer) = asker.upgrade() else { return };
        match outcome {
            Ok(socket) => peer.reply_with(id, Some(socket.as_fd()), |builder| {
                body!(builder, Channel, ChannelArgs {})
            }),
            Err(error) => peer.reply_done(id, Err(error)),
        }
    });
    Ok(())
}
