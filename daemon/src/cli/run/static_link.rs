//! Tells whether a program has ONNX Runtime inside it, where no library can stand in for it.

use std::env;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const CHUNK_BYTES: u64 = 1 << 20;

/// By the name of a source file in its error messages, which stripping does not remove.
pub fn has_onnxruntime(program: &Path) -> bool {
    // In parts, or this program would have it too.
    let mark = ["onnxruntime", "core", "session", "inference_session.cc"].join("/");
    let Some(file) = resolve(program).and_then(|path| File::open(path).ok()) else { return false };
    let mut window = Vec::new();
    while (&file).take(CHUNK_BYTES).read_to_end(&mut window).is_ok_and(|count| count > 0) {
        if memchr::memmem::find(&window, mark.as_bytes()).is_some() {
            return true;
        }
        window.drain(..window.len().saturating_sub(mark.len()));
    }
    false
}

/// As `exec` does.
fn resolve(program: &Path) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_program);
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(is_program)
}
