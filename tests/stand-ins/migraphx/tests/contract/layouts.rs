//! Types, parameters, and where the outputs are left.

use crate::client::{Program, axes, call, make, try_parse, upload};
use crate::models::{fixture, graph};
use crate::process::{passes, prints, violates};

const X: [f32; 6] = [1., 2., 3., 4., 5., 6.];

fn names(program: Program) -> String {
    program.shapes().into_keys().collect::<Vec<_>>().join(" ").replace("main:#output_", "#")
}

#[test]
fn types_were_renumbered_in_7_1() {
    for (release, bytes) in [("7.0.2", 8), ("7.1.1", 4)] {
        passes(release, |_| {
            assert_eq!(make("shape_bytes", &[make("shape_create_scalar", &[4])]), bytes);
        });
    }
}

#[test]
fn the_eleventh_output_is_named_differently_from_7_2_3() {
    for (release, name) in [("7.2.0", "main:#output_12"), ("7.2.3", "main:#output_:00012")] {
        passes(release, |_| {
            assert!(Program::gpu(&fixture("types"), 1).shapes().contains_key(name))
        });
    }
}

#[test]
fn inputs_and_constants_get_no_parameter() {
    for (release, strides) in [("6.4.1", [[1, 3], [0, 0]]), ("7.1.1", [[1, 3], [3, 1]])] {
        passes(release, |_| {
            let (program, x) = (Program::gpu(&fixture("plumbing"), 1), upload(&X));
            assert_eq!(names(program), "k #2 #3 #4 x");
            assert_eq!(axes(program.shapes()["k"]), [[1], [0]]);
            let outputs = program.run(&[("x", x), ("k", upload(&[3f32]))]);
            assert_eq!(outputs[0].address, x);
            assert_eq!(outputs[1].values::<f32>(), [1., 0., 0., 1., 2., -1.]);
            assert_eq!(outputs[2].values::<f32>(), [1., 4., 2., 5., 3., 6.]);
            assert_eq!(outputs[3].values::<f32>(), [3.; 6]);
            assert_eq!(outputs[4].values::<f32>(), [9.]);
            assert_eq!([2, 3].map(|index| axes(outputs[index].shape)[1].clone()), strides);
        });
    }
}

#[test]
fn an_output_returned_twice_has_its_last_index_and_an_unused_input_stays() {
    passes("7.1.1", |_| {
        let program = Program::gpu(&graph(&[6], &["Neg x > y", "Identity y > z"], "y z y"), 1);
        assert_eq!(names(program), "#2 x");
        let outputs = program.run(&[("x", upload(&X))]);
        assert!(outputs.iter().all(|output| output.values::<f32>() == X.map(|value| -value)));
        assert_eq!(names(Program::gpu(&graph(&[6], &["Neg one > y"], "y"), 1)), "x");
    });
}

#[test]
fn outputs_are_views_before_7_0() {
    let nodes = ["Neg x > n", "Slice n one three one > s", "TopK n one > v i", "Flatten x > f"];
    for (release, parameters) in [("6.2.0", "#0 #2 x"), ("7.0.2", "#0 #1 #2 #3 x")] {
        passes(release, |_| {
            let program = Program::gpu(&graph(&[2, 3], &nodes, "s v i f"), 1);
            assert_eq!(names(program), parameters);
            let is_tuple = make("shape_type", &[program.shapes()["main:#output_2"]]) == 0;
            assert_eq!(is_tuple, release == "6.2.0");
            let outputs = program.run(&[("x", upload(&X))]);
            assert_eq!(outputs[0].values::<f32>(), [-2., -3., -5., -6.]);
            assert_eq!(outputs[1].values::<f32>(), [-1., -4.]);
            assert_eq!(outputs[2].values::<i64>(), [0, 0]);
            assert_eq!(outputs[3].values::<f32>(), X);
        });
    }
}

#[test]
fn a_convolution_can_come_back_channels_last() {
    passes("7.1.1", |_| {
        let model = graph(&[2, 1, 1, 3], &["Conv x x > c", "Add c x > y"], "y");
        let y = Program::gpu(&model, 1).run(&[("x", upload(&X))])[0];
        assert_eq!(axes(y.shape), [[2, 2, 1, 3], [6, 1, 6, 2]]);
        assert_eq!(y.values::<f32>()[..6], [15., 16., 17., 33., 34., 35.]);
    });
}

#[test]
fn wide_types_and_quantized_floats_lose_bits() {
    passes("7.1.1", |_| {
        let given = [("in_int64", upload(&[(1i64 << 24) + 1, 7]))];
        let outputs = Program::gpu(&fixture("types"), 0).run(&given);
        assert_eq!(outputs[8].values::<i64>(), [1 << 24, 7]);
        for (quantize, doubled) in [("quantize_fp16", 514.), ("quantize_bf16", 516.)] {
            let program = Program(try_parse(&fixture("double"), 0).unwrap());
            call(quantize, &[program.0]);
            let outputs = program.compile("gpu", false).run(&[("x", upload(&[257.01f32]))]);
            assert_eq!(outputs[0].values::<f32>(), [doubled]);
        }
    });
    violates("6.4.1", "does not exist", |_| call("quantize_bf16", &[make("program_create", &[])]));
}

#[test]
fn some_models_are_refused() {
    let det = |_: &_| assert!(try_parse(&graph(&[2, 2], &["Det x > y"], "y"), 1).is_none());
    prints("7.0.2", "MIGraphX Error: src/", det);
    prints("7.1.1", "migraphx_parse_onnx_buffer: Error: src/onnx/onnx_parser.cpp", det);
    prints("6.2.0", "type 16 not supported", |_| {
        assert!(try_parse(&fixture("types"), 1).is_none())
    });
    prints("7.1.1", "no elements", |_| {
        assert!(try_parse(&graph(&[6], &["Slice x one one > y"], "y"), 1).is_none());
    });
    violates("7.1.1", "pads", |_| drop(Program::gpu(&fixture("nonzero"), 4).run(&[])));
}
