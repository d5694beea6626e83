//! Loads and wakes the models that run on an engine.

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use pillion_config::Settings;
use pillion_protocol::{ModelInfo, Result, error, fail};
use pillion_runtime::programs::Readiness;
use pillion_tensor::about;

use super::files::{FirstReading, PrivateFolder};
use super::loader::{Loader, report, return_freed_memory};
use super::model::{Identity, Start};
use super::origin::Known;
use super::served::{Body, Served};
use super::table::Entry;
use super::{Cause, Change, Inspected, Model, Order, Origin, budget, decide, warmup};
use crate::backends::Source;

/// A model that cannot answer until it has programs. Other loads go on meanwhile.
pub(super) struct Warming {
    model: Model,
    started: Instant,
    orders: Vec<Order>,
    progress: Option<String>,
}

#[allow(clippy::large_enum_variant)]
enum Installed {
    Already(ModelInfo),
    /// By its place in `warming`.
    Warming(usize),
}

impl Loader {
    pub fn load_on_engine(&mut self, mut order: Order) {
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

    pub fn wake(&mut self, name: String) {
        let mut table = self.entries.0.write();
        let model = table.by_name.get(&name).and_then(|entry| entry.engine());
        let Some(origin) =
            model.filter(|model| model.is_asleep()).map(|model| model.origin.clone())
        else {
            return;
        };
        let order = Order::unasked(name, origin, Cause::Wake);
        if table.add_load(&order).is_ok() {
            drop(table);
            self.load_on_engine(order);
        }
    }

    /// Serves the models that can now answer, and takes out those that have failed.
    pub fn review_warming(&mut self) {
        for mut warming in std::mem::take(&mut self.warming) {
            let table = self.entries.0.read();
            let serving = table
                .by_name
                .get(&warming.model.info().name)
                .and_then(|entry| entry.model.as_ref());
            let engine = serving.and_then(Served::engine);
            let readiness = match serving {
                Some(_) if !engine.is_some_and(Model::is_asleep) && warming.is_only_waking() => {
                    Readiness::Failed(error!(Cancelled, "it was replaced before it had woken"))
                }
                _ => warming.model.readiness(engine.is_some_and(Model::has_programs)),
            };
            drop(table);
            let outcome = match readiness {
                Readiness::Failed(error) => Err(error),
                Readiness::Ready => self.publish(warming.model, warming.started),
                Readiness::Waiting => {
                    if let Some(text) = warming
                        .model
                        .progress()
                        .filter(|text| warming.progress.as_ref() != Some(text))
                    {
                        warming
                            .orders
                            .iter_mut()
                            .for_each(|order| report(&self.entries, order, &text));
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
            if let Some(Readiness::Failed(error)) =
                entry.engine().map(|model| model.readiness(false))
            {
                tracing::error!(model = name, "failed: {}", error.message());
                entry.failure = Some(error);
                failed.push(entry.model.take());
            }
        }
        // Outside the lock: this waits for the requests that they have accepted.
        drop(failed);
    }

    fn publish(&self, model: Model, started: Instant) -> Result<ModelInfo> {
        let warm_up = |listing| warmup::run(&model, listing, &self.around.access);
        model.origin.listing.as_deref().map(warm_up).transpose()?;
        let (origin, engine, cache) =
            (model.origin.clone(), model.engine, model.identity.settings.cache);
        let served = Served::new(Body::Engine(Box::new(model)), cache, &self.around.devices);
        let (info, seconds) =
            (self.serve(served, &origin, Some(engine)), started.elapsed().as_secs_f32());
        tracing::info!(model = info.name, max_batch = info.max_batch, "ready after {seconds:.2} s");
        info.notes.iter().for_each(|note| tracing::warn!(model = info.name, "{note}"));
        Ok(info)
    }

    /// Ends the earlier loads that match and are still warming. Gives whether there were any.
    fn abandon(&mut self, matches: impl Fn(&Warming) -> bool, why: &str) -> bool {
        let abandoned: Vec<_> = self.warming.extract_if(.., |warming| matches(warming)).collect();
        let outcome = Err(error!(Cancelled, "{why} before its programs were compiled"));
        let orders: Vec<_> = abandoned.into_iter().flat_map(|warming| warming.orders).collect();
        orders.into_iter().map(|order| self.finish(order, &outcome)).count() > 0
    }

    fn install(&mut self, order: &mut Order, started: Instant) -> Result<Installed> {
        if let (Some(name), None) = (&order.name, order.rights()) {
            self.take_name(name, order)?;
        }
        report(&self.entries, order, "reading the file");
        let listing = order.origin.listing.clone();
        let settings = Settings::parse(&order.origin.settings)?;
        let explain = |error| match order.origin.fingerprint {
            Some(_) => about("its files are no longer as they were loaded", error),
            None => error,
        };
        let (source, folder) = order.origin.read(&self.around.scratch).map_err(explain)?;
        let engine = settings.engine.unwrap_or_else(|| self.entries.0.read().engine);
        let mut decision = decide(engine, source.clone(), &settings)?;
        let identity = Identity::new(&decision, &settings, listing.clone())?;
        order.origin.check_content(identity.fingerprint())?;
        if let Some(reason) = self.around.access.verdicts().on_model(identity.fingerprint()) {
            fail!(ModelError, "{reason}");
        }
        let origin = order.origin.holding(&decision.source);
        if let Some(installed) = self.find_same(order, &identity)? {
            self.adopt(order, origin, &installed);
            return Ok(installed);
        }
        let name = order.name.clone().map_or_else(|| self.reserve_name(order), Ok)?;
        self.take_name(&name, order)?;

        tracing::info!(model = name, engine = decision.kind.name(), "loading: {}", decision.why);
        let first_reading = FirstReading::new(source, identity.digest.into());
        let folder = match folder {
            None => PrivateFolder::if_needed(&mut decision, &self.around.scratch)?,
            strangers => strangers,
        };
        let known = order
            .origin
            .known
            .take()
            .filter(|known| (known.digest, known.kind) == (identity.digest, identity.kind));
        let inspected = match known {
            Some(known) => Inspected::again(decision, &settings, listing, known.findings)?,
            None => Inspected::new(decision, &settings, listing, &mut |text| {
                report(&self.entries, order, text)
            })?,
        };
        if !matches!(order.cause, Cause::Wake) {
            self.abandon(|warming| warming.would_replace(&name), "it was loaded again");
            self.abandon_pipeline(&name, "it was loaded again");
            self.abandon_hosting(&name);
        }
        budget::make_room(
            &self.entries,
            inspected.decision.source.weight_bytes(),
            &self.around.devices,
        );
        report(&self.entries, order, "starting the engine");
        let known = Known {
            digest: identity.digest,
            kind: identity.kind,
            findings: inspected.findings.clone(),
        };
        let fingerprint = Some(identity.fingerprint());
        let origin = Origin { fingerprint, known: Some(known), ..origin };
        let start = Start { name, origin, identity, folder, on_change: self.on_change.clone() };
        let model = Model::start(start, &inspected, &self.around)?;
        first_reading.confirm(&inspected.decision.source)?;
        self.warming.push(Warming { model, started, orders: Vec::new(), progress: None });
        Ok(Installed::Warming(self.warming.len() - 1))
    }

    /// A model, served or on its way, that is what the order asks for.
    fn find_same(&mut self, order: &Order, identity: &Identity) -> Result<Option<Installed>> {
        let is_same = |model: &Model| {
            let name = &model.info().name;
            model.identity == *identity
                && order.name.as_ref().is_none_or(|wanted| wanted == name)
                && (order.origin.is_unnamed || !model.origin.is_unnamed)
                && order.rights().is_none_or(|rights| rights.may_use(name))
        };
        let is_waking = matches!(order.cause, Cause::Wake);
        let table = self.entries.0.read();
        // One that cannot wake is of no use, whatever it once was.
        let usable = table.by_name.values().filter(|entry| entry.lost().is_none());
        let served = usable
            .filter_map(Entry::engine)
            .find(|model| !is_waking && is_same(model))
            .map(|model| model.info().clone());
        drop(table);
        let Some(info) = served else {
            return Ok(self
                .warming
                .iter()
                .position(|warming| is_same(&warming.model))
                .map(Installed::Warming));
        };
        let is_other =
            |warming: &Warming| order.name.is_some() && warming.would_replace(&info.name);
        if self.warming.iter().any(is_other) {
            self.take_name(&info.name, order)?;
            self.abandon(is_other, "it was loaded again");
        }
        if order.name.is_some() {
            self.abandon_pipeline(&info.name, "it was loaded again");
            self.entries.0.write().served_mut(&info.name).map(Served::renew);
        }
        Ok(Some(Installed::Already(info)))
    }

    /// A swap for the same content keeps the engines, but is a swap to handles and after a crash.
    fn adopt(&mut self, order: &Order, origin: Origin, installed: &Installed) {
        let is_swap = origin.is_swap && origin.fingerprint.is_none();
        let Some(name) = order.name.as_ref().filter(|_| is_swap) else { return };
        if self.take_name(name, order).is_err() {
            return;
        } else if let &Installed::Warming(at) = installed {
            return self.warming[at].model.adopt(origin);
        }
        let mut table = self.entries.0.write();
        let Some(Entry { model: Some(served), tenure, .. }) = table.by_name.get_mut(name) else {
            return;
        };
        let Body::Engine(model) = &mut served.body else { return };
        served.is_swap = true;
        tenure.iter_mut().for_each(|tenure| tenure.pass_to(&origin));
        model.adopt(origin);
        let (origin, engine) = (model.origin.clone(), model.engine);
        drop(table);
        Change::report_serving(name, &origin, Some(engine));
    }

    /// For an order that has none.
    fn reserve_name(&self, order: &mut Order) -> Result<String> {
        let (mut table, stem) = (self.entries.0.write(), Source::default_name(order.origin.path()));
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = std::iter::once(stem.clone()).chain(numbered);
        let name = names.find(|name| !table.by_name.contains_key(name)).unwrap_or_default();
        table.check_room(&name)?;
        order.rights().map(|rights| rights.check_use(&name)).transpose()?;
        table.by_name.entry(name.clone()).or_default().loads += 1;
        Ok(order.name.insert(name).clone())
    }

    /// Gives whether a load of this name was warming.
    pub fn abandon_warming(&mut self, name: &str, why: &str) -> bool {
        self.abandon(|warming| warming.model.info().name == name, why)
    }
}

impl Warming {
    fn is_only_waking(&self) -> bool {
        self.orders.iter().all(|order| matches!(order.cause, Cause::Wake))
    }

    fn would_replace(&self, name: &str) -> bool {
        self.model.info().name == name && !self.is_only_waking()
    }
}
