//! The setting `preprocess` on a GPU.

use pillion::ErrorKind;
use pillion_suite::{assert_fails, cached_programs, on_each_gpu, on_stand_ins};

use crate::*;

const SHAPE: [usize; 4] = [1, 3, 3, 2];

/// Sends a frame to `conv`, and checks the answer against the plain model's on the CPU.
#[track_caller]
fn check_frame(client: &Client, model: &Model, mean: f32) {
    let frame: Vec<u8> = (0..18).map(|at| 15 * at).collect();
    let plane = |channel| frame.iter().skip(channel).step_by(2);
    let planes: Vec<_> = (0..2).flat_map(plane).map(|&x| (f32::from(x) - mean) / 4.).collect();
    let expected = call(&on_cpu(client, "conv"), &[1, 2, 3, 3], &planes).unwrap();
    let actual = model.request().input("x", Input::slice(&SHAPE, &frame)).infer().unwrap();
    assert_eq!(actual.stats().fallback, None);
    assert_close(&floats(&actual, "y"), &floats(&expected, "y"));
}

fn normalising(mean: f32) -> LoadOptions {
    compiled(1).set("preprocess", format!("{{ mean = {mean}, std = 4 }}"))
}

#[test]
fn any_gpu_is_sent_one_byte_for_each_value() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("conv", normalising(128.));
        assert_eq!(model.info().engine, rig.engine());
        let copies = || rig.stand_ins().map(|machine| machine.events_at("copy"));
        let before = copies().unwrap_or_default().len();
        check_frame(&client, &model, 128.);
        if let Some(copies) = copies() {
            let uploads = copies[before..].iter().filter(|copy| copy.detail.starts_with("h2d"));
            let sizes: Vec<_> = uploads.map(|copy| copy.bytes).collect();
            assert_eq!(sizes, [SHAPE.iter().product::<usize>()]);
        }
    });
}

#[test]
fn each_setting_has_its_own_entry_in_the_cache() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let mut ahead = rig.command(&["compile", "--max-batch", "1", "--cache-dir"]);
        ahead.arg(daemon.folder().join("cache")).arg(fixture("conv"));
        let output = ahead.args(["--preprocess", "{ mean = 1, std = 4 }"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        for (mean, compiles_so_far) in [(1., 1), (2., 2), (1., 2)] {
            let (client, model) = daemon.load("conv", normalising(mean));
            check_frame(&client, &model, mean);
            assert_eq!(compiles(rig).len(), compiles_so_far);
        }

        let program = cached_programs(&daemon.folder().join("cache")).remove(0);
        let outcome = daemon.client().load(program, &normalising(1.).name("program"));
        assert_fails(outcome, ErrorKind::InvalidRequest, &["preprocess: a .mxr file"]);
    });
}
