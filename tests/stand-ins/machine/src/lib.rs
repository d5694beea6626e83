//! A folder that stands for one machine with GPUs, shared by all the processes of a test.
//!
//! The test describes the machine in a [`Spec`], reads the [`Event`]s that the stand-in libraries
//! log, and makes their calls fail, abort or wait with a [`Rule`].

mod event;
mod launch;
mod place;
mod real_migraphx;
mod rule;
mod scenario;
mod spec;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, process};

use tempfile::TempDir;

pub use event::Event;
pub use launch::{Buffer, Kernel, Launch};
pub use place::Place;
pub use rule::{Action, ActiveRule, Injected, Rule};
pub use scenario::Scenario;
pub use spec::{GpuSpec, Spec};

const VARIABLE: &str = "STAND_IN_MACHINE";

pub struct Machine {
    folder: PathBuf,
    spec: Spec,
    _owned: Option<TempDir>,
}

impl Machine {
    /// Makes a machine that lasts until it is dropped. `built` is the folder where cargo leaves the
    /// stand-in libraries; those that are not there are left out.
    pub fn create(spec: &Spec, built: &Path) -> Machine {
        let owned = TempDir::with_prefix("stand-in-").unwrap();
        let folder = owned.path().to_owned();
        fs::create_dir(folder.join("lib")).unwrap();
        fs::create_dir(folder.join("rules")).unwrap();
        fs::write(folder.join("events"), "").unwrap();
        fs::write(folder.join("spec"), serde_json::to_vec(spec).unwrap()).unwrap();
        let hip = spec.hip_soname();
        let mut links = BTreeMap::from([
            (hip.as_str(), "libstand_in_hip.so"),
            ("libcuda.so.1", "libstand_in_cuda.so"),
            ("libcuda.so", "libstand_in_cuda.so"),
        ]);
        match spec.real_migraphx {
            Some(_) => links.insert(real_migraphx::HIP_SONAME, "libstand_in_hip.so"),
            None => links.insert("libmigraphx_c.so.3", "libstand_in_migraphx.so"),
        };
        for (name, stand_in) in links {
            if let Ok(library) = built.join(stand_in).canonicalize() {
                symlink(library, folder.join("lib").join(name)).unwrap();
            }
        }
        // MIGraphX's version is the same for all of a release's patches, and only its files differ.
        let ((major, minor, patch), private) = (spec.release(), folder.join("lib/migraphx/lib"));
        fs::create_dir_all(&private).unwrap();
        fs::write(private.join(format!("libmigraphx_gpu.so.0.{major}{minor:02}{patch:02}")), "")
            .unwrap();
        Machine { folder, spec: spec.clone(), _owned: Some(owned) }
    }

    /// The machine that this process was started on.
    pub fn current() -> Machine {
        let folder = PathBuf::from(env::var_os(VARIABLE).expect("STAND_IN_MACHINE is not set"));
        let spec = fs::read(folder.join("spec")).expect("STAND_IN_MACHINE names no machine");
        Machine { folder, spec: serde_json::from_slice(&spec).unwrap(), _owned: None }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The variables that start a process on this machine.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = vec![
            (VARIABLE, self.folder.clone().into()),
            ("ROCM_PATH", self.folder.clone().into()),
            ("LD_LIBRARY_PATH", self.folder.join("lib").into()),
        ];
        variables
            .extend(self.spec.real_migraphx.iter().flat_map(|it| real_migraphx::environment(it)));
        variables
    }

    /// The words that go before a program's own. There are none, unless MIGraphX is the real one.
    pub fn launcher(&self) -> Vec<OsString> {
        let words = |unpacked| real_migraphx::launcher(unpacked, self.folder.join("lib"));
        self.spec.real_migraphx.as_deref().map(words).unwrap_or_default()
    }

    /// Starts the executable at this path on this machine.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let words = [self.launcher(), vec![program.as_ref().to_owned()]].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(self.environment());
        command
    }

    /// Ends this process for doing something that a real GPU might let pass, or punish only rarely.
    pub fn violation(&self, text: impl AsRef<str>) -> ! {
        let text = text.as_ref();
        self.log(Event::new("violation").detail(text));
        let _ = writeln!(io::stderr(), "stand-in violation: {text}");
        process::abort()
    }

    /// The text of every violation so far.
    pub fn violations(&self) -> Vec<String> {
        self.events_at("violation").into_iter().map(|event| event.detail).collect()
    }
}
