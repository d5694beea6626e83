//! The thread that decides on loads and unloads. It waits for none of them.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::backlog::{Footprint, Waiting, has_room};
use super::job::in_background;
use super::loader::Loader;
use crate::load_request::{Cause, Event, LoadRequest, Task};
use crate::registry::{Models, budget};
use crate::services::Services;

/// How often models that are over their budget, but all busy, are looked at again.
const BUDGET_POLL: Duration = Duration::from_secs(1);

impl Models {
    pub fn start(services: Services) -> std::io::Result<Self> {
        let (tasks, inbox) = mpsc::channel();
        let (backlog, working, compiling, pipelines, pythons, bound) = Default::default();
        let (table, holders, unheld) = Default::default();
        let models = Self {
            table,
            holders,
            services: Arc::new(services),
            sequences_by_id: Arc::default(),
            tasks,
        };
        let loader = Loader {
            models: models.clone(),
            backlog,
            working,
            compiling,
            pipelines,
            pythons,
            bound,
            unheld,
        };
        std::thread::Builder::new().name("loader".into()).spawn(move || loader.run(&inbox))?;
        Ok(models)
    }
}

impl Loader {
    fn run(mut self, tasks: &mpsc::Receiver<Task>) {
        let mut patience = Duration::MAX;
        loop {
            for task in tasks.recv_timeout(patience).into_iter().chain(tasks.try_iter()) {
                match task {
                    Task::Load(request) => self.backlog.push(*request),
                    Task::Unload(name, rights, done) => {
                        // Those that take no time come first, as they were asked first.
                        self.review();
                        match self.unload(&name, rights.as_deref()) {
                            Ok(finish) => in_background(move || {
                                finish();
                                done(Ok(()));
                            }),
                            Err(error) => done(Err(error)),
                        }
                    }
                    Task::Wake(name) => self.renew(name, Cause::Wake),
                    Task::Review => {}
                }
            }
            self.review();
            patience = if budget::make_room(&self.models, 0) { Duration::MAX } else { BUDGET_POLL };
            patience = patience.min(self.unload_unheld());
        }
    }

    fn review(&mut self) {
        self.end_abandoned();
        self.review_jobs();
        self.review_engines();
        while let Some(next) = self.next_load() {
            self.load(next);
        }
        self.review_pythons();
        self.review_pipelines();
        for Waiting { request, is_told, .. } in &mut self.backlog.0 {
            if !std::mem::replace(is_told, true) {
                (request.listener)(Event::Progress("waiting for other models to load"));
            }
        }
    }

    /// What a client is waiting for goes first.
    fn next_load(&mut self) -> Option<Waiting> {
        let begun = || {
            self.working
                .iter()
                .flat_map(|it| it.requests.iter().map(|request| (request, it.state.footprint)))
        };
        let running: Vec<Footprint> = self.working.iter().map(|it| it.state.footprint).collect();
        let unnamed = self.backlog.unnamed_paths();
        let is_awaited = |request: &LoadRequest| {
            let table = self.models.table.read();
            matches!(request.cause, Cause::Client(..) | Cause::Wake)
                || unnamed.contains(&*request.origin.path)
                || table.by_name.get(request.name()).is_some_and(|entry| !entry.waiters.is_empty())
        };
        let is_urgent = |Waiting { request, footprint, .. }: &Waiting| {
            request.origin.is_pipeline()
                || (is_awaited(request) && has_room(&running, *footprint, true))
                || self.recognise(request).is_some()
        };
        let at = (self.backlog.find(begun(), is_urgent))
            .or_else(|| self.backlog.find(begun(), |it| has_room(&running, it.footprint, false)))?;
        Some(self.backlog.0.remove(at))
    }

    fn load(&mut self, Waiting { request, footprint, .. }: Waiting) {
        match request.origin.listing.as_ref().map(|it| (it.check(), it.is_python())) {
            Some((Err(refusal), _)) => self.finish([request], &Err(refusal)),
            Some((_, true)) => self.load_python(request),
            _ if request.origin.is_pipeline() => {
                // It would end a pending load of its name, which may be ready by now.
                if self.waits(request.name()) {
                    self.review_pipelines();
                }
                self.load_pipeline(request);
            }
            _ => {
                let unshared = match self.recognise(&request) {
                    Some(identity) => self.share(request, &identity),
                    None => Some(request),
                };
                unshared.into_iter().for_each(|request| self.load_on_engine(request, footprint));
            }
        }
    }
}
