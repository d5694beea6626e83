//! What goes wrong beside the soak's clients, who must notice none of it but a freeze.

use pillion::{ErrorKind, Input, LoadOptions};
use pillion_suite::{Daemon, assert_fails, eventually, fixture, process, repository};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use tempfile::TempDir;

/// What [`FURTHER`] needs of the daemon.
pub const SETTINGS: &str = "gateway.grpc = 0\nquotas.process.held_bytes = '96 MiB'\n";
const LARGE_BODY: usize = 128 << 20;
const STOP_OWN_DAEMON: &str = "
import onnxruntime, os, select, socket, struct, sys
session = onnxruntime.InferenceSession(sys.argv[1])
for _ in range(2):
    assert session.run(None, {'x': [[1]]})[0] == 2
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(sys.argv[2])
        pid = struct.unpack('i', link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
    ended = os.pidfd_open(pid)
    os.kill(pid, 15)
    select.select([ended], [], [])
";

pub const ALL: [fn(&Daemon); 4] =
    [abandon_an_endless_run, unload_an_endless_probe, ask_for_too_much_memory, remove_the_socket];

/// These take seconds each, so only a long soak has them.
pub const FURTHER: [fn(&Daemon); 3] =
    [run_short_of_descriptors, send_a_body_beyond_the_quota, stop_the_daemon_of_pillion_run];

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

fn run_short_of_descriptors(daemon: &Daemon) {
    // Waking a model is a load too.
    crate::wake_all(daemon);
    let (client, pid) = (daemon.client(), Pid::from_raw(daemon.pid().cast_signed()));
    let open = process::descriptors(daemon.pid()) as u64;
    let tight = Rlimit { current: Some(open + open / 4), ..getrlimit(Resource::Nofile) };
    let usual = prlimit(pid, Resource::Nofile, tight).unwrap();
    let refused = client.load(fixture("pair"), &LoadOptions::new());
    assert_fails(refused, ErrorKind::Overloaded, &["for clients"]);
    daemon.client().status_json().unwrap();
    prlimit(pid, Resource::Nofile, usual).unwrap();
}

/// It is never sent whole, so only a count of what has arrived can refuse it.
fn send_a_body_beyond_the_quota(daemon: &Daemon) {
    daemon.status();
    let log = daemon.log();
    let address = log.rsplit_once("grpc=").unwrap().1.split_whitespace().next().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let reply = runtime.block_on(async {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        let (sender, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let uri = format!("http://{address}/inference.GRPCInferenceService/ModelInfer");
        let request = http::Request::post(uri).header("content-type", "application/grpc");
        let mut sender = sender.ready().await.unwrap();
        let (reply, mut body) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        let mut message = vec![0; LARGE_BODY];
        message[1..5].copy_from_slice(&(LARGE_BODY as u32).to_be_bytes());
        body.send_data(message.into(), false).unwrap();
        tokio::time::timeout(pillion_suite::PATIENCE, reply).await.unwrap().unwrap()
    });
    assert!(reply.headers()["grpc-message"].to_str().unwrap().contains("held_bytes"));
}

/// It has a daemon of its own, beside the soak's.
fn stop_the_daemon_of_pillion_run(daemon: &Daemon) {
    let folder = TempDir::new().unwrap();
    let mut command = daemon.command(&["run", "--"]);
    command.env_remove("PILLION_SOCKET").env("XDG_RUNTIME_DIR", folder.path());
    command.env("PILLION_CACHE_DIR", folder.path()).arg(repository().join(".venv/bin/python"));
    command.args(["-c", STOP_OWN_DAEMON]).arg(fixture("double"));
    assert!(command.arg(folder.path().join("pillion/pillion.sock")).status().unwrap().success());
}
