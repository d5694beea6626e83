//! Tells the user, and `pillion run`'s summary, where each model runs.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;
use std::{env, process};

use pillion_memory::sync::Mutex;
use rustix::net::SendFlags;
use serde_json::{Value, json};

/// The name of an abstract socket, which ends with `-` and the command's process id.
const VARIABLE: &str = "PILLION_RUN_SUMMARY";
const TIME_TO_PRINT: Duration = Duration::from_secs(2);

pub fn shared(model: &str) {
    send(&json!({ "model": model }));
}

pub fn not_shared(model: &str, reason: &str) {
    if warn(format!("{model} is loaded in this process, and that copy is not shared: {reason}")) {
        send(&json!({ "model": model, "reason": reason }));
    }
}

/// Says each thing once, and gives whether it was new.
pub fn warn(message: String) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("pillion: {message}\n");
    let is_new = SAID.lock().insert(message);
    if is_new {
        let _ = io::stderr().write_all(line.as_bytes());
    }
    is_new
}

/// A summary that nobody collects is no reason to fail.
fn send(record: &Value) -> Option<UnixStream> {
    let address = SocketAddr::from_abstract_name(env::var(VARIABLE).ok()?).ok()?;
    let stream = UnixStream::connect_addr(&address).ok()?;
    rustix::net::send(&stream, format!("{record}\n").as_bytes(), SendFlags::NOSIGNAL).ok()?;
    Some(stream)
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = await_summary;

/// The summary would otherwise come after the shell's prompt, or die with the container.
extern "C" fn await_summary() {
    let is_command =
        env::var(VARIABLE).is_ok_and(|it| it.ends_with(&format!("-{}", process::id())));
    if is_command
        && let Some(mut stream) = send(&json!("exit"))
        && stream.set_read_timeout(Some(TIME_TO_PRINT)).is_ok()
    {
        let _ = stream.read(&mut [0]);
    }
}
