//! Starts one child after another, and keeps what each has to know of the last.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use pillion_access::QuarantineList;
use pillion_config::{Config, Port};
use pillion_models::{Change, Origin};
use pillion_protocol::{error, printable};
use pillion_runtime::observe::{Status, trace};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, sleep_until, timeout};

use super::channel::Files;
use super::listener::Listener;
use super::messages::{Instruction, Past, Report, Startup};
use super::process::{HEARTBEAT, Process};
use super::quarantine::CrashHistory;
use super::systemd;
use crate::observe::http;

/// A little more than the child gives itself.
const TIME_TO_DRAIN: Duration = Duration::from_secs(35);
/// For a child that is ending, and for its last reports.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);
/// After this many children in a row that each lived less than `SHORT_LIFE`, the next has to wait.
const QUICK_CRASHES: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(1);
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];

pub struct Setup {
    pub socket: Option<PathBuf>,
    /// A listening socket, which takes the place of `socket`.
    pub activated: Option<OwnedFd>,
    /// Frigate has either this, or one of `ports`.
    pub frigate_socket: Option<PathBuf>,
    pub ports: Vec<(Port, SocketAddr)>,
    pub trace: Option<PathBuf>,
    /// For `SIGHUP`.
    pub read_again: Box<dyn Fn() -> anyhow::Result<Catalog>>,
}

/// A good configuration, and the models that it and the command line list.
pub struct Catalog {
    pub path: Option<PathBuf>,
    pub config: Config,
    pub listed: BTreeMap<String, Origin>,
}

struct Supervisor {
    catalog: Catalog,
    read_again: Box<dyn Fn() -> anyhow::Result<Catalog>>,
    /// `None` once the daemon is stopping, so that a successor can take the path.
    listener: Option<Listener>,
    frigate: Option<Listener>,
    ports: BTreeMap<Port, TcpListener>,
    trace: Option<Arc<File>>,
    scratch: PathBuf,
    /// What a new child has to load.
    models: BTreeMap<String, Origin>,
    past: Past,
    crashes: CrashHistory,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    child: Signal,
}

/// Gives the exit status.
pub fn run(setup: Setup, catalog: Catalog) -> anyhow::Result<i32> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut signals = Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            child: signal(SignalKind::child())?,
        };
        Supervisor::new(setup, catalog)?.supervise(&mut signals).await
    })
}

impl Supervisor {
    fn new(setup: Setup, catalog: Catalog) -> anyhow::Result<Self> {
        let Setup { socket, activated, frigate_socket, ports: addresses, trace, read_again } =
            setup;
        let listener = activated.map_or_else(|| Listener::bind(socket), Listener::adopt)?;
        listener.set_access(&catalog.config)?;
        let frigate = frigate_socket.map(|path| Listener::bind(Some(path))).transpose()?;
        frigate.iter().try_for_each(|listener| listener.set_access(&catalog.config))?;
        let mut ports = BTreeMap::new();
        for (port, address) in addresses {
            let context = format!("cannot serve {port:?} at {address}").to_lowercase();
            let socket = TcpListener::bind(address).context(context)?;
            socket.set_nonblocking(true)?;
            ports.insert(port, socket);
        }
        let create = |path: PathBuf| trace::create(&path).context(format!("cannot write {path:?}"));
        let trace = trace.map(create).transpose()?.map(Arc::new);
        let address = |port| ports.get(&port)?.local_addr().ok().map(tracing::field::display);
        let endpoint = frigate.as_ref().map(|it| format!("ipc://{}", it.path.display()));
        tracing::info!(
            socket = &*listener.path.to_string_lossy(),
            config = catalog.path.as_ref().map(|path| path.to_string_lossy().into_owned()),
            metrics = address(Port::Metrics),
            http = address(Port::Http),
            grpc = address(Port::Grpc),
            frigate = endpoint.or(address(Port::Frigate).map(|it| format!("tcp://{it:?}"))),
            "listening"
        );
        let mut models = catalog.listed.clone();
        // Clients may hold handles from the last daemon, which a start must not redirect.
        models.values_mut().for_each(|origin| origin.is_swap = false);
        let scratch = format!("pillion-weights-{:032x}", fastrand::u128(..));
        let (listener, scratch) = (Some(listener), std::env::temp_dir().join(scratch));
        let (past, crashes) = Default::default();
        Ok(Self {
            catalog,
            read_again,
            listener,
            frigate,
            ports,
            trace,
            scratch,
            models,
            past,
            crashes,
        })
    }

    async fn supervise(&mut self, signals: &mut Signals) -> anyhow::Result<i32> {
        let (mut quick_crashes, mut pause) = (0, PAUSES[0]);
        loop {
            let is_first = self.past.restarts == 0;
            let can_start = match self.start_child() {
                Ok(mut child) => {
                    self.watch(&mut child, signals).await;
                    let _ = std::fs::remove_dir_all(&self.scratch);
                    // The first child's failure to start is the user's to hear of, and it has said why.
                    if self.listener.is_none() || (is_first && !child.has_served) {
                        return Ok(child.status.and_then(|status| status.code()).unwrap_or(1));
                    }
                    let is_own_fault = self.note_crash(&child);
                    let is_quick = is_own_fault && child.started.elapsed() < SHORT_LIFE;
                    quick_crashes = if is_quick { quick_crashes + 1 } else { 0 };
                    child.has_served || !is_own_fault
                }
                Err(cause) if is_first => return Err(cause),
                Err(cause) => {
                    self.past.last_crash = Some(format!("{cause:#}"));
                    false
                }
            };
            if can_start && quick_crashes < QUICK_CRASHES {
                pause = PAUSES[0];
            } else if self.refuse_clients(pause, signals).await {
                pause = PAUSES[1].min(2 * pause);
            } else {
                return Ok(0);
            }
        }
    }

    fn start_child(&self) -> anyhow::Result<Process> {
        let listener = self.listener.as_ref().context("the daemon is stopping")?;
        let startup = Startup {
            config_path: self.catalog.path.clone().unwrap_or_default().into(),
            config_text: self.catalog.config.text.clone(),
            socket: path::absolute(&listener.path)?.into(),
            ports: self
                .ports
                .keys()
                .copied()
                .chain(self.frigate.iter().map(|_| Port::Frigate))
                .collect(),
            scratch: self.scratch.clone().into(),
            quarantine: self.crashes.quarantine_list(),
            past: self.past.clone(),
        };
        let mut files = vec![Some(listener.socket.clone()), None, self.trace.clone()];
        for socket in self.ports.values() {
            files.push(Some(Arc::new(OwnedFd::from(socket.try_clone()?).into())));
        }
        files.extend(self.frigate.iter().map(|listener| Some(listener.socket.clone())));
        let child = Process::start().context("cannot start the serving process")?;
        files[1] = Some(child.crash_record.clone());
        child.tell(Instruction::Start(Box::new(startup)), files);
        child.load(self.models.clone());
        Ok(child)
    }

    /// Until it has ended, or is given up on.
    async fn watch(&mut self, child: &mut Process, signals: &mut Signals) {
        let at = async |time: Option<Instant>| match time {
            Some(time) => sleep_until(time.into()).await,
            None => std::future::pending().await,
        };
        let mut beat = Instant::now() + HEARTBEAT;
        while child.status.is_none() {
            tokio::select! {
                Some(report) = child.reports.recv() => self.hear(child, report),
                () = at(Some(beat)) => {
                    child.check_heartbeat();
                    self.keep_sockets(child);
                    beat = Instant::now() + HEARTBEAT;
                }
                _ = signals.child.recv() => child.reap(),
                _ = signals.terminate.recv() => self.stop(child),
                _ = signals.interrupt.recv() => self.stop(child),
                _ = signals.hangup.recv() => self.reload(Some(child)),
                () = at(self.crashes.next_expiry()) => {
                    self.change_quarantine(Some(child), |crashes| crashes.expire(Instant::now()))
                }
                () = at(child.deadline) => if !child.kill() { break },
            }
        }
        while let Ok(Some(report)) = timeout(TIME_TO_EXIT, child.reports.recv()).await {
            self.hear(child, report);
        }
    }

    fn hear(&mut self, child: &mut Process, (report, mut files): (Report, Files)) {
        match report {
            Report::Started => child.has_served = true,
            Report::Ready if self.listener.is_some() => systemd::notify(NotifyState::Ready),
            Report::Ready => {}
            Report::Alive => child.unanswered = 0,
            Report::Stopping => self.listener = None,
            Report::Dying(reason, fingerprint) => {
                child.fatal_error.get_or_insert((reason, fingerprint));
                child.deadline = Some(Instant::now() + TIME_TO_EXIT);
            }
            Report::Model(name, Change::Serving { origin, engine }) => {
                self.forget(&name);
                self.past.engines.extend(engine.map(|engine| (name.clone(), engine)));
                self.models.entry(name).or_insert(*origin).set_file(files.pop().flatten());
            }
            Report::Model(name, Change::Offered(uid)) => {
                self.forget(&name);
                self.past.offered.insert(name, uid);
            }
            Report::Model(name, Change::Unloaded) => self.forget(&name),
        }
    }

    /// Binds again if a socket's file or folder has been removed, as a cleaner of /tmp may do.
    fn keep_sockets(&mut self, child: &Process) {
        for (listener, instruction) in [
            (&mut self.listener, Instruction::Listen),
            (&mut self.frigate, Instruction::ListenForFrigate),
        ] {
            let Some(listener) = listener.as_mut().filter(|it| it.has_lost_its_file()) else {
                continue;
            };
            match listener.bind_again(&self.catalog.config) {
                Ok(()) => {
                    let socket = &*listener.path.to_string_lossy();
                    tracing::warn!(socket, "the socket's file had gone, and has been made again");
                    child.tell(instruction, vec![Some(listener.socket.clone())]);
                }
                Err(cause) if listener.note_failure() => {
                    tracing::error!("no client can connect: {cause:#}")
                }
                Err(_) => {}
            }
        }
    }

    fn forget(&mut self, name: &str) {
        self.models.remove(name);
        self.past.engines.remove(name);
        self.past.offered.remove(name);
    }

    fn stop(&mut self, child: &mut Process) {
        systemd::notify(NotifyState::Stopping);
        self.frigate = None;
        self.ports.retain(|&port, _| port == Port::Metrics);
        let time = if self.listener.take().is_some() { TIME_TO_DRAIN } else { TIME_TO_EXIT };
        child.deadline = child.deadline.into_iter().chain([Instant::now() + time]).min();
        child.tell(Instruction::Stop, Vec::new());
    }

    /// Gives whether it ended by its own fault.
    fn note_crash(&mut self, child: &Process) -> bool {
        let (cause, runs) = child.crash();
        tracing::error!("restarting: {cause}");
        self.past.restarts += 1;
        let cause = self.past.last_crash.insert(cause);
        runs.map(|runs| self.crashes.record(&runs, cause, Instant::now())).is_some()
    }

    /// Tells those who ask why nobody serves. Gives false if the daemon should stop.
    async fn refuse_clients(&mut self, time: Duration, signals: &mut Signals) -> bool {
        let Past { restarts, last_crash, .. } = self.past.clone();
        let reason = format!("restarting: {}", last_crash.unwrap_or_default());
        let refusal = error!(Unavailable, "the daemon is {reason}");
        let status = move || Status { reason: Some(reason.clone()), restarts, ..Status::default() };
        let metrics = self.ports.get(&Port::Metrics).and_then(|socket| socket.try_clone().ok());
        let metrics = metrics.and_then(|socket| socket.try_into().ok());
        let Some(listener) = &self.listener else { return false };
        tokio::select! {
            () = sleep(time) => {}
            () = listener.refuse_all(&refusal) => {}
            () = http::serve(metrics.as_ref(), Arc::new(status)) => {}
            _ = signals.terminate.recv() => return false,
            _ = signals.interrupt.recv() => return false,
            _ = signals.hangup.recv() => self.reload(None),
        }
        true
    }

    fn reload(&mut self, child: Option<&Process>) {
        let Some(listener) = &self.listener else { return };
        let mut listeners = std::iter::once(listener).chain(&self.frigate);
        let read = (self.read_again)().and_then(|catalog| {
            listeners.try_for_each(|it| it.set_access(&catalog.config)).map(|()| catalog)
        });
        let old = match read.map_err(|cause| printable(&format!("{cause:#}"))) {
            Ok(catalog) => std::mem::replace(&mut self.catalog, catalog),
            Err(cause) => return tracing::error!("the configuration stays as it was: {cause}"),
        };
        for key in self.catalog.config.changes_that_need_a_restart(&old.config) {
            tracing::warn!(
                "`{key}` has changed, which takes effect once the daemon is started again"
            );
        }
        let tell = |instruction| child.map(|child| child.tell(instruction, Vec::new()));
        tell(Instruction::Configure(self.catalog.config.text.clone()));
        let listed = self.catalog.listed.clone();
        for name in old.listed.into_keys().filter(|name| !listed.contains_key(name)) {
            self.forget(&name);
            tell(Instruction::Unload(name));
        }
        self.change_quarantine(child, |crashes| *crashes = CrashHistory::default());
        for (name, origin) in &listed {
            // What is being served is kept until its successor is.
            let is_served = |kept: &Origin| kept.fingerprint.is_some() || kept.is_pipeline();
            if child.is_none() || !self.models.get(name).is_some_and(is_served) {
                self.models.insert(name.clone(), origin.clone());
            }
        }
        child.inspect(|child| child.load(listed));
    }

    /// Has the child load the models that this frees.
    fn change_quarantine(&mut self, child: Option<&Process>, change: fn(&mut CrashHistory)) {
        let before = self.crashes.quarantine_list();
        change(&mut self.crashes);
        let after = self.crashes.quarantine_list();
        let Some(child) = child.filter(|_| after != before) else { return };
        child.tell(Instruction::Quarantine(after.clone()), Vec::new());
        let holds = |list: &QuarantineList, (name, it): &(String, Origin)| match it.fingerprint {
            Some(fingerprint) => list.on_model(fingerprint).is_some(),
            None => list.quarantined().any(|entry| entry.uid.is_none() && entry.model == *name),
        };
        let models = self.models.clone().into_iter();
        child.load(models.filter(|model| holds(&before, model) && !holds(&after, model)));
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.trace.iter().for_each(|file| trace::conclude(file));
    }
}
