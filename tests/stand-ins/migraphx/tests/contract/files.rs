//! Saved programs and external weights.

use std::fs;

use stand_in_machine::Machine;

use crate::client::{Program, call, make, text, try_make, try_parse, upload};
use crate::models::{fixture, path};
use crate::process::{passes, prints, violates};

fn save(machine: &Machine, program: Program) -> Vec<u8> {
    let path = machine.folder().join("saved.mxr");
    call("save", &[program.0, text(path.to_str().unwrap()), make("file_options_create", &[])]);
    fs::read(path).unwrap()
}

fn load(machine: &Machine, file: &[u8]) -> Option<Program> {
    let path = machine.folder().join("loaded.mxr");
    fs::write(&path, file).unwrap();
    try_make("load", &[text(path.to_str().unwrap()), make("file_options_create", &[])]).map(Program)
}

fn find(file: &[u8], part: &[u8]) -> Option<usize> {
    file.windows(part.len()).position(|window| window == part)
}

fn replace(mut file: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let start = find(&file, old).unwrap();
    file[start..start + new.len()].copy_from_slice(new);
    file
}

fn saved_pair(machine: &Machine) -> Vec<u8> {
    save(machine, Program::gpu(&fixture("pair"), 1))
}

#[test]
fn a_saved_program_holds_its_external_weights() {
    prints("7.1.1", "Failure opening file: ./external.weights", |machine| {
        assert!(try_parse(&fixture("external"), 1).is_none());
        let parsed =
            make("parse_onnx", &[text(&path("external")), make("onnx_options_create", &[])]);
        let file = save(machine, Program(parsed).compile("gpu", false));
        assert!(find(&file, b"amdgcn-amd-amdhsa--gfx1100").is_some());
        let a = upload(&[1f32, 2., 3.]);
        let outputs = load(machine, &file).unwrap().run(&[("a", a), ("b", a)]);
        assert_eq!(outputs[1].values::<f32>(), [19., -5.]);
    });
}

#[test]
fn external_weights_must_stay_in_their_folder() {
    violates("7.1.1", "outside", |_| {
        try_parse(&replace(fixture("external"), b"external.weights", b"../"), 1);
    });
}

#[test]
fn loading_checks_only_the_format() {
    prints("7.1.1", "Program version mismatch", |machine| {
        let file = saved_pair(machine);
        assert!(load(machine, &file[..file.len() - 1]).is_none());
        assert!(load(machine, &replace(file, b"version\x07", b"version\x05")).is_none());
    });
    prints("7.1.1", "[WARNING]", |machine| {
        load(machine, &replace(saved_pair(machine), b"2.14.0", b"2.13.0")).unwrap();
    });
    violates("7.1.1", "for gfx1100 is loaded on gfx942", |machine| {
        let file = saved_pair(machine);
        call("hipSetDevice", &[1]);
        load(machine, &file);
    });
}

#[test]
fn an_empty_program_tells_the_version() {
    for (release, version) in [("6.2.0", "2.10.0"), ("6.4.1", "2.12.0"), ("7.2.3", "2.15.0")] {
        passes(release, |machine| {
            let file = save(machine, Program(make("program_create", &[])));
            assert!(find(&file, version.as_bytes()).is_some());
        });
    }
}
