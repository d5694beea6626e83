//! The thread that loads and unloads, so that no request waits for either.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pillion_access::Rights;
use pillion_protocol::{ModelInfo, Result};
use pillion_runtime::quota::Resource;

use super::engines::Warming;
use super::hosted::{Awaited, Started};
use super::pipelines::Waiting;
use super::served::Served;
use super::table::{Entries, Tenure};
use super::{Cause, Change, Event, Models, Order, Origin, Surroundings, budget};
use crate::backends::Kind;
use crate::supervisor_link;

/// How often models that are over their budget, but all busy, are looked at again.
const GLANCE: Duration = Duration::from_secs(1);

pub(super) enum Task {
    Load(Box<Order>),
    Unload(String, Option<Arc<Rights>>, Box<dyn FnOnce(Result<()>) + Send>),
    Wake(String),
    /// The processes of a `model.py` have all started, or one has failed to.
    Started(Box<Started>),
    /// Some model's programs have changed, a provided one has come or gone, or the budget has changed.
    Review,
}

pub(super) struct Loader {
    pub entries: Arc<Entries>,
    pub around: Surroundings,
    pub models: Arc<Models>,
    /// Pipelines whose models are not all there.
    pub waiting: Vec<Waiting>,
    /// Loads of a `model.py` that wait for its offer.
    pub awaited: Vec<Awaited>,
    /// Models on engines that wait for their programs.
    pub warming: Vec<Warming>,
    /// For when their programs have changed.
    pub on_change: Arc<dyn Fn() + Send + Sync>,
}

pub(super) fn start(
    models: &Models,
    around: Surroundings,
    tasks: mpsc::Receiver<Task>,
) -> std::io::Result<()> {
    let (entries, reviews, models) =
        (models.entries.clone(), models.tasks.clone(), Arc::new(models.clone()));
    let on_change = Arc::new(move || _ = reviews.send(Task::Review));
    let (waiting, awaited, warming) = Default::default();
    let loader = Loader { entries, around, models, waiting, awaited, on_change, warming };
    std::thread::Builder::new().name("loader".into()).spawn(move || loader.run(&tasks)).map(drop)
}

impl Loader {
    fn run(mut self, tasks: &mpsc::Receiver<Task>) {
        let (mut backlog, mut patience) = (VecDeque::new(), Duration::MAX);
        loop {
            if backlog.is_empty() {
                backlog.extend(tasks.recv_timeout(patience));
            }
            backlog.extend(tasks.try_iter());
            match backlog.remove(self.most_urgent(&backlog)) {
                Some(Task::Load(order)) if order.origin.is_pipeline() => {
                    self.load_pipelines(*order, &mut backlog)
                }
                Some(Task::Load(order)) => self.load_any(*order),
                Some(Task::Started(started)) => self.take_over(*started),
                Some(Task::Unload(name, rights, done)) => {
                    done(self.unload(&name, rights.as_deref()))
                }
                Some(Task::Wake(name)) => self.wake(name),
                Some(Task::Review) | None => {}
            }
            self.review_warming();
            self.review_hosted();
            self.review_pipelines();
            let fits = budget::make_room(&self.entries, 0, &self.around.devices);
            patience = if fits { Duration::MAX } else { GLANCE };
            return_freed_memory();
        }
    }

    /// What a client is waiting for goes first, where that changes no outcome.
    fn most_urgent(&self, backlog: &VecDeque<Task>) -> usize {
        let table = self.entries.0.read();
        let is_awaited =
            |name: &String| table.by_name.get(name).is_some_and(|entry| !entry.waiters.is_empty());
        let mut later = backlog.iter().enumerate().filter(
            |(_, task)| !matches!(task, Task::Load(order) if matches!(order.cause, Cause::Start)),
        );
        // After a restart, a client asks again for a model that it had loaded with no name.
        let asked = match later.next() {
            Some((at, Task::Load(order))) if order.name.is_none() => {
                Some((at, order.origin.path()))
            }
            _ => None,
        };
        let is_urgent = |(at, task): (usize, &Task)| match task {
            Task::Load(order) if matches!(order.cause, Cause::Start) => {
                order.name.iter().any(is_awaited)
                    || asked.is_some_and(|(_, path)| path == order.origin.path())
            }
            Task::Load(_) => asked.is_some_and(|asked| {
                table.models().any(|model| asked == (at, model.origin.path()))
            }),
            Task::Unload(..) => false,
            Task::Wake(_) | Task::Started(_) | Task::Review => true,
        };
        backlog.iter().enumerate().position(is_urgent).unwrap_or(0)
    }

    /// A review checks every pipeline, so one serves for all those of a configuration.
    fn load_pipelines(&mut self, first: Order, backlog: &mut VecDeque<Task>) {
        self.load_any(first);
        while let Some(task) = backlog.pop_front() {
            match task {
                Task::Load(order) if self.can_share_a_review(&order) => self.load_any(*order),
                other => return backlog.push_front(other),
            }
        }
    }

    fn load_any(&mut self, order: Order) {
        let listing = order.origin.listing.clone();
        match listing.as_ref().map(|listing| (listing.check(), listing.is_python())) {
            Some((Err(refusal), _)) => self.finish(order, &Err(refusal)),
            Some((_, true)) => self.host(order),
            _ if order.origin.is_pipeline() => self.load_pipeline(order),
            _ => self.load_on_engine(order),
        }
    }

    /// Puts it in the place of whatever has its name.
    pub fn serve(&self, mut served: Served, origin: &Origin, engine: Option<Kind>) -> ModelInfo {
        served.set_listing(origin.listing.clone());
        served.is_swap = origin.is_swap;
        let info = served.info().clone();
        Change::report_serving(&info.name, origin, engine);
        let mut table = self.entries.0.write();
        if table.is_closed {
            table.close_unless_a_step(&served);
        }
        let entry = table.by_name.entry(info.name.clone()).or_default();
        entry.tenure.iter_mut().for_each(|tenure| tenure.pass_to(origin));
        let (replaced, hosted) = (entry.model.replace(served), entry.hosted.take());
        (entry.awaited, entry.failure, entry.failed_fingerprint) = (None, None, None);
        let sleeper = replaced.as_ref().and_then(Served::engine).filter(|old| old.is_asleep());
        sleeper.zip(entry.engine()).into_iter().for_each(|(old, new)| old.hand_over(new));
        if replaced.as_ref().is_some_and(|old| old.info().fingerprint != info.fingerprint) {
            table.renew_step_hashes();
        }
        drop(table);
        // Outside the lock: this waits for the requests that the old model has accepted.
        drop((replaced, hosted));
        return_freed_memory();
        info
    }

    /// Ends every earlier load under this name that is still on its way. Gives whether there were any.
    pub fn abandon_all(&mut self, name: &str, why: &str) -> bool {
        self.abandon_warming(name, why)
            | self.abandon_pipeline(name, why)
            | self.abandon_hosting(name)
    }

    pub fn finish(&self, mut order: Order, outcome: &Result<ModelInfo>) {
        let failure = outcome.as_ref().err();
        if let Some(error) = failure {
            tracing::error!(
                path = &*order.origin.path.to_string_lossy(),
                "cannot load: {}",
                error.message()
            );
        }
        let was_abandoned =
            failure.is_some_and(|error| error.kind() == pillion_protocol::ErrorKind::Cancelled);
        let mut guard = self.entries.0.write();
        let table = &mut *guard;
        table.tasks -= 1;
        let (mut waiters, mut absence) = (Vec::new(), None);
        if let Some((name, entry)) =
            order.name.as_ref().and_then(|name| Some((name, table.by_name.get_mut(name)?)))
        {
            entry.loads -= 1;
            entry.progress = None;
            if failure.is_none() || (order.rights().is_none() && !was_abandoned) {
                entry.failure = failure.cloned();
                entry.failed_fingerprint = failure.and(order.origin.fingerprint);
            }
            if let Some((error, model)) =
                failure.zip(entry.engine()).filter(|_| matches!(order.cause, Cause::Wake))
            {
                model.fail_to_wake(error);
            }
            if !entry.is_coming() {
                waiters = std::mem::take(&mut entry.waiters);
                absence = failure.map(|_| entry.absence(name));
            }
            if entry.is_vacant() {
                table.by_name.remove(name);
            }
            if matches!(order.cause, Cause::Start) {
                table.starting.retain(|other| other != name);
            }
        }
        drop(guard);
        let result = || outcome.as_ref().map_err(Clone::clone);
        waiters.into_iter().for_each(|waiter| waiter(absence.clone().map_or_else(result, Err)));
        // Its place among the waiting loads is free before the client hears.
        drop(order.cause);
        (order.listener)(Event::Done(result()));
    }

    /// Fails if the name is another's to give up, or if the order's client has too many.
    pub fn take_name(&self, name: &str, order: &Order) -> Result<()> {
        let mut table = self.entries.0.write();
        let tenure = &mut table.by_name.entry(name.to_owned()).or_default().tenure;
        if let Some(tenure) = tenure {
            return order
                .rights()
                .map_or(Ok(()), |rights| rights.check_unload(name, tenure.loader));
        }
        let access = &self.around.access;
        let claim = order.origin.loader.as_ref().map(|loader| {
            access.account(loader, &access.rights(loader, "")).claim(Resource::Models, 1)
        });
        // One that was served before a restart stays, even if its loader's quota has shrunk.
        let claim =
            if order.rights().is_some() { claim.transpose()? } else { claim.and_then(Result::ok) };
        *tenure = Some(Tenure {
            loader: order.loader(),
            is_by_default: order.origin.is_unnamed,
            _claim: claim,
        });
        Ok(())
    }

    fn unload(&mut self, name: &str, rights: Option<&Rights>) -> Result<()> {
        let mut table = self.entries.0.write();
        table.tasks -= 1;
        let loader = table.by_name.get(name).and_then(|entry| entry.tenure.as_ref()?.loader);
        rights.map(|rights| rights.check_unload(name, loader)).transpose()?;
        drop(table);
        let was_warming = self.abandon_all(name, "it was unloaded");
        supervisor_link::report(&Change::Unloaded(name.to_owned()), None);
        let mut table = self.entries.0.write();
        let Some(entry) = table.by_name.get_mut(name) else {
            return if was_warming { Ok(()) } else { Err(table.not_found(name, rights)) };
        };
        let model = (entry.model.take(), entry.hosted.take());
        (entry.failure, entry.tenure) = (None, None);
        if entry.is_vacant() {
            table.by_name.remove(name);
        }
        drop(table);
        drop(model);
        return_freed_memory();
        tracing::info!(model = name, "unloaded");
        Ok(())
    }
}

pub(super) fn report(entries: &Entries, order: &mut Order, text: &str) {
    if let Some(name) = &order.name
        && let Some(entry) = entries.0.write().by_name.get_mut(name)
    {
        entry.progress = Some(text.to_owned());
    }
    (order.listener)(Event::Progress(text));
}

/// A load passes several copies of the weights through the heap, which glibc would keep.
pub(super) fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
