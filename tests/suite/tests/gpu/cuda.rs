//! NVIDIA GPUs, with no flag and no variable.

use std::fs;

use pillion::ErrorKind;
use pillion_suite::{assert_fails, built, on_cuda_stand_ins, onnxruntime_library};
use stand_in_machine::{Action, Rule};

use crate::*;

/// Whether each session has had TF32 on: those of the daemon, and those of its checks.
fn tf32(rig: &Rig, daemon: &Daemon) -> (Vec<bool>, Vec<bool>) {
    let (sessions, pid) = (rig.machine().events_at("create_session"), daemon.pid());
    let of = |is_own| {
        let sessions = sessions.iter().filter(|event| (event.pid == pid) == is_own);
        sessions.map(|event| event.detail.contains("use_tf32=1")).collect()
    };
    (of(true), of(false))
}

#[test]
fn the_gpu_is_taken_and_without_its_provider_the_load_says_how_to_get_that() {
    on_cuda_stand_ins(|rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", LoadOptions::new());
        assert_eq!(model.info().engine, "onnxruntime-cuda");
        assert_eq!(call_double(&model, 1, 2).unwrap().device, Some(0));

        let daemon =
            rig.daemon_with(|command| _ = command.env("ORT_DYLIB_PATH", onnxruntime_library()));
        assert_eq!(daemon.load("double", LoadOptions::new()).1.info().engine, "onnxruntime");
        let notes = notes(&daemon, "double");
        assert!(
            notes.contains("there is an NVIDIA GPU") && notes.contains("pip install"),
            "{notes}"
        );
    });
}

#[test]
fn tf32_is_another_model_and_its_batch_check_runs_without_it() {
    on_cuda_stand_ins(|rig| {
        let daemon = rig.daemon(&[]);
        let client = daemon.client();
        let load =
            |name, options| client.load(fixture(name), &options).unwrap().info().name.clone();
        let exact = load("double", LoadOptions::new());
        let rounded =
            [(); 2].map(|()| load("double", LoadOptions::new().set("precision", "'tf32'")));
        assert!(exact != rounded[0] && rounded[0] == rounded[1]);
        let (served, checked) = tf32(rig, &daemon);
        assert_eq!(served, [false, true]);
        assert!(!checked.is_empty() && !checked.contains(&true));

        load("half_conv", LoadOptions::new());
        assert_eq!(tf32(rig, &daemon).0, [false, true, true]);
    });
}

#[test]
fn the_libraries_of_nvidias_wheels_are_found_beside_onnxruntime() {
    on_cuda_stand_ins(|rig| {
        let packages = rig.machine().folder().join("site-packages");
        let install = |from, to: &str| {
            let to = packages.join(to);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::copy(built(from), &to).map(|_| to).unwrap()
        };
        let engine =
            install("libstand_in_onnxruntime_cuda.so", "onnxruntime/capi/libonnxruntime.so.1");
        // Any library will do that does nothing until it is called.
        let wheels = ["nvidia/cu13/lib/libcublas.so.13", "nvidia/cudnn/lib/libcudnn.so.9"]
            .map(|name| install("libstand_in_hip.so", name));
        let daemon = rig.daemon_with(|command| _ = command.env("ORT_DYLIB_PATH", engine));
        daemon.load("double", LoadOptions::new());
        let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.pid())).unwrap();
        assert!(wheels.iter().all(|library| maps.contains(library.to_str().unwrap())));
    });
}

#[test]
fn a_fault_inside_a_plain_run_restarts_the_serving_process() {
    on_cuda_stand_ins(|rig| {
        // The first returns before its work is done. The second waits, and reports the fault.
        for name in ["double", "cpu_node"] {
            let daemon = rig.daemon(&[]);
            let (_client, model) = daemon.load(name, LoadOptions::new().set("replay", "false"));
            let _rule = rig.machine().inject(Rule::new("kernel", Action::Fail).times(1));
            assert_fails(call_double(&model, 1, 2), ErrorKind::Unavailable, &[]);
            eventually("it serves again", || call_double(&model, 1, 2).is_ok());
            assert!(daemon.status()["last_crash"].as_str().unwrap().contains("GPU fault"));
        }
    });
}
