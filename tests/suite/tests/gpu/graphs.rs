//! When a graph is refused, given up or dropped.

use pillion::{DType, ErrorKind};
use pillion_suite::{OnDevice, assert_fails, on_cuda_stand_ins, on_stand_ins};
use stand_in_machine::{Action, Rule};

use crate::*;

/// Calls a model that doubles until it is no longer `Pending`, and a few times more.
fn settle(model: &Model, length: usize) -> Option<Replay> {
    let replay = || call_double(model, 1, length).unwrap().replay;
    eventually("it is decided", || replay() != Some(Replay::Pending));
    [(); 3].map(|()| replay())[2]
}

#[test]
fn a_node_on_the_cpu_a_host_buffer_or_unrecorded_work_falls_back_and_is_right() {
    on_cuda_stand_ins(|rig| {
        let daemon = rig.daemon(&[]);
        for (name, replay, reason) in [
            ("cpu_node", Replay::Unsupported, "a node runs on the CPU"),
            ("host_buffer", Replay::Unsupported, "needs the host"),
            ("unrecorded", Replay::Mismatch, "than a plain run"),
        ] {
            let (_client, model) = daemon.load(name, LoadOptions::new());
            assert_eq!(settle(&model, 4), Some(replay), "{name}");
            assert!(replay_reason(&daemon, name).contains(reason), "{name}");
            assert!(daemon.model_status(name)["replay"]["batches"]["replayed"].is_null());
        }
        assert_eq!(settle(&daemon.load("double", LoadOptions::new()).1, 4), Some(Replay::Replayed));
    });
}

#[test]
fn a_driver_whose_replay_leaves_work_out_is_caught_before_any_client_gets_its_answer() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let _skipped = rig.machine().inject(Rule::new("replay_node", Action::Fail));
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[4]));
        assert_eq!(settle(&model, 4), Some(Replay::Mismatch));
    });
}

#[test]
fn a_mismatch_on_one_clients_tensors_costs_no_other_client_its_graph() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        until_replayed(|| call_double(&model, 1, 2));
        let [x, y] = [(); 2].map(|()| OnDevice::floats(&client, rig.gpus()[0], &[1, 2], &[1., 2.]));
        let skipped = rig.machine().inject(Rule::new("replay_node", Action::Fail));
        eventually("its graph is given up", || {
            let request = model.request().input("x", &x.view).output_into("y", &y.view);
            let replay = request.infer().unwrap().stats().replay;
            assert_eq!(y.read(), [2., 4.]);
            replay == Some(Replay::Mismatch)
        });
        drop(skipped);
        assert_eq!(call_double(&model, 1, 2).unwrap().replay, Some(Replay::Replayed));
    });
}

#[test]
fn a_larger_shape_that_moves_the_engines_scratch_memory_leaves_no_stale_graph() {
    on_cuda_stand_ins(|rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", LoadOptions::new());
        for (rows, length) in [(1, 4), (2, 4), (1, 4), (32, 4096), (1, 4), (2, 4), (32, 4096)] {
            until_replayed(|| call_double(&model, rows, length));
        }
        for (rows, length) in [(1, 4), (32, 4096), (2, 4)] {
            assert_eq!(call_double(&model, rows, length).unwrap().replay, Some(Replay::Replayed));
        }
    });
}

#[test]
fn a_graph_on_a_clients_memory_goes_before_that_is_unmapped() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        let [x, y] =
            [(); 2].map(|()| OnDevice::empty(&client, rig.gpus()[0], DType::Float32, &[1, 2]));
        let x = x.holding([1_f32, 2.].map(f32::to_le_bytes));
        until_replayed(|| {
            Ok(*model.request().input("x", &x.view).output_into("y", &y.view).infer()?.stats())
        });
        drop((x, y));
        eventually("its memory is let go", || count(rig, &daemon, "ipc_close") == 2);
        let free = rig.gpus()[0].free_memory().unwrap();
        client.unload("double").unwrap();
        eventually("its buffers are freed", || rig.gpus()[0].free_memory().unwrap() > free);
        assert_eq!(rig.machine().events_at("graph_outlives_memory"), []);
    });
}

#[test]
fn graphs_keep_to_their_memory_and_can_be_turned_off() {
    on_stand_ins(one_gpu(), |rig| {
        let (daemon, options) = (rig.daemon(&[]), compiled(1).pad(1, &[4, 1 << 16]));
        let (_client, model) = daemon.load("double", options.clone().set("replay", "false"));
        assert_eq!(settle(&model, 4), Some(Replay::Off));
        assert_eq!(count(rig, &daemon, "begin_capture"), 0);

        let (_client, model) = daemon.load("double", options.set("graph_memory", "'256 KiB'"));
        assert_eq!(settle(&model, 4), Some(Replay::Replayed));
        assert_eq!(settle(&model, 1 << 16), Some(Replay::Limit));
        assert_eq!(settle(&model, 4), Some(Replay::Replayed));
        let status = daemon.model_status("double")["replay"].take();
        assert!(status["graphs"] == 1 && status["bytes"].as_u64().unwrap() <= 256 << 10);
        assert!(status["reason"].as_str().unwrap().contains("`graph_memory`"));
    });
}

#[test]
fn a_capture_a_launch_or_a_signal_that_the_driver_refuses_fails_no_request() {
    let check = |rig: &Rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        let refuse_once = |point| {
            let before = count(rig, &daemon, point);
            let _rule = rig.machine().inject(Rule::new(point, Action::Fail).times(1));
            eventually(point, || {
                call_double(&model, 1, 2).is_ok() && count(rig, &daemon, point) > before
            });
        };
        ["begin_capture", "graph_instantiate"].into_iter().for_each(refuse_once);
        until_replayed(|| call_double(&model, 1, 2));
        ["graph_launch", "signal"].into_iter().for_each(refuse_once);
        until_replayed(|| call_double(&model, 1, 2));
        assert_eq!(daemon.status()["restarts"], 0);
    };
    on_stand_ins(one_gpu(), check);
    on_cuda_stand_ins(check);
}

#[test]
fn a_run_that_fails_inside_a_capture_leaves_the_stream_usable() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        let hold = rig.machine().inject(Rule::new("begin_capture", Action::Hold));
        (0..2).for_each(|_| _ = call_double(&model, 1, 2).unwrap());
        eventually("it captures", || count(rig, &daemon, "begin_capture") == 1);
        let _rule = rig.machine().inject(Rule::new("run", Action::Fail).times(1));
        drop(hold);
        until_replayed(|| call_double(&model, 1, 2));
        assert_ne!(rig.machine().events_at("end_capture")[0].detail, "ok");
    });
}

#[test]
fn a_fault_in_a_replay_is_never_taken_for_an_answer() {
    let check = |rig: &Rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        until_replayed(|| call_double(&model, 1, 2));
        let _rule = rig.machine().inject(Rule::new("kernel", Action::Fail).times(1));
        assert_fails(call_double(&model, 1, 2), ErrorKind::Unavailable, &[]);
        eventually("it serves again", || call_double(&model, 1, 2).is_ok());
        assert!(daemon.status()["last_crash"].as_str().unwrap().contains("GPU fault"));
    };
    on_stand_ins(one_gpu(), check);
    on_cuda_stand_ins(check);
}
