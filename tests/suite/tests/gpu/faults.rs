//! Calls to the GPU that fail.

use std::time::Duration;

use pillion::{BatchReason, DType, ErrorKind};
use pillion_gpu::Stream;
use pillion_memory::Runs;
use pillion_suite::{OnDevice, assert_fails, eventually, on_each_gpu, on_stand_ins};
use rustix::process::Signal;
use stand_in_machine::{Action, Rule};

use crate::*;

#[test]
fn a_failed_launch_run_copy_or_allocation_fails_one_request_and_leaves_nothing_running() {
    for rocm in ["6.2.0", "7.1.1", "7.2.4"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let (daemon, machine) = (rig.daemon(&[]), rig.machine());
            let (client, model) =
                daemon.load("double", compiled(1).pad(1, &[2]).set("warm_up", "false"));
            for (point, kind) in [
                ("allocate", ErrorKind::Overloaded),
                ("allocate_host", ErrorKind::Overloaded),
                ("copy", ErrorKind::ModelError),
            ] {
                let rule = machine.inject(Rule::new(point, Action::Fail));
                assert_fails(call_double(&model, 1, 2), kind, &[]);
                drop(rule);
            }
            for point in ["launch", "run"] {
                let [x, y] =
                    [(); 2].map(|()| OnDevice::floats(&client, rig.gpus()[0], &[1, 2], &[1., 2.]));
                let rule = machine.inject(Rule::new(point, Action::Fail));
                assert_fails(
                    model.request().input("x", &x.view).output_into("y", &y.view).infer(),
                    ErrorKind::ModelError,
                    &["run_async"],
                );
                drop(rule);
                assert_eq!(
                    count(rig, &daemon, "kernel"),
                    usize::from(point == "run"),
                    "its work is over"
                );
                drop((x, y));
                let count = |point| count(rig, &daemon, point);
                eventually("its memory is let go", || count("ipc_close") == count("ipc_open"));
            }
            call_double(&model, 1, 2).unwrap();
        });
    }
}

#[test]
fn a_batch_that_fails_runs_again_request_by_request() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) =
            daemon.load("double", compiled(2).pad(1, &[2]).max_wait(Duration::from_secs(60)));
        let _rule = rig.machine().inject(Rule::new("run", Action::Fail).containing("[2, 2]"));
        let pending = [[1_f32, 2.], [3., 4.]]
            .map(|x| (model.request().input("x", Input::slice(&[1, 2], &x)).submit().unwrap(), x));
        for (response, x) in pending.map(|(pending, x)| (pending.wait().unwrap(), x)) {
            assert_eq!(
                (floats(&response, "y"), response.stats().batch_reason),
                (doubled(&x), BatchReason::Retried)
            );
        }
    });
}

#[test]
fn a_gpu_fault_is_never_taken_for_an_answer_and_service_returns_from_the_cache() {
    for rocm in ["6.4.3", "7.1.1"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon(&[]);
            let (_client, model) = daemon.load("pair", compiled(1));
            let _rule = rig.machine().inject(Rule::new("kernel", Action::Fail).times(1));
            assert_fails(call_pair(&model, 1), ErrorKind::Unavailable, &[]);
            eventually("it serves again", || call_pair(&model, 1).is_ok());
            let cause = if rocm == "7.1.1" { "GPU fault" } else { "SIGABRT" };
            assert!(daemon.status()["last_crash"].as_str().unwrap().contains(cause));
            assert_eq!(compiles(rig).len(), 1);
        });
    }
}

#[test]
fn while_the_gpu_is_gone_the_daemon_says_so_and_does_not_settle_for_the_cpu() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("pair", compiled(1));
        let gone = rig.machine().inject(Rule::new("init", Action::Fail));
        daemon.crash(Signal::KILL);
        eventually("it says why", || {
            let output = daemon.command(&["status", "--ready"]).output().unwrap();
            assert!(!output.status.success());
            String::from_utf8_lossy(&output.stderr).contains("the GPUs are not back")
        });
        drop(gone);
        assert_eq!(call_pair(&model, 1).unwrap().device, Some(0));
    });
}

#[test]
fn a_wait_that_fails_is_an_error() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("pair", compiled(1));
        let buffer = client.allocate_on(&rig.device(0), 8).unwrap();
        let rule = rig.machine().inject(Rule::new("stream_wait", Action::Fail));
        assert_fails(
            client.allocate_on(&rig.device(0), 8),
            ErrorKind::ModelError,
            &["hipStreamSynchronize"],
        );
        assert_fails(buffer.write(0, &[1]), ErrorKind::Unavailable, &["hipStreamSynchronize"]);
        // A batch waits for nothing, and a capture that cannot is put off.
        (0..4).for_each(|_| _ = call_pair(&model, 1).unwrap());
        drop(rule);
        until_replayed(|| call_pair(&model, 1));
    });
}

#[test]
fn a_stream_or_a_signal_that_is_dropped_finishes_its_work_first() {
    on_each_gpu(|rig| {
        let (daemon, gpu) = (rig.daemon(&[]), rig.gpus()[0]);
        let client = daemon.client();
        let [x, y] = [(); 2].map(|()| OnDevice::empty(&client, gpu, DType::Float32, &[1]));
        let stream = Stream::new(gpu).unwrap();
        let copies = || rig.machine().events_at("copy_runs").len();
        stream.copy(&y.span, &x.span, Runs::one(0, 0, 4)).unwrap();
        drop(stream.signal());
        assert_eq!(copies(), 1);
        stream.copy(&y.span, &x.span, Runs::one(0, 0, 4)).unwrap();
        drop(stream);
        assert_eq!(copies(), 2);
    });
}
