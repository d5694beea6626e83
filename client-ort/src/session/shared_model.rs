//! A model that outlasts forks, restarts of the daemon and unloads.

use std::sync::Arc;

use pillion::{Client, ErrorKind, LoadOptions, Model, Result, raw};
use pillion_memory::sync::Mutex;

use super::connection;
use super::source::{self, Source};
use crate::run::Repeats;

pub struct SharedModel {
    source: Arc<Source>,
    settings: LoadOptions,
    loaded: Mutex<Arc<Loaded>>,
}

/// The model on one connection.
pub struct Loaded {
    pub client: Client,
    pub model: Model,
    /// It is only ever tried. A thread that finds it taken makes a plain call.
    pub repeats: Mutex<Repeats>,
}

impl SharedModel {
    pub(super) fn new(source: Arc<Source>, settings: LoadOptions) -> Result<Self> {
        let loaded = Mutex::new(connection::retrying(true, |_| load(&source, &settings))?);
        Ok(Self { source, settings, loaded })
    }

    pub fn loaded(&self) -> Arc<Loaded> {
        self.loaded.lock().clone()
    }

    /// `call` is told whether a crash has interrupted it before.
    pub fn call<T>(
        &self,
        may_resend: bool,
        mut call: impl FnMut(&Loaded, bool) -> Result<T>,
    ) -> Result<T> {
        connection::retrying(may_resend, |is_resent| {
            let known = self.loaded();
            if raw::check_open(&known.client).is_ok() {
                match call(&known, is_resent) {
                    // Then it has not run.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    outcome => return outcome,
                }
            }
            // Threads need not take turns here: loading a model twice gives the same one.
            let again = load(&self.source, &self.settings)?;
            // An operator may have it follow other models, but its file must stay the same.
            if again.model.info().stands_for() != known.model.info().stands_for() {
                return Err(source::changed());
            }
            *self.loaded.lock() = again.clone();
            call(&again, is_resent)
        })
    }
}

/// Every load of a session's model goes through here.
fn load(source: &Source, settings: &LoadOptions) -> Result<Arc<Loaded>> {
    let client = connection::client()?;
    let model = source.load(&client, &settings.clone().for_session())?;
    // Forks and unloads need `source` anyway, so the client need not hold a second copy.
    raw::forget_source(&model);
    Ok(Arc::new(Loaded { client, model, repeats: Mutex::default() }))
}
