//! What the loop of a GPU asks of the driver, and what it never waits for.

use std::time::Duration;

use pillion_suite::raw::{Infer, Raw, SENT_WITH_RINGS};
use pillion_suite::{OnDevice, on_cuda_stand_ins, on_stand_ins, process};
use stand_in_machine::{Action, Event, Rule};

use crate::*;

/// Logged by a stream's own thread, as it does the work.
const ON_THE_GPU: [&str; 5] = ["kernel", "copy_runs", "fill_runs", "signal_runs", "replay_node"];

/// The daemon's calls to the driver and the engine while `work` is done. The releaser's are left out,
/// since it frees what earlier runs used at any later time.
fn calls_during(rig: &Rig, daemon: &Daemon, work: impl FnOnce()) -> Vec<Event> {
    let (before, pid) = (rig.machine().events().len(), daemon.pid());
    work();
    let events = rig.machine().events().into_iter().skip(before);
    let own = events.filter(|event| event.pid == pid && event.thread != "releaser");
    own.filter(|event| !ON_THE_GPU.contains(&&*event.point)).collect()
}

/// A chain that is late on a busy machine is asked after, which is no wait.
fn points(calls: &[Event]) -> Vec<&str> {
    calls.iter().map(|event| &*event.point).filter(|&point| point != "stream_query").collect()
}

#[test]
fn a_steady_batch_is_one_launch_its_copies_and_one_signal_with_no_wait() {
    let check = |rig: &Rig| {
        let daemon = rig.daemon(&[]);
        let options = compiled(3).pad(1, &[2]).max_wait(Duration::from_secs(60));
        let clients =
            [daemon.load("double", options), daemon.open("double"), daemon.open("double")];
        let batch = || {
            let submit = |(_, model): &(_, Model)| {
                model.request().input("x", Input::slice(&[1, 2], &[1_f32, 2.])).submit().unwrap()
            };
            let responses = clients.each_ref().map(submit).map(|pending| pending.wait().unwrap());
            assert!(responses.iter().all(|response| floats(response, "y") == [2., 4.]));
            Ok(*responses[0].stats())
        };
        (0..3).for_each(|_| until_replayed(batch));
        for _ in 0..10 {
            let calls = calls_during(rig, &daemon, || assert_eq!(batch().unwrap().batch_size, 3));
            assert_eq!(points(&calls), ["copy", "graph_launch", "copy", "signal"]);
            assert!(
                calls.iter().all(|call| call.thread == "gpu" && call.stream == calls[0].stream)
            );
        }
    };
    on_stand_ins(one_gpu(), check);
    on_cuda_stand_ins(check);
}

#[test]
fn a_steady_call_on_device_tensors_is_one_launch_and_one_signal_and_a_plain_one_binds_nothing() {
    let check = |rig: &Rig| {
        for (replay, expected) in
            [("true", &["graph_launch", "signal"][..]), ("false", &["run", "launch", "signal"])]
        {
            let daemon = rig.daemon(&[]);
            let options = compiled(1).pad(1, &[2]).set("replay", replay);
            let (client, model) = daemon.load("double", options);
            let [x, y] =
                [(); 2].map(|()| OnDevice::floats(&client, rig.gpus()[0], &[1, 2], &[1., 2.]));
            let request = model.request().input("x", &x.view).output_into("y", &y.view);
            let mut prepared = request.prepare().unwrap();
            let mut run = || prepared.run().unwrap().stats().replay;
            (0..3).for_each(|_| eventually("it is steady", || run() != Some(Replay::Pending)));
            let calls = calls_during(rig, &daemon, || _ = run());
            // MIGraphX orders a stream of its own behind ours, and back.
            let is_ours = |&point: &&str| {
                replay == "true" || !["event_record", "stream_wait_event"].contains(&point)
            };
            assert_eq!(points(&calls).into_iter().filter(is_ours).collect::<Vec<_>>(), expected);
        }
    };
    on_stand_ins(one_gpu(), check);
    on_cuda_stand_ins(check);
}

#[test]
fn a_ring_is_read_while_a_batch_is_on_the_gpu_and_an_idle_loop_takes_no_core() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        until_replayed(|| call_double(&model, 1, 2));
        let ((mut raw, mut ring, _region), mut sent) = (Raw::with_rings(&daemon), SENT_WITH_RINGS);
        let row = Infer { shape: &[1, 2], data: Some(&[0; 8]), ..Infer::default() }.frame();
        // The loop polls only when an end is due, and that moment can be missed.
        eventually("a request needs no wake-up", || {
            let hold = rig.machine().inject(Rule::new("signal_runs", Action::Hold));
            raw.send(&row, &[]);
            sent += 1;
            let is_polled = (0..100_000).any(|_| ring.is_polled());
            assert!(ring.push(&row, sent));
            let must_wake = ring.must_wake();
            if must_wake {
                raw.wake();
                sent += 1;
            }
            drop(hold);
            (0..2).for_each(|_| {
                assert!(raw.receive(|it| it.body_as_infer_reply().is_some()).unwrap())
            });
            is_polled && !must_wake
        });
        eventually("the daemon uses no CPU", || {
            let before = process::cpu_use(daemon.pid());
            std::thread::sleep(Duration::from_millis(100));
            process::cpu_use(daemon.pid()) == before
        });
    });
}

#[test]
fn an_endless_loop_holds_up_no_replayed_model() {
    on_cuda_stand_ins(|rig| {
        let daemon = rig.daemon_with_default_slice(|_| {});
        let (_client, model) = daemon.load("double", LoadOptions::new());
        let (_other, spin) = daemon.load("spin", LoadOptions::new().set("batch", "false"));
        until_replayed(|| call_double(&model, 1, 2));
        let runs = count(rig, &daemon, "run");
        let endless =
            spin.request().input("n", Input::slice(&[1], &[1_i64 << 62])).submit().unwrap();
        eventually("the loop runs", || count(rig, &daemon, "run") > runs);
        for _ in 0..20 {
            assert_eq!(call_double(&model, 1, 2).unwrap().replay, Some(Replay::Replayed));
        }
        // Nor a backlog, or a shape that has yet to be captured.
        call_double(&model, 100, 2).unwrap();
        until_replayed(|| call_double(&model, 2, 2));
        assert!(!endless.wait_for(Duration::ZERO).unwrap());
    });
}

#[test]
fn a_light_client_passes_a_flood_on_the_lane_of_high_priority() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (_flood, heavy) = daemon.load("double", compiled(1).pad(1, &[2]));
        let (_light, light) = daemon.load("pair", compiled(1));
        until_replayed(|| call_pair(&light, 1));
        (0..50).for_each(|_| until_replayed(|| call_double(&heavy, 1, 2)));

        let kernels = count(rig, &daemon, "kernel");
        let hold = rig.machine().inject(Rule::new("kernel", Action::Hold).times(1));
        let submit = |_| heavy.request().input("x", Input::slice(&[1, 2], &[1_f32, 2.])).submit();
        let backlog: Vec<_> = (0..8).map(submit).collect();
        eventually("the flood computes", || count(rig, &daemon, "kernel") > kernels);
        daemon.await_queued("double", 6);
        let calls = calls_during(rig, &daemon, || _ = call_pair(&light, 1).unwrap());
        let launch = calls.iter().find(|call| call.point == "graph_launch").unwrap();
        assert!(launch.priority < 0, "{calls:?}");
        drop(hold);
        backlog.into_iter().for_each(|pending| drop(pending.unwrap().wait().unwrap()));
    });
}

#[test]
fn a_large_batch_is_copied_in_while_the_one_before_it_computes() {
    on_stand_ins(one_gpu(), |rig| {
        const LENGTH: usize = 1 << 16;
        let (daemon, machine) = (rig.daemon(&[]), rig.machine());
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[LENGTH]));
        let uploads =
            || machine.events_at("copy_runs").iter().filter(|it| it.detail == "h2d").count();
        let submit = |x: f32| {
            model
                .request()
                .input("x", Input::slice(&[1, LENGTH], &vec![x; LENGTH]))
                .submit()
                .unwrap()
        };
        let check = |pending: [pillion::Pending; 2]| {
            let [first, second] = pending.map(|pending| pending.wait().unwrap());
            assert!(floats(&first, "y") == [2.; LENGTH] && floats(&second, "y") == [6.; LENGTH]);
            [first, second].map(|response| response.stats().replay)
        };
        eventually("two graphs take turns", || {
            let has_both = daemon.model_status("double")["replay"]["graphs"] == 2;
            let hold = machine.inject(Rule::new("signal_runs", Action::Hold));
            let pending = [submit(1.), submit(3.)];
            daemon.await_queued("double", 0);
            drop(hold);
            check(pending) == [Some(Replay::Replayed); 2] && has_both
        });

        let (before, computing) = (uploads(), machine.inject(Rule::new("kernel", Action::Hold)));
        let pending = [submit(1.), submit(3.)];
        eventually("both are copied in", || uploads() == before + 2);
        drop(computing);
        check(pending);
    });
}
