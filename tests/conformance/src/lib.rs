//! What every back end must do. Each one's crate runs these cases through [`suite`]. GPU back ends
//! run on stand-ins, or with `make test-gpu` on a real GPU.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_engine::{
    Backend, Builtin, Context, Job, JobOutput, Model, ModelFile, OnnxModel, Options,
};
pub use pillion_memory::device::Api;
use pillion_memory::device::Gpu;
use pillion_protocol::{DType, Result};
use pillion_tensor::{Copier, Layout, Tensor, values};
use stand_in_machine::{Machine, Spec};

#[derive(Clone, Copy)]
pub struct Subject {
    /// `None` for the built-in identity, which stands for every model.
    backend: Option<&'static dyn Backend>,
    gpu: Option<Gpu>,
    /// Whether it knows an output's layout before the run.
    predicts: bool,
}

/// Compiles each shape as it comes.
struct Eager(Box<dyn Context>);

impl Eager {
    fn new(model: Arc<dyn Model>) -> Self {
        Self(model.context().unwrap())
    }

    fn prepare(&mut self, job: &Job) -> Result<()> {
        self.0.prepare(&job.inputs.iter().map(|input| input.layout.clone()).collect::<Vec<_>>())
    }

    fn run(&mut self, mut job: Job) -> Result<Vec<Tensor>> {
        self.prepare(&job)?;
        self.0.run(&mut job)
    }
}

pub fn fixture(name: &str) -> PathBuf {
    let built_in = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let repository = std::env::var_os("PILLION_REPOSITORY").map_or_else(built_in, PathBuf::from);
    let path = repository.join(format!(".cache/fixtures/{name}.onnx"));
    assert!(path.exists(), "{path:?} is missing; run the tests with `make test`");
    path
}

impl Subject {
    /// Where the engine can bind it.
    fn tensor(self, dtype: DType, shape: &[usize], numbers: &[f64]) -> Tensor {
        let bytes: Vec<u8> =
            numbers.iter().flat_map(|&number| values::encode(dtype, number)).collect();
        let tensor = Tensor::from_bytes(Layout::new(dtype, shape), &bytes).unwrap();
        Copier::default().bring(&tensor, self.gpu).unwrap()
    }

    fn floats(self, shape: &[usize], numbers: &[f64]) -> Tensor {
        self.tensor(DType::Float32, shape, numbers)
    }

    fn open(self, name: &str) -> Arc<dyn Model> {
        let Some(backend) = self.backend else { return Builtin::Identity.open() };
        let model = OnnxModel::new(ModelFile::open(&fixture(name)).unwrap()).unwrap();
        backend.load(&model, self.gpu, Options::default()).unwrap()
    }

    fn start(self, name: &str) -> Eager {
        Eager::new(self.open(name))
    }
}

#[track_caller]
fn assert_holds(tensor: &Tensor, shape: &[usize], numbers: &[f64]) {
    let tensor = Copier::default().bring(tensor, None).unwrap();
    assert_eq!(&tensor.layout.shape[..], shape);
    assert_eq!(values::decode(tensor.layout.dtype, &tensor.data.to_vec()), numbers);
}

fn job(inputs: &[Tensor], outputs: &[usize]) -> Job {
    let outputs = outputs.iter().map(|&index| JobOutput { index, offer: None }).collect();
    Job { inputs: inputs.into(), outputs, ..Job::default() }
}

fn offering(input: Tensor, offer: &Tensor) -> Job {
    let outputs = vec![JobOutput { index: 0, offer: Some(offer.clone()) }];
    Job { inputs: vec![input], outputs, ..Job::default() }
}

pub fn echo_takes_a_job_behind_another_and_results_outlive_the_context(subject: Subject) {
    let mut engine = subject.start("echo");
    let mut jobs = [subject.floats(&[1, 2], &[1., 2.]), subject.floats(&[3, 1], &[3., 4., 5.])]
        .map(|input| job(&[input], &[0]));
    jobs.iter().for_each(|job| engine.prepare(job).unwrap());
    let mut first = Vec::new();
    engine.0.enqueue(&mut jobs[0], &mut first).unwrap();
    let second = engine.0.run(&mut jobs[1]).unwrap();
    drop((engine, jobs));
    assert_holds(&first[0], &[1, 2], &[1., 2.]);
    assert_holds(&second[0], &[3, 1], &[3., 4., 5.]);
}

pub fn takes_a_fitting_offer_if_it_predicts_outputs(subject: Subject) {
    let mut engine = subject.open("double").context().unwrap();
    let (input, offer) = (subject.floats(&[1, 2], &[1., 2.]), subject.floats(&[1, 2], &[9., 9.]));
    engine.prepare(std::slice::from_ref(&input.layout)).unwrap();
    let predicted = engine.predict(std::slice::from_ref(&input), 0);
    assert_eq!(predicted.is_some(), subject.predicts);
    let output = &engine.run(&mut offering(input, &offer)).unwrap()[0];
    assert_holds(output, &[1, 2], if subject.backend.is_none() { &[1., 2.] } else { &[2., 4.] });
    assert_eq!(output.data.as_ptr() == offer.data.as_ptr(), predicted == Some(offer.layout));
}

pub fn echo_survives_an_offer_of_the_wrong_shape(subject: Subject) {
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

pub fn echo_runs_instances_on_several_threads(subject: Subject) {
    let model = subject.open("echo");
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let model = model.clone();
            scope.spawn(move || {
                let mut engine = Eager::new(model);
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

pub fn gives_the_outputs_wanted_in_the_order_wanted(subject: Subject) {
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

pub fn gives_views_constants_and_scalars_as_dense_tensors(subject: Subject) {
    let inputs = [subject.floats(&[2, 3], &[1., 2., 3., 4., 5., 6.]), subject.floats(&[], &[3.])];
    let outputs = subject.start("plumbing").run(job(&inputs, &[0, 1, 2, 3, 4])).unwrap();
    drop(inputs);
    assert_holds(&outputs[0], &[2, 3], &[1., 2., 3., 4., 5., 6.]);
    assert_holds(&outputs[1], &[3, 2], &[1., 0., 0., 1., 2., -1.]);
    assert_holds(&outputs[2], &[3, 2], &[1., 4., 2., 5., 3., 6.]);
    assert_holds(&outputs[3], &[2, 3], &[3.; 6]);
    assert_holds(&outputs[4], &[], &[9.]);
}

pub fn keeps_every_type(subject: Subject) {
    let model = subject.open("types");
    let dtypes: Vec<DType> =
        model.signature().inputs.iter().map(|port| port.dtype.unwrap()).collect();
    let inputs: Vec<_> =
        dtypes.iter().map(|&dtype| subject.tensor(dtype, &[2, 2], &[1., 0., 1., 1.])).collect();
    let all: Vec<usize> = (0..dtypes.len()).collect();
    let outputs = Eager::new(model).run(job(&inputs, &all)).unwrap();
    assert_eq!(outputs.iter().map(|output| output.layout.dtype).collect::<Vec<_>>(), dtypes);
    outputs.iter().for_each(|output| assert_holds(output, &[2, 2], &[1., 1., 0., 1.]));
}

pub fn goes_on_after_a_failed_job(subject: Subject) {
    let mut engine = subject.start("pair");
    let rows = |count: usize| subject.floats(&[count, 3], &vec![1.; 3 * count]);
    assert!(engine.run(job(&[rows(2), rows(3)], &[0])).is_err());
    assert_holds(&engine.run(job(&[rows(1), rows(1)], &[0])).unwrap()[0], &[1, 3], &[2.; 3]);
}

/// `suite!(name, place)` makes a module of tests. `place` takes a case, as [`on_cpu`] does.
#[macro_export]
macro_rules! suite {
    ($name:ident, $place:expr) => {
        $crate::suite!(@cases $name, $place,
            gives_the_outputs_wanted_in_the_order_wanted,
            gives_views_constants_and_scalars_as_dense_tensors,
            keeps_every_type,
            goes_on_after_a_failed_job
        );
    };
    (@cases $name:ident, $place:expr, $($further:ident),*) => {
        $crate::suite!(@module $name, $place,
            echo_takes_a_job_behind_another_and_results_outlive_the_context,
            takes_a_fitting_offer_if_it_predicts_outputs,
            echo_survives_an_offer_of_the_wrong_shape,
            echo_runs_instances_on_several_threads
            $(, $further)*
        );
    };
    (@module $name:ident, $place:expr, $($case:ident),*) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $case() {
                $place($crate::$case);
            })*
        }
    };
}

pub fn on_cpu(backend: Option<&'static dyn Backend>, predicts: bool) -> impl Fn(fn(Subject)) {
    move |case| case(Subject { backend, gpu: None, predicts })
}

/// On a real GPU if `PILLION_TEST_GPU` names `api`. Otherwise it starts the test again on a
/// stand-in machine, and uses the GPU there that is not current by default.
pub fn on_gpu(backend: &'static dyn Backend, api: Api, rocm: &'static str) -> impl Fn(fn(Subject)) {
    move |case| {
        let is_real = std::env::var("PILLION_TEST_GPU").is_ok_and(|name| name == api.name());
        if is_real || std::env::var_os("STAND_IN_MACHINE").is_some() {
            backend.probe().unwrap();
            let gpu = api.gpus().unwrap().last().copied();
            return case(Subject { backend: Some(backend), gpu, predicts: true });
        }
        let program = PathBuf::from(std::env::args_os().next().unwrap());
        let built = program.ancestors().nth(2).unwrap();
        let machine = Machine::create(&Spec::new(rocm, 2), built);
        let mut command = machine.command(&program);
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env("STAND_IN_ONNXRUNTIME", pillion_engine_ort::check_library().unwrap());
        if api == Api::Cuda {
            command.env("ORT_DYLIB_PATH", built.join("libstand_in_onnxruntime_cuda.so"));
        }
        let output = command.env("STAND_IN_FORBID_PAGEABLE", "1").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(!machine.events_at("launch").is_empty(), "nothing ran on the stand-in GPU");
    }
}
