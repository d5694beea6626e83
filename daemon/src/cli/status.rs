use indicatif::HumanBytes;
use pillion_protocol::Replay;
use pillion_protocol::printable;
use pillion_runtime::observe::{
    ClientStatus, DeviceStatus, ModelStatus, ProgramsStatus, ReplayStatus, Status,
};

use super::{Socket, say};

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
        return Ok(say!("{json}")?);
    }
    let Status {
        version,
        pid,
        uptime_s,
        reason,
        restarts,
        last_crash,
        quarantined,
        devices,
        models,
        clients,
        ..
    } = serde_json::from_str(&json)?;
    if arguments.ready {
        return reason.map_or(Ok(()), |reason| Err(anyhow::anyhow!("not ready: {reason}")));
    }
    let uptime = humantime::format_duration(std::time::Duration::from_secs(uptime_s));
    say!("pillion {}, process {pid}, up {uptime}", printable(&version))?;
    let crashes = last_crash.map(|cause| format!("restarts: {restarts}; the last because {cause}"));
    let clients_held =
        quarantined.into_iter().filter(|entry| entry.uid.is_some()).map(|entry| entry.reason);
    for line in reason
        .map(|reason| format!("not ready: {reason}"))
        .into_iter()
        .chain(crashes)
        .chain(clients_held)
    {
        say!("{}", printable(&line))?;
    }
    say!("")?;

    if !devices.is_empty() {
        print_table(
            ["GPU", "ADDRESS", "NAME", "FREE", "TOTAL", "BATCHES"],
            devices.iter().map(device_row),
        )?;
        say!("")?;
    }
    let heading = ["MODEL", "STATE", "ENGINE", "MAX BATCH", "QUEUED", "REQUESTS", "MEAN BATCH"];
    print_table(heading, models.iter().map(model_row))?;
    for model in &models {
        let notes = model
            .progress
            .iter()
            .chain(&model.error)
            .chain(&model.notes)
            .chain(&model.not_batching)
            .cloned();
        let notes = notes.chain(model.programs.iter().flat_map(program_notes));
        for note in notes.chain(model.replay.iter().map(replay_note)) {
            say!("{}", printable(&format!("{}: {note}", model.name)))?;
        }
    }
    say!("")?;
    Ok(print_table(
        ["CLIENT", "PID", "IN FLIGHT", "REGIONS", "MAPPED"],
        clients.iter().map(client_row),
    )?)
}

fn device_row(device: &DeviceStatus) -> [String; 6] {
    let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
    [
        device.label(),
        device.pci_address.clone(),
        format!("{} ({})", device.name, device.architecture),
        device.free_bytes.map_or("-".into(), size),
        size(device.total_bytes),
        device.running_batches.to_string(),
    ]
}

fn program_notes(programs: &ProgramsStatus) -> Vec<String> {
    let ProgramsStatus {
        ready,
        compiles,
        from_cache,
        requests_on_other_bucket,
        requests_on_cpu,
        ..
    } = programs;
    let (count, size) = (ready.len(), HumanBytes(programs.bytes as u64));
    let mut notes = vec![format!(
        "{count} programs take {size}; {compiles} were compiled, and {from_cache} came from the cache"
    )];
    if requests_on_other_bucket + requests_on_cpu > 0 {
        notes.push(format!("another bucket has answered {requests_on_other_bucket} requests, and the CPU {requests_on_cpu}"));
    }
    [notes, programs.problems.clone()].concat()
}

fn replay_note(ReplayStatus { graphs, bytes, batches, reason }: &ReplayStatus) -> String {
    let replayed = batches.get(Replay::Replayed.name()).unwrap_or(&0);
    let (all, size) = (batches.values().sum::<u64>(), HumanBytes(*bytes as u64));
    let reason =
        reason.as_ref().map(|reason| format!("; not replayed: {reason}")).unwrap_or_default();
    format!(
        "{replayed} of {all} batches were replayed, from {graphs} graphs that take {size}{reason}"
    )
}

fn model_row(model: &ModelStatus) -> [String; 7] {
    let activity = model.activity;
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let mean = activity.rows as f64 / activity.batches as f64;
    [
        model.name.clone(),
        model.state.clone(),
        or_dash(model.engine.as_ref().map(|engine| match &model.devices[..] {
            [] => engine.clone(),
            numbers => format!("{engine} on {numbers:?}"),
        })),
        or_dash(model.max_batch.map(|rows| rows.to_string())),
        activity.queued.to_string(),
        activity.requests.to_string(),
        or_dash((activity.batches > 0).then(|| format!("{mean:.1}"))),
    ]
}

fn client_row(client: &ClientStatus) -> [String; 5] {
    let ClientStatus { name, pid, in_flight, regions, mapped_bytes, .. } = client;
    let mapped = HumanBytes(*mapped_bytes as u64);
    [name.clone(), pid.to_string(), in_flight.to_string(), regions.to_string(), mapped.to_string()]
}

fn print_table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> std::io::Result<()> {
    table(heading, rows).iter().try_for_each(|line| say!("{line}"))
}

/// Its lines, the heading first.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(heading.map(str::to_owned)).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
