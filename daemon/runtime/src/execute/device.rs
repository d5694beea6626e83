//! One GPU, the CPU or a provided model's processes: the scheduler that its models share, and the alarm for what falls due there.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use pillion_memory::device::Gpu;
use pillion_protocol::{Result, error};
use pillion_scheduler::{QueueId, RunId, Scheduler};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::gpu::{Loop, Message};
use super::timer::Timer;
use super::{Feed, Label, Part, PollGroup, Poller, cannot_start};
use crate::observe::Usage;
use crate::request::{Request, Shared, Steered};

pub struct Devices {
    pub reader: Arc<Poller>,
    /// Has a thread of its own, so that no client's message makes a deadline late.
    alarms: Arc<Poller>,
    all: Mutex<(Duration, Vec<Arc<Device>>)>,
    /// One for each queue of a provider's.
    private: Mutex<Vec<Weak<Device>>>,
    runtime: Handle,
}

/// It never goes off once it is dropped.
pub struct Alarm(AbortHandle);

pub struct Device {
    pub gpu: Option<Gpu>,
    /// That of a GPU's loop, which serves all of its models.
    pub(super) desk: Option<Arc<PollGroup>>,
    pub(super) state: Mutex<State>,
}

/// Requests are never dropped under its lock, since dropping one sends its reply.
pub(super) struct State {
    pub scheduler: Scheduler<Shared>,
    pub posts: HashMap<QueueId, (Arc<PollGroup>, Arc<Label>)>,
    /// For a GPU's loop.
    pub inbox: Vec<Message>,
    /// The running requests that have deadlines.
    watched: Vec<(RunId, Instant, Shared)>,
    is_gpu: bool,
    alarm: Timer,
    /// It is only ever brought forward, so steady work rarely sets it.
    alarm_due: Option<Instant>,
}

impl Devices {
    pub fn start(slice: Duration) -> io::Result<Arc<Self>> {
        let (reader, alarms) = (Poller::start("reader")?, Poller::start("alarm")?);
        let (all, private) = (Mutex::new((slice, Vec::new())), Mutex::default());
        Ok(Arc::new(Self { reader, alarms, all, private, runtime: Handle::current() }))
    }

    pub fn set_slice(&self, slice: Duration) {
        self.all.lock().0 = slice;
        self.with_private().iter().for_each(|device| device.state.lock().scheduler.slice = slice);
    }

    pub(super) fn get(&self, gpu: Option<Gpu>) -> Result<Arc<Device>> {
        let (slice, all) = &mut *self.all.lock();
        if let Some(device) = all.iter().find(|device| device.gpu == gpu) {
            return Ok(device.clone());
        }
        let device = self.make(gpu, *slice).map_err(cannot_start)?;
        if let Some((gpu, desk)) = gpu.zip(device.desk.clone()) {
            Loop::start(gpu, device.clone(), desk)?;
        }
        all.push(device.clone());
        Ok(device)
    }

    /// One that nobody else waits for.
    pub(super) fn make_private(&self) -> io::Result<Arc<Device>> {
        let device = self.make(None, self.all.lock().0)?;
        let mut private = self.private.lock();
        private.retain(|device| device.strong_count() > 0);
        private.push(Arc::downgrade(&device));
        Ok(device)
    }

    fn make(&self, gpu: Option<Gpu>, slice: Duration) -> io::Result<Arc<Device>> {
        let state = State {
            scheduler: Scheduler::new(slice, gpu.is_some()),
            posts: HashMap::default(),
            inbox: Vec::new(),
            watched: Vec::new(),
            is_gpu: gpu.is_some(),
            alarm: Timer::new()?,
            alarm_due: None,
        };
        let desk = gpu.map(|_| PollGroup::new(&self.reader)).transpose()?;
        let device = Arc::new(Device { gpu, desk, state: Mutex::new(state) });
        self.alarms.add(device.state.lock().alarm.as_fd(), Arc::<Device>::downgrade(&device))?;
        Ok(device)
    }

    /// Does `action` after `delay`, on a thread that must not block.
    pub fn after(&self, delay: Duration, action: impl FnOnce() + Send + 'static) -> AbortHandle {
        let task = self.runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            action();
        });
        task.abort_handle()
    }

    /// Keeps the deadline of a request that waits outside any queue.
    pub fn set_alarm(&self, request: &Request, task: Weak<dyn Steered>) -> Option<Alarm> {
        let delay = request.urgency.deadline?.duration_since(Instant::now());
        let late = || error!(DeadlineExceeded, "the timeout passed while it waited");
        Some(Alarm(self.after(delay, move || _ = task.upgrade().map(|task| task.cancel(late())))))
    }

    /// Fails the matching requests on a connection's share, unless an engine has them already.
    pub fn cancel(&self, connection: u64, matches: impl Fn(&Request) -> bool) {
        for device in self.with_private() {
            let mut state = device.state.lock();
            let withdrawn = state.scheduler.withdraw(connection, |request| matches(request));
            state.wake(None, Instant::now());
            drop(state);
            for request in withdrawn {
                request.fail(error!(Cancelled, "the request was cancelled"));
            }
        }
    }

    pub fn usage(&self) -> Vec<Usage> {
        let usage = |device: &Arc<Device>| Usage {
            device: device.name(),
            busy_s: device.state.lock().scheduler.busy_time(Instant::now()),
        };
        self.list().iter().map(usage).collect()
    }

    fn list(&self) -> Vec<Arc<Device>> {
        self.all.lock().1.clone()
    }

    fn with_private(&self) -> Vec<Arc<Device>> {
        let mut all = self.list();
        all.extend(self.private.lock().iter().filter_map(Weak::upgrade));
        all
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Device {
    pub(super) fn post(&self, message: Message) {
        self.state.lock().inbox.push(message);
        self.desk.iter().for_each(|desk| desk.poller.wake());
    }

    pub fn name(&self) -> String {
        let description = self.gpu.map(Gpu::description);
        description.map_or("cpu".into(), |gpu| format!("{}:{}", gpu.api.name(), gpu.ordinal))
    }
}

impl State {
    /// Wakes the models whose turn has come.
    pub fn wake(&self, except: Option<QueueId>, now: Instant) {
        for (queue, at) in self.scheduler.startable(except, now) {
            let poller = &self.posts[&queue].0.poller;
            // A GPU's loop keeps the times of all its queues.
            if at <= now || self.is_gpu { poller.wake() } else { poller.wake_after(at - now) }
        }
    }

    pub fn set_alarm(&mut self, due: Instant) {
        if self.alarm_due.is_none_or(|set| due < set) {
            self.alarm_due = Some(due);
            self.alarm.set(due.duration_since(Instant::now()));
        }
    }

    /// The alarm is set for each request's deadline already.
    pub fn watch(&mut self, run: RunId, parts: &[Part]) {
        for Part { request, .. } in parts {
            let deadline = request.urgency.deadline;
            self.watched.extend(deadline.map(|deadline| (run, deadline, request.clone())));
        }
    }

    /// Adds to `unanswered` the requests that it has been holding.
    pub fn finish(&mut self, run: RunId, now: Instant, unanswered: &mut Vec<Shared>) -> Duration {
        let watched = self.watched.extract_if(.., |&mut (other, ..)| other == run);
        unanswered.extend(watched.map(|(.., request)| request));
        self.scheduler.finish(run, now)
    }

    /// When each running batch counts as hung.
    fn limits(&self) -> impl Iterator<Item = (Instant, &Arc<Label>)> {
        let labelled =
            self.scheduler.running().map(|(queue, started)| (started, &self.posts[&queue].1));
        labelled.filter_map(|(started, label)| Some((started + label.run_timeout?, label)))
    }
}

impl Feed for Device {
    fn read(&self) {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.alarm.acknowledge();
        state.alarm_due = None;
        let hung = state.limits().find(|&(limit, _)| limit <= now).map(|(_, label)| label.clone());
        let queued = state.scheduler.expire(now);
        let late = state.watched.extract_if(.., |&mut (_, deadline, _)| deadline <= now);
        let running: Vec<_> = late.map(|(.., request)| request).collect();

        let deadlines = state.watched.iter().map(|&(_, deadline, _)| deadline);
        let limits = state.limits().map(|(limit, _)| limit);
        if let Some(due) = deadlines.chain(limits).chain(state.scheduler.next_deadline()).min() {
            state.set_alarm(due);
        }
        state.wake(None, now);
        drop(state);
        queued.into_iter().for_each(|request| request.expire("in the queue"));
        running.into_iter().for_each(|request| request.expire("during its run"));
        if let Some(label) = hung {
            let (name, limit) =
                (&label.name, humantime::format_duration(label.run_timeout.unwrap_or_default()));
            let reason = format!(
                "a batch of model {name:?} ran for longer than its `run_timeout` of {limit}"
            );
            crate::fatal::die(&reason, Some(label.fingerprint));
        }
    }
}
