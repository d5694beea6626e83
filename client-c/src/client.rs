//! What a connection does, apart from calling models.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::AsRawFd;

use pillion::{Client, LoadOptions};

use crate::arguments::{Text, c_string, give, optional_text, read_settings, required, text};
use crate::handle::{create, free, get, pillion_client, pillion_model};
use crate::model::Model;
use crate::status::{guard, pillion_status};

/// Finds a model by name, and waits while it is loading.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_model(
    client: Option<&pillion_client>,
    name: Option<&Text>,
    out: Option<&mut *mut pillion_model>,
) -> pillion_status {
    guard(|| create(out, || get::<Client>(client)?.model(text(name, "name")?).map(Model::new)))
}

/// Sends a model file to the daemon, and waits until it is ready. With a `name` it replaces any
/// model of that name; with NULL it is shared by all who load the same bytes and settings.
/// `settings` is NULL, or lines of a model's table in pillion.toml: "max_batch = 8\ninstances = 2".
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_load(
    client: Option<&pillion_client>,
    path: Option<&Text>,
    name: Option<&Text>,
    settings: Option<&Text>,
    out: Option<&mut *mut pillion_model>,
) -> pillion_status {
    guard(|| {
        let (client, path) = (get::<Client>(client)?, required(path, "path")?.path());
        let name = optional_text(name, "name")?;
        let mut options = name.into_iter().fold(LoadOptions::new(), LoadOptions::name);
        if let Some((first_key, rest)) = read_settings(settings)? {
            options = options.set(first_key, rest);
        }
        create(out, || client.load(path, &options).map(Model::new))
    })
}

/// Serves a pipeline under `name`, in place of any other model. `definition` is TOML: what
/// [pipelines.NAME] holds in pillion.toml.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_load_pipeline(
    client: Option<&pillion_client>,
    name: Option<&Text>,
    definition: Option<&Text>,
    out: Option<&mut *mut pillion_model>,
) -> pillion_status {
    guard(|| {
        let client = get::<Client>(client)?;
        let (name, definition) = (text(name, "name")?, text(definition, "definition")?);
        create(out, || client.load_pipeline(name, definition).map(Model::new))
    })
}

/// Removes a model for every client, once the requests that it has accepted are answered.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_unload(
    client: Option<&pillion_client>,
    name: Option<&Text>,
) -> pillion_status {
    guard(|| get::<Client>(client)?.unload(text(name, "name")?))
}

/// What `pillion status --json` prints. Free it with pillion_string_free.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_status(
    client: Option<&pillion_client>,
    out: Option<&mut *mut c_char>,
) -> pillion_status {
    guard(|| give(out, || Ok(c_string(&get::<Client>(client)?.status_json()?).into_raw())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pillion_string_free(string: *mut c_char) {
    if !string.is_null() {
        // SAFETY: it came from `into_raw` above.
        drop(unsafe { CString::from_raw(string) });
    }
}

/// A descriptor for the program's event loop: whenever it is readable, call
/// pillion_client_progress. It belongs to the client, so neither read nor close it. It stays the
/// same when the client reconnects.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_poll_fd(
    client: Option<&pillion_client>,
    out: Option<&mut c_int>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Client>(client)?.poll_fd()?.as_raw_fd())))
}

/// Sends, receives and times out all that it can without blocking. It also reconnects, so it fails
/// only in a child of fork, or after pillion_client_close, when every pending request is done.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_progress(client: Option<&pillion_client>) -> pillion_status {
    guard(|| get::<Client>(client)?.progress())
}

/// Ends the connection now. Calls in flight, on any thread, fail with PILLION_UNAVAILABLE.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_close(client: Option<&pillion_client>) -> pillion_status {
    guard(|| get::<Client>(client).map(Client::close))
}

/// The connection lasts until its models, requests, calls and providers are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_client_free(client: Option<Box<pillion_client>>) {
    free(client);
}
