//! Shared by the unit tests.

use std::path::{Path, PathBuf};

use pillion_memory::device::{Api, Gpu};
use proptest::test_runner::{Config, RngSeed};
use stand_in_machine::{Machine, Spec};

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

/// Runs `case` on a real GPU if `PILLION_TEST_GPU` names `api`. Otherwise it starts this test again
/// on a stand-in machine, and uses the GPU there that is not current by default.
pub fn on_gpu(api: Api, rocm: &str, case: &dyn Fn(Gpu)) {
    let is_real = std::env::var("PILLION_TEST_GPU").is_ok_and(|name| name == api.name());
    if is_real || std::env::var_os("STAND_IN_MACHINE").is_some() {
        return case(*crate::gpus::owned(api).unwrap().last().unwrap());
    }
    let program = PathBuf::from(std::env::args_os().next().unwrap());
    let built = program.ancestors().nth(2).unwrap();
    let machine = Machine::create(&Spec::new(rocm, 2), built);
    let mut command = machine.command(&program);
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env("STAND_IN_ONNXRUNTIME", crate::engine::check_onnxruntime().unwrap());
    if api == Api::Cuda {
        command.env("ORT_DYLIB_PATH", built.join("libstand_in_onnxruntime_cuda.so"));
    }
    let output = command.env("STAND_IN_FORBID_PAGEABLE", "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!machine.events_at("launch").is_empty(), "nothing ran on the stand-in GPU");
}
