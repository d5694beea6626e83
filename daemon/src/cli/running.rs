//! The batches that are running, as `status` and `top` show them.

use itertools::Itertools;
use pillion_runtime::observe::{RunStatus, Status, client_label};

use super::output::table;

const SHOWN: usize = 10;

/// The longest first. Empty if nothing runs.
pub fn table_of(status: &Status) -> Vec<String> {
    let client = |&id: &u64| match status.clients.iter().find(|client| client.id == id) {
        Some(client) => client_label(&client.name, client.pid),
        None if id >= pillion_kserve::FIRST_CONNECTION => "gateway".into(),
        None if id >= pillion_frigate::FIRST_CONNECTION => "frigate".into(),
        None => "one that has left".into(),
    };
    let row = |RunStatus { model, device, clients, rows, threads, seconds, queued }: &RunStatus| {
        let mut names = clients.iter().map(client).unique();
        let mut whom = names.by_ref().take(2).join(", ");
        whom.extend(
            Some(names.count()).filter(|&more| more > 0).map(|more| format!(" and {more} more")),
        );
        let whom = if whom.is_empty() { "-".into() } else { whom };
        let numbers = [rows, threads, queued].map(usize::to_string);
        [&[model.clone(), device.clone(), whom, format!("{seconds:.3} s")], &numbers[..]].concat()
    };
    let heading = ["RUNNING", "DEVICE", "CLIENTS", "ELAPSED", "ROWS", "THREADS", "QUEUED BEHIND"];
    if status.running.is_empty() {
        Vec::new()
    } else {
        table(&heading, status.running.iter().take(SHOWN).map(row))
    }
}
