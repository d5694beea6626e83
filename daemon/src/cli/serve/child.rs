//! The process that does the serving, on its supervisor's instructions.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use pillion_access::{Access, GATEWAY_USER};
use pillion_config::{Choice, Config, Port};
use pillion_ipc::{History, Server};
use pillion_kserve::Gateway;
use pillion_memory::device::{Failure, Service};
use pillion_models::backends::Kind;
use pillion_models::gpus;
use pillion_models::provider::Launcher;
use pillion_models::supervisor_link::{self, Stage, SupervisorLink};
use pillion_models::{Cause, LINGER, Models, Order, Surroundings, gpus_for};
use pillion_protocol::{error, printable};
use pillion_runtime::crash_record::Recorder;
use pillion_runtime::execute::Devices;
use pillion_runtime::fatal;
use pillion_runtime::observe::trace;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::Arguments;
use crate::cli::catalog;
use crate::observe::{http, start_log};
use crate::supervise::{Briefing, Instruction};

const PINNED_MEMORY: ByteSize = ByteSize::gib(4);
const SLICE: Duration = Duration::from_millis(10);
/// The least idle time after a restart, since a client connects again only with its next call.
const TIME_TO_RETURN: Duration = Duration::from_secs(60 * 60);
const READINESS_GLANCE: Duration = Duration::from_millis(50);
const TIME_TO_DRAIN: Duration = Duration::from_secs(30);

struct Child<'a> {
    arguments: &'a Arguments,
    config_path: PathBuf,
    server: Arc<Server>,
    gateway: Option<Arc<Gateway>>,
    instructions: UnboundedReceiver<(Instruction, Option<OwnedFd>)>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<i32> {
    let link = SupervisorLink::open()?;
    let (Instruction::Brief(briefing), _) = link.next()? else {
        bail!("the supervisor sent no briefing")
    };
    let is_first = briefing.last_crash.is_none();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        // The supervisor passes these on, and a terminal sends them to both.
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            drop(signal(kind)?);
        }
        match Child::new(arguments, briefing, link) {
            Ok(child) => {
                let launcher = child.server.models.launcher.clone();
                let outcome = child.serve(is_first).await;
                launcher.stop_all();
                outcome
            }
            Err(cause) if is_first => Err(cause),
            Err(cause) => fatal::die(&format!("{cause:#}"), None),
        }
    });
    trace::flush();
    // Dropping the runtime would wait for engines that may never finish.
    std::mem::forget(runtime);
    outcome.map(|()| 0)
}

impl<'a> Child<'a> {
    fn new(
        arguments: &'a Arguments,
        briefing: Briefing,
        link: SupervisorLink,
    ) -> anyhow::Result<Self> {
        let Briefing {
            config: (path, text),
            verdicts,
            restarts,
            last_crash,
            engines,
            scratch,
            socket,
            offered,
            gateway_is_on_loopback,
        } = briefing;
        let config_path = PathBuf::from(path);
        let config = parse(&config_path, &text)?;
        start_log(arguments.log_format.or(config.log_format).unwrap_or_default());
        let cache = arguments.place.apply(&config);
        let pin_limit = config.pinned_memory.unwrap_or(PINNED_MEMORY).0 as usize;
        Service { pin_limit, pins_named: config.pin_named, on_fault: end_after_fault }.install();
        // GPUs that were asked for by name must be there.
        let engine = arguments.engine.or(config.engine).unwrap_or_default();
        if engine != Choice::Auto || gpus::are_selected() {
            gpus_for(engine)?;
        }
        for api in engines.into_iter().filter_map(Kind::api) {
            gpus::owned(api).context("the GPUs are not back")?;
        }
        if let Some(threads) =
            arguments.threads.map(usize::from).or(config.threads.map(|count| count.0))
        {
            pillion_engine_ort::set_threads(threads);
        }

        let (devices, access) = (Devices::start(SLICE)?, Arc::new(Access::default()));
        access.set_quarantine(verdicts);
        let models = Models::new(Surroundings {
            devices: devices.clone(),
            access: access.clone(),
            cache,
            launcher: Arc::new(Launcher::new(socket.into())),
            scratch: scratch.into(),
        })?;
        let server = Server::new(models, access, devices, History { restarts, last_crash });
        let dying = server.clone();
        fatal::add_hook(move |reason, _| {
            dying.hang_up_on_all(&error!(Unavailable, "the daemon is restarting: {reason}"))
        });

        let (sender, instructions) = unbounded_channel();
        std::thread::Builder::new().name("link".into()).spawn(move || {
            std::iter::from_fn(|| link.next().ok()).try_for_each(|next| sender.send(next).ok())
        })?;
        let gateway = gateway_is_on_loopback.map(|is_on_loopback| {
            let repositories = arguments.paths.iter().filter(|path| catalog::is_repository(path));
            let repositories = repositories.filter_map(|path| std::path::absolute(path).ok());
            let Server { models, access, devices, .. } = &*server;
            let (models, access, devices) = (models.clone(), access.clone(), devices.clone());
            let gateway =
                Gateway::new(models, access, devices, repositories.collect(), is_on_loopback);
            let own = Arc::downgrade(&gateway);
            server.gateway_status.get_or_init(|| Box::new(move || Some(own.upgrade()?.status())));
            gateway
        });
        let child = Self { arguments, config_path, server, gateway, instructions };
        child.configure(config)?;
        offered
            .into_iter()
            .for_each(|(name, uid)| child.server.models.expect(name, Some(uid), LINGER));
        Ok(child)
    }

    async fn serve(mut self, is_first: bool) -> anyhow::Result<()> {
        let (mut listener, mut metrics, mut ports) = (None, None, Vec::new());
        let mut orders = Vec::new();
        loop {
            match self.instructions.recv().await.context("the supervisor has gone")? {
                (Instruction::Listener, Some(socket)) => {
                    listener = Some(UnixListener::from_std(socket.into())?)
                }
                (Instruction::Port(Port::Metrics), Some(socket)) => {
                    metrics = Some(TcpListener::from_std(socket.into())?)
                }
                (Instruction::Port(port), Some(socket)) => ports.push((port, socket.into())),
                (Instruction::CrashRecord, Some(file)) => Recorder::install(file.as_fd())?,
                (Instruction::Trace, Some(file)) => trace::start(file.into())?,
                (Instruction::Load(name, origin), file) => {
                    orders.push(Order::unasked(name, origin.with_file(file), Cause::Start))
                }
                _ => break,
            }
        }
        self.load(orders);
        let (server, listener) =
            (self.server.clone(), listener.context("the supervisor sent no socket")?);
        let shown = server.clone();
        tokio::spawn(async move {
            http::serve(metrics.as_ref(), Arc::new(move || shown.status())).await
        });
        let gateway = self.gateway.clone();
        gateway.as_ref().map(|gateway| gateway.listen(ports)).transpose()?;
        supervisor_link::report(&Stage::Started, None);
        tokio::spawn(report_readiness(server.clone()));
        let idle_time =
            self.arguments.idle_exit.filter(|_| gateway.is_none()).unwrap_or(Duration::MAX);
        let idle_time = if is_first { idle_time } else { idle_time.max(TIME_TO_RETURN) };
        tokio::select! {
            () = server.accept(&listener) => {}
            () = self.obey_until_stopped() => {}
            () = server.until_idle_for(idle_time) => {
                tracing::info!("no client has come for the time of --idle-exit");
                supervisor_link::report(&Stage::Stopping, None);
            }
        }
        drop(listener);
        server.models.close();
        tracing::info!("stopping once the accepted requests are answered");
        let drain_gateway = async {
            if let Some(gateway) = &gateway {
                gateway.drain().await;
            }
        };
        tokio::select! {
            _ = async { tokio::join!(server.drain(), drain_gateway) } => Ok(()),
            () = self.obey_until_stopped() => bail!("stopped by a second signal, with requests unanswered"),
            () = tokio::time::sleep(TIME_TO_DRAIN) => {
                bail!("stopped after {} s, with requests unanswered", TIME_TO_DRAIN.as_secs())
            }
        }
    }

    async fn obey_until_stopped(&mut self) {
        let mut orders = Vec::new();
        while let Some((instruction, file)) = self.instructions.recv().await {
            match instruction {
                Instruction::Load(name, origin) => {
                    orders.push(Order::unasked(name, origin.with_file(file), Cause::Reload))
                }
                Instruction::Go => self.load(std::mem::take(&mut orders)),
                Instruction::Unload(name) => _ = self.server.models.unload(&name, None, drop),
                Instruction::Configure(text) => {
                    match parse(&self.config_path, &text).and_then(|it| self.configure(it)) {
                        Ok(()) => tracing::info!("the new configuration is in force"),
                        Err(cause) => tracing::error!("{}", printable(&format!("{cause:#}"))),
                    }
                }
                Instruction::QuarantineList(verdicts) => {
                    self.server.access.set_quarantine(verdicts);
                    self.server.review_rights();
                }
                _ => return,
            }
        }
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
        server.devices.set_slice(slice.or(config.slice).unwrap_or(SLICE));
        server.models.configure(
            engine.or(config.engine).unwrap_or_default(),
            config.model_memory.map(|size| size.0 as usize),
        );
        server.takes_rings.store(config.fast_lane.unwrap_or(true), Ordering::Relaxed);
        server.access.set_rules(rules);
        server.review_rights();
        server.models.launch(config);
        Ok(())
    }

    fn load(&self, orders: Vec<Order>) {
        for (model, error) in self.server.models.load_together(orders) {
            tracing::error!(model, "cannot load: {}", error.message());
        }
    }
}

/// Paths in the configuration count from its folder, and there may be no file at all.
fn parse(path: &Path, text: &str) -> anyhow::Result<Config> {
    Config::of_file(&Path::new(".").join(path), text)
}

async fn report_readiness(server: Arc<Server>) {
    while server.models.unreadiness(|_| false).is_some() {
        tokio::time::sleep(READINESS_GLANCE).await;
    }
    supervisor_link::report(&Stage::Ready, None);
}

/// After a fault every call to the driver fails, and only a new process can use the GPU again.
fn end_after_fault(failure: &Failure) {
    fatal::die(&format!("a GPU fault: {failure}"), None)
}
