//! Puts the library that stands in for `libonnxruntime.so` in a command's way, and keeps it out of
//! the daemon's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, iter};

use anyhow::Context;

pub const LIBRARY: &str = "libpillion_onnxruntime.so";
/// Where the library finds the real one, for a program that opens it by its path.
const REAL_VARIABLE: &str = "PILLION_ONNXRUNTIME";
/// Rust's `ort` opens what this names, and so does the daemon.
const ORT_VARIABLE: &str = "ORT_DYLIB_PATH";
/// AddressSanitizer refuses to start behind any preloaded library. Ours replaces nothing of its.
const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// Beside the program, as cargo leaves it, or else where the wheel and the tarball have it.
pub fn find() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    let folder = program.parent()?;
    let places = [folder.into(), folder.join("../lib/pillion")];
    places.iter().find_map(|place| place.join(LIBRARY).canonicalize().ok())
}

pub fn arrange(command: &mut Command, library: &Path, own_folder: &Path) -> anyhow::Result<()> {
    let preloaded = listable(library, own_folder)
        .with_context(|| format!("cannot link to {library:?} from {own_folder:?}"))?;
    command.env("LD_PRELOAD", join(iter::once(preloaded.into()).chain(others_preloaded())));
    let asan = env::var_os("ASAN_OPTIONS").filter(|options| !options.is_empty());
    command.env("ASAN_OPTIONS", join(iter::once(ASAN_OPTION.into()).chain(asan)));
    if let Some(real) = env::var_os(ORT_VARIABLE).filter(|it| !it.is_empty() && !is_ours(it)) {
        command.env(ORT_VARIABLE, library).env(REAL_VARIABLE, real);
    }
    Ok(())
}

/// Undoes [`arrange`] for this process and its children. A daemon would otherwise call itself.
///
/// # Safety
/// No other thread may exist.
pub unsafe fn undo() {
    // SAFETY: the caller's promise.
    let set = |name, value: Option<OsString>| unsafe {
        match value.filter(|value| !value.is_empty()) {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    };
    if preloaded().iter().any(|library| is_ours(library)) {
        set("LD_PRELOAD", Some(join(others_preloaded())));
    }
    if env::var_os(ORT_VARIABLE).is_some_and(|library| is_ours(&library)) {
        set(ORT_VARIABLE, env::var_os(REAL_VARIABLE).filter(|real| !is_ours(real)));
    }
}

/// `LD_PRELOAD` has no way to escape its separators, so such a path is given as a link.
fn listable(library: &Path, own_folder: &Path) -> io::Result<PathBuf> {
    let bytes = library.as_os_str().as_bytes();
    if !bytes.iter().any(is_separator) {
        return Ok(library.into());
    }
    let link = own_folder.join(format!("{}-{LIBRARY}", &blake3::hash(bytes).to_hex()[..16]));
    match std::os::unix::fs::symlink(library, &link) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
        _ => Ok(link),
    }
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

/// By any link to it.
fn is_ours(library: &OsStr) -> bool {
    let path = fs::canonicalize(library).unwrap_or_else(|_| library.into());
    path.file_name().is_some_and(|name| name == LIBRARY)
}

fn preloaded() -> Vec<OsString> {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let names = list.as_bytes().split(is_separator).filter(|name| !name.is_empty());
    names.map(|name| OsStr::from_bytes(name).into()).collect()
}

fn others_preloaded() -> impl Iterator<Item = OsString> {
    preloaded().into_iter().filter(|library| !is_ours(library))
}

fn join(parts: impl Iterator<Item = OsString>) -> OsString {
    parts.collect::<Vec<_>>().join(OsStr::new(":"))
}
