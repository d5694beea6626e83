//! Compiles `proto/` into Rust types. Those that the HTTP routes take or give are JSON too.

const GIVEN: [&str; 7] = [
    "ServerMetadata",
    "TensorMetadata",
    "ModelMetadata",
    "Statistics",
    "Index",
    "SystemRegion",
    "DeviceRegion",
];
const TAKEN: [&str; 3] = ["IndexRequest", "SystemRegion", "Hardware"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut config = prost_build::Config::new();
    for name in GIVEN {
        config.type_attribute(format!(".inference.{name}"), "#[derive(serde::Serialize)]");
    }
    for name in TAKEN {
        let derive = "#[derive(serde::Deserialize)] #[serde(default)]";
        config.type_attribute(format!(".inference.{name}"), derive);
    }
    let if_not_empty = r#"#[serde(skip_serializing_if = "String::is_empty")]"#;
    config.field_attribute(".inference.Index.Model", if_not_empty).btree_map(["."]).bytes(["."]);
    Ok(config.compile_fds(protox::compile(["kserve.proto"], ["proto"])?)?)
}
