//! The thread that loads and unloads, so that no request waits for either.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use pillion_protocol::{ModelInfo, Result, error};

use super::model::Identity;
use super::{Entries, Inspected, Model};
use crate::config::Settings;
use crate::engine::{Choice, Source};
use crate::execute::Watchlist;

pub struct Order {
    /// Without one, the model is shared with others of the same content and settings.
    pub name: Option<String>,
    pub path: PathBuf,
    /// Read in place of `path`.
    pub file: Option<File>,
    pub settings: Settings,
    /// No client hears how it went, so `status` keeps its failure.
    pub is_from_start: bool,
    pub listener: Box<dyn FnMut(Event<'_>) + Send>,
}

pub enum Event<'a> {
    Progress(&'a str),
    Done(Result<&'a ModelInfo>),
}

pub(super) enum Task {
    Load(Box<Order>),
    Unload(String, Box<dyn FnOnce(Result<()>) + Send>),
}

pub(super) struct Loader {
    pub entries: Arc<Entries>,
    pub engine: Choice,
    pub reader: Arc<Watchlist>,
}

pub(super) fn start(loader: Loader) -> std::io::Result<mpsc::Sender<Task>> {
    let (sender, tasks) = mpsc::channel();
    std::thread::Builder::new().name("loader".into()).spawn(move || {
        for task in tasks {
            match task {
                Task::Load(order) => loader.load(*order),
                Task::Unload(name, done) => done(loader.unload(&name)),
            }
        }
    })?;
    Ok(sender)
}

impl Loader {
    fn load(&self, mut order: Order) {
        let started = Instant::now();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.install(&mut order)))
            .unwrap_or_else(|_| {
                Err(error!(ModelError, "a bug in pillion stopped the load; please report it"))
            });
        return_freed_memory();
        match &outcome {
            Ok(info) => {
                let (model, seconds) = (&info.name, started.elapsed().as_secs_f32());
                tracing::info!(?model, max_batch = info.max_batch, "ready after {seconds:.2} s");
                info.notes.iter().for_each(|note| tracing::warn!(?model, "{note}"));
            }
            Err(error) => tracing::error!(path = ?order.path, "cannot load: {}", error.message()),
        }

        let mut table = self.entries.0.write();
        table.tasks -= 1;
        let mut waiters = Vec::new();
        if let Some((name, entry)) =
            order.name.as_ref().and_then(|name| Some((name, table.by_name.get_mut(name)?)))
        {
            entry.loads -= 1;
            entry.progress = None;
            if order.is_from_start || outcome.is_ok() {
                entry.failure = outcome.as_ref().err().cloned();
            }
            if !entry.is_coming() {
                waiters = std::mem::take(&mut entry.waiters);
            }
            if entry.loads == 0 && entry.model.is_none() && entry.failure.is_none() {
                table.by_name.remove(name);
            }
        }
        drop(table);
        let result = || outcome.as_ref().map_err(Clone::clone);
        waiters.into_iter().for_each(|waiter| waiter(result()));
        (order.listener)(Event::Done(result()));
    }

    fn install(&self, order: &mut Order) -> Result<ModelInfo> {
        let Order { name, path, file, settings, listener, .. } = order;
        let name = &*name;
        let mut progress = |text: &str| {
            if let Some(name) = name
                && let Some(entry) = self.entries.0.write().by_name.get_mut(name)
            {
                entry.progress = Some(text.to_owned());
            }
            listener(Event::Progress(text));
        };
        progress("reading the file");
        let source = Source::read(path, file.take())?;
        let (kind, why) = settings.engine.unwrap_or(self.engine).resolve(&source)?;
        let identity = Identity::new(&source, kind, settings)?;

        let name = {
            let table = self.entries.0.read();
            let may_serve =
                |model: &&Model| name.as_ref().is_none_or(|name| *name == model.info().name);
            if let Some(same) =
                table.models().filter(may_serve).find(|model| model.identity == identity)
            {
                return Ok(same.info().clone());
            }
            let name = name.clone().unwrap_or_else(|| {
                let stem = Source::default_name(path);
                let numbered = (2..).map(|number| format!("{stem}-{number}"));
                let mut names = std::iter::once(stem.clone()).chain(numbered);
                names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default()
            });
            table.check_room(&name)?;
            name
        };

        tracing::info!(model = ?name, engine = kind.name(), "loading: {why}");
        let inspected = Inspected::new(&source, kind, settings, &mut progress)?;
        progress("starting the engine");
        let model = inspected.start(name.clone(), path, &source, identity, &self.reader)?;
        let info = model.info().clone();
        let replaced = self.entries.0.write().by_name.entry(name).or_default().model.replace(model);
        // Outside the lock: this waits for the requests that the old model has accepted.
        drop(replaced);
        Ok(info)
    }

    fn unload(&self, name: &str) -> Result<()> {
        let mut table = self.entries.0.write();
        table.tasks -= 1;
        let Some(entry) = table.by_name.get_mut(name) else { return Err(table.not_found(name)) };
        let model = entry.model.take();
        entry.failure = None;
        if entry.loads == 0 {
            table.by_name.remove(name);
        }
        drop(table);
        drop(model);
        return_freed_memory();
        tracing::info!(model = ?name, "unloaded");
        Ok(())
    }
}

/// A load passes several copies of the weights through the heap, which glibc would keep.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
