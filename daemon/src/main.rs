use std::io::Write;

fn main() {
    // ONNX Runtime's wheel reports usage to its maker unless told not to, before it is loaded.
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    let status = pillion_daemon::run();
    let _ = std::io::stdout().flush();
    // An engine's thread may still be running, which its library's exit handlers do not survive.
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(status) }
}
