//! What the installed files promise.

use std::collections::BTreeSet;
use std::fs;

use crate::*;

fn inspect(tool: &str, flags: &str, library: &str) -> String {
    succeeds(Command::new(tool).args(flags.split(' ')).arg(prefix().join("lib").join(library)))
}

#[test]
#[ignore = "run by `make test-c`"]
fn both_libraries_export_just_what_the_header_declares() {
    let header = fs::read_to_string(prefix().join("include/pillion.h")).unwrap();
    let declared: BTreeSet<&str> = header
        .lines()
        .filter(|line| line.starts_with(char::is_lowercase))
        .filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next())
        .filter(|name| name.starts_with("pillion_"))
        .collect();
    assert!(declared.contains("pillion_connect"));
    for (flag, library) in [("--dynamic", "libpillion.so"), ("--extern-only", "libpillion.a")] {
        let listing = inspect("nm", &format!("--defined-only {flag}"), library);
        let exported = listing.lines().filter_map(|line| line.split(' ').nth(2));
        assert_eq!(exported.collect::<BTreeSet<_>>(), declared, "{library}");
    }
}

#[test]
#[ignore = "run by `make test-c`"]
fn the_shared_library_is_small_and_needs_only_libc_and_libgcc() {
    let headers = inspect("objdump", "-p", "libpillion.so");
    let values = |key| headers.lines().filter_map(move |line| line.trim().strip_prefix(key));
    assert_eq!(values("SONAME").map(str::trim).collect::<Vec<_>>(), ["libpillion.so.0"]);
    // The last three are parts of glibc.
    let allowed = ["libc.so", "libgcc_s.so", "ld-linux", "libpthread.so", "libdl.so"];
    for needed in values("NEEDED").map(str::trim) {
        assert!(allowed.iter().any(|name| needed.starts_with(name)), "it needs {needed}");
    }

    let stripped = TempDir::new().unwrap();
    let stripped = stripped.path().join("libpillion.so");
    succeeds(
        Command::new("strip").arg("-o").arg(&stripped).arg(prefix().join("lib/libpillion.so")),
    );
    let size = stripped.metadata().unwrap().len();
    assert!(size < 1 << 20, "{size} bytes");
}

#[test]
#[ignore = "run by `make test-c`"]
fn the_wrapper_is_also_valid_cpp20() {
    for source in ["tests/c/wrapper.cpp", "tests/c/wrapper_providers.cpp"] {
        Program::compile(source, "-std=c++20 -fsyntax-only");
    }
}

#[test]
#[ignore = "run by `make test-c`"]
fn cmake_links_the_static_library_of_this_version() {
    let (project, version) = (TempDir::new().unwrap(), env!("CARGO_PKG_VERSION"));
    let lists = format!(
        "cmake_minimum_required(VERSION 3.16)
        project(version C)
        find_package(pillion {version} EXACT REQUIRED)
        add_executable(version version.c)
        target_link_libraries(version PRIVATE pillion::static)\n"
    );
    let source =
        "#include <pillion.h>\n#include <stdio.h>\nint main(void) { puts(pillion_version()); }";
    fs::write(project.path().join("CMakeLists.txt"), lists).unwrap();
    fs::write(project.path().join("version.c"), source).unwrap();
    let program = Program::cmake(project.path(), "version");
    assert_eq!(succeeds(&mut Command::new(program.path())).trim(), version);
    assert_eq!(pkg_config("--modversion").trim(), version);
}
