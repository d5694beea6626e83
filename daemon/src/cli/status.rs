//! `pillion status`.

use std::time::Duration;

use anyhow::anyhow;
use itertools::{Itertools, chain};
use pillion_protocol::{Replay, printable};
use pillion_runtime::observe::{
    ClientStatus, DeviceStatus, ModelStatus, ProgramsStatus, ReplayStatus, SequenceCounts, Status,
    client_label,
};

use super::output::{count, or_dash, print, print_json, say, size, table};
use super::socket::Socket;

const CLIENTS_SHOWN: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
    /// Print nothing, and fail with the reason unless the daemon is ready
    #[arg(long, conflicts_with = "json")]
    ready: bool,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let json = socket.connect()?.status_json()?;
    if arguments.json {
        return print_json(json);
    }
    let status = parse(&json)?;
    let running = super::running::table_of(&status);
    let not_ready = status.reason.map(|reason| format!("not ready: {reason}"));
    if arguments.ready {
        return not_ready.map_or(Ok(()), |line| Err(anyhow!(line)));
    }
    let Status { version, pid, restarts, devices, models, clients, .. } = status;
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_s));
    say!("pillion {version}, process {pid}, up {uptime}")?;
    let crashes =
        status.last_crash.map(|it| format!("restarts: {restarts}; the last because {it}"));
    let quarantined = status.quarantined.into_iter().filter(|entry| entry.uid.is_some());
    print(chain!(not_ready, crashes, quarantined.map(|entry| entry.reason), [String::new()]))?;

    if !devices.is_empty() {
        let heading = ["GPU", "ADDRESS", "NAME", "FREE", "TOTAL", "BATCHES"];
        print(table(&heading, devices.iter().map(device_row)))?;
        say!("")?;
    }
    let heading = ["MODEL", "STATE", "ENGINE", "MAX BATCH", "QUEUED", "REQUESTS", "MEAN BATCH"];
    match &models[..] {
        [] => say!("no model is loaded")?,
        _ => print(table(&heading, models.iter().map(model_row)))?,
    }
    for model in &models {
        let own = chain!(&model.progress, &model.error, &model.notes, &model.not_batching);
        let programs = model.programs.iter().flat_map(program_notes);
        let replay = model.replay.iter().map(replay_note);
        let notes = chain!(
            source_note(model),
            use_note(model),
            sequence_note(model),
            own.cloned(),
            large_request_note(model),
            programs,
            model.rare_shapes.clone(),
            replay
        );
        print(notes.map(|note| format!("{}: {note}", model.name)))?;
    }
    say!("")?;
    if !running.is_empty() {
        print(chain!(running, [String::new()]))?;
    }
    let heading = ["CLIENT", "PID", "UID", "IN FLIGHT", "REGIONS", "MAPPED"];
    match &clients[..] {
        [] => say!("no client is connected"),
        _ => print(table(&heading, clients.iter().map(client_row))),
    }
}

/// Leaves out the client that is this command itself.
pub fn parse(json: &str) -> anyhow::Result<Status> {
    let mut status: Status = serde_json::from_str(json)?;
    let own_pid = std::process::id();
    status.clients.retain(|client| client.pid != own_pid || client.regions > 0);
    Ok(status)
}

fn device_row(device: &DeviceStatus) -> Vec<String> {
    vec![
        device.label(),
        device.pci_address.clone(),
        format!("{} ({})", device.name, device.architecture),
        or_dash(device.free_bytes.map(size)),
        size(device.total_bytes),
        device.running_batches.to_string(),
    ]
}

fn source_note(model: &ModelStatus) -> Option<String> {
    let path = model.path.as_deref().filter(|path| !path.starts_with("/dev/null/"));
    let from = path.map(|path| format!("from {}, ", printable(path))).unwrap_or_default();
    Some(format!("{from}hash {:.12}", model.hash.as_ref()?))
}

fn use_note(ModelStatus { clients, idle_s, .. }: &ModelStatus) -> Option<String> {
    let mut names = clients.iter().take(CLIENTS_SHOWN).map(|it| client_label(&it.name, it.pid));
    let more = clients.len().checked_sub(CLIENTS_SHOWN).filter(|&more| more > 0);
    let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
    let held = (!clients.is_empty()).then(|| format!("held by {}{more}", names.join(", ")));
    let ago = idle_s.map(|it| humantime::format_duration(Duration::from_secs(it as u64)));
    Some(chain!(held, ago.map(|it| format!("last used {it} ago"))).join("; "))
        .filter(|it| !it.is_empty())
}

fn large_request_note(model: &ModelStatus) -> Option<String> {
    let largest = model.activity.largest_batch;
    let most = model.max_batch.filter(|&most| largest > most as usize)?;
    Some(format!(
        "a request of over {most} rows is not split while it is quick, so one run had {largest}"
    ))
}

fn sequence_note(model: &ModelStatus) -> Option<String> {
    let SequenceCounts { open, state_bytes, started, expired } = model.sequences;
    let (open, state) = (count(open, "open sequence"), size(state_bytes));
    model.has_sequences().then(|| {
        format!("{open}, with {state} of state; {started} started in all, {expired} ended as idle")
    })
}

fn program_notes(programs: &ProgramsStatus) -> impl Iterator<Item = String> {
    let ProgramsStatus { compiles, from_cache, problems, .. } = programs;
    let (ready, size) = (count(programs.ready.len(), "program"), size(programs.bytes));
    let summary =
        format!("{ready}, of {size}; {compiles} compiled here, {from_cache} from the cache");
    let (bucket, cpu) = (programs.requests_on_other_bucket, programs.requests_on_cpu);
    let fallbacks = format!("another bucket has answered {bucket} requests, and the CPU {cpu}");
    chain!([summary], (bucket + cpu > 0).then_some(fallbacks), problems.clone())
}

fn replay_note(ReplayStatus { graphs, bytes, batches, reason }: &ReplayStatus) -> String {
    let replayed = batches.get(Replay::Replayed.name()).unwrap_or(&0);
    let (all, size) = (batches.values().sum::<u64>(), size(*bytes));
    let why = reason.as_ref().map(|it| format!("; not replayed: {it}")).unwrap_or_default();
    let graphs = count(graphs, "graph");
    format!("{replayed} of {all} batches were replayed, from {graphs} of {size}{why}")
}

fn model_row(model: &ModelStatus) -> Vec<String> {
    let activity = model.activity;
    // Otherwise the rows are those of one request, which is no batch.
    let has_batches = model.max_batch.is_some() && activity.batches > 0;
    let mean = activity.rows as f64 / activity.batches as f64;
    vec![
        model.name.clone(),
        model.state.clone(),
        or_dash(model.engine.as_ref().map(|engine| match &model.devices[..] {
            [] => engine.clone(),
            numbers => format!("{engine} on {numbers:?}"),
        })),
        or_dash(model.max_batch),
        activity.queued.to_string(),
        activity.requests.to_string(),
        or_dash(has_batches.then(|| format!("{mean:.1}"))),
    ]
}

fn client_row(client: &ClientStatus) -> Vec<String> {
    let ClientStatus { name, uid, in_flight, regions, mapped_bytes, .. } = client;
    let (pid, mapped) = (or_dash(client.known_pid()), size(*mapped_bytes));
    vec![name.clone(), pid, uid.to_string(), in_flight.to_string(), regions.to_string(), mapped]
}
