//! What every engine must do. Each case runs on each engine that can read ONNX, and the
//! `echo` cases on the built-in one too.

use pillion_protocol::DType;

use super::*;
use crate::tensor::values;
use crate::testing::fixture;

fn tensor(dtype: DType, shape: &[usize], numbers: &[f64]) -> Tensor {
    let bytes: Vec<u8> = numbers.iter().flat_map(|&number| values::encode(dtype, number)).collect();
    Tensor::from_bytes(Layout::new(dtype, shape), &bytes).unwrap()
}

fn floats(shape: &[usize], numbers: &[f64]) -> Tensor {
    tensor(DType::Float32, shape, numbers)
}

#[track_caller]
fn assert_holds(tensor: &Tensor, shape: &[usize], numbers: &[f64]) {
    assert_eq!(&tensor.layout.shape[..], shape);
    assert_eq!(values::decode(tensor.layout.dtype, &tensor.data.to_vec()), numbers);
}

fn open(kind: Kind, name: &str) -> Arc<dyn Opened> {
    let path = if kind == Kind::Builtin { "builtin:identity".into() } else { fixture(name) };
    kind.open(&Source::read(&path, None).unwrap()).unwrap()
}

fn start(kind: Kind, name: &str) -> Box<dyn Engine> {
    open(kind, name).instance().unwrap()
}

fn job(inputs: &[Tensor], outputs: &[usize]) -> Job {
    let outputs = outputs.iter().map(|&index| Wanted { index, offer: None }).collect();
    Job { inputs: inputs.to_vec(), outputs }
}

fn offering(input: Tensor, offer: &Tensor) -> Job {
    Job { inputs: vec![input], outputs: vec![Wanted { index: 0, offer: Some(offer.clone()) }] }
}

fn echo_completes_jobs_in_order_and_results_outlive_the_engine(kind: Kind) {
    let mut engine = start(kind, "echo");
    engine.submit(job(&[floats(&[1, 2], &[1., 2.])], &[0])).unwrap();
    engine.submit(job(&[floats(&[3, 1], &[3., 4., 5.])], &[0])).unwrap();
    let (first, second) = (engine.complete().unwrap(), engine.complete().unwrap());
    assert!(engine.complete().is_err());
    drop(engine);
    assert_holds(&first[0], &[1, 2], &[1., 2.]);
    assert_holds(&second[0], &[3, 1], &[3., 4., 5.]);
}

fn echo_takes_a_fitting_offer_if_it_predicts_outputs(kind: Kind) {
    let mut engine = start(kind, "echo");
    let (input, offer) = (floats(&[1, 2], &[1., 2.]), floats(&[1, 2], &[9., 9.]));
    let predicted = engine.predict(std::slice::from_ref(&input), 0);
    assert_eq!(predicted.is_some(), kind != Kind::MigraphxRef);
    let output = &engine.run(offering(input, &offer)).unwrap()[0];
    assert_holds(output, &[1, 2], &[1., 2.]);
    assert_eq!(output.data.as_ptr() == offer.data.as_ptr(), predicted == Some(offer.layout));
}

fn echo_survives_an_offer_of_the_wrong_shape(kind: Kind) {
    let mut engine = start(kind, "echo");
    let memory = floats(&[8, 1], &[9.; 8]);
    for rows in [1, 2, 4] {
        let offer = memory.rows(0..rows).unwrap();
        assert_holds(
            &engine.run(offering(floats(&[1, 2], &[1., 2.]), &offer)).unwrap()[0],
            &[1, 2],
            &[1., 2.],
        );
        assert_holds(&memory.rows(rows..8).unwrap(), &[8 - rows, 1], &vec![9.; 8 - rows]);
    }
}

fn echo_runs_instances_on_several_threads(kind: Kind) {
    let model = open(kind, "echo");
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let model = model.clone();
            scope.spawn(move || {
                let mut engine = model.instance().unwrap();
                // More shapes than a compiling engine keeps programs for.
                for length in (1..40).chain(1..3) {
                    let numbers = vec![f64::from(thread); length];
                    let outputs = engine.run(job(&[floats(&[1, length], &numbers)], &[0])).unwrap();
                    assert_holds(&outputs[0], &[1, length], &numbers);
                }
            });
        }
    });
}

fn gives_the_outputs_wanted_in_the_order_wanted(kind: Kind) {
    let inputs = [floats(&[1, 3], &[1., 2., 3.]), floats(&[1, 3], &[4., 5., 6.])];
    for name in ["pair", "external"] {
        let mut engine = start(kind, name);
        let outputs = engine.run(job(&inputs, &[1, 0])).unwrap();
        assert_holds(&outputs[0], &[1, 2], &[40., -8.]);
        assert_holds(&outputs[1], &[1, 3], &[5., 7., 9.]);
        assert_eq!(engine.run(job(&inputs, &[1])).unwrap().len(), 1);
        assert_holds(&inputs[0], &[1, 3], &[1., 2., 3.]);
    }
}

fn gives_views_constants_and_scalars_as_dense_tensors(kind: Kind) {
    let inputs = [floats(&[2, 3], &[1., 2., 3., 4., 5., 6.]), floats(&[], &[3.])];
    let outputs = start(kind, "plumbing").run(job(&inputs, &[0, 1, 2, 3, 4])).unwrap();
    drop(inputs);
    assert_holds(&outputs[0], &[2, 3], &[1., 2., 3., 4., 5., 6.]);
    assert_holds(&outputs[1], &[3, 2], &[1., 0., 0., 1., 2., -1.]);
    assert_holds(&outputs[2], &[3, 2], &[1., 4., 2., 5., 3., 6.]);
    assert_holds(&outputs[3], &[2, 3], &[3.; 6]);
    assert_holds(&outputs[4], &[], &[9.]);
}

fn keeps_every_type(kind: Kind) {
    let model = open(kind, "types");
    let dtypes: Vec<DType> =
        model.signature().inputs.iter().map(|port| port.dtype.unwrap()).collect();
    let inputs: Vec<_> =
        dtypes.iter().map(|&dtype| tensor(dtype, &[2, 2], &[1., 0., 1., 1.])).collect();
    let all: Vec<usize> = (0..dtypes.len()).collect();
    let outputs = model.instance().unwrap().run(job(&inputs, &all)).unwrap();
    assert_eq!(outputs.iter().map(|output| output.layout.dtype).collect::<Vec<_>>(), dtypes);
    outputs.iter().for_each(|output| assert_holds(output, &[2, 2], &[1., 1., 0., 1.]));
}

fn goes_on_after_a_failed_job(kind: Kind) {
    let mut engine = start(kind, "pair");
    let rows = |count: usize| floats(&[count, 3], &vec![1.; 3 * count]);
    assert!(engine.run(job(&[rows(2), rows(3)], &[0])).is_err());
    assert_holds(&engine.run(job(&[rows(1), rows(1)], &[0])).unwrap()[0], &[1, 3], &[2.; 3]);
}

macro_rules! suite {
    ($engine:ident: $kind:ident, $($further:ident),*) => {
        suite!(@cases $engine, $kind,
            echo_completes_jobs_in_order_and_results_outlive_the_engine,
            echo_takes_a_fitting_offer_if_it_predicts_outputs,
            echo_survives_an_offer_of_the_wrong_shape,
            echo_runs_instances_on_several_threads
            $(, $further)*
        );
    };
    ($engine:ident: $kind:ident reads onnx) => {
        suite!($engine: $kind,
            gives_the_outputs_wanted_in_the_order_wanted,
            gives_views_constants_and_scalars_as_dense_tensors,
            keeps_every_type,
            goes_on_after_a_failed_job
        );
    };
    (@cases $engine:ident, $kind:ident, $($case:ident),*) => {
        mod $engine {
            $(#[test]
            fn $case() {
                super::$case(super::Kind::$kind);
            })*
        }
    };
}

suite!(builtin: Builtin,);
suite!(onnxruntime: Onnxruntime reads onnx);
suite!(migraphx_ref: MigraphxRef reads onnx);
