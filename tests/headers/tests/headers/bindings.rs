//! The crates in `sys/`, as they are.

use std::fs;

use anyhow::Result;
use pillion_headers::{Bindings, HIP, Headers, LIBRARIES, Library, MIGRAPHX, check, repository};

fn check_every_release(library: &Library) -> Result<()> {
    let source = library.source()?;
    Headers::all(library)?.iter().try_for_each(|headers| check(library, &source, headers))
}

#[test]
fn hip_matches_its_header() -> Result<()> {
    check_every_release(&HIP)
}

#[test]
fn migraphx_matches_its_header() -> Result<()> {
    check_every_release(&MIGRAPHX)
}

#[test]
fn every_crate_is_checked() -> Result<()> {
    for entry in fs::read_dir(repository().join("sys"))? {
        let folder = entry?.path();
        let is_checked = LIBRARIES.iter().any(|library| folder.ends_with(library.folder));
        assert!(is_checked || !folder.is_dir(), "{} is not in LIBRARIES", folder.display());
    }
    Ok(())
}

#[test]
fn a_soname_of_each_library_lies_beside_its_header() -> Result<()> {
    let include = Headers::in_use().folder;
    let folders = ["lib", "lib64", "lib/x86_64-linux-gnu"].map(|name| include.with_file_name(name));
    for library in &LIBRARIES {
        let sonames = Bindings::parse(&library.source()?)?.sonames;
        // Where only the headers are unpacked, the linker's link to the soname is all there is.
        let is_there = |soname: &String| {
            let link = soname.rsplit_once('.').map_or("", |(unversioned, _)| unversioned);
            folders.iter().any(|folder| {
                folder.join(soname).exists()
                    || folder.join(link).read_link().is_ok_and(|target| target.ends_with(soname))
            })
        };
        assert!(sonames.iter().any(is_there), "none of {sonames:?} is in {folders:?}");
    }
    Ok(())
}
