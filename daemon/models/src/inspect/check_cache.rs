//! What earlier checks found, as `checks/KEY.json` in the cache's folder. An entry that cannot be
//! read, or written, only costs a check.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::check::{Check, CheckResults};
use super::decision::Decision;

const FOLDER: &str = "checks";
/// The oldest go first.
const ENTRIES: usize = 4096;

/// Another build of the same release may have another proof.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    format!("{} {}", env!("CARGO_PKG_VERSION"), stamp(Path::new("/proc/self/exe")))
});

#[derive(Clone)]
pub struct CacheEntry(PathBuf);

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    checksum: String,
    #[serde(borrow)]
    results: &'a RawValue,
}

impl CacheEntry {
    pub fn new(cache: &Path, digest: blake3::Hash, decision: &Decision, check: &Check) -> Self {
        let mut lines = vec![digest.to_string(), check.describe(), BUILD.clone()];
        lines.extend(pillion_engine_ort::version());
        if decision.engine.has_programs {
            lines.push(pillion_engine_migraphx::version().unwrap_or_default().into());
        }
        let gpus = decision.gpus.iter().map(|gpu| gpu.description());
        lines.extend(gpus.map(|gpu| format!("{} {:?}", gpu.architecture, gpu.runtime)));
        Self(cache.join(FOLDER).join(format!("{}.json", checksum(&lines.join("\n")))))
    }

    /// A verdict decides whose rows may meet, so only this user's own is trusted.
    pub fn read(&self) -> Option<CheckResults> {
        let file = File::open(&self.0).ok()?;
        let found = file.metadata().ok()?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o022 != 0 {
            return None;
        }
        let text = io::read_to_string(file).ok()?;
        let Stored { checksum: stored, results } = serde_json::from_str(&text).ok()?;
        (stored == self.checksum(results)).then(|| serde_json::from_str(results.get()).ok())?
    }

    pub fn write(&self, results: &CheckResults) {
        // A GPU may only have been full.
        if results.is_repeatable && results.refusal.is_none() {
            let _ = self.try_to_write(results);
        }
    }

    fn try_to_write(&self, results: &CheckResults) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(&self.0);
        fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let entries = folder.read_dir()?.flatten();
        let mut dated: Vec<_> = entries
            .filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path())))
            .collect();
        dated.sort();
        dated.iter().rev().skip(ENTRIES - 1).for_each(|(_, path)| _ = fs::remove_file(path));

        let results = &*serde_json::value::to_raw_value(results)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(&Stored {
            checksum: self.checksum(results),
            results,
        })?)?;
        file.persist(&self.0)?;
        Ok(())
    }

    fn checksum(&self, results: &RawValue) -> String {
        checksum(&format!("{:?} {results}", self.0.file_name()))
    }
}

fn checksum(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..32].to_owned()
}

fn stamp(program: &Path) -> String {
    format!("{:?}", program.metadata().ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec())))
}
