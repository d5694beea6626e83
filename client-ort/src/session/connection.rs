//! The one connection that a process's sessions share.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use pillion::{Client, ConnectOptions, ErrorKind, Result, raw};
use pillion_memory::sync::Mutex;

const TIME_FOR_A_RESTART: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);
/// Only the error of a call whose connection was lost under it has these words.
const INTERRUPTED: &str = "the next call reconnects";

/// An open connection, which is a new one after a fork.
pub fn client() -> Result<Client> {
    static CLIENT: Mutex<Option<Client>> = Mutex::new(None);
    let is_open = |client: &Client| raw::check_open(client).is_ok();
    let known = CLIENT.lock().clone();
    if let Some(client) = known.clone().filter(is_open) {
        return Ok(client);
    }
    // Where `pillion run` has started the daemon, no other will come.
    let wait = if starter().is_some() { Duration::ZERO } else { TIME_FOR_A_RESTART };
    let options = ConnectOptions::new().timeout(known.map_or(Duration::ZERO, |_| wait));
    // With no lock held, which a child of `fork` would inherit.
    let new = raw::with_reconnect_timeout(options, wait).connect()?;
    let mut current = CLIENT.lock();
    let client = current.take().filter(is_open).unwrap_or(new);
    Ok(current.insert(client).clone())
}

/// Repeats a call that meets no daemon or loses it. `call` is told whether it has been sent before.
///
/// One that was interrupted is sent once more. A daemon of `pillion run`'s is started again.
pub fn retrying<T>(may_resend: bool, mut call: impl FnMut(bool) -> Result<T>) -> Result<T> {
    let (mut is_resent, mut first_failure) = (false, None);
    loop {
        let failure = match call(is_resent) {
            Err(error) if error.kind() == ErrorKind::Unavailable => error,
            outcome => return outcome,
        };
        let (starter, since) = (starter(), first_failure.get_or_insert_with(Instant::now));
        if failure.message().contains(INTERRUPTED) {
            if is_resent || !may_resend {
                return Err(failure);
            }
            is_resent = true;
        } else if starter.is_none() || since.elapsed() > TIME_FOR_A_RESTART {
            return Err(failure);
        }
        if let Some(program) = starter {
            // It does nothing where a daemon listens. If it fails, so does the next call.
            let mut command = Command::new(&program);
            command.args(["run", "--"]).arg(&program).arg("--version");
            let _ =
                command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
            thread::sleep(PAUSE);
        }
    }
}

fn starter() -> Option<OsString> {
    env::var_os("PILLION_RUN_PROGRAM")
}
