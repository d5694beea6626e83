//! Puts `sitecustomize.py` where every Python under the command finds it.

use std::ffi::OsString;
use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::{env, fs, iter};

use anyhow::{Context, bail};
use tempfile::NamedTempFile;

const SOURCE: &str = include_str!("sitecustomize.py");

/// Writes the hook below `own_folder`, and gives `PYTHONPATH` with it first.
pub fn python_path(own_folder: &Path) -> anyhow::Result<OsString> {
    // Programs under another release of pillion keep their own.
    let digest = blake3::hash(SOURCE.as_bytes()).to_hex();
    let folder = own_folder.join(format!("python-{}", &digest[..16]));
    make_private_folder(&folder)?;
    write(&folder).with_context(|| format!("cannot write the import hook in {folder:?}"))?;

    // An empty entry would put the current folder on the path.
    let inherited = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let others = inherited.iter().flat_map(env::split_paths).filter(|path| *path != folder);
    env::join_paths(iter::once(folder.clone()).chain(others))
        .with_context(|| format!("cannot put {folder:?} on PYTHONPATH"))
}

fn write(folder: &Path) -> anyhow::Result<()> {
    let path = folder.join("sitecustomize.py");
    if !fs::read(&path).is_ok_and(|content| content == SOURCE.as_bytes()) {
        // Other programs may be reading it.
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(SOURCE.as_bytes())?;
        file.persist(path)?;
    }
    Ok(())
}

/// Whoever can write there can have the program run their code.
pub fn make_private_folder(folder: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    let metadata = made.and_then(|()| fs::symlink_metadata(folder)).with_context(|| {
        format!("cannot make {folder:?}; set XDG_RUNTIME_DIR to your own folder")
    })?;
    let is_own = metadata.uid() == rustix::process::geteuid().as_raw();
    if !is_own || !metadata.is_dir() || metadata.mode() & 0o022 != 0 {
        bail!(
            "{folder:?} must be a folder that only this user can write; remove it, or set \
             XDG_RUNTIME_DIR to your own folder"
        );
    }
    Ok(())
}
