//! Holds the top-level modules to the order in docs/architecture.md: each imports only later ones.

use std::fs;
use std::path::{Path, PathBuf};

/// Code under these names only tests, and may import anything.
const EXEMPT: [&str; 5] = ["tests", "testing", "conformance", "fuzzing", "layers"];
const CRATE_ROOTS: [&str; 2] = ["lib", "main"];

/// The first column of the table under "Layers".
fn order() -> Vec<&'static str> {
    let page = include_str!("../../docs/architecture.md");
    let section = page.split("\n## ").find(|section| section.starts_with("Layers\n")).unwrap();
    section.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect()
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// What follows each way to the crate's root from a module that is `depth` below it. That is empty
/// for a `{` or a `*`, so neither can hide an import.
fn imports(code: &str, depth: usize) -> Vec<&str> {
    let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let climb = "super::".repeat(depth);
    let paths =
        lines.flat_map(|line| line.split("crate::").skip(1).chain(line.split(&climb).skip(1)));
    paths
        .filter_map(|path| path.split(|it: char| !it.is_alphanumeric() && it != '_').next())
        .collect()
}

#[test]
fn each_module_imports_only_those_after_it() {
    let (order, root) = (order(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut faults = Vec::new();
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let names: Vec<_> =
            path.to_str().unwrap().split('/').filter(|&name| name != "mod").collect();
        if CRATE_ROOTS.contains(&names[0]) || names.iter().any(|name| EXEMPT.contains(name)) {
            continue;
        }
        let Some(place) = order.iter().position(|&module| module == names[0]) else {
            panic!("add `{}` to the layers in docs/architecture.md", names[0]);
        };
        for import in imports(&fs::read_to_string(&file).unwrap(), names.len()) {
            if !order[place..].contains(&import) {
                faults.push(format!("{}.rs imports crate::{import}", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "against the layers in docs/architecture.md: {faults:#?}");
}

#[test]
fn every_way_to_another_module_is_seen() {
    let code = "use crate::a::B;\nuse super::own;\n// crate::comment\nsuper::super::c::d(crate::e_f);\n\
                use crate::{g, h};\n#[cfg(test)]\nmod tests {\nuse crate::exempt;";
    assert_eq!(imports(code, 2), ["a", "e_f", "c", ""]);
}
