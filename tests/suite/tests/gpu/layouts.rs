//! How a program's parameters are bound, and how its outputs come to be row-major.

use pillion::DType;
use pillion_suite::{OnDevice, on_stand_ins};
use stand_in_machine::{Action, Rule};

use crate::*;

/// Whole numbers, so that no order of adding rounds. They differ with `seed`.
fn numbers(shape: &[usize], seed: usize) -> Vec<f32> {
    (0..shape.iter().product()).map(|at: usize| ((7 * at + seed) % 23) as f32).collect()
}

#[test]
fn runs_on_the_same_memory_bind_nothing_again() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) =
            daemon.load("double", compiled(1).pad(1, &[2]).set("replay", "false"));
        let [x, y] = [(); 2].map(|()| OnDevice::floats(&client, rig.gpus()[0], &[1, 2], &[1., 2.]));
        let run = || {
            model.request().input("x", &x.view).output_into("y", &y.view).infer().unwrap();
            ["bind", "run"].map(|point| count(rig, &daemon, point))
        };
        let [binds, runs] = run();
        assert_eq!([run(), run()], [[binds, runs + 1], [binds, runs + 2]]);
    });
}

#[test]
fn a_transposed_output_is_computed_in_the_clients_place() {
    for rocm in ["6.4.3", "10.1.0"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon(&[]);
            let (client, model) = daemon.load("views", compiled(1).set("replay", "false"));
            let x = OnDevice::floats(&client, rig.gpus()[0], &[1, 2, 3], &[1., 2., 3., 4., 5., 6.]);
            let turned = OnDevice::empty(&client, rig.gpus()[0], DType::Float32, &[1, 3, 2]);
            model
                .request()
                .input("x", &x.view)
                .output_into("turned", &turned.view)
                .infer()
                .unwrap();
            let place = rig.machine().place_of(std::process::id(), turned.span.as_ptr().addr());
            let launch = rig.machine().events_at("launch").pop().unwrap();
            assert!(place.is_some() && launch.places.contains(&place), "{launch:?}");
            assert_eq!(turned.read(), [2., 8., 4., 10., 6., 12.]);
        });
    }
}

#[test]
fn outputs_that_stay_strided_are_put_in_order_inside_the_graph() {
    on_stand_ins(Spec::new("6.4.3", 1), |rig| {
        let daemon = rig.daemon_with(|command| _ = command.env("MIGRAPHX_ENABLE_NHWC", "1"));
        for (name, shape) in [("views", &[2, 2, 3][..]), ("conv", &[2, 2, 3, 3])] {
            let (client, model) = daemon.load(name, compiled(2));
            let (reference, mut seed) = (on_cpu(&client, name), 0);
            until_replayed(|| {
                seed += 1;
                let [actual, expected] =
                    [&model, &reference].map(|it| call(it, shape, &numbers(shape, seed)).unwrap());
                for ((_, actual), (_, expected)) in actual.outputs().zip(expected.outputs()) {
                    assert_eq!(actual.as_bytes(), expected.as_bytes());
                }
                Ok(*actual.stats())
            });
        }
    });
}

#[test]
fn a_compile_that_fails_with_ordered_outputs_is_tried_without() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let _rule =
            rig.machine().inject(Rule::new("compile", Action::Fail).containing("gpu ").times(1));
        let (_client, model) = daemon.load("views", compiled(1));
        let response = call(&model, &[1, 2, 3], &[1., 2., 3., 4., 5., 6.]).unwrap();
        assert_eq!(floats(&response, "turned"), [2., 8., 4., 10., 6., 12.]);
        assert_eq!(compiles(rig).len(), 2);
    });
}
