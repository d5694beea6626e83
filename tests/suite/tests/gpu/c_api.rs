//! A program on ONNX Runtime's C API, with its tensors on a GPU.

use std::ffi::CStr;
use std::ptr::null_mut;

use ort::AsPointer;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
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
            assert!((api.CreateCUDAProviderOptions)(&mut cuda).0.is_null());
            assert!(
                (api.UpdateCUDAProviderOptions)(cuda, &key.as_ptr(), &value.as_ptr(), 1)
                    .0
                    .is_null()
            );
            let append = api.SessionOptionsAppendExecutionProvider_CUDA_V2;
            assert!(append(builder.ptr_mut(), cuda).0.is_null());
            (api.ReleaseCUDAProviderOptions)(cuda);
        }
    }
    builder.commit_from_file(fixture("double")).unwrap()
}

fn bind_tensors_on_the_gpu(rig: &Rig) {
    let mut session = open((rig.api == "cuda").then_some((c"device_id", c"0")));
    let kind = if rig.api == "cuda" { AllocationDevice::CUDA } else { AllocationDevice::HIP };
    let memory =
        || MemoryInfo::new(kind.clone(), 0, AllocatorType::Device, MemoryType::Default).unwrap();
    let (client, gpu) = (Client::connect().unwrap(), rig.gpus()[0]);
    let [x, y] = [[1., 2., 3., 4.], [0.; 4]].map(|it| OnDevice::floats(&client, gpu, &[1, 4], &it));
    // SAFETY: each has four floats there, and outlives its value.
    let [x_value, y_value] = [&x, &y].map(|tensor| unsafe {
        TensorRefMut::<f32>::from_raw(memory(), tensor.span.as_ptr().cast(), [1_i64, 4].into())
            .unwrap()
    });

    let mut binding = session.create_binding().unwrap();
    binding.bind_input("x", &x_value).unwrap();
    binding.bind_output_to_device("y", &memory()).unwrap();
    binding.synchronize_inputs().unwrap();
    let doubled = session.run_binding(&binding).unwrap().remove("y").unwrap();
    let doubled: Tensor<f32> = doubled.downcast().unwrap();
    assert!(!doubled.memory_info().is_cpu_accessible());
    drop(binding);

    let mut binding = session.create_binding().unwrap();
    binding.bind_input("x", &doubled).unwrap();
    // SAFETY: both are live. `bind_output` would bind a copy of a borrowed tensor.
    let status =
        unsafe { (ort::api().BindOutput)(binding.ptr_mut(), c"y".as_ptr(), y_value.ptr()) };
    assert!(status.0.is_null());
    session.run_binding(&binding).unwrap();
    assert_eq!(y.read(), [4., 8., 12., 16.]);
    let outputs = session.run(ort::inputs![&doubled]).unwrap();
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
        assert!(sessions.iter().all(|session| session.detail.contains("use_tf32=1")));
    };
    on_stand_ins(one_gpu(), body);
    on_cuda_stand_ins(body);
}

#[test]
fn a_session_keeps_its_gpu_and_its_providers_options() {
    on_cuda_stand_ins(|rig| {
        if let Some(key) = rig.role() {
            let key = std::ffi::CString::new(key).unwrap();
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
