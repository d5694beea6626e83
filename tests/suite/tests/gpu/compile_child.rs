//! The GPU, the cores and the memory that a compile and its program get.

use pillion_suite::{OnDevice, on_stand_ins};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use stand_in_machine::{Action, Rule};

use crate::*;

fn two_architectures(rocm: &str) -> Spec {
    let mut spec = Spec::new(rocm, 2);
    spec.gpus[1].arch = "gfx942".into();
    spec
}

/// The GPU that runs a request whose input lies on this one.
fn device_for(rig: &Rig, (client, model): &(Client, Model), gpu: usize) -> Option<u32> {
    let x = OnDevice::floats(client, rig.gpus()[gpu], &[1, 2], &[1.0, 2.0]);
    let response = model.request().input("x", &x.view).infer().unwrap();
    assert_eq!(floats(&response, "y"), [2.0, 4.0]);
    response.stats().device
}

#[test]
fn each_architecture_gets_its_own_kernels_whichever_gpu_is_first() {
    for (rocm, visible, expected) in [("6.4.3", "", [0, 1]), ("7.1.1", "1,0", [1, 0])] {
        on_stand_ins(two_architectures(rocm), |rig| {
            let daemon = rig.daemon_with(|command| {
                command.envs((!visible.is_empty()).then_some(("HIP_VISIBLE_DEVICES", visible)));
            });
            let loaded = daemon.load("double", compiled(1).pad(1, &[2]));
            assert_eq!([0, 1].map(|gpu| device_for(rig, &loaded, gpu)), expected.map(Some));
        });
    }
}

#[test]
fn an_architecture_that_crashes_or_answers_wrongly_costs_only_its_own_gpus() {
    for (rocm, rule) in [
        ("7.1.1", Rule::new("compile", Action::Abort).containing("gpu ")),
        ("7.2.4", Rule::new("miscompile", Action::Fail).containing("gpu ")),
    ] {
        on_stand_ins(two_architectures(rocm), |rig| {
            let (_first_compile, daemon) = (rig.machine().inject(rule.times(1)), rig.daemon(&[]));
            let loaded = daemon.load("double", compiled(2).pad(1, &[2]));
            let devices = [0, 1].map(|gpu| device_for(rig, &loaded, gpu));
            let problems = daemon.await_programs("double")["problems"].to_string();
            let lost = 1 - devices[0].unwrap();
            assert!(devices[0] == devices[1] && problems.contains(&format!("GPU {lost} (gfx")));
            assert_eq!(compiles(rig).len(), 3);
        });
    }
}

#[test]
fn a_compile_takes_threads_by_the_daemons_own_cores_unless_it_is_told() {
    on_stand_ins(one_gpu(), |rig| {
        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        for (told, expected) in [("", "1"), ("7", "7")] {
            let daemon = rig.daemon_with(|it| _ = it.env("MIGRAPHX_GPU_COMPILE_PARALLEL", told));
            daemon.load("pair", compiled(1));
            let variables = rig.machine().events_at("compile_variables").pop().unwrap().detail;
            assert_eq!(variables, format!("MIGRAPHX_GPU_COMPILE_PARALLEL={expected}"));
        }
    });
}

#[test]
fn the_settings_for_layout_and_attention_reach_migraphx() {
    on_stand_ins(one_gpu(), |rig| {
        rig.daemon(&[])
            .load("pair", compiled(1).set("nhwc", "true").set("fuse_attention", "false"));
        let variables = rig.machine().events_at("compile_variables").pop().unwrap().detail;
        for set in ["MIGRAPHX_ENABLE_NHWC=1", "channels_last", "SPECIFIC_OPS=~attention"] {
            assert!(variables.contains(set), "{variables}");
        }
    });
}

#[test]
fn each_programs_weights_count_on_the_host_too() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        daemon.load("heavy", compiled(2));
        let (status, weights) =
            (daemon.model_status("heavy"), fixture("heavy").metadata().unwrap());
        let on_gpu = status["programs"]["bytes"].as_u64().unwrap();
        assert_eq!(status["memory_bytes"], on_gpu + 2 * weights.len());
    });
}
