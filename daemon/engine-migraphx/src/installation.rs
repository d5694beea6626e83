//! Where MIGraphX is installed, and which build of it that is.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::DirEntry;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use migraphx_sys::SONAME;
use pillion_protocol::Result;

use crate::library::Library;

/// How the files start whose code decides what a program is.
const COMPILER: [&str; 3] = ["libmigraphx.so", "libmigraphx_c.so", "libmigraphx_gpu.so"];

/// What to give the loader, in order, where `rocm` is ROCm's folder.
pub fn candidates(rocm: &Path) -> Vec<PathBuf> {
    let library_in = |folder: &Path| Some(folder.join("lib").join(SONAME)).filter(|it| it.exists());
    if let Some(library) = library_in(rocm) {
        return vec![library];
    }
    let extra = extras(rocm).iter().find_map(|folder| library_in(folder));
    [SONAME.into()].into_iter().chain(extra).collect()
}

/// From ROCm 10 it lies in the likes of `/opt/rocm/extras-10`, beside `core-10.1` and the link
/// `core`, and ROCm's folder is any of those two or their parent. The newest comes first.
fn extras(rocm: &Path) -> Vec<PathBuf> {
    let major = |folder: &Path, prefix| {
        let version = folder.file_name()?.to_str()?.strip_prefix(prefix)?;
        version.split('.').next()?.parse::<u32>().ok()
    };
    let rocm = rocm.canonicalize().unwrap_or_else(|_| rocm.to_owned());
    if let Some(major) = major(&rocm, "core-") {
        return vec![rocm.with_file_name(format!("extras-{major}"))];
    }
    let numbered = |entry: DirEntry| Some((major(&entry.path(), "extras-")?, entry.path()));
    let mut folders: Vec<_> = entries(&rocm).filter_map(numbered).collect();
    folders.sort();
    folders.into_iter().rev().map(|(_, folder)| folder).collect()
}

/// The names and sizes of its libraries. Its version will not do: ROCm 7.2.0 to 7.2.4 all have
/// "2.15.0", and compile differently.
pub fn build_id() -> Result<&'static str> {
    static ID: OnceLock<String> = OnceLock::new();
    let function = Library::get()?.api.program_compile as *const c_void;
    Ok(ID.get_or_init(|| folder_of(function).map(|it| list_libraries(&it)).unwrap_or_default()))
}

fn list_libraries(folder: &Path) -> String {
    let describe = |entry: DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let is_compiler = COMPILER.iter().any(|start| name.starts_with(start));
        // Links come and go with the package of headers.
        let file = is_compiler.then(|| entry.metadata())?.ok().filter(|it| it.is_file())?;
        Some(format!("{name}:{}", file.len()))
    };
    let all = entries(folder).chain(entries(&folder.join("migraphx/lib")));
    let mut libraries: Vec<_> = all.filter_map(describe).collect();
    libraries.sort();
    libraries.join(" ")
}

fn folder_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and the name lives as long as the library, which stays.
    let file = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let is_known = libc::dladdr(function, &mut info) != 0 && !info.dli_fname.is_null();
        is_known.then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(file.to_bytes())).parent().map(Path::to_owned)
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_extras_that_belong_to_the_core_are_tried_after_the_loaders_path() {
        let folder = tempfile::tempdir().unwrap();
        let rocm = folder.path().canonicalize().unwrap();
        let [_, ten, eleven] = ["extras-9", "extras-10", "extras-11"].map(|name| {
            let library = rocm.join(name).join("lib").join(SONAME);
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            fs::write(&library, "").unwrap();
            library
        });
        fs::create_dir(rocm.join("core-10.1")).unwrap();
        symlink("core-10.1", rocm.join("core")).unwrap();
        assert_eq!(candidates(&rocm), [SONAME.into(), eleven]);
        assert_eq!(candidates(&rocm.join("core")), [SONAME.into(), ten]);
        assert_eq!(candidates(&rocm.join("elsewhere")), [Path::new(SONAME)]);
    }
}
