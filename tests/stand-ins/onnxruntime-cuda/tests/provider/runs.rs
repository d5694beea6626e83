//! When a run's work is done, and what a capture makes of it.

use std::ffi::{CStr, CString};
use std::thread;

use ort_sys::ONNXTensorElementDataType::*;
use ort_sys::OrtValue;
use stand_in_machine::{Action, Rule};

use crate::client::*;
use crate::process::{passes, violates};

const DOUBLED: [f32; 3] = [2., 4., 6.];

/// A session on a stream of ours, with its input and output on the device.
#[derive(Clone, Copy)]
struct Model {
    session: usize,
    run_options: usize,
    stream: usize,
    x: usize,
    y: usize,
}

impl Model {
    fn open(name: &str) -> Model {
        driver("cuInit", &[]);
        driver("cuCtxSetCurrent", &[from_driver("cuDevicePrimaryCtxRetain", &[])]);
        let stream = from_driver("cuStreamCreate", &[1]);
        let text = CString::new(stream.to_string()).unwrap();
        let session = open(name, &[(c"user_compute_stream", &text)]).unwrap() as usize;
        let (options, key) =
            (make!(CreateRunOptions()), c"disable_synchronize_execution_providers");
        // SAFETY: the options are live.
        check(unsafe { (API.AddRunConfigEntry)(options, key.as_ptr(), c"1".as_ptr()) }).unwrap();
        Model { session, run_options: options as usize, stream, x: upload(), y: upload() }
    }

    fn start_on(self, name: &CStr, x: *mut OrtValue, mut y: *mut OrtValue) -> Result<(), String> {
        let (session, options) = (self.session as _, self.run_options as _);
        let (x, output) = (x.cast_const(), c"y".as_ptr());
        // SAFETY: there is one input and one output.
        check(unsafe { (API.Run)(session, options, &name.as_ptr(), &x, 1, &output, 1, &mut y) })
    }

    fn start(self, length: i64) -> Result<(), String> {
        self.start_on(c"x", row(c"Cuda", 0, self.x, length), row(c"Cuda", 0, self.y, length))
    }

    fn run(self, length: i64) -> [f32; 3] {
        self.start(length).unwrap();
        read(self.y, self.stream)
    }

    /// `None` if the capture fails.
    fn capture(self, length: i64) -> Option<usize> {
        let mut graph = 0;
        driver("cuStreamBeginCapture_v2", &[self.stream, 1]);
        let started = self.start(length);
        let ended = try_driver("cuStreamEndCapture", &[self.stream, &raw mut graph as usize]);
        assert_eq!(started.is_ok(), ended == 0);
        (ended == 0).then(|| from_driver("cuGraphInstantiateWithFlags", &[graph]))
    }

    fn warm_up_and_capture(self, length: i64) -> Option<usize> {
        (0..2).for_each(|_| _ = self.run(length));
        self.capture(length)
    }

    fn replay(self, graph: usize, x: [f32; 3]) -> [f32; 3] {
        write(self.x, &x);
        driver("cuGraphLaunch", &[graph, self.stream]);
        read(self.y, self.stream)
    }
}

#[test]
fn a_run_returns_before_its_outputs_are_there_and_still_finds_a_wrong_shape() {
    passes(RELEASE, |machine| {
        let model = Model::open("double");
        for _ in 0..3 {
            write(model.y, &[0f32; 3]);
            model.start(3).unwrap();
            assert_eq!(machine.events_at("stream_wait").len(), 1, "only the first waits");
            assert_eq!(machine.events_at("kernel").len() + 1, machine.events_at("launch").len());
            assert_eq!(read(model.y, model.stream), DOUBLED);
        }
        let [x, y] = [(model.x, 3), (model.y, 2)].map(|(at, length)| row(c"Cuda", 0, at, length));
        assert!(model.start_on(c"x", x, y).is_err());
    });
}

#[test]
fn the_third_run_of_a_shape_can_be_captured_and_replayed_on_new_values() {
    passes(RELEASE, |_| {
        let model = Model::open("double");
        for _ in 0..2 {
            assert!(model.capture(3).is_none());
            model.run(3);
        }
        let graph = model.capture(3).unwrap();
        assert_eq!(model.replay(graph, [5., 6., 7.]), [10., 12., 14.]);
        model.run(2);
        assert_eq!(model.replay(graph, A), DOUBLED);
    });
}

#[test]
fn a_larger_shape_frees_memory_that_a_graph_names() {
    violates(RELEASE, "no live allocation", |machine| {
        let model = Model::open("double");
        let graph = model.warm_up_and_capture(2).unwrap();
        model.run(3);
        assert_eq!(machine.events_at("graph_outlives_memory").len(), 1);
        model.replay(graph, A);
    });
}

#[test]
fn a_replay_on_another_stream_races_with_a_plain_run_for_the_arena() {
    violates(RELEASE, "races", |_| {
        let model = Model::open("double");
        let (graph, elsewhere) =
            (model.warm_up_and_capture(3).unwrap(), Model { x: upload(), y: upload(), ..model });
        driver("cuGraphLaunch", &[graph, from_driver("cuStreamCreate", &[1])]);
        elsewhere.start(3).unwrap();
    });
}

#[test]
fn a_node_on_the_cpu_or_control_flow_spoils_a_capture() {
    passes(RELEASE, |_| {
        for model in ["cpu_node", "branch"].map(Model::open) {
            assert!(model.warm_up_and_capture(3).is_none());
            assert_eq!(model.run(3), DOUBLED);
        }
    });
}

#[test]
fn a_capture_can_succeed_and_be_wrong() {
    passes(RELEASE, |machine| {
        let replay = |name| {
            let model = Model::open(name);
            let graph = model.warm_up_and_capture(3).unwrap();
            assert!(name == "noise" || model.run(3) == DOUBLED);
            [(); 2].map(|()| model.replay(graph, [5.; 3]))
        };
        assert_eq!(replay("half_conv")[0], [10.; 3]);
        assert_eq!(replay("unrecorded")[0], DOUBLED);
        assert!(matches!(replay("noise"), [first, second] if first == second));
        assert!(replay("host_buffer")[0][0].is_nan());
        let nodes = machine.events_at("graph_launch").pop().unwrap().detail;
        assert_eq!(nodes, "copy h2d, kernel onnxruntime");
    });
}

#[test]
fn a_fault_comes_back_as_a_failed_run() {
    passes(RELEASE, |machine| {
        let (model, _rule) =
            (Model::open("cpu_node"), machine.inject(Rule::new("kernel", Action::Fail)));
        assert!(model.start(3).unwrap_err().contains("CUDA failure 700"));
    });
}

#[test]
fn an_endless_loop_blocks_its_caller_and_not_the_device() {
    passes(RELEASE, |machine| {
        let spin = Model::open("spin");
        write(spin.x, &[1i64 << 62]);
        let endless = thread::spawn(move || {
            let n = value(c"Cuda", 0, spin.x, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &[1]);
            let y = value(c"Cuda", 0, spin.y, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &[1]);
            spin.start_on(c"n", n, y)
        });
        while machine.events_at("stream_wait").is_empty() && !endless.is_finished() {
            thread::yield_now();
        }
        driver("cuCtxSynchronize", &[]);
        assert_eq!(Model::open("double").run(3), DOUBLED);
        // SAFETY: the options are live, and this call is meant for another thread.
        check(unsafe { (API.RunOptionsSetTerminate)(spin.run_options as _) }).unwrap();
        assert!(endless.join().unwrap().unwrap_err().contains("terminate"));
    });
}
