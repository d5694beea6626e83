//! HIP's releases, and the defaults of theirs that do not suit a daemon.

use std::fs;

use pillion::DType;
use pillion_suite::{OnDevice, on_stand_ins};

use crate::*;

/// Has the daemon copy from a client's own allocation to one of the daemon's.
fn copy_on_the_gpu(rig: &Rig, daemon: &Daemon) {
    let (client, model) = daemon.open("identity");
    let x = OnDevice::floats(&client, rig.gpus()[0], &[1], &[3.]);
    let buffer = client.allocate_on(&rig.device(0), 4).unwrap();
    let y = buffer.view(0, DType::Float32, &[1]).unwrap();
    model.request().input("input", &x.view).output_into("output", &y).infer().unwrap();
    assert_eq!(buffer.read(0, 4).unwrap(), 3_f32.to_le_bytes());
}

#[test]
fn memory_is_shared_under_current_releases_and_one_that_is_not_known() {
    for rocm in ["7.14.0", "10.1.0", "11.0.0"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            // This process has loaded no MIGraphX, so it has to find HIP by itself.
            let (root, soname) = (rig.machine().folder(), rig.machine().spec().hip_soname());
            let [linked, core] = ["lib", "core/lib"].map(|it| root.join(it).join(&soname));
            fs::create_dir_all(root.join("core/lib")).unwrap();
            fs::rename(&linked, &core).unwrap();
            rig.device(0);
            fs::rename(core, linked).unwrap();
            copy_on_the_gpu(rig, &rig.daemon(&["builtin:identity"]));
        });
    }
}

#[test]
fn no_wait_spins_in_the_daemon_or_its_children_and_a_clients_flags_are_its_own() {
    on_stand_ins(Spec::new("7.1.1", 2), |rig| {
        let daemon = rig.daemon(&["builtin:identity"]);
        copy_on_the_gpu(rig, &daemon);
        let (_client, model) = daemon.load("pair", compiled(1));
        until_replayed(|| call_pair(&model, 1));
        let by_client = |event: &stand_in_machine::Event| event.pid == std::process::id();
        let (own, others): (Vec<_>, _) =
            rig.machine().events_at("spin").into_iter().partition(by_client);
        assert_eq!(others, []);
        assert!(!own.is_empty() && !rig.machine().events_at("device_flags").iter().any(by_client));
    });
}

#[test]
fn replays_share_no_hardware_queue_with_any_other_stream() {
    for rocm in ["7.1.1", "10.1.0"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon(&[]);
            let (_client, model) = daemon.load("pair", compiled(1).instances(6));
            until_replayed(|| call_pair(&model, 1));
            let of_daemon = |point| {
                let mut events = rig.machine().events_at(point);
                events.retain(|event| event.pid == daemon.pid());
                events
            };
            let streams = of_daemon("stream_create");
            let mut lanes: Vec<_> = streams.iter().filter(|it| it.priority != 0).collect();
            let launches = of_daemon("graph_launch").into_iter().filter(|it| it.thread == "gpu");
            for launch in launches {
                lanes.extend(streams.iter().filter(|it| it.stream == launch.stream));
            }
            assert!(streams.len() >= 9 && !lanes.is_empty(), "{streams:#?}");
            for lane in lanes {
                let sharers = streams.iter().filter(|other| other.detail == lane.detail);
                assert_eq!(sharers.count(), 1, "{streams:#?}");
            }
        });
    }
}
