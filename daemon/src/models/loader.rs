//! The thread that loads and unloads, so that no request waits for either.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use pillion_protocol::{ModelInfo, Result, error};

use super::model::{Identity, Surroundings};
use super::{Entries, Inspected, Model};
use crate::compile::{Cache, Readiness};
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
    /// Some model's programs have changed.
    Review,
}

struct Loader {
    entries: Arc<Entries>,
    engine: Choice,
    around: Surroundings,
    warming: Vec<Warming>,
}

/// A model that cannot answer until it has programs. Other loads go on meanwhile.
struct Warming {
    model: Model,
    started: Instant,
    orders: Vec<Order>,
    progress: Option<String>,
}

enum Installed {
    Already(ModelInfo),
    /// By its place in `warming`.
    Warming(usize),
}

pub(super) fn start(
    entries: Arc<Entries>,
    engine: Choice,
    cache: Cache,
    reader: Arc<Watchlist>,
) -> std::io::Result<mpsc::Sender<Task>> {
    let (sender, tasks) = mpsc::channel();
    let reviews = sender.clone();
    let around =
        Surroundings { reader, cache, on_change: Arc::new(move || _ = reviews.send(Task::Review)) };
    let mut loader = Loader { entries, engine, around, warming: Vec::new() };
    std::thread::Builder::new().name("loader".into()).spawn(move || {
        for task in tasks {
            match task {
                Task::Load(order) => loader.load(*order),
                Task::Unload(name, done) => done(loader.unload(&name)),
                Task::Review => {}
            }
            loader.review();
            return_freed_memory();
        }
    })?;
    Ok(sender)
}

impl Loader {
    fn load(&mut self, mut order: Order) {
        let started = Instant::now();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.install(&mut order, started)))
            .unwrap_or_else(|_| {
                Err(error!(ModelError, "a bug in pillion stopped the load; please report it"))
            });
        return_freed_memory();
        match outcome {
            Ok(Installed::Warming(at)) => self.warming[at].orders.push(order),
            Ok(Installed::Already(info)) => self.finish(order, &Ok(info)),
            Err(error) => self.finish(order, &Err(error)),
        }
    }

    /// Serves the models that can now answer, and takes out those that have failed.
    fn review(&mut self) {
        for mut warming in std::mem::take(&mut self.warming) {
            let outcome = match warming.model.readiness() {
                Readiness::Failed(error) => Err(error),
                Readiness::Ready => Ok(self.publish(warming.model, warming.started)),
                Readiness::Waiting => {
                    if let Some(text) = warming
                        .model
                        .progress()
                        .filter(|text| warming.progress.as_ref() != Some(text))
                    {
                        warming
                            .orders
                            .iter_mut()
                            .for_each(|order| order.report(&self.entries, &text));
                        warming.progress = Some(text);
                    }
                    self.warming.push(warming);
                    continue;
                }
            };
            warming.orders.into_iter().for_each(|order| self.finish(order, &outcome));
        }

        let mut failed = Vec::new();
        for (name, entry) in &mut self.entries.0.write().by_name {
            if let Some(Readiness::Failed(error)) = entry.model.as_ref().map(Model::readiness) {
                tracing::error!(model = ?name, "failed: {}", error.message());
                entry.failure = Some(error);
                failed.push(entry.model.take());
            }
        }
        // Outside the lock: this waits for the requests that they have accepted.
        drop(failed);
    }

    fn publish(&self, model: Model, started: Instant) -> ModelInfo {
        let (info, seconds) = (model.info().clone(), started.elapsed().as_secs_f32());
        let replaced = self
            .entries
            .0
            .write()
            .by_name
            .entry(info.name.clone())
            .or_default()
            .model
            .replace(model);
        // Outside the lock: this waits for the requests that the old model has accepted.
        drop(replaced);
        return_freed_memory();
        tracing::info!(model = ?info.name, max_batch = info.max_batch, "ready after {seconds:.2} s");
        info.notes.iter().for_each(|note| tracing::warn!(model = ?info.name, "{note}"));
        info
    }

    /// Ends any earlier load of this name that is still warming. Gives whether there was one.
    fn abandon(&mut self, name: &str, why: &str) -> bool {
        let Some(at) = self.warming.iter().position(|warming| warming.model.info().name == name)
        else {
            return false;
        };
        let Warming { model, orders, .. } = self.warming.remove(at);
        drop(model);
        for order in orders {
            self.finish(
                Order { is_from_start: false, ..order },
                &Err(error!(Cancelled, "{why} before its programs were compiled")),
            );
        }
        true
    }

    fn finish(&self, mut order: Order, outcome: &Result<ModelInfo>) {
        if let Err(error) = outcome {
            tracing::error!(path = ?order.path, "cannot load: {}", error.message());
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

    fn install(&mut self, order: &mut Order, started: Instant) -> Result<Installed> {
        order.report(&self.entries, "reading the file");
        let source = Source::read(&order.path, order.file.take())?;
        let settings = order.settings.clone();
        let decision = settings.engine.unwrap_or(self.engine).decide(source, &settings)?;
        let identity = Identity::new(&decision, &settings)?;

        let is_same = |model: &Model| {
            model.identity == identity
                && order.name.as_ref().is_none_or(|name| *name == model.info().name)
        };
        let served = self
            .entries
            .0
            .read()
            .models()
            .find(|model| is_same(model))
            .map(|model| model.info().clone());
        if let Some(info) = served {
            order.name.iter().for_each(|name| _ = self.abandon(name, "it was loaded again"));
            return Ok(Installed::Already(info));
        }
        if let Some(at) = self.warming.iter().position(|warming| is_same(&warming.model)) {
            return Ok(Installed::Warming(at));
        }
        let name = order.name.clone().map_or_else(|| self.reserve_name(order), Ok)?;

        tracing::info!(model = ?name, engine = decision.kind.name(), "loading: {}", decision.why);
        let inspected =
            Inspected::new(decision, &settings, &mut |text| order.report(&self.entries, text))?;
        self.abandon(&name, "it was loaded again");
        order.report(&self.entries, "starting the engine");
        let model = Model::start(name, &order.path, &inspected, identity, &self.around)?;
        self.warming.push(Warming { model, started, orders: Vec::new(), progress: None });
        Ok(Installed::Warming(self.warming.len() - 1))
    }

    /// For an order that has none.
    fn reserve_name(&self, order: &mut Order) -> Result<String> {
        let (mut table, stem) = (self.entries.0.write(), Source::default_name(&order.path));
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = std::iter::once(stem.clone()).chain(numbered);
        let name = names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default();
        table.check_room(&name)?;
        table.by_name.entry(name.clone()).or_default().loads += 1;
        Ok(order.name.insert(name).clone())
    }

    fn unload(&mut self, name: &str) -> Result<()> {
        let was_warming = self.abandon(name, "it was unloaded");
        let mut table = self.entries.0.write();
        table.tasks -= 1;
        let Some(entry) = table.by_name.get_mut(name) else {
            return if was_warming { Ok(()) } else { Err(table.not_found(name)) };
        };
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

impl Order {
    fn report(&mut self, entries: &Entries, text: &str) {
        if let Some(name) = &self.name
            && let Some(entry) = entries.0.write().by_name.get_mut(name)
        {
            entry.progress = Some(text.to_owned());
        }
        (self.listener)(Event::Progress(text));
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
