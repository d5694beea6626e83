//! Where MIGraphX on a GPU would answer differently from ONNX, or in another layout.

use pillion::{ErrorKind, Fallback};
use pillion_suite::{OnDevice, assert_fails, on_stand_ins};

use crate::*;

fn call_integers(model: &Model, x: i64) -> pillion::Result<(i64, pillion::Stats)> {
    let response = model.request().input("x", Input::slice(&[1, 2], &[x, 0])).infer()?;
    Ok((response.get::<i64>("y")?[0], *response.stats()))
}

#[test]
fn outputs_that_are_views_or_channels_last_come_dense_on_every_release() {
    for rocm in ["6.2.0", "6.4.3", "7.0.2", "7.2.4"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon_with(|command| _ = command.env("MIGRAPHX_ENABLE_NHWC", "1"));
            for (name, row) in [("views", &[2, 3][..]), ("conv", &[2, 3, 3])] {
                let (client, model) = daemon.load(name, compiled(4));
                for rows in [1, 3] {
                    let shape = [&[rows], row].concat();
                    // Whole numbers, so that no order of adding rounds.
                    let x: Vec<f32> =
                        (0..shape.iter().product()).map(|at: usize| (7 * at % 23) as f32).collect();
                    let (actual, expected) = (
                        call(&model, &shape, &x).unwrap(),
                        call(&on_cpu(&client, name), &shape, &x).unwrap(),
                    );
                    for ((_, actual), (_, expected)) in actual.outputs().zip(expected.outputs()) {
                        assert_eq!(
                            (actual.shape(), actual.as_bytes()),
                            (expected.shape(), expected.as_bytes())
                        );
                    }
                    let (name, expected) = expected.outputs().next().unwrap();
                    let place =
                        OnDevice::empty(&client, rig.gpus()[0], expected.dtype(), expected.shape());
                    model
                        .request()
                        .input("x", Input::slice(&shape, &x))
                        .output_into(name, &place.view)
                        .infer()
                        .unwrap();
                    assert_eq!(place.read(), floats(&actual, name));
                }
            }
        });
    }
}

#[test]
fn a_model_that_would_answer_differently_is_kept_on_the_cpu_or_refused() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        for (name, reason) in [
            ("nonzero", "pads the result of NonZero"),
            ("integer_hash", "those of Mul may pass 2^24"),
            ("float64", "float64 as float32"),
            ("strings", "no strings"),
        ] {
            let (client, model) = daemon.load(name, LoadOptions::new());
            assert_eq!(model.info().engine, "onnxruntime");
            assert!(
                notes(&daemon, name).contains("kept on the CPU")
                    && notes(&daemon, name).contains(reason)
            );
            let asked = client.load(fixture(name), &LoadOptions::new().set("engine", "'migraphx'"));
            assert_fails(asked, ErrorKind::ModelError, &[reason]);
        }
        assert_eq!(call_integers(&daemon.open("integer_hash").1, 3).unwrap().0, 3 * 2_654_435_761);
        assert_eq!(
            daemon.load("float64", compiled(1).set("precision", "'fp32'")).1.info().engine,
            "migraphx"
        );
    });
}

#[test]
fn a_request_with_integers_that_a_gpu_would_round_runs_on_the_cpu_or_is_refused() {
    on_stand_ins(one_gpu(), |rig| {
        const LARGE: i64 = (1 << 24) + 1;
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("integer_sum", LoadOptions::new().max_batch(1));
        daemon.await_programs("integer_sum");
        let how = |x| call_integers(&model, x).map(|(y, stats)| (y, stats.fallback)).unwrap();
        assert_eq!(
            [how(1 << 23), how(-LARGE)],
            [(1 << 24, None), (-2 * LARGE, Some(Fallback::Cpu))]
        );
        let x = OnDevice::integers(&client, rig.gpus()[0], &[1, 2], &[LARGE, 0]);
        assert_eq!(
            model.request().input("x", &x.view).infer().unwrap().get::<i64>("y").unwrap()[0],
            2 * LARGE
        );

        let strict = daemon.load("integer_sum", compiled(1)).1;
        assert_fails(
            call_integers(&strict, LARGE),
            ErrorKind::InvalidRequest,
            &["reaches 16777217", "exact up to 8388608"],
        );
        let loose = daemon.load("integer_sum", compiled(1).set("exact_integers", "false")).1;
        assert_eq!(call_integers(&loose, LARGE).unwrap().0, 1 << 25);
    });
}
