//! One GPU, the CPU or a provider: the scheduler that its models share, and what falls due there.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_scheduler::{QueueId, Run, RunId, Scheduler};

use super::callers::Callers;
use super::instance::Label;
use super::poll_group::PollGroup;
use super::worker::Part;
use crate::alarm::Alarm;
use crate::completions::Completions;
use crate::observe::RunStatus;
use crate::request::Shared;

pub struct Device {
    pub gpu: Option<Gpu>,
    pub state: Mutex<State>,
}

pub struct State {
    pub scheduler: Scheduler<Shared>,
    pub queues: HashMap<QueueId, (Arc<PollGroup>, Arc<Label>)>,
    pub callers: Callers,
    /// The running requests that have deadlines.
    watched: Vec<(RunId, Instant, Shared)>,
    is_gpu: bool,
    /// It is only ever brought forward, so steady work rarely sets it.
    alarm: Option<Alarm>,
    device: Weak<Device>,
}

impl Device {
    pub fn new(gpu: Option<Gpu>, slice: Duration, cores: usize) -> Arc<Self> {
        Arc::new_cyclic(|device| {
            let (is_gpu, (queues, callers, watched, alarm)) = (gpu.is_some(), Default::default());
            let (scheduler, device) = (Scheduler::new(slice, cores, is_gpu), device.clone());
            let state = State { scheduler, queues, callers, watched, is_gpu, alarm, device };
            Self { gpu, state: Mutex::new(state) }
        })
    }

    pub fn name(&self) -> String {
        let description = self.gpu.map(Gpu::description);
        description.map_or("cpu".into(), |gpu| format!("{}:{}", gpu.api.name(), gpu.ordinal))
    }

    pub fn runs(&self) -> Vec<RunStatus> {
        let State { scheduler, queues, callers, .. } = &*self.state.lock();
        let status = |(id, run): (RunId, &Run)| RunStatus {
            model: queues[&run.queue].1.name.clone(),
            device: queues[&run.queue].1.run_timeout.map_or("provider".into(), |_| self.name()),
            clients: Vec::from_iter(BTreeSet::from_iter(callers.connections(id))),
            rows: run.rows().max(1),
            threads: run.threads,
            seconds: run.started.elapsed().as_secs_f64(),
            queued: scheduler.queued(run.queue),
        };
        scheduler.running().map(status).collect()
    }

    /// Fails the requests whose deadlines have passed, and ends the process if an engine hangs.
    fn check_deadlines(&self, done: &mut Completions) {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.alarm = None;
        let hung = state.limits().find(|&(limit, _)| limit <= now).map(|(_, label)| label.clone());
        let queued = state.scheduler.expire(now);
        let late = state.watched.extract_if(.., |&mut (_, deadline, _)| deadline <= now);
        let running: Vec<_> = late.map(|(.., request)| request).collect();
        running.iter().for_each(|request| state.callers.leave(request.key()));

        let deadlines = state.watched.iter().map(|&(_, deadline, _)| deadline);
        let limits = state.limits().map(|(limit, _)| limit);
        if let Some(due) = deadlines.chain(limits).chain(state.scheduler.next_deadline()).min() {
            state.set_alarm(due);
        }
        state.wake(None, now);
        drop(state);
        queued.into_iter().for_each(|request| request.expire("in the queue", done));
        running.into_iter().for_each(|request| request.expire("during its run", done));
        if let Some(label) = hung {
            let (name, limit) =
                (&label.name, humantime::format_duration(label.run_timeout.unwrap_or_default()));
            let reason = format!(
                "a batch of model {name:?} ran for longer than its `run_timeout` of {limit}"
            );
            done.deliver();
            crate::fatal::die(&reason, Some(label.fingerprint));
        }
    }
}

impl State {
    /// Wakes the models whose turn has come.
    pub fn wake(&self, except: Option<QueueId>, now: Instant) {
        for (queue, at) in self.scheduler.startable(except, now) {
            let poller = &self.queues[&queue].0.poller;
            // A GPU's loop keeps the times of all its queues.
            if at <= now || self.is_gpu { poller.wake() } else { poller.wake_after(at - now) }
        }
    }

    pub fn set_alarm(&mut self, due: Instant) {
        if self.alarm.as_ref().is_none_or(|alarm| due < alarm.due()) {
            let device = self.device.clone();
            let check = move |done: &mut _| _ = device.upgrade().map(|it| it.check_deadlines(done));
            self.alarm = Some(Alarm::at(due, check));
        }
    }

    /// The alarm is set for each request's deadline already.
    pub fn watch(&mut self, run: RunId, parts: &[Part]) {
        for Part { request, .. } in parts {
            self.callers.add(run, request.urgency.owner.connection(), request.key());
            let deadline = request.urgency.deadline;
            self.watched.extend(deadline.map(|deadline| (run, deadline, request.clone())));
        }
    }

    pub fn finish(&mut self, run: RunId, now: Instant, done: &mut Completions) -> Duration {
        let watched = self.watched.extract_if(.., |&mut (other, ..)| other == run);
        watched.for_each(|(.., request)| request.finish(done));
        self.callers.finish(run);
        self.scheduler.finish(run, now)
    }

    /// When each running batch counts as hung.
    fn limits(&self) -> impl Iterator<Item = (Instant, &Arc<Label>)> {
        let labelled =
            self.scheduler.running().map(|(_, run)| (run.started, &self.queues[&run.queue].1));
        labelled.filter_map(|(started, label)| Some((started + label.run_timeout?, label)))
    }
}
