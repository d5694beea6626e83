//! Device memory that cannot be shared, and how shared memory is given back.

use std::os::fd::AsFd;
use std::thread;

use pillion::{DType, ErrorKind, Region};
use pillion_memory::device::Share;
use pillion_suite::{NamedMemory, OnDevice, assert_fails, eventually, on_stand_ins};
use stand_in_machine::{Action, Rule};

use crate::*;

fn register(rig: &Rig, client: &Client) -> pillion::Result<Region> {
    let memory = rig.gpus()[0].allocate(4096).unwrap();
    client.register_device(&rig.device(0), memory.as_ptr().cast(), 4096)
}

#[test]
fn a_handle_that_cannot_be_opened_gets_the_cause_and_a_cure_that_works() {
    on_stand_ins(one_gpu(), |rig| {
        let cases = [
            ("STAND_IN_PID", std::process::id().to_string(), "share one PID namespace"),
            (
                "HSA_ENABLE_IPC_MODE_LEGACY",
                "0".into(),
                "must be the same in the client as in the daemon (0)",
            ),
        ];
        for (variable, value, cure) in cases {
            let daemon = rig.daemon_with(|command| _ = command.env(variable, value));
            let client = daemon.client();
            assert_fails(
                register(rig, &client),
                ErrorKind::InvalidRequest,
                &[cure, "let the daemon allocate"],
            );
            client.allocate_on(&rig.device(0), 8).unwrap().write(0, &[1]).unwrap();
        }
    });
}

#[test]
fn wrong_handles_offsets_and_descriptors_are_refused() {
    for rocm in ["6.2.0", "7.2.4"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon(&["builtin:noop"]);
            let (client, device, gpu) = (daemon.client(), rig.device(0), rig.gpus()[0]);
            let refused = |result: pillion::Result<Region>, words| {
                assert_fails(result, ErrorKind::InvalidRequest, &[words])
            };
            let memory = gpu.allocate(4096).unwrap();
            let (handle, _) = gpu.export(memory.as_ptr().addr(), 4096).unwrap();
            refused(
                client.register_ipc_handle(&device, &[0; 64], 0, 8),
                "cannot open the IPC handle",
            );
            refused(client.register_ipc_handle(&device, &handle, 1 << 30, 8), "do not fit");
            refused(client.register_ipc_handle(&device, &handle, usize::MAX, 8), "do not fit");
            refused(client.register_ipc_handle(&device, &handle, 0, 0), "cannot be empty");
            refused(
                client.register_device(&device, [0_u8; 8].as_ptr().cast(), 8),
                "one allocation of hipMalloc",
            );

            let (_span, Share::Descriptor { file, size }) = gpu.allocate_by_descriptor(8).unwrap()
            else {
                panic!("no descriptor")
            };
            refused(
                client.register_device_fd(&device, file.as_fd(), size + 1, 0, 8),
                "a multiple of",
            );
            refused(client.register_device_fd(&device, file.as_fd(), 2 * size, 0, 8), "do not fit");
            refused(
                client.register_device_fd(
                    &device,
                    std::fs::File::open("/dev/null").unwrap(),
                    size,
                    0,
                    8,
                ),
                "hipMemCreate",
            );
            let rule = rig.machine().inject(Rule::new("map", Action::Fail));
            refused(
                client.register_device_fd(&device, file.as_fd(), size, 0, 8),
                "cannot import the descriptor",
            );
            drop(rule);

            let view = client
                .register_ipc_handle(&device, &handle, 0, 8)
                .unwrap()
                .view(0, DType::UInt8, &[8])
                .unwrap();
            client.model("noop").unwrap().request().input("input", &view).infer().unwrap();
        });
    }
}

#[test]
fn the_daemon_allocates_without_virtual_memory_too_and_a_machine_without_a_gpu_says_so() {
    on_stand_ins(Spec { has_virtual_memory: false, ..one_gpu() }, |rig| {
        let daemon = rig.daemon(&[]);
        assert_eq!(
            daemon.client().allocate_on(&rig.device(0), 8).unwrap().read(0, 8).unwrap(),
            [0; 8]
        );

        let blind = rig.daemon_with(|command| _ = command.env("HIP_VISIBLE_DEVICES", "-1"));
        assert_fails(
            register(rig, &blind.client()),
            ErrorKind::NotFound,
            &["no AMD GPU can be used"],
        );
        assert_eq!(blind.load("pair", LoadOptions::new()).1.info().engine, "onnxruntime");
    });
}

#[test]
fn no_request_waits_while_a_region_is_opened_or_released() {
    on_stand_ins(one_gpu(), |rig| {
        let (daemon, machine) = (rig.daemon(&[]), rig.machine());
        let (client, model) = daemon.load("pair", compiled(1));
        let keeps_answering = || (0..20).for_each(|_| _ = call_pair(&model, 1).unwrap());
        let opening = machine.inject(Rule::new("ipc_open", Action::Hold));
        let region = thread::scope(|scope| {
            let region = scope.spawn(|| register(rig, &client));
            eventually("the daemon opens it", || machine.events_at("ipc_open").len() == 1);
            keeps_answering();
            daemon.client().allocate_on(&rig.device(0), 8).unwrap();
            drop(opening);
            region.join().unwrap()
        });
        let _closing = machine.inject(Rule::new("ipc_close", Action::Hold));
        drop(region);
        keeps_answering();
        eventually("the daemon closes it", || machine.events_at("ipc_close").len() == 1);
        keeps_answering();
        let mut waits =
            machine.events_at("device_sync").into_iter().filter(|event| event.pid == daemon.pid());
        assert!(waits.all(|event| event.thread != "engine" && event.thread != "reader"));
    });
}

#[test]
fn a_client_that_is_killed_during_its_run_harms_nobody_and_leaves_nothing() {
    on_stand_ins(one_gpu(), |rig| {
        if rig.role().is_some() {
            let client = Client::connect().unwrap();
            let (x, buffer) = (
                OnDevice::floats(&client, rig.gpus()[0], &[1, 2], &[1., 2.]),
                client.allocate_on(&rig.device(0), 8).unwrap(),
            );
            let y = buffer.view(0, DType::Float32, &[1, 2]).unwrap();
            client
                .model("double")
                .unwrap()
                .request()
                .input("x", &x.view)
                .output_into("y", &y)
                .infer()
                .unwrap();
            return;
        }
        let (daemon, machine) = (rig.daemon(&[]), rig.machine());
        let free = rig.gpus()[0].free_memory().unwrap();
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        let hold = machine.inject(Rule::new("kernel", Action::Hold));
        let mut peer = rig.peer("victim", &daemon).spawn().unwrap();
        eventually("its kernel runs", || count(rig, &daemon, "kernel") == 1);
        peer.kill().unwrap();
        peer.wait().unwrap();
        eventually("the daemon sees it gone", || {
            daemon.status()["clients"].as_array().unwrap().len() == 2
        });
        assert_eq!((machine.events_at("ipc_close"), machine.events_at("unmap")), (vec![], vec![]));
        drop(hold);
        call_double(&model, 1, 2).unwrap();
        client.unload("double").unwrap();
        eventually("all memory is free again", || rig.gpus()[0].free_memory().unwrap() == free);
    });
}

#[test]
fn pinning_follows_its_settings_and_a_failed_pin_only_costs_a_copy() {
    on_stand_ins(one_gpu(), |rig| {
        let config = rig.machine().folder().join("pillion.toml");
        std::fs::write(&config, "pin_named = true\npinned_memory = '1 MiB'").unwrap();
        let daemon = rig.daemon(&["--config", config.to_str().unwrap()]);
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        let pins = || rig.machine().events_at("pin").len();
        let use_named = |size, until: &dyn Fn(u64) -> bool| {
            let named = NamedMemory::new(size);
            named.write(0, [1_f32, 2.].map(f32::to_le_bytes));
            let region = client.register_named(&named.name(), 0, size).unwrap();
            let [x, y] = [0, 8].map(|offset| region.view(offset, DType::Float32, &[1, 2]).unwrap());
            let copied = || {
                model
                    .request()
                    .input("x", &x)
                    .output_into("y", &y)
                    .infer()
                    .unwrap()
                    .stats()
                    .bytes_copied
            };
            eventually("it is as expected", || until(copied()));
            assert_eq!(named.floats(8, 2), [2., 4.]);
            copied()
        };
        assert_eq!((use_named(2 << 20, &|_| true), pins()), (32, 0));
        assert_eq!((use_named(4096, &|copied| copied == 16), pins()), (16, 1));
        let _rule = rig.machine().inject(Rule::new("pin", Action::Fail));
        assert_eq!((use_named(4096, &|_| pins() == 2), pins()), (32, 2));
    });
}
