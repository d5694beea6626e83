//! Runs that repeat, for which a context keeps its values and its outputs' memory.

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;

use pillion_conformance::fixture;
use pillion_engine::{Backend, Context, Job, JobOutput, ModelFile, OnnxModel, Options};
use pillion_engine_ort::OnnxRuntime;
use pillion_protocol::DType;
use pillion_tensor::{Layout, Tensor, values};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// Sees ours, and not those of ONNX Runtime.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: alloc::Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn context(name: &str) -> Box<dyn Context> {
    let model = OnnxModel::new(ModelFile::open(&fixture(name)).unwrap()).unwrap();
    OnnxRuntime::Cpu.load(&model, None, Options::default()).unwrap().context().unwrap()
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(Layout::new(DType::Float32, shape)).unwrap()
}

fn run(context: &mut dyn Context, input: &Tensor, numbers: [f32; 4]) -> Tensor {
    input.data.write(0, numbers.map(f32::to_le_bytes).as_flattened()).unwrap();
    let outputs = vec![JobOutput { index: 0, offer: None }];
    context
        .run(&mut Job { inputs: vec![input.clone()], outputs, ..Job::default() })
        .unwrap()
        .remove(0)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    values::decode(tensor.layout.dtype, &tensor.data.to_vec())
}

#[test]
fn they_allocate_nothing_with_or_without_a_place_for_the_output() {
    for offer in [Some(zeros(&[1, 4])), None] {
        let (mut context, mut outputs) = (context("double"), Vec::new());
        let mut job = Job { inputs: vec![zeros(&[1, 4])], ..Job::default() };
        let counts = [(); 4].map(|()| {
            let before = ALLOCATIONS.get();
            job.outputs.push(JobOutput { index: 0, offer: offer.clone() });
            context.enqueue(&mut job, &mut outputs).unwrap();
            job.outputs.clear();
            outputs.clear();
            ALLOCATIONS.get() - before
        });
        assert!(counts[0] > 0 && counts[2..] == [0, 0], "{counts:?}");
    }
}

#[test]
fn one_address_serves_new_values_and_shapes_and_earlier_outputs_stay() {
    let (mut context, row) = (context("double"), zeros(&[1, 4]));
    let square = Tensor { layout: Layout::new(DType::Float32, &[2, 2]), data: row.data.clone() };
    let inputs = [&row, &row, &square, &row, &square, &square];
    let outputs: Vec<_> =
        (0..inputs.len()).map(|at| run(&mut *context, inputs[at], [at as f32; 4])).collect();
    for (at, output) in outputs.iter().enumerate() {
        assert_eq!(output.layout, inputs[at].layout);
        assert_eq!(numbers(output), [2. * at as f64; 4]);
    }
}

#[test]
fn an_output_may_change_its_shape_with_the_values() {
    let (mut context, input) = (context("nonzero"), zeros(&[4]));
    for _ in 0..2 {
        assert_eq!(numbers(&run(&mut *context, &input, [0., 1., 0., 0.])), [1.]);
        assert_eq!(numbers(&run(&mut *context, &input, [0., 0., 1., 0.])), [2.]);
        assert_eq!(numbers(&run(&mut *context, &input, [1., 0., 0., 1.])), [0., 3.]);
    }
}

#[test]
fn a_copy_with_other_threads_does_not_draw_the_same_numbers_again() {
    let model = OnnxModel::new(ModelFile::open(&fixture("noise")).unwrap()).unwrap();
    let loaded = OnnxRuntime::Cpu.load(&model, None, Options::default()).unwrap();
    let mut drawn = std::collections::HashSet::new();
    for threads in [1, 2, 3] {
        loaded.thread_counts().unwrap().open(&model, threads).unwrap();
        let mut context = loaded.clone().context().unwrap();
        context.set_threads(threads);
        let outputs = context.run_from_host(&[zeros(&[1, 8])], &[0]).unwrap();
        assert!(drawn.insert(outputs[0].data.to_vec()));
    }
}
