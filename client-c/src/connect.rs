//! Reaching the daemon.

use std::sync::Mutex;
use std::time::Duration;

use pillion::{ConnectOptions, Result};

use crate::arguments::{Text, duration, required, text};
use crate::handle::{change, claim, create, free, pillion_client, pillion_connect_options};
use crate::status::{guard, pillion_status};

fn replace(
    options: Option<&pillion_connect_options>,
    apply: impl FnOnce(ConnectOptions) -> Result<ConnectOptions>,
) -> pillion_status {
    change::<ConnectOptions>(options, |options| {
        *options = apply(options.clone())?;
        Ok(())
    })
}

/// Connects to the daemon. `options` may be NULL, for the defaults.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect(
    options: Option<&pillion_connect_options>,
    out: Option<&mut *mut pillion_client>,
) -> pillion_status {
    guard(|| {
        let copy = |options| claim::<ConnectOptions>(Some(options)).map(|options| options.clone());
        create(out, || options.map(copy).transpose()?.unwrap_or_default().connect())
    })
}

/// Options that hold the defaults.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect_options_new(
    out: Option<&mut *mut pillion_connect_options>,
) -> pillion_status {
    guard(|| create(out, || Ok(Mutex::new(ConnectOptions::new()))))
}

/// The daemon's socket. By default $PILLION_SOCKET, else this user's.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect_options_socket(
    options: Option<&pillion_connect_options>,
    path: Option<&Text>,
) -> pillion_status {
    replace(options, |options| Ok(options.socket(required(path, "path")?.path())))
}

/// What `pillion status` calls this client. By default the program's name.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect_options_name(
    options: Option<&pillion_connect_options>,
    name: Option<&Text>,
) -> pillion_status {
    replace(options, |options| Ok(options.name(text(name, "name")?)))
}

/// How long to wait for the daemon: for one that has not started yet, and for its successor each
/// time that it is found to be gone. By default 0.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect_options_timeout(
    options: Option<&pillion_connect_options>,
    seconds: f64,
) -> pillion_status {
    replace(options, |options| Ok(options.timeout(duration(seconds)?.unwrap_or(Duration::MAX))))
}

#[unsafe(no_mangle)]
pub extern "C" fn pillion_connect_options_free(options: Option<Box<pillion_connect_options>>) {
    free(options);
}
