//! Compiled programs: .mxr files, and the cache that holds them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use pillion_engine::ModelFile;
use pillion_engine_migraphx::mxr::{Mxr, runs_on};
use pillion_models::compile::Cache;
use pillion_protocol::fuzzing::{Parser, accepted, texts};
use serde_json::json;

pub const MXR: Parser = Parser { check: mxr, seeds: mxr_seeds };
pub const ARCHITECTURE: Parser =
    Parser { check: architecture, seeds: || texts(&["gfx942:xnack- gfx942:sramecc+:xnack-"]) };
pub const CACHE: Parser = Parser {
    check: cache_entry,
    seeds: || texts(&["/a program", "key.6437b3ac38465133ffb63b75273a8db5.mxr/abc"]),
};

fn mxr(input: &[u8]) -> bool {
    static UNREAD: LazyLock<Arc<File>> = LazyLock::new(|| File::open("/dev/null").unwrap().into());
    let bytes = Bytes::copy_from_slice(input);
    let file = ModelFile { path: "model.mxr".into(), file: UNREAD.clone(), bytes };
    let Some(mxr) = accepted(Mxr::new(file)) else { return false };
    assert!((input.len()..=usize::MAX / 2).contains(&mxr.footprint));
    assert!(mxr.inputs.iter().all(|(name, _)| !name.contains(":#output_")));
    assert!(accepted(mxr.fitting(&[])).is_none());
    accepted(mxr.check_usable()).is_some()
}

fn mxr_seeds() -> Vec<Vec<u8>> {
    let node = |name: &str, operator| {
        let shape = json!({ "type": "float_type", "lens": [8, 1_u64 << 40], "strides": [1, 8] });
        json!({ "name": name, "shape": shape, "operator": operator })
    };
    let nodes = [
        node("@param", json!({ "parameter": "x" })),
        node("@param", json!({ "parameter": "main:#output_0" })),
        node("hip::hip_allocate_memory", json!({ "id": "main:scratch" })),
        node("gpu::code_object", json!({ "code_object": "amdgcn-amd-amdhsa--gfx942:xnack-" })),
        node("hip::copy_from_gpu", json!([])),
    ];
    let program = |targets, nodes: &[_]| {
        let modules = json!({ "main": { "name": "main", "nodes": nodes } });
        json!({ "version": 7, "migraphx_version": "2.15.0", "targets": targets, "modules": modules })
    };
    let programs = [program(json!([{ "name": "gpu" }]), &nodes), program(json!(null), &nodes[..1])];
    programs.iter().map(|program| rmp_serde::to_vec_named(program).unwrap()).collect()
}

fn architecture(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Some((code, gpu)) = text.split_once(' ') else { return false };
    assert!(runs_on(code, code));
    let runs = runs_on(code, gpu);
    if runs {
        assert_eq!(code.split(':').next(), gpu.split(':').next());
        assert!(runs_on(code, &format!("{gpu}:another+")));
        assert!(gpu.contains("unset") || !runs_on(&format!("{code}:unset+"), gpu));
    }
    runs
}

/// A file's name, a slash, and its content. With no name, it gets the right one.
fn cache_entry(input: &[u8]) -> bool {
    let Some(slash) = input.iter().position(|&byte| byte == b'/') else { return false };
    let (name, program) = (&input[..slash], &input[slash + 1..]);
    let right_name = format!("key.{}.mxr", &blake3::hash(program).to_hex()[..32]);
    let name = if name.is_empty() { right_name.as_bytes() } else { name };
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("v1")).unwrap();
    let path = folder.path().join("v1").join(OsStr::from_bytes(name));
    if fs::write(&path, program).is_err() {
        return false;
    }
    let found = Cache::new(Some(folder.path().into()), None).find("key");
    let is_intact = name == right_name.as_bytes() && !program.is_empty();
    assert_eq!(found.as_ref().map(|file| &file.bytes[..]), is_intact.then_some(program));
    // Only a damaged entry of that key is removed.
    let is_entry = name.starts_with(b"key") && pillion_config::has_extension(&path, "mxr");
    assert_eq!(path.exists(), is_intact || !is_entry);
    is_intact
}
