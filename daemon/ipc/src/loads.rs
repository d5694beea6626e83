//! A client's loads and lookups, which are answered when their model is there.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use pillion_config::{Settings, is_builtin};
use pillion_models::{Cause, Event, LoadRequest, Models, Origin};
use pillion_protocol::{Builder, Error, ModelInfo, PIPELINE, Result, error, fail, wire};
use pillion_runtime::completions::Completions;
use pillion_runtime::observe::HolderStatus;
use pillion_runtime::quota::Resource;
use pillion_runtime::request::{Control, ResponseSink, Ticket};
use pillion_tensor::about;

use super::peer::Peer;

/// Who is to be told of a model.
struct Asker {
    /// Weak, so that a slow load keeps nothing of a client that has left.
    peer: Weak<Peer>,
    id: u64,
    models: Models,
    is_session: bool,
}

/// Hears that a load was cancelled, or that its client has left.
struct LoadControl {
    is_abandoned: Arc<AtomicBool>,
    review: Box<dyn Fn() + Send + Sync>,
}

impl Control for LoadControl {
    fn cancel(self: Arc<Self>, _: &Error, _: &mut Completions) {
        self.is_abandoned.store(true, Ordering::Relaxed);
        (self.review)();
    }
}

pub fn find_model(id: u64, name: &str, models: &Models, peer: &Arc<Peer>) -> Result<()> {
    let claim = peer.account().claim(Resource::Requests, 1)?;
    let asker = Asker { peer: Arc::downgrade(peer), id, models: models.clone(), is_session: false };
    let waiter = Box::new(move |info: Result<&ModelInfo>| {
        drop(claim);
        asker.reply(info)
    });
    models.when_loaded(name, &peer.rights(), waiter);
    Ok(())
}

pub fn load_request(
    id: u64,
    request: wire::Load<'_>,
    descriptor: Option<OwnedFd>,
    peer: &Arc<Peer>,
    models: &Models,
) -> Result<LoadRequest> {
    let (path, rights) = (PathBuf::from(request.path()), peer.rights());
    rights.check_load()?;
    if !(path.is_absolute() || is_builtin(&path)) || request.path().len() > libc::PATH_MAX as usize
    {
        fail!(InvalidRequest, "expected an absolute path or builtin:NAME, got {path:?}");
    }
    let settings = request.settings().unwrap_or_default();
    match request.path() {
        PIPELINE if request.name().is_none() => fail!(InvalidRequest, "a pipeline needs a name"),
        // It can be long, so the loader reads it.
        PIPELINE => {}
        // It decides what other users' programs run.
        _ if Settings::parse(settings)?.sessions_follow => {
            let name =
                request.name().ok_or(error!(InvalidRequest, "`sessions_follow` needs a name"))?;
            rights.check_unload(name, None).map_err(|error| about("`sessions_follow`", error))?;
        }
        _ => {}
    }
    let (file, loader) = (descriptor.map(|file| Arc::new(file.into())), Some(peer.credentials()));
    let cause = Cause::Client(rights, peer.account().claim(Resource::Loads, 1)?);
    let control =
        Arc::new(LoadControl { is_abandoned: Arc::default(), review: Box::new(models.reviewer()) });
    let (ticket, task) =
        (Ticket { id, ..Ticket::default() }, Arc::<LoadControl>::downgrade(&control));
    Completions::scope(|done| peer.set_control(ticket, task, done));
    let is_session = request.session() && request.name().is_none();
    let asker = Asker { peer: Arc::downgrade(peer), id, models: models.clone(), is_session };
    Ok(LoadRequest {
        is_abandoned: control.is_abandoned.clone(),
        name: request.name().map(str::to_owned),
        origin: Origin {
            file,
            loader,
            is_unnamed: request.name().is_none(),
            is_session,
            is_swap: request.name().is_some() && !request.if_absent(),
            fingerprint: Some(request.fingerprint()).filter(|&it| it != 0),
            ..Origin::new(&path, settings)
        },
        cause,
        listener: Box::new(move |event| match event {
            _ if control.is_abandoned.load(Ordering::Relaxed)
                && matches!(event, Event::Progress(_)) => {}
            Event::Progress(text) => {
                _ = asker.peer.upgrade().map(|peer| peer.report_progress(id, text))
            }
            Event::Done(info) => asker.reply(info),
        }),
    })
}

impl Asker {
    fn reply(&self, info: Result<&ModelInfo>) {
        let Some(peer) = self.peer.upgrade() else { return };
        if let Ok(ModelInfo { name: model, .. }) = info {
            let (name, is_session) = (peer.description.lock().0.name.clone(), self.is_session);
            self.models.hold(model, HolderStatus { id: peer.id, name, pid: peer.pid, is_session });
            // Its connection may have ended meanwhile, and released all that it held then.
            if peer.is_closed() {
                self.models.release(peer.id, None);
            }
        }
        let encode = |info| move |builder: &mut Builder| wire::ModelInfo::encode(builder, info);
        peer.reply(self.id, info.map(encode));
    }
}
