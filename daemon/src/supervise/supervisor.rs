use std::collections::BTreeMap;
use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{self, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use pillion_access::QuarantineList;
use pillion_config::{Config, Port};
use pillion_models::backends::Kind;
use pillion_models::supervisor_link::Stage;
use pillion_models::{Change, Origin};
use pillion_protocol::{error, printable};
use pillion_runtime::crash_record;
use pillion_runtime::observe::{Status, trace};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, sleep_until};

use super::blame::Blame;
use super::listener::Listener;
use super::messages::{Briefing, Instruction, Report};
use super::process::{Process, memory_kills};
use super::systemd;
use crate::observe::http;

/// A little more than the child gives itself.
const TIME_TO_DRAIN: Duration = Duration::from_secs(35);
const TIME_FOR_LAST_WORDS: Duration = Duration::from_secs(1);
/// No signal reaches a process that is stuck in a driver. After this long, we go on without it.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
/// After this many children in a row that each lived less than `SHORT_LIFE`, the next has to wait.
const QUICK_CRASHES: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(1);
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];

pub struct Setup {
    pub socket: Option<PathBuf>,
    /// A listening socket, which takes the place of `socket`.
    pub activated: Option<OwnedFd>,
    pub ports: BTreeMap<Port, SocketAddr>,
    pub trace: Option<PathBuf>,
    /// For `SIGHUP`.
    pub read_again: Box<dyn Fn() -> anyhow::Result<Reading>>,
}

/// A good configuration, and the models that it and the command line list.
pub struct Reading {
    pub path: Option<PathBuf>,
    pub config: Config,
    pub listed: BTreeMap<String, Origin>,
}

struct Supervisor {
    setup: Setup,
    reading: Reading,
    /// `None` once the daemon is stopping, so that a successor can take the path.
    listener: Option<Listener>,
    ports: BTreeMap<Port, TcpListener>,
    trace: Option<Arc<File>>,
    scratch: PathBuf,
    /// What a new child has to load.
    models: BTreeMap<String, Origin>,
    engines: BTreeMap<String, Kind>,
    offered: BTreeMap<String, u32>,
    blame: Blame,
    has_served: bool,
    restarts: u64,
    last_crash: Option<String>,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    child: Signal,
}

/// How a child's life went.
#[derive(Default)]
struct Life {
    has_started: bool,
    last_words: Option<(String, Option<u64>)>,
    /// When it is killed, and then when it is given up on.
    limit: Option<Instant>,
    was_killed: bool,
    status: Option<ExitStatus>,
}

/// Gives the exit status.
pub fn run(setup: Setup, reading: Reading) -> anyhow::Result<i32> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let [terminate, interrupt, hangup, child] = [
            SignalKind::terminate(),
            SignalKind::interrupt(),
            SignalKind::hangup(),
            SignalKind::child(),
        ]
        .map(signal);
        let mut signals = Signals {
            terminate: terminate?,
            interrupt: interrupt?,
            hangup: hangup?,
            child: child?,
        };
        Supervisor::new(setup, reading)?.supervise(&mut signals).await
    })
}

impl Supervisor {
    fn new(mut setup: Setup, reading: Reading) -> anyhow::Result<Self> {
        let listener = match setup.activated.take() {
            Some(socket) => Listener::adopt(socket)?,
            None => Listener::bind(setup.socket.clone())?,
        };
        listener.set_access(&reading.config)?;
        let listen = |(&port, &address): (&Port, &SocketAddr)| {
            let listener = TcpListener::bind(address)
                .and_then(|listener| listener.set_nonblocking(true).map(|()| (port, listener)));
            listener.with_context(|| {
                format!("cannot serve {} at {address}", format!("{port:?}").to_lowercase())
            })
        };
        let ports: BTreeMap<_, _> = setup.ports.iter().map(listen).collect::<Result<_, _>>()?;
        let create = |path: &PathBuf| {
            trace::create(path).map(Arc::new).with_context(|| format!("cannot write {path:?}"))
        };
        let trace = setup.trace.as_ref().map(create).transpose()?;
        let address = |port| ports.get(&port)?.local_addr().ok().map(tracing::field::display);
        tracing::info!(
            socket = &*listener.path().to_string_lossy(),
            config = reading.path.as_ref().map(|path| path.to_string_lossy().into_owned()),
            metrics = address(Port::Metrics),
            http = address(Port::Http),
            grpc = address(Port::Grpc),
            "listening"
        );
        let mut models = reading.listed.clone();
        // Clients may hold handles from the last daemon, which a start must not redirect.
        models.values_mut().for_each(|origin| origin.is_swap = false);
        Ok(Self {
            listener: Some(listener),
            ports,
            trace,
            scratch: std::env::temp_dir()
                .join(format!("pillion-weights-{:032x}", fastrand::u128(..))),
            models,
            engines: BTreeMap::new(),
            offered: BTreeMap::new(),
            blame: Blame::default(),
            has_served: false,
            restarts: 0,
            last_crash: None,
            setup,
            reading,
        })
    }

    async fn supervise(&mut self, signals: &mut Signals) -> anyhow::Result<i32> {
        let (mut quick_crashes, mut pause) = (0, PAUSES[0]);
        loop {
            let kills_before = memory_kills();
            let has_started = match self.start_child() {
                Ok(mut child) => {
                    let life = self.watch(&mut child, signals).await;
                    let _ = std::fs::remove_dir_all(&self.scratch);
                    // The first child's failure to start is the user's to hear of, and it has said why.
                    if self.listener.is_none() || !self.has_served {
                        return Ok(life.status.and_then(|status| status.code()).unwrap_or(1));
                    }
                    let is_own_fault =
                        self.note_crash(&child, &life, memory_kills() != kills_before);
                    quick_crashes = if is_own_fault && child.started.elapsed() < SHORT_LIFE {
                        quick_crashes + 1
                    } else {
                        0
                    };
                    life.has_started || !is_own_fault
                }
                Err(cause) if self.has_served => {
                    self.last_crash = Some(format!("{cause:#}"));
                    false
                }
                Err(cause) => return Err(cause),
            };
            if has_started && quick_crashes < QUICK_CRASHES {
                pause = PAUSES[0];
            } else if self.stand_in(pause, signals).await? {
                pause = PAUSES[1].min(2 * pause);
            } else {
                return Ok(0);
            }
        }
    }

    fn start_child(&self) -> anyhow::Result<Process> {
        let copy = |descriptor: std::io::Result<OwnedFd>| {
            descriptor.map(|descriptor| Arc::new(File::from(descriptor)))
        };
        let listener = self.listener.as_ref().map(|listener| copy(listener.share())).transpose()?;
        let share = |(&port, socket): (&Port, &TcpListener)| {
            copy(socket.try_clone().map(Into::into)).map(|it| (Instruction::Port(port), Some(it)))
        };
        let ports = self.ports.iter().map(share).collect::<Result<Vec<_>, _>>()?;
        let child = Process::start().context("cannot start the serving process")?;
        let briefing = Briefing {
            config: (
                self.reading.path.clone().unwrap_or_default().into(),
                self.reading.config.text.clone(),
            ),
            verdicts: self.blame.verdicts(),
            restarts: self.restarts,
            last_crash: self.last_crash.clone(),
            engines: self.engines.values().copied().collect(),
            scratch: self.scratch.clone().into(),
            socket: self
                .listener
                .as_ref()
                .map(Listener::path)
                .map(path::absolute)
                .transpose()?
                .unwrap_or_default()
                .into(),
            offered: self.offered.clone().into_iter().collect(),
            gateway_is_on_loopback: (self.setup.ports.iter())
                .filter(|&(&port, _)| port != Port::Metrics)
                .map(|(_, address)| address.ip().to_canonical().is_loopback())
                .reduce(|one, other| one && other),
        };
        child.tell(Instruction::Brief(briefing), None);
        let files = [
            (Instruction::Listener, listener),
            (Instruction::CrashRecord, Some(child.crash_record.clone())),
            (Instruction::Trace, self.trace.clone()),
        ];
        files
            .into_iter()
            .chain(ports)
            .filter(|(_, file)| file.is_some())
            .for_each(|(kind, file)| child.tell(kind, file));
        load(&child, &self.models);
        Ok(child)
    }

    async fn watch(&mut self, child: &mut Process, signals: &mut Signals) -> Life {
        let mut life = Life::default();
        let at = async |time: Option<Instant>| match time {
            Some(time) => sleep_until(time.into()).await,
            None => std::future::pending().await,
        };
        while life.status.is_none() {
            tokio::select! {
                Some((report, file)) = child.reports.recv() => self.hear(report, file, &mut life),
                _ = signals.child.recv() => life.status = child.reap().map(|status| ExitStatus::from_raw(status.as_raw())),
                _ = signals.terminate.recv() => self.stop(child, &mut life),
                _ = signals.interrupt.recv() => self.stop(child, &mut life),
                _ = signals.hangup.recv() => self.reload(Some(child)),
                () = at(self.blame.next_expiry()) => self.change_quarantine(Some(child), |blame| blame.expire(Instant::now())),
                () = at(life.limit) => {
                    if std::mem::replace(&mut life.was_killed, true) {
                        break;
                    }
                    child.kill();
                    life.limit = Some(Instant::now() + TIME_TO_DIE);
                }
            }
        }
        while let Ok(Some((report, file))) =
            tokio::time::timeout(TIME_FOR_LAST_WORDS, child.reports.recv()).await
        {
            self.hear(report, file, &mut life);
        }
        life
    }

    fn hear(&mut self, report: Report, file: Option<OwnedFd>, life: &mut Life) {
        match report {
            Report::Stage(stage) => self.note_stage(stage, life),
            Report::Change(change) => self.note_change(change, file),
        }
    }

    fn note_stage(&mut self, stage: Stage, life: &mut Life) {
        match stage {
            Stage::Started => (self.has_served, life.has_started) = (true, true),
            Stage::Ready if self.listener.is_some() => systemd::say_ready(),
            Stage::Ready => {}
            Stage::Stopping => self.listener = None,
            Stage::Dying(reason, fingerprint) => {
                life.last_words.get_or_insert((reason, fingerprint));
                life.limit = Some(Instant::now() + TIME_FOR_LAST_WORDS);
            }
        }
    }

    fn note_change(&mut self, change: Change, file: Option<OwnedFd>) {
        match change {
            Change::Serving { name, origin, engine } => {
                self.forget(&name);
                self.engines.extend(engine.map(|engine| (name.clone(), engine)));
                self.models.insert(name, origin.with_file(file));
            }
            Change::Offered(name, uid) => {
                self.forget(&name);
                self.offered.insert(name, uid);
            }
            Change::Unloaded(name) => self.forget(&name),
        }
    }

    fn forget(&mut self, name: &str) {
        self.models.remove(name);
        self.engines.remove(name);
        self.offered.remove(name);
    }

    fn stop(&mut self, child: &Process, life: &mut Life) {
        systemd::say_stopping();
        self.ports.retain(|&port, _| port == Port::Metrics);
        let time = if self.listener.take().is_some() { TIME_TO_DRAIN } else { TIME_FOR_LAST_WORDS };
        life.limit = life.limit.into_iter().chain([Instant::now() + time]).min();
        child.tell(Instruction::Stop, None);
    }

    /// Gives whether it ended by its own fault.
    fn note_crash(&mut self, child: &Process, life: &Life, ran_out_of_memory: bool) -> bool {
        let was_killed = life.status.and_then(|status| status.signal()) == Some(libc::SIGKILL);
        let cause = match (&life.last_words, life.status) {
            (Some((reason, _)), _) => printable(reason),
            _ if was_killed && ran_out_of_memory => {
                "the kernel killed the serving process for its memory".into()
            }
            _ if was_killed => "the serving process was killed".into(),
            (None, status) => {
                format!("the serving process crashed ({})", status.unwrap_or_default())
            }
        };
        tracing::error!("restarting: {cause}");
        let is_own_fault = life.last_words.is_some() || !was_killed || ran_out_of_memory;
        if is_own_fault {
            let culprit = life.last_words.as_ref().and_then(|&(_, fingerprint)| fingerprint);
            let mut runs = crash_record::read(&child.crash_record);
            runs.retain(|run| culprit.is_none_or(|culprit| culprit == run.fingerprint));
            self.blame.record(runs, &cause, Instant::now());
        }
        self.restarts += 1;
        self.last_crash = Some(cause);
        is_own_fault
    }

    /// Tells those who ask why nobody serves. Gives false if the daemon should stop.
    async fn stand_in(&mut self, time: Duration, signals: &mut Signals) -> anyhow::Result<bool> {
        let (reason, restarts) = (
            format!("restarting: {}", self.last_crash.as_deref().unwrap_or_default()),
            self.restarts,
        );
        let refusal = error!(Unavailable, "the daemon is {reason}");
        let status = move || Status { reason: Some(reason.clone()), restarts, ..Status::default() };
        let metrics = self
            .ports
            .get(&Port::Metrics)
            .and_then(|metrics| tokio::net::TcpListener::from_std(metrics.try_clone().ok()?).ok());
        let Some(listener) = &self.listener else { return Ok(false) };
        tokio::select! {
            () = sleep(time) => {}
            () = listener.refuse_all(&refusal) => {}
            () = http::serve(metrics.as_ref(), Arc::new(status)) => {}
            _ = signals.terminate.recv() => return Ok(false),
            _ = signals.interrupt.recv() => return Ok(false),
            _ = signals.hangup.recv() => self.reload(None),
        }
        Ok(true)
    }

    fn reload(&mut self, child: Option<&Process>) {
        let Some(listener) = &self.listener else { return };
        let read = (self.setup.read_again)()
            .and_then(|reading| listener.set_access(&reading.config).map(|()| reading));
        let reading = match read {
            Ok(reading) => reading,
            Err(cause) => {
                return tracing::error!(
                    "the configuration stays as it was: {}",
                    printable(&format!("{cause:#}"))
                );
            }
        };
        let old = std::mem::replace(&mut self.reading, reading);
        for key in self.reading.config.changes_that_need_a_restart(&old.config) {
            tracing::warn!(
                "`{key}` has changed, which takes effect once the daemon is started again"
            );
        }
        let tell = |instruction| {
            child
                .into_iter()
                .zip([instruction])
                .for_each(|(child, instruction)| child.tell(instruction, None))
        };
        tell(Instruction::Configure(self.reading.config.text.clone()));
        for name in old
            .listed
            .into_keys()
            .filter(|name| !self.reading.listed.contains_key(name))
            .collect::<Vec<_>>()
        {
            self.forget(&name);
            tell(Instruction::Unload(name));
        }
        self.change_quarantine(child, |blame| *blame = Blame::default());
        for (name, origin) in &self.reading.listed {
            // What is being served is kept until its successor is.
            if self
                .models
                .get(name)
                .is_none_or(|kept| kept.fingerprint.is_none() && !kept.is_pipeline())
                || child.is_none()
            {
                self.models.insert(name.clone(), origin.clone());
            }
        }
        child.into_iter().for_each(|child| load(child, &self.reading.listed));
    }

    fn change_quarantine(&mut self, child: Option<&Process>, change: impl FnOnce(&mut Blame)) {
        let before = self.blame.verdicts();
        change(&mut self.blame);
        let after = self.blame.verdicts();
        let Some(child) = child.filter(|_| after != before) else { return };
        child.tell(Instruction::QuarantineList(after.clone()), None);
        let is_held = |verdicts: &QuarantineList, name: &str| {
            verdicts.quarantined().any(|entry| entry.uid.is_none() && entry.model == name)
        };
        let freed = self.models.iter().filter(|(name, origin)| match origin.fingerprint {
            Some(fingerprint) => {
                before.on_model(fingerprint).is_some() && after.on_model(fingerprint).is_none()
            }
            None => is_held(&before, name) && !is_held(&after, name),
        });
        load(child, freed);
    }
}

fn load<'a>(child: &Process, models: impl IntoIterator<Item = (&'a String, &'a Origin)>) {
    let mut models: Vec<_> = models.into_iter().collect();
    // A pipeline would only wait for its models.
    models.sort_by_key(|(_, origin)| origin.is_pipeline());
    for (name, origin) in models {
        child.tell(Instruction::Load(name.clone(), Box::new(origin.clone())), origin.file.clone());
    }
    child.tell(Instruction::Go, None);
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.trace.iter().for_each(|file| trace::conclude(file));
    }
}
