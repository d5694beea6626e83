//! The thread that loads and unloads, so that no request waits for either.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::loader::{Loader, return_freed_memory};
use crate::load_request::{Cause, LoadRequest, Task};
use crate::registry::{Models, budget};
use crate::services::Services;

/// How often models that are over their budget, but all busy, are looked at again.
const BUDGET_POLL: Duration = Duration::from_secs(1);

impl Models {
    pub fn start(services: Services) -> std::io::Result<Self> {
        let ((tasks, inbox), (compiling, pipelines, pythons)) =
            (mpsc::channel(), Default::default());
        let models = Self { table: Arc::default(), services: Arc::new(services), tasks };
        let loader = Loader { models: models.clone(), compiling, pipelines, pythons };
        std::thread::Builder::new().name("loader".into()).spawn(move || loader.run(&inbox))?;
        Ok(models)
    }
}

impl Loader {
    fn run(mut self, tasks: &mpsc::Receiver<Task>) {
        let (mut backlog, mut patience) = (VecDeque::new(), Duration::MAX);
        loop {
            if backlog.is_empty() {
                backlog.extend(tasks.recv_timeout(patience));
            }
            backlog.extend(tasks.try_iter());
            let task = backlog.remove(self.most_urgent(&backlog));
            let is_pipeline = matches!(&task, Some(Task::Load(it)) if it.origin.is_pipeline());
            match task {
                Some(Task::Load(request)) => self.load(*request),
                Some(Task::Unload(name, rights, done)) => {
                    done(self.unload(&name, rights.as_deref()))
                }
                Some(Task::Wake(name)) => self.wake(name),
                Some(Task::Review) | None => {}
            }
            // A review checks every pipeline, so one serves for all those of a configuration.
            while is_pipeline
                && matches!(backlog.front(), Some(Task::Load(next)) if self.can_share_a_review(next))
                && let Some(Task::Load(next)) = backlog.pop_front()
            {
                self.load(*next);
            }
            self.review_engines();
            self.review_pythons();
            self.review_pipelines();
            patience = if budget::make_room(&self.models, 0) { Duration::MAX } else { BUDGET_POLL };
            return_freed_memory();
        }
    }

    /// What a client is waiting for goes first, where that changes no outcome.
    fn most_urgent(&self, backlog: &VecDeque<Task>) -> usize {
        let table = self.models.table.read();
        let is_start = |it: &Task| matches!(it, Task::Load(it) if matches!(it.cause, Cause::Start));
        // After a restart, a client asks again for a model that it had loaded with no name.
        let asked = match backlog.iter().enumerate().find(|(_, task)| !is_start(task)) {
            Some((at, Task::Load(it))) if it.name.is_none() => Some((at, it.origin.path())),
            _ => None,
        };
        let is_urgent = |(at, task): (usize, &Task)| match task {
            Task::Load(request) if is_start(task) => {
                table.by_name.get(request.name()).is_some_and(|entry| !entry.waiters.is_empty())
                    || asked.is_some_and(|(_, path)| path == request.origin.path())
            }
            Task::Load(_) => {
                asked.is_some_and(|asked| table.models().any(|it| asked == (at, it.origin.path())))
            }
            Task::Unload(..) => false,
            Task::Wake(_) | Task::Review => true,
        };
        backlog.iter().enumerate().position(is_urgent).unwrap_or(0)
    }

    fn load(&mut self, request: LoadRequest) {
        match request.origin.listing.as_ref().map(|it| (it.check(), it.is_python())) {
            Some((Err(refusal), _)) => self.finish([request], &Err(refusal)),
            Some((_, true)) => self.load_python(request),
            _ if request.origin.is_pipeline() => self.load_pipeline(request),
            _ => self.load_on_engine(request),
        }
    }
}
