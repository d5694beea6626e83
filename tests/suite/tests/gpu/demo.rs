//! `make demo` on a machine with a GPU.

use std::process::{Command, Output};

use pillion_suite::{built, on_each_gpu, program, repository};
use tempfile::TempDir;

#[test]
fn the_demo_takes_the_gpu_with_no_flag_and_replays() {
    on_each_gpu(|rig| {
        // One release of ROCm is enough for so large a model.
        if rig.stand_ins().is_some_and(|machine| machine.spec().release().0 < 7) {
            return;
        }
        let cache = TempDir::new().unwrap();
        let mut demo = Command::new(built("pillion-demo"));
        demo.arg(program()).arg(repository().join(".cache/models"));
        demo.env("ORT_DYLIB_PATH", rig.onnxruntime()).env("PILLION_CACHE_DIR", cache.path());
        if rig.api == "cuda" {
            demo.env("HIP_VISIBLE_DEVICES", "-1");
        }
        let Output { status, stdout, stderr } = demo.output().unwrap();
        let report = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "{report}{}", String::from_utf8_lossy(&stderr));

        let pairs_cats = |row: &&str| row.contains("cat is asleep") && row.contains("kitten naps");
        assert_eq!(report.lines().filter(pairs_cats).count(), 2, "{report}");
        assert!(report.contains(&format!(", {}: ", rig.gpus()[0].description().name)), "{report}");
        assert!(report.contains("replayed from a graph: "), "{report}");
        assert!(!report.contains("on the CPU") && !report.contains("not replayed"), "{report}");
    });
}
