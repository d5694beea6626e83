//! Compiles `onnx.proto` into Rust types, and into a constant for each field's tag.

use std::fmt::Write;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=onnx.proto");
    let schema = protox::compile(["onnx.proto"], ["."])?;
    let mut tags = String::new();
    for message in schema.file.iter().flat_map(|file| &file.message_type) {
        for field in &message.field {
            let name = format!("{}_{}", message.name(), field.name()).to_uppercase();
            writeln!(tags, "pub const {name}: u32 = {};", field.number())?;
        }
    }
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("tags.rs"), tags)?;

    let mut config = prost_build::Config::new();
    // Most attributes are a number or two, and a graph has thousands.
    for field in ["tensor", "graph", "sparse_tensor"] {
        config.boxed(format!(".onnx.Attribute.{field}"));
    }
    Ok(config.bytes(["."]).compile_fds(schema)?)
}
