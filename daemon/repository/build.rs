//! Compiles `proto/` into Rust types, and into descriptors for the text and JSON formats.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut all = protox::Compiler::new(["proto"])?;
    all.open_files(["model_config.proto", "amd_config.proto"])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), all.encode_file_descriptor_set())?;
    let mut config = prost_build::Config::new();
    Ok(config.btree_map(["."]).bytes(["."]).compile_fds(all.file_descriptor_set())?)
}
