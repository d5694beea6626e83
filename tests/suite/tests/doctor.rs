//! `pillion doctor`, as a user runs it. Its unit tests cover what depends on /dev, /sys and /proc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use pillion_suite::{Rig, eventually, on_each_gpu, on_stand_ins, one_gpu};
use rustix::process::{Pid, Signal, kill_process};
use stand_in_machine::{Action, Rule, Spec};
use tempfile::TempDir;

const STEPS: [&str; 15] = [
    "model",
    "library's memory",
    "sealed memfd, staged",
    "sealed memfd, pinned",
    "named region",
    "IPC handle",
    "memory descriptor",
    "daemon's allocation",
    "after_stream",
    "mixed batch",
    "replay from the host",
    "replay on the device",
    "stream priorities",
    "calls from the host",
    "calls on the device",
];

/// The command, for a user whose home holds its socket, its cache and its temporary folder.
struct Doctor {
    command: Command,
    home: TempDir,
}

struct Report {
    text: String,
    status: Option<i32>,
}

impl Doctor {
    fn new(rig: &Rig, arguments: &[&str]) -> Self {
        let (mut command, home) = (rig.command(&["doctor"]), TempDir::new().unwrap());
        fs::create_dir(home.path().join("tmp")).unwrap();
        command.args(arguments).env("HOME", home.path()).env("TMPDIR", home.path().join("tmp"));
        command.env("PILLION_SOCKET", home.path().join("socket"));
        command.env("PILLION_CACHE_DIR", home.path().join("cache"));
        command.stdout(Stdio::piped());
        Self { command, home }
    }

    fn self_test(rig: &Rig) -> Self {
        Self::new(rig, &["--self-test", "--engine", rig.engine()])
    }

    fn with(mut self, variable: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(variable, value);
        self
    }

    fn run(mut self) -> Report {
        let child = self.command.spawn().unwrap();
        self.finish(child)
    }

    /// Whatever happened, it must have left nothing behind and given nothing away.
    fn finish(&self, child: Child) -> Report {
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        eprintln!("{text}");
        assert!(!text.contains(self.home.path().to_str().unwrap()));
        assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'));
        eventually("its children have ended", || self.children().is_empty());
        assert_eq!(self.workspace(), None);
        Report { text, status: output.status.code() }
    }

    fn workspace(&self) -> Option<PathBuf> {
        let entries = self.home.path().join("tmp").read_dir().unwrap().flatten();
        entries
            .map(|entry| entry.path())
            .find(|path| path.to_string_lossy().contains("pillion-doctor-"))
    }

    /// The processes whose arguments lie in this home.
    fn children(&self) -> Vec<PathBuf> {
        let home = self.home.path().to_str().unwrap();
        let is_ours = |process: &PathBuf| {
            fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains(home))
        };
        fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(is_ours).collect()
    }
}

impl Report {
    /// Each finding about `subject`: its level, and its text with the cure.
    fn findings(&self, subject: &str) -> Vec<(String, String)> {
        let text = self.text.replace("\n         fix:", " fix:");
        let parse = |line: &str| {
            let (level, rest) = line.split_once(' ')?;
            let found = rest.trim_start().strip_prefix(subject)?.strip_prefix("  ")?;
            Some((level.to_owned(), found.to_owned()))
        };
        text.lines().filter_map(parse).collect()
    }

    #[track_caller]
    fn has(&self, level: &str, subject: &str, words: &[&str]) {
        let findings = self.findings(subject);
        let fits = |(its_level, found): &(String, String)| {
            its_level == level
                && words.iter().all(|word| found.contains(word))
                && found.contains(" fix: ") == matches!(level, "warning" | "problem")
        };
        assert!(!findings.is_empty() && findings.iter().all(fits), "{subject}: {findings:?}");
    }

    #[track_caller]
    fn fails_only(&self, failing: &[&str]) {
        for step in STEPS {
            self.has(if failing.contains(&step) { "problem" } else { "ok" }, step, &[]);
        }
        assert_eq!(self.status, Some(i32::from(!failing.is_empty())));
    }
}

fn remove_library(rig: &Rig, name: &str) {
    fs::remove_file(rig.machine().folder().join("lib").join(name)).unwrap();
}

#[test]
fn the_self_test_passes_on_every_gpu() {
    on_each_gpu(|rig| {
        let report = Doctor::self_test(rig).run();
        report.fails_only(&[]);
        for step in STEPS {
            assert_eq!(report.findings(step).len(), rig.gpus().len());
        }
        for (number, (_, found)) in report.findings("IPC handle").iter().enumerate() {
            assert!(found.contains(&format!("GPU {number}, 0 bytes copied")), "{found}");
        }
        report.has("ok", "sealed memfd, staged", &["4096 bytes copied"]);
        report.has("ok", "sealed memfd, pinned", &["2048 bytes copied"]);
        report.has("ok", "replay on the device", &[" 0 bytes copied"]);
        report.has("ok", "calls on the device", &["p50", "p99"]);
        assert!(!report.text.contains("skipped"));
    });
}

#[test]
fn each_release_shows_its_versions_and_ipc_mode() {
    for (rocm, migraphx, mode) in [("6.2.0", "2.10.0", "legacy"), ("7.2.4", "2.15.0", "dma-buf")] {
        on_stand_ins(Spec::new(rocm, 2), |rig| {
            let report = Doctor::new(rig, &[]).run();
            report.has("ok", "HIP", &[&rocm[..3], "libamdhip64.so"]);
            report.has("ok", "MIGraphX", &[migraphx, &format!("on HIP {}", &rocm[..3])]);
            report.has("ok", "ONNX Runtime", &[" 1.", "libonnxruntime.so"]);
            report.has("ok", "GPU hip:1", &["gfx1100", "0000:0b:00.0"]);
            report.has("ok", "daemon", &["none listens at ~/socket"]);
            assert!(report.findings("IPC mode")[0].1.trim_start().starts_with(mode));
            assert!(
                report.findings("CUDA driver").is_empty() && report.findings("model").is_empty()
            );
            assert_eq!(report.findings("virtual memory").len(), usize::from(rocm == "6.2.0"));
            assert_eq!(report.status, Some(0));
        });
    }
}

#[test]
fn a_release_that_is_not_known_is_a_warning() {
    for (rocm, level, hip) in [("10.1.0", "ok", "7.16"), ("11.0.0", "warning", "8.0")] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let report = Doctor::new(rig, &[]).run();
            report.has(level, "HIP", &[hip, &rig.machine().spec().hip_soname()]);
            assert_eq!(report.status, Some(0));
        });
    }
}

#[test]
fn with_no_gpu_there_is_a_cure_and_no_self_test() {
    on_stand_ins(Spec::new("7.1.1", 0), |rig| {
        let report = Doctor::new(rig, &["--self-test", "--engine", "migraphx"]).run();
        report.has("problem", "HIP", &["7.1", "finds no GPU", "rocminfo"]);
        report.has("problem", "self-test", &["not run"]);
        assert_eq!(report.status, Some(1));
    });
    on_stand_ins(one_gpu(), |rig| {
        let report =
            Doctor::new(rig, &["--engine", "migraphx"]).with("HIP_VISIBLE_DEVICES", "7").run();
        report.has("problem", "HIP", &["unset HIP_VISIBLE_DEVICES"]);
    });
}

#[test]
fn without_rocm_it_turns_to_nvidia_gpus() {
    on_stand_ins(one_gpu(), |rig| {
        let report = Doctor::new(rig, &[]).with("HIP_VISIBLE_DEVICES", "7").run();
        report.has("ok", "CUDA driver", &[]);
        report.has("ok", "GPU cuda:0", &["0000:03:00.0"]);
        // This ONNX Runtime has no CUDA provider.
        report.has("problem", "ONNX Runtime", &["no CUDA provider", "onnxruntime-gpu"]);
    });
}

#[test]
fn a_library_that_is_missing_or_crashes_is_a_finding() {
    on_stand_ins(one_gpu(), |rig| {
        // The stand-ins abort when they cannot find their machine.
        let report =
            Doctor::new(rig, &["--engine", "migraphx"]).with("STAND_IN_MACHINE", "/dev/null").run();
        report.has("problem", "HIP", &["crashed"]);
        report.has("ok", "ONNX Runtime", &[]);

        let report = Doctor::new(rig, &[]).with("ORT_DYLIB_PATH", "/dev/null/\x1b[2J").run();
        report.has("warning", "ONNX Runtime", &["pip install onnxruntime"]);

        if !Path::new("/opt/rocm").exists() {
            remove_library(rig, "libmigraphx_c.so.3");
            let report = Doctor::new(rig, &[]).run();
            report.has("problem", "MIGraphX", &["libmigraphx_c.so.3", "ROCM_PATH"]);
            report.has("ok", "GPU hip:0", &[]);
        }
    });
}

#[test]
fn a_library_that_hangs_is_a_finding() {
    on_stand_ins(one_gpu(), |rig| {
        let fifo = rig.machine().folder().join("libonnxruntime.so");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
        let report = Doctor::new(rig, &[]).with("ORT_DYLIB_PATH", fifo).run();
        report.has("warning", "ONNX Runtime", &["took more than 30s"]);
    });
}

#[test]
fn a_running_daemon_is_compared_with_this_process() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon_with(|command| _ = command.env("HSA_ENABLE_IPC_MODE_LEGACY", "0"));
        let doctor = || Doctor::new(rig, &[]).with("PILLION_SOCKET", daemon.socket());
        let report = doctor().run();
        report.has("ok", "daemon", &["answers"]);
        report.has("ok", "namespaces", &["are the daemon's"]);
        report.has("warning", "daemon's IPC mode", &["HSA_ENABLE_IPC_MODE_LEGACY=0 for clients"]);
        doctor().with("HSA_ENABLE_IPC_MODE_LEGACY", "0").run().has("ok", "daemon's IPC mode", &[]);
    });
}

#[test]
fn a_kind_of_memory_that_fails_does_not_stop_the_others() {
    on_stand_ins(one_gpu(), |rig| {
        let report = Doctor::self_test(rig).with("STAND_IN_MAINLINE_KERNEL", "1").run();
        report.fails_only(&["IPC handle"]);
        report.has("problem", "IPC handle", &["hipIpcGetMemHandle", "HSA_ENABLE_IPC_MODE_LEGACY"]);
    });
    on_stand_ins(one_gpu(), |rig| {
        // Here the two processes look like the first of two containers.
        let report = Doctor::self_test(rig).with("STAND_IN_PID", "1").run();
        report.fails_only(&["IPC handle"]);
        report.has("problem", "IPC handle", &["the exporter has the daemon's process id"]);
    });
}

#[test]
fn what_was_not_run_is_skipped() {
    let spec = Spec { has_virtual_memory: false, ..Spec::new("7.2.4", 2).with_integrated(0) };
    on_stand_ins(spec, |rig| {
        let _rule = rig.machine().inject(Rule::new("graph_instantiate", Action::Fail));
        let report = Doctor::self_test(rig).run();
        report.has("ok", "GPU hip:0", &["integrated", "--devices"]);
        report.has("skipped", "self-test", &["leaves this GPU out"]);
        report.has("skipped", "memory descriptor", &["no virtual memory"]);
        report.has("ok", "daemon's allocation", &[]);
        for step in ["replay from the host", "replay on the device"] {
            report.has("skipped", step, &["no graph answered", "capture"]);
        }
        assert!(report.text.ends_with(", 4 steps skipped\n") && report.status == Some(0));
    });
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(Rule::new("compile", Action::Fail));
        let report = Doctor::self_test(rig).run();
        report.has("problem", "model", &[]);
        STEPS[1..].iter().for_each(|step| report.has("skipped", step, &["not run"]));
    });
}

#[test]
fn a_wrong_graph_and_a_priority_that_is_ignored_are_warnings() {
    on_stand_ins(Spec::new("10.1.0", 1), |rig| {
        let doctor = || Doctor::self_test(rig).with("STAND_IN_SHARE_QUEUES", "1");
        doctor().run().fails_only(&[]);

        let _rule = rig.machine().inject(Rule::new("replay_node", Action::Fail));
        let report = doctor().with("DEBUG_HIP_IGNORE_STREAM_PRIORITY", "1").run();
        report.has("warning", "stream priorities", &["unset DEBUG_HIP_IGNORE_STREAM_PRIORITY"]);
        for step in ["replay from the host", "replay on the device"] {
            report.has("warning", step, &["plain runs answer instead"]);
        }
    });
}

#[test]
fn memory_that_cannot_be_pinned_is_a_warning() {
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(Rule::new("pin", Action::Fail));
        let report = Doctor::self_test(rig).run();
        report.has("warning", "sealed memfd, pinned", &["ulimit -l"]);
        assert_eq!(report.status, Some(0));
    });
}

#[test]
fn a_wrong_answer_is_a_problem() {
    on_stand_ins(one_gpu(), |rig| {
        let compiling = rig.machine().inject(Rule::new("compile", Action::Hold));
        let mut doctor = Doctor::self_test(rig);
        let child = doctor.command.spawn().unwrap();
        eventually("the GPU has its model", || !rig.machine().events_at("compile").is_empty());
        // The CPU loads the file later, and now gets another model.
        let file = doctor.workspace().unwrap().join("model.onnx");
        let mut model = fs::read(&file).unwrap();
        let at = model.windows(4).position(|word| word == b"Relu").unwrap();
        model[at..at + 4].copy_from_slice(b"Tanh");
        fs::remove_file(&file).and_then(|()| fs::write(&file, model)).unwrap();
        drop(compiling);

        let report = doctor.finish(child);
        // The mixed batch has a load of its own, which comes later too.
        for step in STEPS[1..9].iter().chain(&STEPS[10..12]) {
            report.has("problem", step, &["wrong answer", "the CPU gives"]);
        }
        assert_eq!(report.status, Some(1));
    });
}

#[test]
fn a_crash_costs_one_step_and_shows_the_log() {
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(Rule::new("ipc_open", Action::Abort));
        let report = Doctor::self_test(rig).run();
        report.fails_only(&["IPC handle"]);
        report.has("problem", "IPC handle", &["the serving process crashed", "SIGABRT"]);
        assert!(
            report.text.contains("the end of the daemon's log")
                && report.text.contains("restarting")
        );
    });
    on_stand_ins(one_gpu(), |rig| {
        let first_descriptor = Rule::new("allocate", Action::Abort).containing("virtual").times(1);
        let _rule = rig.machine().inject(first_descriptor);
        let report = Doctor::self_test(rig).run();
        report.fails_only(&["memory descriptor"]);
        report.has("problem", "memory descriptor", &["the client crashed"]);
    });
}

#[test]
fn a_signal_ends_its_daemon_too() {
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(Rule::new("ipc_open", Action::Hold));
        for (earlier, signal) in [Signal::TERM, Signal::KILL].into_iter().enumerate() {
            let mut doctor = Doctor::self_test(rig);
            let mut child = doctor.command.spawn().unwrap();
            eventually("the daemon hangs", || rig.machine().events_at("ipc_open").len() > earlier);
            assert!(!doctor.children().is_empty());
            kill_process(Pid::from_child(&child), signal).unwrap();
            assert!(!child.wait().unwrap().success());
            eventually("its children have ended", || doctor.children().is_empty());
            assert!(signal == Signal::KILL || doctor.workspace().is_none());
        }
    });
}
