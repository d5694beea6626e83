//! A program on ONNX Runtime's C API, with its tensors on a GPU.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};

use ort::AsPointer;
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
use ort::sys::OrtStatusPtr;
use ort::value::{Tensor, TensorRefMut};
use pillion_suite::{OnDevice, built, configure, on_cuda_stand_ins, on_stand_ins};

use crate::*;

const SETTINGS: &str = r#"{"max_batch": 1, "fallback": false, "pad": {"axis": 1, "buckets": [4]}}"#;

/// Runs the test again as that program, and gives what it says on standard error.
fn run_program(rig: &Rig, daemon: &Daemon, role: &str) -> String {
    let mut program = rig.peer(role, daemon);
    program.env("ORT_DYLIB_PATH", built("libpillion_onnxruntime.so"));
    program.env("PILLION_ONNXRUNTIME", rig.onnxruntime()).env("PILLION_SESSION_SETTINGS", SETTINGS);
    let output = program.stderr(std::process::Stdio::piped()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stdout));
    said
}

/// With CUDA's provider, if an option for it is given.
fn open(option: Option<(&CStr, &CStr)>) -> Session {
    let environment = ort::init().with_telemetry(false).build().unwrap();
    let mut builder = Session::builder(&environment).unwrap();
    if let Some((key, value)) = option {
        let (api, mut cuda) = (ort::api(), null_mut());
        // SAFETY: each object is live, and there is one key and one value.
        unsafe {
            check((api.CreateCUDAProviderOptions)(&mut cuda));
            check((api.UpdateCUDAProviderOptions)(cuda, &key.as_ptr(), &value.as_ptr(), 1));
            let append = api.SessionOptionsAppendExecutionProvider_CUDA_V2;
            check(append(builder.ptr_mut(), cuda));
            (api.ReleaseCUDAProviderOptions)(cuda);
        }
    }
    builder.commit_from_file(fixture("double")).unwrap()
}

#[track_caller]
fn check(status: OrtStatusPtr) {
    // SAFETY: a status that is not null is live, and holds its message.
    assert!(status.0.is_null(), "{:?}", unsafe {
        CStr::from_ptr((ort::api().GetErrorMessage)(status.0))
    });
}

/// By the entries themselves, as `ort`'s methods would bind copies.
fn bind_tensors_on_the_gpu(rig: &Rig) {
    let mut session = open((rig.api == "cuda").then_some((c"device_id", c"0")));
    let kind = if rig.api == "cuda" { AllocationDevice::CUDA } else { AllocationDevice::HIP };
    let memory =
        || MemoryInfo::new(kind.clone(), 0, AllocatorType::Device, MemoryType::Default).unwrap();
    let (client, gpu) = (Client::connect().unwrap(), rig.gpus()[0]);
    let [x, y] = [[1., 2., 3., 4.], [0.; 4]].map(|it| OnDevice::floats(&client, gpu, &[1, 4], &it));
    // SAFETY: each address has four floats on the GPU, which outlive the value.
    let value_at = |address: *mut c_void| unsafe {
        TensorRefMut::<f32>::from_raw(memory(), address, [1_i64, 4].into()).unwrap()
    };
    let (api, mut owned) = (ort::api(), session.create_binding().unwrap());
    let (binding, allocator) = (owned.ptr_mut(), Allocator::default());
    let (mut outputs, mut count, mut address) = (null_mut(), 0, null_mut());
    // SAFETY: each object is live, the names are C strings, and the run has one output.
    unsafe {
        check((api.BindInput)(binding, c"x".as_ptr(), value_at(x.span.as_ptr().cast()).ptr()));
        check((api.BindOutputToDevice)(binding, c"y".as_ptr(), memory().ptr()));
        check((api.SynchronizeBoundInputs)(binding));
        check((api.RunWithBinding)(session.ptr_mut(), null(), binding));
        check((api.GetBoundOutputValues)(
            binding,
            allocator.ptr().cast_mut(),
            &mut outputs,
            &mut count,
        ));
        check((api.GetTensorMutableData)(*outputs, &mut address));

        check((api.BindInput)(binding, c"x".as_ptr(), *outputs));
        check((api.BindOutput)(binding, c"y".as_ptr(), value_at(y.span.as_ptr().cast()).ptr()));
        check((api.RunWithBinding)(session.ptr_mut(), null(), binding));
    }
    assert_eq!(y.read(), [4., 8., 12., 16.]);
    assert_eq!(Allocator::new(&session, memory()).is_ok(), rig.api == "cuda");
    let outputs = session.run(ort::inputs![value_at(address)]).unwrap();
    assert_eq!(outputs[0].try_extract_tensor::<f32>().unwrap().1, [4., 8., 12., 16.]);
}

#[test]
fn tensors_on_a_gpu_go_to_the_daemon() {
    let body = |rig: &Rig| {
        if rig.role().is_some() {
            return bind_tensors_on_the_gpu(rig);
        }
        let daemon = rig.daemon_with(|command| configure(command, "session_linger = '1h'"));
        let said = run_program(rig, &daemon, "program");
        assert!(!said.contains("pillion:"), "{said}");
        assert_eq!(daemon.model_status("double")["requests"], 3);
        assert_eq!(daemon.model_status("double")["engine"], rig.engine());
        let sessions = rig.machine().events_at("create_session");
        let (mut served, on_cuda) =
            (sessions.iter().filter(|it| it.pid == daemon.pid()), rig.api == "cuda");
        assert_eq!(
            served.next_back().map(|it| it.detail.contains("use_tf32=1")),
            on_cuda.then_some(true)
        );
    };
    on_stand_ins(one_gpu(), body);
    on_cuda_stand_ins(body);
}

#[test]
fn a_session_keeps_its_gpu_and_its_providers_options() {
    on_cuda_stand_ins(|rig| {
        if let Some(key) = rig.role() {
            let key = CString::new(key).unwrap();
            let x = Tensor::from_array(([1, 1], vec![3_f32])).unwrap();
            let mut session = open(Some((&key, c"1")));
            let outputs = session.run(ort::inputs![x]).unwrap();
            return assert_eq!(outputs[0].try_extract_tensor::<f32>().unwrap().1, [6.]);
        }
        let said = run_program(rig, &rig.daemon(&[]), "prefer_nhwc");
        assert!(said.contains("cannot honour CUDAExecutionProvider's prefer_nhwc"), "{said}");
        let said = run_program(rig, &rig.daemon(&["--engine", "onnxruntime"]), "enable_cuda_graph");
        assert!(said.contains("it asks for a GPU, and the daemon has it on the CPU"), "{said}");
    });
}
