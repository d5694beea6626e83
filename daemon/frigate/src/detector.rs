//! One detector's connection: its handshake, and then its detections.
//!
//! Frigate gives up for good if its first handshake fails, and shakes hands again whenever a
//! detection gets no reply. So a handshake fails only where trying again would not help, and a
//! detection for which we lack the model goes unanswered. ZeroMQ connects again in silence, and a
//! detection names no model, so that is how a detector comes back after a restart.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use bytesize::ByteSize;
use pillion_protocol::{Error, ErrorKind, Result, error, fail};
use pillion_runtime::observe::HolderStatus;
use tokio::task::spawn_blocking;

use crate::client::{Client, NAME};
use crate::infer;
use crate::message::{HEADER_BYTES, PICTURE_BYTES, Picture, Reply, Request};
use crate::service::Service;
use crate::uploads::{ModelFile, Upload};
use crate::zmtp::{Broken, Socket, Stream};

/// Frigate waits 30 s for its upload, but its watchdog restarts a detector that has been busy with
/// one picture for 10 s, a later handshake included.
const TIME_TO_LOAD: Duration = Duration::from_secs(5);
/// For a message's header, its envelope and what ZeroMQ adds.
const OVERHEAD_BYTES: usize = 4 * HEADER_BYTES;

struct Detector {
    service: Arc<Service>,
    client: Arc<Client>,
    model: Model,
}

enum Model {
    /// With its claim on every upload, since it may come to ask for any of them.
    Unknown {
        _claim: Arc<()>,
    },
    Uploaded(Arc<Upload>),
}

pub async fn serve(service: Arc<Service>, client: Arc<Client>, stream: Box<dyn Stream>) {
    let model = Model::Unknown { _claim: service.uploads.claim_all() };
    let mut detector = Detector { service, client, model };
    if let Err(Broken::Protocol(cause)) = detector.converse(stream).await {
        detector.service.log.warn(&format!("closing a connection that is not ZeroMQ's: {cause}"));
    }
    detector.service.models.release(detector.client.id, None);
}

impl Detector {
    async fn converse(&mut self, stream: Box<dyn Stream>) -> Result<(), Broken> {
        // One that may not load has no use for pictures either, and gets no room for them.
        let (may_load, limit) = (self.client.rights().check_load(), self.upload_size());
        let room = may_load.as_ref().map_or(0, |()| PICTURE_BYTES.max(limit.0 as usize));
        let mut socket = Socket::greet(stream, room + OVERHEAD_BYTES).await?;
        let mut awaits_upload = false;
        loop {
            let frames = tokio::select! {
                biased;
                frames = socket.receive() => frames,
                () = self.service.until_stopping(), if !awaits_upload => return Ok(()),
            };
            let frames = match frames {
                Err(Broken::TooLarge) => {
                    let error = may_load.err().unwrap_or_else(|| too_large(limit));
                    self.send(&mut socket, &Reply::NotLoaded(error)).await?;
                    socket.discard_rest().await;
                    return Ok(());
                }
                frames => frames?,
            };
            // Dropping a detection cancels it, so those that Frigate has given up on do not pile up.
            let reply = tokio::select! {
                biased;
                reply = self.answer(frames) => reply,
                broken = socket.until_broken() => return Err(broken),
            };
            awaits_upload = matches!(reply, Some(Reply::SendModel));
            if let Some(reply) = reply {
                self.send(&mut socket, &reply).await?;
            }
        }
    }

    async fn send(&self, socket: &mut Socket, reply: &Reply) -> Result<(), Broken> {
        reply.error().inspect(|error| self.service.log.warn(error.message()));
        socket.reply(reply.encode()).await
    }

    async fn answer(&mut self, frames: Vec<Bytes>) -> Option<Reply> {
        match Request::parse(&frames) {
            // A name says nothing of the content.
            Ok(Request::HasModel) => {
                let right = self.client.rights().check_load();
                Some(right.map_or_else(Reply::NotLoaded, |()| Reply::SendModel))
            }
            Ok(Request::Upload { file_name, content }) => {
                Some(match self.upload(file_name, content).await {
                    Err(error) if !may_pass(&error) => Reply::NotLoaded(error),
                    Err(error) => {
                        self.service.log.warn(error.message());
                        Reply::Loaded
                    }
                    Ok(()) => Reply::Loaded,
                })
            }
            Ok(Request::Detect(picture)) => self.detect(picture).await,
            Err(error) => Some(Reply::Failed(error)),
        }
    }

    /// A load that takes long goes on after this has succeeded.
    async fn upload(&mut self, file_name: String, content: Bytes) -> Result<()> {
        let Service { models, uploads, .. } = &*self.service;
        self.model = Model::Unknown { _claim: uploads.claim_all() };
        let (id, pid) = (self.client.id, self.client.credentials.pid);
        models.release(id, None);
        self.client.rights().check_load()?;
        if content.len() as u64 > self.upload_size().0 {
            return Err(too_large(self.upload_size()));
        }
        let settings = self.service.settings().settings.text.clone();
        let file = helper(move || ModelFile::new(&file_name, &content, settings)).await?;
        let upload = uploads.load(models, &self.client, file)?;
        models.hold(&upload.name, HolderStatus { id, name: NAME.into(), pid, is_session: false });
        self.model = Model::Uploaded(upload.clone());
        tokio::select! {
            biased;
            outcome = upload.until_loaded() => outcome,
            () = tokio::time::sleep(TIME_TO_LOAD) => Ok(()),
            () = self.service.until_stopping() => Ok(()),
        }
    }

    async fn detect(&self, picture: Picture) -> Option<Reply> {
        let Model::Uploaded(upload) = &self.model else { return None };
        let fingerprint = match upload.outcome() {
            Some(Ok(fingerprint)) => fingerprint,
            Some(Err(error)) => return (!may_pass(&error)).then_some(Reply::Failed(error)),
            None => {
                let error = error!(Unavailable, "model {:?} is still loading", upload.name);
                return Some(Reply::Failed(error));
            }
        };
        let (model_type, size) = (picture.model_type, picture.size);
        let outputs =
            infer::run(&self.service.models, &self.client, &upload.name, fingerprint, picture)
                .await;
        let detections = match outputs {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => Err(error),
            Ok(outputs) => helper(move || model_type.decode(&outputs, size)).await,
        };
        Some(detections.map_or_else(Reply::Failed, Reply::Detections))
    }

    fn upload_size(&self) -> ByteSize {
        self.service.settings().upload_size()
    }
}

/// Whether the same upload may succeed later.
fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Cancelled)
}

fn too_large(limit: ByteSize) -> Error {
    error!(InvalidRequest, "an upload has at most {limit}; raise `upload_size` under [frigate]")
}

/// For work that would hold up other detectors.
async fn helper<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    match spawn_blocking(work).await {
        Ok(outcome) => outcome,
        Err(_) => fail!(ModelError, "a bug in pillion stopped the request; please report it"),
    }
}
