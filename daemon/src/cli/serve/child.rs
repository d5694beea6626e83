//! The process that does the serving, on its supervisor's instructions.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bytesize::ByteSize;
use pillion_access::{Access, FRIGATE_USER, GATEWAY_USER};
use pillion_config::{Choice, Config, Port};
use pillion_frigate::Frigate;
use pillion_ipc::{Clients, Server, StatusSource};
use pillion_kserve::Gateway;
use pillion_memory::device::{Failure, Service};
use pillion_models::provider::Launcher;
use pillion_models::{Cause, Engine, LINGER, Models, Origin, Services, gpus, gpus_for};
use pillion_protocol::{error, printable};
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::execute::Devices;
use pillion_runtime::fatal;
use pillion_runtime::observe::trace;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};

use super::arguments::Arguments;
use crate::cli::catalog;
use crate::observe::{StatusParts, http, start_log};
use crate::supervise::{
    CHILD_VARIABLE, Files, Inbox, Instruction, Past, Report, Startup, SupervisorLink,
};

const PINNED_MEMORY: ByteSize = ByteSize::gib(4);
const SLICE: Duration = Duration::from_millis(10);
const SESSION_LINGER: Duration = Duration::from_secs(10);
/// The least idle time after a restart, since a client connects again only with its next call.
const TIME_TO_RETURN: Duration = Duration::from_secs(60 * 60);
const READINESS_POLL: Duration = Duration::from_millis(50);
const TIME_TO_DRAIN: Duration = Duration::from_secs(30);

struct Child<'a> {
    arguments: &'a Arguments,
    config_path: PathBuf,
    server: Arc<Server>,
    gateway: Option<Arc<Gateway>>,
    frigate: Option<Arc<Frigate>>,
    link: SupervisorLink,
}

type Ports = Vec<(Port, std::net::TcpListener)>;

pub fn run(arguments: &Arguments) -> anyhow::Result<i32> {
    // SAFETY: no other thread exists yet.
    unsafe { pillion_gpu::keep_priorities() };
    let (link, mut inbox) = SupervisorLink::open()?;
    let Some((Instruction::Start(startup), files)) = inbox.blocking_recv() else {
        bail!("the supervisor has gone")
    };
    let mut files = files.into_iter();
    let [Some(listener), Some(record), trace] = std::array::from_fn(|_| files.next()?) else {
        bail!("the supervisor sent no socket")
    };
    Recorder::install(record.as_fd())?;
    drop(record);
    trace.map(|file| trace::start(file.into())).transpose()?;
    let ports = startup.ports.iter().zip(files);
    let mut ports: Vec<_> = ports.filter_map(|(&port, socket)| Some((port, socket?))).collect();
    let frigate = ports.extract_if(.., |(port, _)| *port == Port::Frigate).next().map(|it| it.1);
    let ports: Ports = ports.into_iter().map(|(port, socket)| (port, socket.into())).collect();

    let is_first = startup.past.last_crash.is_none();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        // The supervisor passes these on, and a terminal sends them to both.
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            drop(signal(kind)?);
        }
        let child = match Child::new(arguments, *startup, &ports, link) {
            Err(cause) if !is_first => fatal::die(&format!("{cause:#}"), None),
            child => child?,
        };
        let outcome = child.serve(&mut inbox, listener, ports, frigate, is_first).await;
        child.server.services.models.stop_providers();
        outcome
    });
    trace::flush();
    // Dropping the runtime would wait for engines that may never finish.
    std::mem::forget(runtime);
    outcome.map(|()| 0)
}

impl<'a> Child<'a> {
    fn new(
        arguments: &'a Arguments,
        Startup { config_path, config_text, socket, ports: purposes, scratch, quarantine, past }: Startup,
        ports: &Ports,
        link: SupervisorLink,
    ) -> anyhow::Result<Self> {
        let Past { restarts, last_crash, engines, offered } = past;
        // Paths in the configuration count from its folder, and there may be no file at all.
        let config_path = Path::new(".").join(config_path);
        let config = Config::of_file(&config_path, &config_text)?;
        start_log(arguments.log_format.or(config.log_format).unwrap_or_default());
        let cache = arguments.place.apply(&config);
        let pin_limit = config.pinned_memory.unwrap_or(PINNED_MEMORY).0 as usize;
        Service { pin_limit, pins_named: config.pin_named, on_fault: end_after_fault }.install();
        // GPUs that were asked for by name must be there.
        let engine = arguments.engine.or(config.engine).unwrap_or_default();
        if engine != Choice::Auto || gpus::are_selected() {
            gpus_for(engine)?;
        }
        for api in engines.values().filter_map(|name| Engine::named(name)?.api) {
            gpus::owned(api).context("the GPUs are not back")?;
        }
        let threads = arguments.threads.map(usize::from).or(config.threads.map(|count| count.0));
        threads.into_iter().for_each(pillion_engine_ort::set_threads);

        let (devices, access) =
            (Devices::start(SLICE, pillion_engine_ort::threads())?, Arc::new(Access::default()));
        access.set_quarantine(quarantine);
        let reporter = link.clone();
        let models = Models::start(Services {
            devices: devices.clone(),
            access: access.clone(),
            cache,
            launcher: Launcher::new(move |command| {
                command.env_remove(CHILD_VARIABLE).env("PILLION_SOCKET", &socket);
            }),
            scratch: scratch.into(),
            report: Box::new(move |name, it| reporter.report(Report::Model(name.into(), it))),
        })?;
        let gateway = is_on_loopback(ports).map(|is_on_loopback| {
            let repositories = arguments.paths.iter().filter(|path| catalog::is_repository(path));
            let repositories = repositories.filter_map(|path| path::absolute(path).ok()).collect();
            Gateway::new(
                models.clone(),
                access.clone(),
                devices.clone(),
                repositories,
                is_on_loopback,
            )
        });
        let start_frigate = || Frigate::start(models.clone(), access.clone(), devices.clone());
        let frigate =
            purposes.contains(&Port::Frigate).then(start_frigate).transpose()?.map(Arc::new);
        let (clients, takes_rings) = (Arc::new(Clients::default()), true.into());
        let parts = StatusParts {
            models: models.clone(),
            access: access.clone(),
            devices: devices.clone(),
            clients: clients.clone(),
            gateway: gateway.clone(),
            frigate: frigate.clone(),
            started: Instant::now(),
            exits_when_idle: arguments.idle_exit.is_some()
                && gateway.is_none()
                && frigate.is_none(),
            restarts,
            last_crash,
        };
        let status: StatusSource = Arc::new(move |may_see| parts.status(may_see));
        let server = Server::new(pillion_ipc::Services {
            models,
            access,
            devices,
            clients,
            status,
            takes_rings,
        });
        let dying = server.clone();
        fatal::add_hook(move |reason, _| {
            dying.hang_up_on_all(&error!(Unavailable, "the daemon is restarting: {reason}"))
        });
        let child = Self { arguments, config_path, server, gateway, frigate, link };
        child.configure(config)?;
        for (name, uid) in offered {
            child.server.services.models.expect(name, Some(uid), LINGER);
        }
        Ok(child)
    }

    async fn serve(
        &self,
        inbox: &mut Inbox<Instruction>,
        listener: OwnedFd,
        mut ports: Ports,
        frigate_socket: Option<OwnedFd>,
        is_first: bool,
    ) -> anyhow::Result<()> {
        let Self { server, gateway, frigate, link, .. } = self;
        let Some((Instruction::Load(models), files)) = inbox.recv().await else {
            bail!("the supervisor has gone")
        };
        self.load(models, files, || Cause::Start);
        self.server.listen(UnixListener::from_std(listener.into())?);
        let metrics = ports.extract_if(.., |(port, _)| *port == Port::Metrics).next();
        let metrics = metrics.map(|(_, socket)| TcpListener::from_std(socket)).transpose()?;
        let source = server.services.status.clone();
        let status = Arc::new(move || source(&|_| true));
        tokio::spawn(async move { http::serve(metrics.as_ref(), status).await });
        gateway.as_ref().map(|gateway| pillion_kserve::listen(gateway, ports)).transpose()?;
        self.listen_for_frigate(frigate_socket)?;
        link.report(Report::Started);
        tokio::spawn(report_readiness(server.services.models.clone(), link.clone()));

        let idle_exit = self.arguments.idle_exit.filter(|_| gateway.is_none() && frigate.is_none());
        let idle_time =
            idle_exit.map(|time| if is_first { time } else { time.max(TIME_TO_RETURN) });
        tokio::select! {
            () = server.accept() => {}
            () = self.obey_until_stopped(inbox) => {}
            () = server.until_idle_for(idle_time.unwrap_or(Duration::MAX)) => {
                tracing::info!("no client has come for the time of --idle-exit");
                link.report(Report::Stopping);
            }
        }
        server.stop_listening();
        server.services.models.close();
        tracing::info!("stopping once the accepted requests are answered");
        let drain_gateway = async {
            if let Some(gateway) = gateway {
                gateway.drain().await;
            }
        };
        let drain_frigate = async {
            if let Some(frigate) = frigate {
                frigate.drain().await;
            }
        };
        tokio::select! {
            _ = async { tokio::join!(server.drain(), drain_gateway, drain_frigate) } => Ok(()),
            () = self.obey_until_stopped(inbox) => bail!("stopped by a second signal, with requests unanswered"),
            () = tokio::time::sleep(TIME_TO_DRAIN) => {
                bail!("stopped after {} s, with requests unanswered", TIME_TO_DRAIN.as_secs())
            }
        }
    }

    async fn obey_until_stopped(&self, inbox: &mut Inbox<Instruction>) {
        while let Some((instruction, files)) = inbox.recv().await {
            match instruction {
                Instruction::Load(models) => self.load(models, files, || Cause::Reload),
                Instruction::Unload(name) => {
                    _ = self.server.services.models.unload(&name, None, drop)
                }
                Instruction::Configure(text) => {
                    let config = Config::of_file(&self.config_path, &text);
                    match config.and_then(|config| self.configure(config)) {
                        Ok(()) => tracing::info!("the new configuration is in force"),
                        Err(cause) => tracing::error!("{}", printable(&format!("{cause:#}"))),
                    }
                }
                Instruction::Quarantine(list) => {
                    self.server.services.access.set_quarantine(list);
                    self.server.review_rights();
                }
                Instruction::Listen => {
                    let sockets = files.into_iter().flatten();
                    sockets
                        .flat_map(|it| UnixListener::from_std(it.into()))
                        .for_each(|it| self.server.listen(it));
                }
                Instruction::ListenForFrigate => {
                    if let Err(cause) = self.listen_for_frigate(files.into_iter().flatten().next())
                    {
                        tracing::error!("Frigate cannot connect: {cause}");
                    }
                }
                Instruction::Heartbeat => self.link.report(Report::Alive),
                Instruction::Start(_) | Instruction::Stop => return,
            }
        }
    }

    fn listen_for_frigate(&self, socket: Option<OwnedFd>) -> std::io::Result<()> {
        self.frigate.iter().zip(socket).try_for_each(|(frigate, socket)| frigate.listen(socket))
    }

    /// Applies all that can change while the daemon runs.
    fn configure(&self, mut config: Config) -> anyhow::Result<()> {
        let (Arguments { engine, slice, allow_client_shm, token_file, worker_folder, .. }, server) =
            (self.arguments, &self.server);
        config.gateway.allow_client_shm |= allow_client_shm;
        config.gateway.token_file = token_file.clone().or(config.gateway.token_file);
        if !worker_folder.is_empty() {
            config.gateway.worker_folders.clone_from(worker_folder);
        }
        let (mut rules, config) = (config.rules(), &Arc::new(config));
        if let Some(gateway) = &self.gateway {
            rules.users.insert(Some(GATEWAY_USER), gateway.configure(config)?);
        }
        if let Some(frigate) = &self.frigate {
            frigate.configure(config.frigate.clone());
            rules.users.insert(Some(FRIGATE_USER), config.frigate.rule_for_callers());
        }
        server.services.devices.set_slice(slice.or(config.slice).unwrap_or(SLICE));
        let budget = config.model_memory.map(|size| size.0 as usize);
        let engine = engine.or(config.engine).unwrap_or_default();
        let linger = config.session_linger.unwrap_or(SESSION_LINGER);
        server.services.models.configure(engine, budget, linger);
        server.services.takes_rings.store(config.fast_lane.unwrap_or(true), Ordering::Relaxed);
        server.services.access.set_rules(rules);
        server.review_rights();
        server.services.models.launch(config);
        Ok(())
    }

    fn load(&self, mut models: Vec<(String, Origin)>, files: Files, cause: fn() -> Cause) {
        models.iter_mut().zip(files).for_each(|((_, origin), file)| origin.set_file(file));
        self.server.services.models.load_together(models, cause);
    }
}

/// Whether all of the gateway's ports are. `None` if it has none.
fn is_on_loopback(ports: &Ports) -> Option<bool> {
    (ports.iter().filter(|(port, _)| *port != Port::Metrics))
        .map(|(_, socket)| socket.local_addr().is_ok_and(|it| it.ip().to_canonical().is_loopback()))
        .reduce(|one, other| one && other)
}

async fn report_readiness(models: Models, link: SupervisorLink) {
    while models.unreadiness(|_| false).is_some() {
        tokio::time::sleep(READINESS_POLL).await;
    }
    link.report(Report::Ready);
}

/// After a fault every call to the driver fails, and only a new process can use the GPU again.
fn end_after_fault(failure: &Failure) {
    fatal::die(&format!("a GPU fault: {failure}"), None)
}
