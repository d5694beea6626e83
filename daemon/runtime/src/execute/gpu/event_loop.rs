//! The one loop that feeds a GPU: it reads its clients' rings, asks the scheduler, launches copies
//! and proven graphs, and answers the batches whose signals have come.
//!
//! It never waits for the GPU, and never calls an engine. All that can block goes to the instance's
//! own threads.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use pillion_gpu::{Signal, Stream};
use pillion_memory::device::Gpu;
use pillion_protocol::Result;
use pillion_scheduler::{RunId, Step};
use pillion_tensor::{HostCopies, memory_error};
use slab::Slab;

use super::lanes::Lanes;
use super::messages::{Inbox, Instance, Message, Task};
use super::timing::{Durations, Timing, Wait};
use crate::completions::{Completions, survive};
use crate::crash_record::Recorder;
use crate::execute::chain::{Chain, Report, Workspace};
use crate::execute::device::{Device, State};
use crate::execute::fetch::Fetch;
use crate::execute::geometry::SMALL_COPY;
use crate::execute::launch::Batch;
use crate::execute::model_queue::Running;
use crate::execute::poll_group::PollGroup;
use crate::execute::poller::{EventSource, Poller};
use crate::execute::route;
use crate::execute::timer::Timer;
use crate::execute::worker::{Part, cannot_start};
use crate::request::Shared;

/// The loop itself copies at most this much for a batch, about 100 µs of work.
const HOST_COPY_BYTES: usize = 1 << 20;

struct Served {
    durations: Durations,
    spare_recorders: Vec<Recorder>,
    instance: Instance,
}

/// A batch that the scheduler counts as running.
struct InFlight {
    stage: Stage,
    /// Present while its stage has a signal, and the instance has no earlier batch on the GPU.
    timing: Option<Timing>,
    instance: usize,
    running: Running,
    recorder: Option<Recorder>,
    done: Completions,
}

enum Stage {
    /// Some inputs are on their way to the host, to be checked.
    Fetching {
        signal: Signal,
        copies: Result<HostCopies>,
        fetch: Fetch,
        parts: Vec<Part>,
    },
    OnThread,
    /// All on one stream, in order. With none, the batch is over.
    OnGpu(Vec<Chain>),
}

pub struct Loop {
    gpu: Gpu,
    device: Arc<Device>,
    poll_group: Arc<PollGroup>,
    inbox: mpsc::Receiver<Message>,
    wake_up: Arc<WakeUp>,
    lanes: Lanes,
    instances: Slab<Served>,
    /// Oldest first.
    in_flight: Vec<InFlight>,
    workspace: Workspace,
    /// The instance that had the last batch, so that the next choice starts behind it.
    last: usize,
}

/// Other threads set the poller's own timer, which would undo the loop's setting.
struct WakeUp(Timer);

impl EventSource for WakeUp {
    fn read(&self) {
        self.0.acknowledge();
    }
}

/// What the loop has to do next.
enum Next {
    Receive(Message),
    Launch(usize, Running, Vec<Part>),
    Expire(Vec<Shared>),
    Release(usize),
    Wait(Option<Instant>),
}

impl Loop {
    /// It runs for the rest of the process's life.
    pub fn start(gpu: Gpu, device: &Arc<Device>, reader: &Arc<Poller>) -> Result<Inbox> {
        let (poll_group, device) = (PollGroup::new(reader).map_err(cannot_start)?, device.clone());
        let (messages, inbox) = mpsc::channel();
        let address = Inbox { messages, device: device.clone(), poll_group: poll_group.clone() };
        if let Err(cause) = pillion_gpu::sleep_in_waits(gpu) {
            tracing::warn!("a thread that waits for {gpu} will spin: {cause}");
        }
        let (lanes, wake_up) =
            (Lanes::new(gpu)?, Arc::new(WakeUp(Timer::new().map_err(cannot_start)?)));
        poll_group
            .poller
            .add(wake_up.0.as_fd(), Arc::<WakeUp>::downgrade(&wake_up))
            .map_err(cannot_start)?;
        let (instances, in_flight, workspace, last) = Default::default();
        let mut this = Self {
            gpu,
            device,
            poll_group,
            inbox,
            wake_up,
            lanes,
            instances,
            in_flight,
            workspace,
            last,
        };
        let thread = std::thread::Builder::new().name("gpu".into()).spawn(move || {
            // Each call would otherwise switch to the GPU and back.
            let _current = gpu.enter();
            this.poll_group.arrive();
            loop {
                this.step();
            }
        });
        thread.map(|_| address).map_err(cannot_start)
    }

    fn step(&mut self) {
        let now = Instant::now();
        self.collect(now);
        self.poll_group.rings.keep_up(&self.poll_group.poller, now);
        let device = self.device.clone();
        let mut state = device.state.lock();
        let now = Instant::now();
        let next = self.choose(&mut state, now);
        if let Next::Wait(until) = next {
            return self.wait(state, until, now);
        }
        drop(state);
        match next {
            Next::Receive(message) => self.receive(message),
            Next::Launch(instance, running, parts) => self.launch(instance, running, parts),
            Next::Expire(requests) => Completions::scope(|done| {
                requests.into_iter().for_each(|it| it.expire("in the queue", done))
            }),
            Next::Release(instance) => drop(self.instances.remove(instance)),
            Next::Wait(_) => {}
        }
    }

    fn choose(&mut self, state: &mut State, now: Instant) -> Next {
        if let Ok(message) = self.inbox.try_recv() {
            return Next::Receive(message);
        }
        if !self.lanes.have_room(|lane| depth(&self.in_flight, lane)) {
            return Next::Wait(None);
        }
        let (mut parts, mut wake) = (Vec::new(), None);
        let later = self.instances.iter().filter(|&(id, _)| id > self.last);
        let all = later.chain(self.instances.iter().filter(|&(id, _)| id <= self.last));
        for (id, Served { instance, .. }) in all {
            let (queue, mut own) =
                (&instance.queue, self.in_flight.iter().filter(|it| it.instance == id));
            let is_idle = match (own.next(), own.next()) {
                (None, _) => true,
                // A second batch can take no more requests, so it leaves as late as it can.
                (Some(first), None)
                    if first.is_ending(instance, now)
                        || state.scheduler.has_full_batch(queue.id) =>
                {
                    false
                }
                _ => continue,
            };
            match state.scheduler.next(queue.id, now, &mut parts) {
                Step::Run(run, batch) => {
                    self.last = id;
                    return Next::Launch(id, queue.begin(state, run, batch, &parts, now), parts);
                }
                Step::Expired(requests) => return Next::Expire(requests),
                Step::Wait(until) => wake = wake.into_iter().chain(until).min(),
                Step::Stop if is_idle => return Next::Release(id),
                Step::Stop => {}
            }
        }
        Next::Wait(wake)
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Serve(instance) => {
                let (durations, spare_recorders) = Default::default();
                self.instances.insert(Served { durations, spare_recorders, instance });
            }
            Message::Launched { run, chains, mut done } => {
                if let Some(batch) = self.in_flight.iter_mut().find(|it| it.running.run == run) {
                    batch.stage = Stage::OnGpu(chains);
                    batch.done.append(&mut done);
                }
            }
        }
    }

    fn launch(&mut self, instance: usize, running: Running, parts: Vec<Part>) {
        let served = &mut self.instances[instance];
        let recorder = served.spare_recorders.pop().or_else(|| served.instance.queue.recorder());
        recorder.as_ref().inspect(|it| it.begin(parts.iter().map(|part| part.request.sender())));
        let (stage, done) = (Stage::OnThread, Completions::default());
        self.in_flight.push(InFlight { stage, timing: None, instance, running, recorder, done });
        self.advance(self.in_flight.len() - 1, parts);
    }

    /// Starts the next stage of the batch at that place.
    fn advance(&mut self, at: usize, parts: Vec<Part>) {
        let stage = survive(|| self.start_stage(at, parts));
        self.in_flight[at].stage = stage.unwrap_or_else(|| {
            self.workspace.clear();
            Stage::OnGpu(Vec::new())
        });
    }

    fn start_stage(&mut self, at: usize, mut parts: Vec<Part>) -> Stage {
        let Self { gpu, lanes, in_flight, workspace, .. } = self;
        let InFlight { instance, running: Running { run, batch, .. }, .. } = &in_flight[at];
        let Instance { queue, fallbacks, launcher, tasks, .. } =
            &self.instances[*instance].instance;
        let lane = |behind: Option<&Arc<Stream>>| {
            lanes.choose(batch.is_below_share, behind, |lane| depth(in_flight, lane))
        };
        let mut after = None;
        if is_quick_to_gather(&parts, *gpu) {
            if Fetch::is_needed(&parts) {
                let (lane, copier) = (lane(None), &mut workspace.copier);
                copier.share(Some(&lane));
                let fetch = Fetch::start(&parts, copier);
                return Stage::Fetching {
                    copies: copier.detach(),
                    signal: lane.signal(),
                    fetch,
                    parts,
                };
            }
            if let Some(dispatch) = &route::planned(&queue.plan, fallbacks, &parts, *gpu) {
                let report =
                    Report { reason: batch.reason, fallback: None, gpu: Some(*gpu), replay: None };
                match launcher.replay(
                    workspace,
                    Batch { parts: &mut parts, dispatch, report },
                    lane,
                ) {
                    Some(Ok(chain)) => return Stage::OnGpu(vec![chain]),
                    Some(Err(signal)) => after = Some(signal),
                    None => {}
                }
            }
        }
        hand_over(tasks, *run, Task::Run { parts, reason: batch.reason, after })
    }

    /// Moves on each batch whose signal has come.
    fn collect(&mut self, now: Instant) {
        let mut at = 0;
        while let Some(batch) = self.in_flight.get(at) {
            let is_ahead = |other: &InFlight| {
                other.instance == batch.instance && matches!(other.stage, Stage::OnGpu(_))
            };
            let is_behind =
                matches!(batch.stage, Stage::OnGpu(_)) && self.in_flight[..at].iter().any(is_ahead);
            let batch = &mut self.in_flight[at];
            let Served { durations, instance, .. } = &mut self.instances[batch.instance];
            if !batch.has_stage_ended(durations, is_behind, now) {
                at += 1;
                continue;
            }
            match std::mem::replace(&mut batch.stage, Stage::OnThread) {
                Stage::Fetching { copies, fetch, parts, .. } => {
                    fetch.check(&parts, &copies.and_then(|mut copies| copies.run()));
                    self.advance(at, parts);
                }
                Stage::OnGpu(chains)
                    if chains.iter().map(Chain::host_bytes).sum::<usize>() > HOST_COPY_BYTES =>
                {
                    batch.stage =
                        hand_over(&instance.tasks, batch.running.run, Task::Finish(chains));
                }
                Stage::OnGpu(chains) => {
                    survive(|| chains.into_iter().for_each(|it| it.finish(now, &mut batch.done)));
                    self.conclude(at);
                }
                Stage::OnThread => {}
            }
        }
    }

    fn conclude(&mut self, at: usize) {
        let InFlight { instance, running, recorder, mut done, .. } = self.in_flight.remove(at);
        let Served { spare_recorders, instance, .. } = &mut self.instances[instance];
        spare_recorders.extend(recorder.inspect(|it| it.end()));
        instance.queue.end(running, &mut done);
        done.deliver();
        done.wake_deferred();
    }

    fn wait<Guard>(&mut self, guard: Guard, until: Option<Instant>, now: Instant) {
        let Self { poll_group, wake_up, in_flight, .. } = self;
        let (rings, poller) = (&poll_group.rings, &poll_group.poller);
        let has_ended = |in_flight: &[InFlight]| {
            in_flight.iter().any(|it| it.signal().is_some_and(Signal::is_done))
        };
        let is_new =
            |batch: &InFlight| matches!(&batch.stage, Stage::OnGpu(chains) if chains.is_empty());
        if has_ended(in_flight) || in_flight.iter().any(is_new) {
            return;
        }
        let timings = || in_flight.iter().filter_map(|batch| batch.timing);
        let may_spin = timings().any(|timing| timing.is_nearly_due(now)) && rings.may_spin();
        let (mut spin, mut wake) = (None, until);
        for timing in timings() {
            match timing.wait(now, may_spin) {
                Wait::SpinUntil(end) => spin = spin.max(Some(end)),
                Wait::SleepUntil(at) => wake = wake.into_iter().chain([at]).min(),
            }
        }
        if let Some(end) = spin {
            let looked =
                rings.spin_until(poller, guard, wake.map_or(end, |at| at.min(end)), || {
                    has_ended(in_flight)
                });
            return in_flight
                .iter_mut()
                .flat_map(|it| &mut it.timing)
                .for_each(|it| it.note_running(looked));
        }
        wake.into_iter().for_each(|at| wake_up.0.set(at - now));
        match in_flight.is_empty() {
            true => rings.wait(poller, guard, now),
            false => rings.sleep(poller, guard),
        }
    }
}

impl InFlight {
    /// That which ends its stage.
    fn signal(&self) -> Option<&Signal> {
        match &self.stage {
            Stage::Fetching { signal, .. } => Some(signal),
            Stage::OnGpu(chains) => Some(&chains.last()?.signal),
            Stage::OnThread => None,
        }
    }

    fn is_ending(&self, instance: &Instance, now: Instant) -> bool {
        match self.stage {
            Stage::Fetching { .. } => false,
            // It may be running on the CPU, and then the instance has another thread.
            Stage::OnThread => instance.fallbacks.cpu.is_some(),
            Stage::OnGpu(_) => self.timing.is_some_and(|timing| timing.is_nearly_due(now)),
        }
    }

    /// Its time starts once it `is_behind` no other batch.
    fn has_stage_ended(
        &mut self,
        durations: &mut Durations,
        is_behind: bool,
        now: Instant,
    ) -> bool {
        let kind = match &self.stage {
            Stage::OnGpu(chains) => chains.iter().fold(0, |all: u64, it| all.wrapping_add(it.kind)),
            _ => 0,
        };
        let Some(is_done) = self.signal().map(Signal::is_done) else {
            return !matches!(self.stage, Stage::OnThread);
        };
        if is_done {
            self.timing.take().into_iter().for_each(|timing| durations.learn(kind, timing));
            return true;
        }
        if !is_behind {
            let timing = self.timing.get_or_insert_with(|| durations.start(kind, now));
            timing.note_running(now);
            if timing.is_suspicious(now) {
                self.query();
            }
        }
        false
    }

    fn query(&mut self) {
        match &mut self.stage {
            Stage::Fetching { signal, copies, .. } => {
                signal.query().unwrap_or_else(|cause| *copies = Err(memory_error(cause)));
            }
            Stage::OnGpu(chains) => {
                for Chain { signal, failure, .. } in
                    chains.iter_mut().filter(|it| !it.signal.is_done())
                {
                    signal.query().unwrap_or_else(|cause| *failure = Some(memory_error(cause)));
                }
            }
            Stage::OnThread => {}
        }
    }
}

fn depth(in_flight: &[InFlight], lane: &Arc<Stream>) -> usize {
    let streams = in_flight.iter().filter_map(|batch| Some(batch.signal()?.mark().stream()));
    streams.filter(|stream| Arc::ptr_eq(stream, lane)).count()
}

fn hand_over(tasks: &mpsc::Sender<(RunId, Task)>, run: RunId, task: Task) -> Stage {
    // Without its threads, the requests are answered as lost.
    tasks.send((run, task)).map_or(Stage::OnGpu(Vec::new()), |()| Stage::OnThread)
}

/// Whether its copies wait for no other GPU, and have little to stage on the host.
fn is_quick_to_gather(parts: &[Part], gpu: Gpu) -> bool {
    let mut staged = 0;
    for Part { request, rows } in parts {
        let inputs = request.inputs.iter().map(|input| &input.data);
        let places = request.outputs.iter().filter_map(|asked| asked.place.as_ref());
        if inputs.clone().chain(places).any(|data| data.gpu().is_some_and(|other| other != gpu)) {
            return false;
        }
        let unpinned =
            inputs.filter(|data| data.gpu().is_none() && data.len() > SMALL_COPY && !data.pin(gpu));
        let bytes: usize = unpinned.map(|data| data.len()).sum();
        staged += rows
            .as_ref()
            .zip(request.rows())
            .map_or(bytes, |(own, all)| bytes / all.max(1) * own.len());
    }
    staged <= HOST_COPY_BYTES
}
