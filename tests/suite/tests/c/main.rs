//! The C and C++ client, as `make install` left it in `$PILLION_PREFIX`. `make test-c` runs these.

mod examples;
mod installed;
mod sanitized;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use pillion_suite::{Daemon, repository};
use tempfile::TempDir;

const WARNINGS: &str = "-Wall -Wextra -Werror -pedantic";

fn prefix() -> PathBuf {
    std::env::var_os("PILLION_PREFIX").expect("run these tests with `make test-c`").into()
}

/// Its stdout.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout.into_owned()
}

fn pkg_config(arguments: &str) -> String {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"));
    succeeds(command.args(arguments.split(' ')).arg("pillion"))
}

fn dlpack_headers() -> PathBuf {
    let mut above = pillion_suite::onnxruntime_library();
    while !above.ends_with("site-packages") && above.pop() {}
    above.join("tvm_ffi/include")
}

/// An executable in a folder of its own, outside the checkout.
struct Program {
    folder: TempDir,
    name: &'static str,
}

impl Program {
    /// With the shared library, as pkg-config says.
    fn compile(source: &str, flags: &str) -> Self {
        let rpath = format!("-Wl,-rpath,{}", prefix().join("lib").display());
        Self::compile_with(source, &format!("{flags} {} {rpath}", pkg_config("--cflags --libs")))
    }

    fn compile_with(source: &str, flags: &str) -> Self {
        let program = Self { folder: TempDir::new().unwrap(), name: "program" };
        let (compiler, standard) =
            if source.ends_with(".c") { ("cc", "-std=c99") } else { ("c++", "-std=c++17") };
        let mut command = Command::new(compiler);
        command.arg(standard).arg(repository().join(source)).arg("-o").arg(program.path());
        command.arg("-isystem").arg(dlpack_headers());
        succeeds(command.args(WARNINGS.split(' ')).args(flags.split_whitespace()));
        program
    }

    fn cmake(project: &Path, name: &'static str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut configure = Command::new("cmake");
        configure.arg("-S").arg(project).arg("-B").arg(folder.path()).env("CXXFLAGS", WARNINGS);
        // Some warnings appear only in an optimised build.
        succeeds(configure.arg("-DCMAKE_BUILD_TYPE=Release").env("CMAKE_PREFIX_PATH", prefix()));
        succeeds(Command::new("cmake").arg("--build").arg(folder.path()).args(["--target", name]));
        Self { folder, name }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join(self.name)
    }

    /// Runs it in the fixtures' folder, and ends it if it hangs.
    fn against(&self, daemon: &Daemon) -> Command {
        let mut command = Command::new("timeout");
        command.arg("240").arg(self.path()).env("PILLION_SOCKET", daemon.socket());
        command.current_dir(repository().join(".cache/fixtures"));
        command
    }
}
