//! A machine with GPUs for a test to run on: stand-ins, or with `PILLION_TEST_GPU` a real one.

use std::path::PathBuf;
use std::process::Command;

use pillion::Device;
use stand_in_machine::{Machine, Scenario, Spec};

use crate::{Daemon, built, onnxruntime_library, program};

pub struct Rig {
    /// `hip` or `cuda`.
    pub api: String,
    machine: Option<Machine>,
}

pub fn one_gpu() -> Spec {
    Spec::new("7.1.1", 1)
}

/// Starts the test again on a machine of stand-ins with HIP and MIGraphX.
#[track_caller]
pub fn on_stand_ins(spec: Spec, body: impl FnOnce(&Rig)) {
    run_on(spec, "hip", body);
}

/// The same with one GPU, CUDA and ONNX Runtime's provider for it.
#[track_caller]
pub fn on_cuda_stand_ins(body: impl FnOnce(&Rig)) {
    run_on(one_gpu(), "cuda", body);
}

/// On the real GPU that `PILLION_TEST_GPU` names, or else on stand-ins for each kind.
#[track_caller]
pub fn on_each_gpu(body: impl Fn(&Rig)) {
    match std::env::var("PILLION_TEST_GPU") {
        Ok(api) => body(&Rig { api, machine: None }),
        Err(_) => {
            for (rocm, api) in [("6.2.0", "hip"), ("7.2.4", "hip"), ("7.1.1", "cuda")] {
                run_on(Spec::new(rocm, 2), api, &body);
            }
        }
    }
}

#[track_caller]
fn run_on(spec: Spec, api: &str, body: impl FnOnce(&Rig)) {
    Scenario::on(spec)
        .with_libraries(built("libstand_in_hip.so").parent().unwrap().to_owned())
        .with("STAND_IN_ONNXRUNTIME", onnxruntime_library())
        .passes(|| body(&Rig { api: api.into(), machine: Some(Machine::current()) }));
}

impl Rig {
    /// `None` on a real GPU.
    pub fn stand_ins(&self) -> Option<&Machine> {
        self.machine.as_ref()
    }

    pub fn machine(&self) -> &Machine {
        self.stand_ins().expect("this test needs stand-ins")
    }

    /// The engine for its GPUs.
    pub fn engine(&self) -> &'static str {
        if self.api == "cuda" { "onnxruntime-cuda" } else { "migraphx" }
    }

    /// By this process's numbering.
    pub fn device(&self, number: usize) -> Device {
        Device::open(&format!("{}:{number}", self.api)).unwrap()
    }

    /// `pillion` with these arguments, on this machine.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self
            .machine
            .as_ref()
            .map_or_else(|| Command::new(program()), |machine| machine.command(program()));
        command.args(arguments).env("ORT_DYLIB_PATH", self.onnxruntime());
        command
    }

    pub fn daemon(&self, arguments: &[&str]) -> Daemon {
        self.daemon_with(|command| _ = command.args(arguments))
    }

    /// The engine is `auto`. Stand-ins are slow, so its `slice` is too long to matter.
    pub fn daemon_with(&self, adjust: impl FnOnce(&mut Command)) -> Daemon {
        self.daemon_with_default_slice(|command| adjust(command.args(["--slice", "1h"])))
    }

    pub fn daemon_with_default_slice(&self, adjust: impl FnOnce(&mut Command)) -> Daemon {
        Daemon::launch(self.command(&[]), |command| {
            command.env("ORT_DYLIB_PATH", self.onnxruntime()).env("STAND_IN_FORBID_PAGEABLE", "1");
            // Each machine of stand-ins has both makers' drivers.
            if self.api == "cuda" {
                command.env("HIP_VISIBLE_DEVICES", "-1");
            }
            adjust(command);
        })
    }

    /// Runs the test once more, in a process that [`Rig::role`] tells of `role` and the socket.
    pub fn peer(&self, role: &str, daemon: &Daemon) -> Command {
        let mut command = Scenario::peer();
        command.env("PILLION_TEST_ROLE", role).env("PILLION_SOCKET", daemon.socket());
        command
    }

    pub fn role(&self) -> Option<String> {
        std::env::var("PILLION_TEST_ROLE").ok()
    }

    /// The library that its daemons load.
    pub fn onnxruntime(&self) -> PathBuf {
        let chosen = std::env::var_os("ORT_DYLIB_PATH").map(PathBuf::from);
        match &self.machine {
            Some(_) if self.api == "cuda" => built("libstand_in_onnxruntime_cuda.so"),
            Some(_) => onnxruntime_library(),
            None => chosen.unwrap_or_else(onnxruntime_library),
        }
    }
}
