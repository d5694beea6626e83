//! Shared by the unit tests.

use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A model that tests/fixtures/make_models.py wrote.
pub fn fixture(name: &str) -> PathBuf {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../.cache/fixtures/{name}.onnx"));
    assert!(path.exists(), "{path:?} is missing; run the tests with `make test`");
    path
}
