//! Takes note of calls that go on to ONNX Runtime, so that none is lost on a shared model.

use std::ffi::c_int;

use ort_sys::OrtStatusPtr;

use super::{table, trampolines};
use crate::status::Result;
use crate::{binding, options, rules, session};

/// What a call means. Options have the names that `rules.json` gives them, which are Python's.
#[derive(Clone, Copy)]
pub enum Watch {
    /// Gives a session option this value.
    Switch(&'static str, c_int),
    /// Gives it the `int` that follows the options.
    Number(&'static str),
    /// Likewise for a `bool`.
    Flag(&'static str),
    RunOption(&'static str),
    Terminate(bool),
    /// No session that is made afterwards can be shared.
    Process(&'static str),
    /// Afterwards, a policy may choose providers that we cannot name.
    Plugin,
    /// Changes a session, which goes on in process.
    Session(&'static str),
    /// Reads a binding, which may have been replaced by one in process.
    Binding,
    /// Newer than this library. Whatever of ours it is given goes on in process.
    Unknown,
}

/// May replace the arguments, and gives the address at which the call goes on.
pub extern "C" fn before(slot: usize, arguments: &mut [usize; 6]) -> usize {
    match note(slot, arguments) {
        Ok(()) => trampolines::forwarding(slot),
        Err(status) => {
            extern "system" fn fail(status: OrtStatusPtr) -> OrtStatusPtr {
                status
            }
            arguments[0] = status.into_raw().0.expose_provenance();
            fail as *const () as usize
        }
    }
}

fn note(slot: usize, arguments: &mut [usize; 6]) -> Result {
    let [first, second, ..] = *arguments;
    let set = |name: &str, value| options::SESSIONS.update(first, |asked| asked.set(name, value));
    match table::watch_at(slot) {
        Watch::Switch(name, value) => set(name, value),
        Watch::Number(name) => set(name, second as c_int),
        Watch::Flag(name) => set(name, (second as u8).into()),
        Watch::RunOption(name) => options::RUNS.update(first, |asked| asked.set(name)),
        Watch::Terminate(is_set) => options::RUNS.update(first, |it| it.is_terminated = is_set),
        Watch::Process(name) => options::keep_all_in_process(name),
        Watch::Plugin => options::note_plugin(),
        Watch::Session(name) => arguments[0] = leave_daemon(first, name)?,
        Watch::Binding => arguments[0] = binding::current(first),
        Watch::Unknown => {
            let name = format!("entry {slot} of the C API, which is newer than this pillion");
            // A register that holds no argument may hold one of ours by chance, which costs sharing
            // and no answer.
            for argument in arguments {
                options::SESSIONS.update(*argument, |asked| asked.set(&name, 1));
                options::RUNS.update(*argument, |asked| asked.set(&name));
                *argument = binding::leave_daemon(*argument, &rules::cannot_honour(&name))?;
                *argument = leave_daemon(*argument, &name)?;
            }
        }
    }
    Ok(())
}

/// Gives the copy in process in place of a shared session, and any other address as it is.
fn leave_daemon(address: usize, entry: &str) -> Result<usize> {
    let Some(session) = session::SHARED.get(address) else { return Ok(address) };
    Ok(session.leave_daemon(&rules::cannot_honour(entry))?.expose_provenance())
}
