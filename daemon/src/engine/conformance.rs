//! What every engine must do. Each case runs on each engine that can read ONNX, and the
//! first few on the built-in one too. GPU engines run on stand-ins, or with `make test-gpu` on
//! a real GPU.

use pillion_memory::device::Api;
use pillion_protocol::DType;

use super::*;
use crate::tensor::values;
use crate::testing::{fixture, on_gpu};

#[derive(Clone, Copy)]
struct Subject {
    kind: Kind,
    gpu: Option<Gpu>,
}

/// Compiles each shape as it comes.
struct Eager(Box<dyn Engine>);

impl Engine for Eager {
    fn submit(&mut self, job: &mut Job) -> Result<()> {
        self.0.prepare(&job.inputs.iter().map(|input| input.layout.clone()).collect::<Vec<_>>())?;
        self.0.submit(job)
    }

    fn complete(&mut self, outputs: &mut Vec<Tensor>) -> Result<()> {
        self.0.complete(outputs)
    }
}

fn eager(model: Arc<dyn Opened>) -> Box<dyn Engine> {
    Box::new(Eager(model.engine().unwrap()))
}

impl Subject {
    /// Where the engine can bind it.
    fn tensor(self, dtype: DType, shape: &[usize], numbers: &[f64]) -> Tensor {
        let bytes: Vec<u8> =
            numbers.iter().flat_map(|&number| values::encode(dtype, number)).collect();
        let tensor = Tensor::from_bytes(Layout::new(dtype, shape), &bytes).unwrap();
        Mover::default().bring(&tensor, self.gpu).unwrap()
    }

    fn floats(self, shape: &[usize], numbers: &[f64]) -> Tensor {
        self.tensor(DType::Float32, shape, numbers)
    }

    fn open(self, name: &str) -> Arc<dyn Opened> {
        let path =
            if self.kind == Kind::Builtin { "builtin:identity".into() } else { fixture(name) };
        self.kind.open(&Source::read(&path, None).unwrap(), self.gpu).unwrap()
    }

    fn start(self, name: &str) -> Box<dyn Engine> {
        eager(self.open(name))
    }
}

#[track_caller]
fn assert_holds(tensor: &Tensor, shape: &[usize], numbers: &[f64]) {
    let tensor = Mover::default().bring(tensor, None).unwrap();
    assert_eq!(&tensor.layout.shape[..], shape);
    assert_eq!(values::decode(tensor.layout.dtype, &tensor.data.to_vec()), numbers);
}

fn job(inputs: &[Tensor], outputs: &[usize]) -> Job {
    let outputs = outputs.iter().map(|&index| Wanted { index, offer: None }).collect();
    Job { inputs: inputs.into(), outputs, ..Job::default() }
}

fn offering(input: Tensor, offer: &Tensor) -> Job {
    let outputs = vec![Wanted { index: 0, offer: Some(offer.clone()) }];
    Job { inputs: vec![input], outputs, ..Job::default() }
}

fn echo_completes_jobs_in_order_and_results_outlive_the_engine(subject: Subject) {
    let mut engine = subject.start("echo");
    engine.submit(&mut job(&[subject.floats(&[1, 2], &[1., 2.])], &[0])).unwrap();
    engine.submit(&mut job(&[subject.floats(&[3, 1], &[3., 4., 5.])], &[0])).unwrap();
    let [first, second] = [(); 2].map(|()| {
        let mut outputs = Vec::new();
        engine.complete(&mut outputs).map(|()| outputs).unwrap()
    });
    assert!(engine.complete(&mut Vec::new()).is_err());
    drop(engine);
    assert_holds(&first[0], &[1, 2], &[1., 2.]);
    assert_holds(&second[0], &[3, 1], &[3., 4., 5.]);
}

fn takes_a_fitting_offer_if_it_predicts_outputs(subject: Subject) {
    let mut engine = subject.open("double").engine().unwrap();
    let (input, offer) = (subject.floats(&[1, 2], &[1., 2.]), subject.floats(&[1, 2], &[9., 9.]));
    engine.prepare(std::slice::from_ref(&input.layout)).unwrap();
    let predicted = engine.predict(std::slice::from_ref(&input), 0);
    assert_eq!(predicted.is_some(), subject.kind != Kind::MigraphxRef);
    let output = &engine.run(offering(input, &offer)).unwrap()[0];
    assert_holds(
        output,
        &[1, 2],
        if subject.kind == Kind::Builtin { &[1., 2.] } else { &[2., 4.] },
    );
    assert_eq!(output.data.as_ptr() == offer.data.as_ptr(), predicted == Some(offer.layout));
}

fn echo_survives_an_offer_of_the_wrong_shape(subject: Subject) {
    let mut engine = subject.start("echo");
    let memory = subject.floats(&[8, 1], &[9.; 8]);
    for rows in [1, 2, 4] {
        let offer = memory.rows(0..rows).unwrap();
        assert_holds(
            &engine.run(offering(subject.floats(&[1, 2], &[1., 2.]), &offer)).unwrap()[0],
            &[1, 2],
            &[1., 2.],
        );
        assert_holds(&memory.rows(rows..8).unwrap(), &[8 - rows, 1], &vec![9.; 8 - rows]);
    }
}

fn echo_runs_instances_on_several_threads(subject: Subject) {
    let model = subject.open("echo");
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let model = model.clone();
            scope.spawn(move || {
                let mut engine = eager(model);
                for length in (1..5).cycle().take(40) {
                    let numbers = vec![f64::from(thread); length];
                    let outputs =
                        engine.run(job(&[subject.floats(&[1, length], &numbers)], &[0])).unwrap();
                    assert_holds(&outputs[0], &[1, length], &numbers);
                }
            });
        }
    });
}

fn gives_the_outputs_wanted_in_the_order_wanted(subject: Subject) {
    let inputs = [subject.floats(&[1, 3], &[1., 2., 3.]), subject.floats(&[1, 3], &[4., 5., 6.])];
    for name in ["pair", "external"] {
        let mut engine = subject.start(name);
        let outputs = engine.run(job(&inputs, &[1, 0])).unwrap();
        assert_holds(&outputs[0], &[1, 2], &[40., -8.]);
        assert_holds(&outputs[1], &[1, 3], &[5., 7., 9.]);
        assert_eq!(engine.run(job(&inputs, &[1])).unwrap().len(), 1);
        assert_holds(&inputs[0], &[1, 3], &[1., 2., 3.]);
    }
}

fn gives_views_constants_and_scalars_as_dense_tensors(subject: Subject) {
    let inputs = [subject.floats(&[2, 3], &[1., 2., 3., 4., 5., 6.]), subject.floats(&[], &[3.])];
    let outputs = subject.start("plumbing").run(job(&inputs, &[0, 1, 2, 3, 4])).unwrap();
    drop(inputs);
    assert_holds(&outputs[0], &[2, 3], &[1., 2., 3., 4., 5., 6.]);
    assert_holds(&outputs[1], &[3, 2], &[1., 0., 0., 1., 2., -1.]);
    assert_holds(&outputs[2], &[3, 2], &[1., 4., 2., 5., 3., 6.]);
    assert_holds(&outputs[3], &[2, 3], &[3.; 6]);
    assert_holds(&outputs[4], &[], &[9.]);
}

fn keeps_every_type(subject: Subject) {
    let model = subject.open("types");
    let dtypes: Vec<DType> =
        model.signature().inputs.iter().map(|port| port.dtype.unwrap()).collect();
    let inputs: Vec<_> =
        dtypes.iter().map(|&dtype| subject.tensor(dtype, &[2, 2], &[1., 0., 1., 1.])).collect();
    let all: Vec<usize> = (0..dtypes.len()).collect();
    let outputs = eager(model).run(job(&inputs, &all)).unwrap();
    assert_eq!(outputs.iter().map(|output| output.layout.dtype).collect::<Vec<_>>(), dtypes);
    outputs.iter().for_each(|output| assert_holds(output, &[2, 2], &[1., 1., 0., 1.]));
}

fn goes_on_after_a_failed_job(subject: Subject) {
    let mut engine = subject.start("pair");
    let rows = |count: usize| subject.floats(&[count, 3], &vec![1.; 3 * count]);
    assert!(engine.run(job(&[rows(2), rows(3)], &[0])).is_err());
    assert_holds(&engine.run(job(&[rows(1), rows(1)], &[0])).unwrap()[0], &[1, 3], &[2.; 3]);
}

macro_rules! suite {
    ($engine:ident: $kind:ident, $place:expr, $($further:ident),*) => {
        suite!(@cases $engine, $kind, $place,
            echo_completes_jobs_in_order_and_results_outlive_the_engine,
            takes_a_fitting_offer_if_it_predicts_outputs,
            echo_survives_an_offer_of_the_wrong_shape,
            echo_runs_instances_on_several_threads
            $(, $further)*
        );
    };
    ($engine:ident: $kind:ident reads onnx, $place:expr) => {
        suite!($engine: $kind, $place,
            gives_the_outputs_wanted_in_the_order_wanted,
            gives_views_constants_and_scalars_as_dense_tensors,
            keeps_every_type,
            goes_on_after_a_failed_job
        );
    };
    (@cases $engine:ident, $kind:ident, $place:expr, $($case:ident),*) => {
        mod $engine {
            use super::*;
            $(#[test]
            fn $case() {
                $place(&|gpu| super::$case(Subject { kind: Kind::$kind, gpu }));
            })*
        }
    };
}

fn on_cpu(case: &dyn Fn(Option<Gpu>)) {
    case(None);
}

fn on(api: Api, rocm: &'static str) -> impl Fn(&dyn Fn(Option<Gpu>)) {
    move |case| on_gpu(api, rocm, &|gpu| case(Some(gpu)))
}

suite!(builtin: Builtin, on_cpu,);
suite!(onnxruntime: Onnxruntime reads onnx, on_cpu);
suite!(migraphx_ref: MigraphxRef reads onnx, on_cpu);
suite!(gpu_migraphx: Migraphx reads onnx, on(Api::Hip, "7.1.1"));
suite!(migraphx_6_4: Migraphx reads onnx, on(Api::Hip, "6.4.3"));
suite!(migraphx_7_2: Migraphx reads onnx, on(Api::Hip, "7.2.4"));
suite!(gpu_cuda: OnnxruntimeCuda reads onnx, on(Api::Cuda, "7.1.1"));
