//! `pillion top`: what has changed in the status between two snapshots of it.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use pillion_config::parse_time;
use pillion_protocol::printable;
use pillion_runtime::observe::{ModelStatus, SequenceCounts, Status, Tally};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Style;
use ratatui::text::{Line, Text};

use super::output::{count, or_dash, print, size, table, time};
use super::socket::Socket;

/// Runs that overlap each add to a `LOAD`, so unlike a device's `BUSY` it can pass 100%.
const RATES: [&str; 7] = ["LOAD", "REQ/S", "FAIL/S", "WAIT", "COMPUTE", "BATCH", "COPIED/S"];
const NAME_WIDTH: usize = 28;

#[derive(clap::Args)]
pub struct Arguments {
    /// The time between updates, over which the rates are taken
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time)]
    interval: Duration,
    /// Print one interval as plain text, as it does when not on a terminal
    #[arg(long)]
    once: bool,
}

struct Snapshot {
    status: Status,
    at: Instant,
}

pub fn run(arguments: &Arguments, socket: &Socket) -> anyhow::Result<()> {
    let client = socket.connect()?;
    let snapshot = || -> anyhow::Result<_> {
        Ok(Snapshot { status: super::status::parse(&client.status_json()?)?, at: Instant::now() })
    };
    let mut before = snapshot()?;
    if arguments.once || !std::io::stdout().is_terminal() {
        std::thread::sleep(arguments.interval);
        return print(screen(&before, &snapshot()?).concat());
    }

    let mut terminal = ratatui::try_init()?;
    let mut sections = screen(&before, &before);
    let mut due = Instant::now() + arguments.interval;
    let mut step = || -> std::io::Result<bool> {
        let lines = sections.iter().flat_map(|lines| lines.iter().enumerate());
        let style = |at| if at == 0 { Style::new().bold() } else { Style::new() };
        let lines = lines.map(|(at, line)| Line::styled(line, style(at)));
        terminal.draw(|frame| frame.render_widget(Text::from_iter(lines), frame.area()))?;
        if event::poll(due.duration_since(Instant::now()))? {
            let Event::Key(key) = event::read()? else { return Ok(true) };
            let is_interrupt =
                key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL);
            return Ok(!(is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)));
        }
        due = Instant::now() + arguments.interval;
        sections = match snapshot() {
            Ok(now) => screen(&std::mem::replace(&mut before, now), &before),
            Err(error) => vec![vec![printable(&format!("{error:#}"))]],
        };
        Ok(true)
    };
    let outcome = std::iter::repeat_with(&mut step).find(|goes_on| !matches!(goes_on, Ok(true)));
    ratatui::restore();
    Ok(outcome.transpose().map(drop)?)
}

/// Sections of lines, each with its heading first.
fn screen(before: &Snapshot, now: &Snapshot) -> Vec<Vec<String>> {
    let seconds = (now.at - before.at).as_secs_f64().max(1e-9);
    let Status { version, reason, restarts, devices, usage, models, clients, .. } = &now.status;
    // A restart starts every count again.
    let fresh = Status::default();
    let before =
        if before.status.serving_pid == now.status.serving_pid { &before.status } else { &fresh };
    let state = reason.as_ref().map_or("ready".into(), |reason| format!("not ready: {reason}"));
    let resident = size(now.status.resident_bytes as usize);
    let restarts = count(restarts, "restart");
    let title = format!("pillion {version}, {state}, {restarts}, {resident} resident");

    let device_rows = usage.iter().map(|usage| {
        let earlier = before.usage.iter().find(|earlier| earlier.device == usage.device);
        let gpu = devices.iter().find(|gpu| gpu.label() == usage.device);
        let memory = gpu.and_then(|gpu| {
            let used = gpu.total_bytes.saturating_sub(gpu.free_bytes?);
            Some(format!("{} of {}", size(used), size(gpu.total_bytes)))
        });
        let busy = usage.busy_s - earlier.map_or(0.0, |earlier| earlier.busy_s);
        // The daemon reads its clock a little before we read ours.
        vec![usage.device.clone(), percent((busy / seconds).min(1.0)), or_dash(memory)]
    });
    let model_rows = models.iter().map(|model| {
        let earlier = before.models.iter().find(|earlier| earlier.name == model.name);
        let (queued, memory) = (model.activity.queued.to_string(), size(model.memory_bytes));
        let front = [cut(&model.name), model.state.clone(), queued, memory];
        let tally = change(earlier.map(ModelStatus::tally), model.tally());
        // With no `max_batch`, the rows are those of one request, which is no batch.
        (front, Tally { batch_rows: model.max_batch.map_or(0, |_| tally.batch_rows), ..tally })
    });
    let earlier: HashMap<_, _> = before.clients.iter().map(|it| (it.id, it.tally)).collect();
    let client_rows = clients.iter().map(|client| {
        let (in_flight, mapped) = (client.in_flight.to_string(), size(client.mapped_bytes));
        let front = [cut(&client.name), or_dash(client.known_pid()), in_flight, mapped];
        (front, change(earlier.get(&client.id).copied(), client.tally))
    });
    let mut sections = vec![
        vec![printable(&title)],
        table(&["DEVICE", "BUSY", "MEMORY"], device_rows),
        with_rates(["MODEL", "STATE", "QUEUED", "MEMORY"], model_rows.collect(), seconds),
        with_rates(["CLIENT", "PID", "IN FLIGHT", "MAPPED"], client_rows.collect(), seconds),
    ];
    sections[..3].iter_mut().for_each(|lines| lines.push(String::new()));
    let with_state = models.iter().filter(|model| model.has_sequences());
    let sequence_rows = Vec::from_iter(with_state.map(|model| {
        let earlier = before.models.iter().find(|earlier| earlier.name == model.name);
        let SequenceCounts { open, state_bytes, started, expired } = model.sequences;
        let new = started.saturating_sub(earlier.map_or(0, |it| it.sequences.started));
        let rate = format!("{:.0}", new as f64 / seconds);
        vec![cut(&model.name), open.to_string(), size(state_bytes), rate, expired.to_string()]
    }));
    if !sequence_rows.is_empty() {
        let heading = ["SEQUENCES OF", "OPEN", "STATE", "STARTS/S", "EXPIRED"];
        sections.extend([vec![String::new()], table(&heading, sequence_rows.into_iter())]);
    }
    // Last, so that the others keep their places as it comes and goes.
    let running = super::running::table_of(&now.status);
    if !running.is_empty() {
        sections.extend([vec![String::new()], running]);
    }
    sections
}

/// A model that was loaded again has started its counts again.
fn change(earlier: Option<Tally>, now: Tally) -> Tally {
    earlier.filter(|it| it.answered <= now.answered).map_or(now, |it| now.plus(-1, it))
}

/// The busiest first.
fn with_rates(
    heading: [&str; 4],
    mut rows: Vec<([String; 4], Tally)>,
    seconds: f64,
) -> Vec<String> {
    rows.sort_by(|a, b| b.1.compute_us.total_cmp(&a.1.compute_us));
    let row = |(front, tally): ([String; 4], Tally)| {
        let served = (tally.answered - tally.failed.min(tally.answered)) as f64;
        let each =
            |sum: f64, show: fn(f64) -> String| or_dash((served > 0.0).then(|| show(sum / served)));
        let rates = [
            percent(tally.compute_us / 1e6 / seconds),
            format!("{:.0}", served / seconds),
            format!("{:.0}", tally.failed as f64 / seconds),
            each(tally.queue_us as f64, time),
            each(tally.compute_us, time),
            each(tally.batch_rows as f64, |rows| {
                or_dash((rows > 0.0).then(|| format!("{rows:.1}")))
            }),
            size((tally.bytes_copied as f64 / seconds) as usize),
        ];
        [&front[..], &rates].concat()
    };
    table(&[&heading[..], &RATES].concat(), rows.into_iter().map(row))
}

fn cut(name: &str) -> String {
    name.chars().take(NAME_WIDTH).collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.max(0.0))
}
