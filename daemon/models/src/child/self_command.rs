use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// A command that starts this very program again, even if its file has been replaced since.
///
/// Under `ld.so --library-path DIR pillion`, the executable is the loader. It hides its own
/// arguments from the program but not from /proc, so they are passed on from there.
pub fn self_command() -> Command {
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let words: Vec<_> = line.split_inclusive(|&byte| byte == 0).collect();
    let hidden = words.len().saturating_sub(std::env::args_os().len());
    let mut prefix =
        words.iter().take(hidden + 1).map(|word| OsStr::from_bytes(&word[..word.len() - 1]));
    let mut command = Command::new("/proc/self/exe");
    command.arg0(prefix.next().unwrap_or_default()).args(prefix);
    command
}
