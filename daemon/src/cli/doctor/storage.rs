//! The folders that pillion and its libraries write to.

use std::io;
use std::path::Path;

use indicatif::HumanBytes;
use pillion_models::compile::Cache;

use super::finding::{Finding, Subject};
use super::host::Host;

/// Docker's default of 64 MiB holds ten frames of 1080p.
const LITTLE_ROOM: u64 = 256 << 20;

#[derive(Clone, Copy)]
struct Space {
    free: u64,
    total: u64,
}

pub fn shared_memory(host: &Host) -> Finding {
    assess_shared_memory(writable_space(&host.path("/dev/shm")), host.is_container())
}

fn assess_shared_memory(room: io::Result<Space>, is_container: bool) -> Finding {
    let subject = Subject("/dev/shm");
    let warn = |found, on_host| {
        let in_container = "start the container with `--shm-size=2g` or `--ipc=host`";
        let fix = if is_container { in_container } else { on_host };
        subject.warning(found, format!("only named regions need it: {fix}"))
    };
    match room {
        Ok(room) if room.is_ample() => subject.ok(room.describe()),
        Ok(room) if room.total < LITTLE_ROOM => {
            warn(room.describe(), "run `sudo mount -o remount,size=2G /dev/shm`")
        }
        Ok(room) => subject.warning(
            room.describe(),
            "remove what dead programs left there; `ls -lS /dev/shm` lists it",
        ),
        Err(cause) => warn(
            format!("cannot be written: {cause}"),
            "run `sudo mount -t tmpfs -o mode=1777 tmpfs /dev/shm`",
        ),
    }
}

pub fn temporary_folder(folder: &Path) -> Finding {
    let (subject, name) = (Subject("temporary folder"), folder.display());
    let fix = "MIGraphX compiles there: set TMPDIR to a writable folder with room";
    match writable_space(folder) {
        Ok(room) if room.is_ample() => subject.ok(format!("{name}, {}", room.describe())),
        Ok(room) => subject.warning(format!("{name}, {}", room.describe()), fix),
        Err(cause) => subject.problem(format!("{name} cannot be written: {cause}"), fix),
    }
}

pub fn compile_cache(cache: &Cache) -> Finding {
    let subject = Subject("compile cache");
    let fix = "set PILLION_CACHE_DIR to a writable folder with room, or each start compiles again";
    let Some(folder) = cache.folder() else {
        return subject.warning("this user has no home", fix);
    };
    let name = folder.display();
    match cache.check_writable().and_then(|()| Space::at(folder)) {
        Ok(room) if room.is_ample() => subject.ok(format!("{name}, {}", room.describe())),
        Ok(room) => subject.warning(format!("{name}, {}", room.describe()), fix),
        Err(cause) => subject.warning(format!("{name} cannot be written: {cause}"), fix),
    }
}

fn writable_space(folder: &Path) -> io::Result<Space> {
    tempfile::tempfile_in(folder).and_then(|_| Space::at(folder))
}

impl Space {
    fn at(folder: &Path) -> io::Result<Self> {
        let system = rustix::fs::statvfs(folder)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Ok(Self { free: bytes(system.f_bavail), total: bytes(system.f_blocks) })
    }

    /// A tmpfs with no limit gives its size as 0.
    fn is_ample(self) -> bool {
        self.free >= LITTLE_ROOM || self.total == 0
    }

    fn describe(self) -> String {
        match self.total {
            0 => "no size limit".into(),
            total => format!("{} free of {}", HumanBytes(self.free), HumanBytes(total)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    #[test]
    fn shared_memory_can_be_small_full_or_missing() {
        let assess = |free: u64, total: u64, is_container| {
            assess_shared_memory(Ok(Space { free: free << 20, total: total << 20 }), is_container)
        };
        assess(1024, 2048, false).assert(Level::Ok, &["1.00 GiB free of 2.00 GiB"]);
        assess(0, 0, false).assert(Level::Ok, &["no size limit"]);
        assess(64, 64, true).assert(Level::Warning, &["--shm-size"]);
        assess(64, 64, false).assert(Level::Warning, &["remount"]);
        assess(1, 2048, true).assert(Level::Warning, &["ls -lS"]);
        shared_memory(&Host::with_files(&[]).1).assert(Level::Warning, &["mount -t tmpfs"]);
    }

    #[test]
    fn a_folder_that_cannot_be_written_names_its_variable() {
        let (_folder, host) = Host::with_files(&[("/file", "")]);
        let blocked = host.path("/file/folder");
        temporary_folder(&blocked).assert(Level::Problem, &["TMPDIR"]);
        compile_cache(&Cache::new(Some(blocked), None))
            .assert(Level::Warning, &["PILLION_CACHE_DIR"]);
    }
}
