//! `pad` over height and width, and what `status` says where shapes have no program.

use std::time::Duration;

use pillion::{DType, Fallback};
use pillion_suite::{OnDevice, on_each_gpu, on_stand_ins};
use serde_json::json;
use stand_in_machine::{Action, Rule};

use crate::*;

const BUCKETS: [(usize, &[usize]); 2] = [(2, &[8, 12]), (3, &[8, 16])];

#[track_caller]
fn assert_same(response: &Response, expected: &Response) {
    let [y, expected] = [response, expected].map(|it| it.get::<f32>("y").unwrap());
    assert_eq!(y.shape(), expected.shape());
    assert_close(&y, &expected);
}

/// Calls a model with one picture of this size, and checks its answer.
#[track_caller]
fn call_sized(model: &Model, reference: &Model, height: usize, width: usize) -> Option<Fallback> {
    let shape = [1, 2, height, width];
    let x = random_floats(&mut fastrand::Rng::with_seed(1), &shape);
    let response = call(model, &shape, &x).unwrap();
    assert_same(&response, &call(reference, &shape, &x).unwrap());
    response.stats().fallback
}

#[test]
fn pictures_of_any_size_and_place_share_replayed_batches_and_get_their_own_answers() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let options =
            compiled(2).pad_axes(&[(2, &[8]), (3, &[16])]).max_wait(Duration::from_secs(60));
        let (client, model) = daemon.load("strided", options);
        let reference = on_cpu(&client, "strided");
        let (mut random, mut replayed) = (fastrand::Rng::with_seed(6), 0);
        eventually("ten batches have been replayed", || {
            let sent = [(); 2].map(|()| {
                let shape = [1, 2, random.usize(2..=8), random.usize(4..=16)];
                let x = random_floats(&mut random, &shape);
                let on_gpu =
                    random.bool().then(|| OnDevice::floats(&client, rig.gpus()[0], &shape, &x));
                let expected = call(&reference, &shape, &x).unwrap();
                let y = expected.get::<f32>("y").unwrap();
                let place = random
                    .bool()
                    .then(|| OnDevice::empty(&client, rig.gpus()[0], DType::Float32, y.shape()));
                let input =
                    on_gpu.as_ref().map_or(Input::slice(&shape, &x), |it| (&it.view).into());
                let mut request = model.request().input("x", input);
                if let Some(place) = &place {
                    request = request.output_into("y", &place.view);
                }
                let pending = request.submit().unwrap();
                (pending, expected, place, on_gpu)
            });
            for (pending, expected, place, _on_gpu) in sent {
                let response = pending.wait().unwrap();
                match place {
                    Some(place) => assert_close(&place.read(), &floats(&expected, "y")),
                    None => assert_same(&response, &expected),
                }
                assert_eq!((response.stats().batch_size, response.stats().fallback), (2, None));
                replayed += usize::from(response.stats().replay == Some(Replay::Replayed));
            }
            replayed >= 20
        });
    });
}

#[test]
fn each_combination_is_compiled_and_only_one_that_is_long_enough_both_ways_stands_in() {
    on_stand_ins(one_gpu(), |rig| {
        let hold = |shape| {
            let rule = Rule::new("compile", Action::Hold).containing(&format!("gpu x={shape}"));
            rig.machine().inject(rule)
        };
        let held = hold("[1, 2, 12, 8]");
        let daemon = rig.daemon(&[]);
        let (client, model) =
            daemon.load("strided", LoadOptions::new().max_batch(1).pad_axes(&BUCKETS));
        let (reference, status) = (on_cpu(&client, "strided"), || daemon.model_status("strided"));
        let ready = || status()["programs"]["ready"].clone();
        let first = json!([[[1, 2, 12, 16]], [[1, 2, 8, 8]], [[1, 2, 8, 16]]]);
        eventually("all but one are compiled", || ready() == first);

        // 8 by 16 is smaller than 12 by 16, and too low.
        let how = |height, width| call_sized(&model, &reference, height, width);
        assert_eq!([how(9, 5), how(7, 9)], [Some(Fallback::Bucket), None]);
        drop(held);
        assert_eq!(daemon.await_programs("strided")["compiles"], 4);
        assert_eq!([how(9, 5), how(2, 4), how(12, 16)], [None; 3]);
        // One is beyond the last bucket, and one is narrower than the stride.
        assert_eq!([how(13, 5), how(5, 3)], [Some(Fallback::Cpu); 2]);

        let axes = BUCKETS.map(|(axis, buckets)| json!({ "axis": axis, "buckets": buckets }));
        assert_eq!((&status()["pad"], &status()["pad_axes"]), (&axes[0], &json!(axes)));
        assert_eq!(status()["rare_shapes"], json!(null));
    });
}

#[test]
fn status_gives_the_share_of_the_cpu_where_shapes_rarely_recur_and_says_why() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let one_row = || LoadOptions::new().max_batch(1);
        let cases = [
            ("strided_deep", one_row().pad_axes(&BUCKETS), "padding would change its answers"),
            ("strided", one_row(), "set `pad`"),
            ("strided", one_row().pad(2, &[8]), "`pad` does not cover them"),
        ];
        for (name, options, advice) in cases {
            let (client, model) = daemon.load(name, options);
            let reference = on_cpu(&client, name);
            let how = |width| call_sized(&model, &reference, 8, width);
            assert_eq!(how(4), Some(Fallback::Cpu));
            daemon.await_programs(name);
            assert_eq!([how(4), how(4), how(4)], [None; 3]);
            let status = daemon.model_status(name);
            assert_eq!(
                (&status["cpu_share"], &status["rare_shapes"]),
                (&json!(0.25), &json!(null))
            );

            (5..13).for_each(|width| assert_eq!(how(width), Some(Fallback::Cpu)));
            let status = daemon.model_status(name);
            let line = status["rare_shapes"].as_str().unwrap();
            assert_eq!(status["cpu_share"], 0.75);
            assert!(line.contains("75% of its 12 requests") && line.contains(advice), "{line}");
            let text = daemon.command(&["status"]).output().unwrap().stdout;
            assert!(String::from_utf8_lossy(&text).contains(&format!("{name}: {line}\n")));
            client.unload(name).unwrap();
        }
    });
}
