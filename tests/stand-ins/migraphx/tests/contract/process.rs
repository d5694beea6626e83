//! Gives each case a process and a machine of its own, since a violation aborts.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, process, thread};

use stand_in_machine::{Machine, Spec};

/// Not 0, which is also the status of a process that found no case to run.
const FINISHED: i32 = 42;

struct Outcome {
    violations: String,
    stderr: String,
}

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../.."))
}

fn onnxruntime() -> PathBuf {
    let find = |folder: PathBuf, prefix| {
        let mut entries = fs::read_dir(folder).expect("run `make setup`").flatten();
        entries
            .find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .unwrap()
            .path()
    };
    let python = find(repository().join(".venv/lib"), "python");
    find(python.join("site-packages/onnxruntime/capi"), "libonnxruntime.so")
}

/// Runs `body` in a process of its own, by starting this test again on a machine with two GPUs:
/// a gfx1100 and a gfx942. That process skips the test's other bodies, and gets no outcome for them.
fn attempt(release: &str, body: impl FnOnce(&Machine)) -> Option<Outcome> {
    thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });
    let case = COUNT.replace(COUNT.get() + 1).to_string();
    if let Ok(wanted) = env::var("STAND_IN_CASE") {
        if wanted == case {
            body(&Machine::current());
            process::exit(FINISHED);
        }
        return None;
    }
    let mut spec = Spec::new(release, 2);
    spec.gpus[1].arch = "gfx942:sramecc+:xnack-".to_owned();
    let program = PathBuf::from(env::args().next().unwrap());
    let machine = Machine::create(&spec, program.ancestors().nth(2).unwrap());
    let output = Command::new(program)
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .envs(machine.environment())
        .env("STAND_IN_CASE", case)
        .env("STAND_IN_ONNXRUNTIME", onnxruntime())
        .env("MIGRAPHX_ENABLE_NHWC", "1")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    let violations = machine.violations().join("\n");
    assert!(
        output.status.code() == Some(FINISHED) || !violations.is_empty(),
        "on {release}: {stderr}"
    );
    Some(Outcome { violations, stderr })
}

pub fn passes(release: &str, body: impl FnOnce(&Machine)) {
    prints(release, "", body);
}

pub fn prints(release: &str, text: &str, body: impl FnOnce(&Machine)) {
    if let Some(Outcome { violations, stderr }) = attempt(release, body) {
        assert!(violations.is_empty() && stderr.contains(text), "on {release}: {stderr}");
    }
}

pub fn violates(release: &str, text: &str, body: impl FnOnce(&Machine)) {
    if let Some(Outcome { violations, stderr }) = attempt(release, body) {
        assert!(violations.contains(text), "no {text:?} on {release}: {stderr}");
    }
}
