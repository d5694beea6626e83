//! What goes wrong beside the soak's clients, who must notice none of it but a freeze.

use pillion::{ErrorKind, Input, LoadOptions};
use pillion_suite::{Daemon, eventually};

pub const ALL: [fn(&Daemon); 4] =
    [abandon_an_endless_run, unload_an_endless_probe, ask_for_too_much_memory, remove_the_socket];

pub fn freeze(daemon: &Daemon) {
    let frozen = daemon.pid();
    daemon.freeze();
    eventually("the frozen process is replaced", || daemon.pid() != frozen);
}

fn abandon_an_endless_run(daemon: &Daemon) {
    let (client, spin) = daemon.load("spin", LoadOptions::new());
    let is_running = || daemon.status()["running"].to_string().contains("spin");
    let pending = spin.request().input("n", Input::slice(&[1], &[i64::MAX])).submit().unwrap();
    eventually("it runs", is_running);
    pending.cancel();
    eventually("it is stopped", || !is_running());
    client.unload("spin").unwrap();
}

fn unload_an_endless_probe(daemon: &Daemon) {
    let (client, _) = daemon.load("until", LoadOptions::new());
    client.unload("until").unwrap();
}

fn ask_for_too_much_memory(daemon: &Daemon) {
    let (client, hungry) = daemon.load("hungry", LoadOptions::new().max_batch(1));
    let pending = hungry.request().input("n", Input::slice(&[1], &[1_i64 << 41])).submit();
    assert_eq!(pending.unwrap().wait().unwrap_err().kind(), ErrorKind::Overloaded);
    client.unload("hungry").unwrap();
}

fn remove_the_socket(daemon: &Daemon) {
    std::fs::remove_file(daemon.socket()).unwrap();
    daemon.client().status_json().unwrap();
}
