//! What is compiled, when, and what answers meanwhile.

use std::thread;

use pillion::{ErrorKind, Fallback};
use pillion_protocol::wire::Body;
use pillion_suite::raw::{Raw, get_model, get_status};
use pillion_suite::{assert_fails, configure, eventually, on_stand_ins};
use rustix::process::{Pid, Signal, kill_process};
use stand_in_machine::{Action, Rule};

use crate::*;

fn on_compile(shapes: &str, action: Action) -> Rule {
    Rule::new("compile", action).containing(&format!("gpu {shapes}"))
}

#[test]
fn the_cpu_and_then_other_buckets_answer_meanwhile_and_say_so() {
    on_stand_ins(one_gpu(), |rig| {
        let [first, rest] = ["x=[1, 16]", "x=[4, 16]"]
            .map(|shapes| rig.machine().inject(on_compile(shapes, Action::Hold)));
        let daemon = rig.daemon(&[]);
        let (_client, model) =
            daemon.load("double", LoadOptions::new().max_batch(4).pad(1, &[8, 16]));
        eventually("the first compile starts", || compiles(rig).len() == 1);
        let how = |rows, length| {
            call_double(&model, rows, length).map(|stats| (stats.fallback, stats.device)).unwrap()
        };
        assert_eq!(how(3, 16), (Some(Fallback::Cpu), None));
        let progress = || daemon.model_status("double")["progress"].to_string();
        assert!(
            progress().contains("compiling [1, 16]")
                && progress().contains("0 of 6 programs ready; the CPU stands in")
        );
        assert_ne!(rig.machine().events_at("compile").last().unwrap().pid, daemon.pid());

        // The program that a request lacked comes next.
        drop(first);
        eventually("the second compile starts", || compiles(rig).len() == 2);
        assert!(progress().contains("compiling [4, 16]"));
        assert_eq!(how(1, 16), (None, Some(0)));
        assert_eq!([how(1, 3), how(3, 9), how(9, 2)], [(Some(Fallback::Bucket), Some(0)); 3]);
        assert_eq!(how(1, 17), (Some(Fallback::Cpu), None));

        drop(rest);
        let programs = daemon.await_programs("double");
        assert_eq!([how(1, 3), how(3, 9), how(9, 2)], [(None, Some(0)); 3]);
        assert_eq!(
            [
                &programs["compiles"],
                &programs["requests_on_cpu"],
                &programs["requests_on_other_bucket"]
            ],
            [6, 2, 3]
        );
        assert_eq!(progress(), "null");
    });
}

#[test]
fn without_fallback_a_load_waits_while_other_models_load_and_answer() {
    on_stand_ins(one_gpu(), |rig| {
        let hold = rig.machine().inject(on_compile("x=[2, 8]", Action::Hold));
        let daemon = rig.daemon(&[]);
        let (_client, earlier) = daemon.load("pair", compiled(1));
        thread::scope(|scope| {
            let loads =
                [(); 2].map(|()| scope.spawn(|| daemon.load("double", compiled(2).pad(1, &[8]))));
            eventually("the compile starts", || compiles(rig).len() == 3);
            assert_eq!(daemon.model_status("double")["state"], "loading");
            assert_eq!(call_pair(&earlier, 1).unwrap().device, Some(0));
            let later = daemon.client().load(fixture("external"), &compiled(1)).unwrap();
            assert_eq!(call_pair(&later, 1).unwrap().device, Some(0));
            drop(hold);
            for (_client, model) in loads.map(|load| load.join().unwrap()) {
                assert_eq!(call_double(&model, 2, 5).unwrap().fallback, None);
                assert_fails(
                    call_double(&model, 1, 9),
                    ErrorKind::Unavailable,
                    &["no program is compiled for [1, 9]"],
                );
            }
        });
        assert_eq!(compiles(rig).len(), 4);
    });
}

#[test]
fn unloading_ends_a_compile_and_the_load_that_waits_for_it() {
    on_stand_ins(one_gpu(), |rig| {
        let _hold = rig.machine().inject(on_compile("", Action::Hold));
        let daemon = rig.daemon(&[]);
        thread::scope(|scope| {
            let load = scope.spawn(|| daemon.client().load(fixture("pair"), &compiled(1)));
            eventually("the compile starts", || compiles(rig).len() == 1);
            daemon.client().unload("pair").unwrap();
            assert_fails(load.join().unwrap(), ErrorKind::Cancelled, &["unloaded"]);
        });
        let child = rig.machine().events_at("compile").last().unwrap().pid;
        assert!(!std::fs::exists(format!("/proc/{child}")).unwrap());
        assert_eq!(daemon.status()["models"], serde_json::json!([]));
    });
}

#[test]
fn a_lookup_that_waits_for_a_load_that_fails_gets_what_a_later_one_gets() {
    let configured = format!("[models.pair]\npath = {:?}\nfallback = false", fixture("pair"));
    for (config, kind) in [(&*configured, ErrorKind::ModelError), ("", ErrorKind::NotFound)] {
        on_stand_ins(one_gpu(), |rig| {
            let _hold = rig.machine().inject(on_compile("", Action::Hold));
            let daemon = rig.daemon_with(|command| configure(command, config));
            thread::scope(|scope| {
                if config.is_empty() {
                    scope.spawn(|| daemon.client().load(fixture("pair"), &compiled(1)).is_ok());
                }
                eventually("the compile starts", || compiles(rig).len() == 1);
                let mut raw = Raw::greeted(&daemon);
                raw.send(&get_model("pair"), &[]);
                assert_eq!(raw.call(&get_status(), &[]), Ok(Body::Status));
                let child = rig.machine().events_at("compile").last().unwrap().pid;
                kill_process(Pid::from_raw(child.cast_signed()).unwrap(), Signal::KILL).unwrap();
                for answer in [raw.call(&[], &[]), raw.call(&get_model("pair"), &[])] {
                    let error = answer.unwrap_err();
                    assert_eq!(error.kind(), kind, "{error}");
                    assert!(error.message().contains("\"pair\""), "{error}");
                    assert_eq!(error.message().contains("crashed"), !config.is_empty(), "{error}");
                }
            });
        });
    }
}

#[test]
fn without_pad_only_shapes_that_recur_are_compiled() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", LoadOptions::new());
        assert!(notes(&daemon, "double").contains("not compiled ahead"));
        call_double(&model, 1, 100).unwrap();
        daemon.await_programs("double");
        for length in (1..50).chain([7, 7]) {
            assert_eq!(call_double(&model, 1, length).unwrap().fallback, Some(Fallback::Cpu));
        }
        assert_eq!(
            daemon.await_programs("double")["ready"],
            serde_json::json!([[[1, 100]], [[1, 7]]])
        );
        assert_eq!(call_double(&model, 1, 7).unwrap().fallback, None);
        assert_eq!(compiles(rig).len(), 2);
    });
}

#[test]
fn programs_stay_under_their_cap_and_one_that_is_needed_replaces_one_that_is_not() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) =
            daemon.load("heavy", LoadOptions::new().max_batch(8).set("program_memory", "'40 MiB'"));
        let rows = |programs: serde_json::Value| {
            programs["ready"]
                .as_array()
                .unwrap()
                .iter()
                .map(|inputs| inputs[0][0].clone())
                .collect::<Vec<_>>()
        };
        let programs = daemon.await_programs("heavy");
        assert!(
            programs["problems"][0]
                .as_str()
                .unwrap()
                .contains("`program_memory`, which is 40.0 MiB")
        );
        assert_eq!(rows(programs), [1, 8]);

        let fallback =
            |rows| call(&model, &[rows, 1024], &vec![1.0; rows * 1024]).unwrap().stats().fallback;
        assert_eq!(fallback(2), Some(Fallback::Bucket));
        assert_eq!(rows(daemon.await_programs("heavy")), [8, 2]);
        assert_eq!([fallback(2), fallback(4)], [None, Some(Fallback::Bucket)]);
        assert_eq!(rows(daemon.await_programs("heavy")), [8, 2]);
        assert_eq!(compiles(rig).len(), 3);
        let device = &daemon.status()["devices"][0];
        assert!(
            device["total_bytes"].as_u64().unwrap() - device["free_bytes"].as_u64().unwrap()
                < 40 << 20
        );
    });
}

#[test]
fn a_compile_that_crashes_fails_its_own_model_only() {
    on_stand_ins(one_gpu(), |rig| {
        let crash = rig.machine().inject(on_compile("x=", Action::Abort));
        let daemon = rig.daemon(&[]);
        let (client, other) = daemon.load("pair", compiled(1));
        let waiting = client.load(fixture("double"), &compiled(1).pad(1, &[8]));
        assert_fails(waiting, ErrorKind::ModelError, &["compiling for [1, 8] crashed", "SIGABRT"]);

        let model = client.load(fixture("double"), &LoadOptions::new().pad(1, &[8])).unwrap();
        eventually("the model fails", || daemon.model_status("double")["state"] == "failed");
        assert_fails(
            call_double(&model, 1, 8),
            ErrorKind::ModelError,
            &["compiling for [1, 8] crashed"],
        );
        call_pair(&other, 1).unwrap();
        drop(crash);
        call_double(&daemon.load("double", compiled(1).pad(1, &[8])).1, 1, 8).unwrap();
    });
}

#[test]
fn a_program_that_aborts_or_faults_at_its_first_run_never_reaches_the_daemon() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        for (point, action, words) in [
            ("launch", Action::Abort, "crashed"),
            ("kernel", Action::Fail, "hipErrorIllegalAddress"),
        ] {
            let _rule = rig.machine().inject(Rule::new(point, action));
            assert_fails(
                daemon.client().load(fixture("pair"), &compiled(1)),
                ErrorKind::ModelError,
                &[words],
            );
        }
        assert_eq!(count(rig, &daemon, "load"), 0);
    });
}

#[test]
fn an_unbatched_model_is_compiled_ahead_for_one_row() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) =
            daemon.load("double", compiled(4).set("batch", "false").pad(1, &[4, 8]));
        assert_eq!((call_double(&model, 1, 3).unwrap().fallback, compiles(rig).len()), (None, 2));
    });
}

#[test]
fn a_shape_that_cannot_be_compiled_costs_that_shape_only() {
    for action in [Action::Abort, Action::Fail] {
        on_stand_ins(Spec::new(if action == Action::Fail { "6.4.3" } else { "7.1.1" }, 1), |rig| {
            let _rule = rig.machine().inject(on_compile("x=[1, 5]", action));
            let daemon = rig.daemon(&[]);
            let (_client, model) = daemon.load("double", LoadOptions::new());
            for length in [5, 5, 5, 6, 6, 6, 5] {
                assert_eq!(call_double(&model, 1, length).unwrap().fallback, Some(Fallback::Cpu));
                daemon.await_programs("double");
            }
            assert_eq!(call_double(&model, 1, 6).unwrap().fallback, None);
            assert!(
                daemon.await_programs("double")["problems"][0]
                    .as_str()
                    .unwrap()
                    .contains("for [1, 5]")
            );
            assert_eq!(compiles(rig).len(), 2);
        });
    }
}

#[test]
fn a_model_that_the_gpu_target_refuses_stays_on_the_cpu_unless_the_gpu_was_asked_for() {
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(on_compile("", Action::Fail));
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("pair", LoadOptions::new().max_batch(2));
        assert!(
            daemon.await_programs("pair")["problems"][0]
                .as_str()
                .unwrap()
                .contains("cannot compile for [1, 3]")
        );
        assert_eq!(call_pair(&model, 1).unwrap().fallback, Some(Fallback::Cpu));
        let asked = client.load(fixture("pair"), &compiled(2).set("engine", "'migraphx'"));
        assert_fails(asked, ErrorKind::ModelError, &["cannot compile for [1, 3]"]);
    });
}

#[test]
fn settings_reach_the_compiler_and_bf16_needs_rocm_7() {
    let tuned = |precision: &str| {
        compiled(1).set("precision", format!("'{precision}'")).set("exhaustive_tune", "true")
    };
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        for precision in ["fp16", "bf16", "fp32"] {
            call_pair(&daemon.load("pair", tuned(precision)).1, 1).unwrap();
            assert!(
                compiles(rig)
                    .pop()
                    .unwrap()
                    .contains(&format!("precision={precision} exhaustive=true offload_copy=false"))
            );
        }
    });
    on_stand_ins(Spec::new("6.4.3", 1), |rig| {
        let daemon = rig.daemon(&[]);
        assert_fails(
            daemon.client().load(fixture("pair"), &tuned("bf16")),
            ErrorKind::InvalidRequest,
            &["ROCm 7.0"],
        );
    });
}

#[test]
fn without_onnx_runtime_a_model_is_ready_with_its_first_program() {
    on_stand_ins(one_gpu(), |rig| {
        let _hold = rig.machine().inject(on_compile("a=[4, 3]", Action::Hold));
        let daemon = rig.daemon_with(|command| _ = command.env("ORT_DYLIB_PATH", "/nowhere"));
        let (_client, model) = daemon.load("pair", LoadOptions::new().max_batch(4));
        assert_eq!(call_pair(&model, 4).unwrap().fallback, Some(Fallback::Bucket));
        assert_eq!(call_pair(&model, 0).unwrap().device, Some(0));
    });
}
