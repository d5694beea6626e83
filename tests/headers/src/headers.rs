//! Finds the headers, and compiles against them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::library::{LIBRARIES, Library};

/// Further include folders, separated by colons. Each holds a release of HIP, MIGraphX or both.
const MORE_HEADERS: &str = "PILLION_MORE_HEADERS";

pub struct Headers {
    pub folder: PathBuf,
    /// Otherwise it must have even the optional names, so that a misspelt one is caught.
    may_be_old: bool,
}

impl Headers {
    /// Those of the MIGraphX that the other tests load: unpacked, or else installed.
    pub fn in_use() -> Self {
        let run = env::var_os("MIGRAPHX_RUN").unwrap_or_else(|| ".cache/migraphx/run".into());
        let run = crate::repository().join(run);
        if run.is_file() && run.ends_with("run") {
            return Self { folder: run.with_file_name("usr/include"), may_be_old: false };
        }
        let rocm = env::var_os("ROCM_PATH").unwrap_or_else(|| "/opt/rocm".into());
        Self { folder: Path::new(&rocm).join("include"), may_be_old: true }
    }

    /// Every release of `library` that is at hand.
    pub fn all(library: &Library) -> Result<Vec<Self>> {
        let mut all = vec![Self::in_use()];
        let more = env::var_os(MORE_HEADERS).unwrap_or_default();
        for folder in env::split_paths(&more).filter(|folder| !folder.as_os_str().is_empty()) {
            let headers = Self { folder: crate::repository().join(&folder), may_be_old: true };
            let has_any = LIBRARIES.iter().any(|any| headers.has(any));
            ensure!(has_any, "{MORE_HEADERS} names {}, which has no headers", folder.display());
            all.extend(headers.has(library).then_some(headers));
        }
        Ok(all)
    }

    fn has(&self, library: &Library) -> bool {
        self.folder.join(library.header).is_file()
    }

    /// Tells which optional names go unchecked, because this release is too old to have them.
    pub fn excused(&self, library: &Library) -> Result<impl Fn(&str) -> bool + use<>> {
        let code = self.may_be_old.then(|| self.run_compiler(library, "-E", "")).transpose()?;
        let is_separator = |letter: char| !letter.is_alphanumeric() && letter != '_';
        Ok(move |name: &str| {
            code.as_ref().is_some_and(|code| code.split(is_separator).all(|word| word != name))
        })
    }

    /// Compiles `code` after the library's header.
    pub fn compile(&self, library: &Library, code: &str) -> Result<()> {
        self.run_compiler(library, "-fsyntax-only", code).map(drop)
    }

    fn run_compiler(&self, library: &Library, mode: &str, code: &str) -> Result<String> {
        let header = self.folder.join(library.header);
        ensure!(
            self.has(library),
            "{} is missing; run the tests with make, or set ROCM_PATH and MIGRAPHX_RUN=env",
            header.display()
        );
        let file = tempfile::Builder::new().suffix(".c").tempfile()?;
        fs::write(&file, format!("#include <{}>\n{code}\n", library.header))?;
        let output = Command::new("cc")
            .args([mode, "-std=gnu11", "-Wall", "-Wextra", "-Werror", "-Wno-missing-braces"])
            .args(["-Wno-deprecated-declarations", "-D__HIP_PLATFORM_AMD__", "-isystem"])
            .arg(&self.folder)
            .args(["-idirafter", concat!(env!("CARGO_MANIFEST_DIR"), "/include")])
            .arg(file.path())
            .output()
            .context("cannot run cc")?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} disagrees:\n{errors}", header.display());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
