//! Device memory that is given up, and what comes in its place.

use std::{fs, thread};

use pillion::raw::{Placement, locate};
use pillion::{DType, ErrorKind};
use pillion_memory::device::Stream;
use pillion_memory::{Runs, Span};
use pillion_suite::{OnDevice, assert_fails, on_each_gpu, on_stand_ins};
use stand_in_machine::{Action, Rule};

use crate::*;

const MIB: usize = 1 << 20;

#[test]
fn allocating_again_takes_no_more_memory_where_the_driver_keeps_what_is_released() {
    // The first keeps the daemon's handle, and the second the client's.
    for rocm in ["6.2.0", "7.0.2"] {
        let mut spec = Spec::new(rocm, 1);
        spec.gpus[0].memory = 8 * MIB;
        on_stand_ins(spec, |rig| {
            let daemon = rig.daemon(&[]);
            let client = daemon.client();
            for size in (1..20).map(|less| MIB - 1000 * less) {
                let buffer = client.allocate_on(&rig.device(0), size).unwrap();
                assert_eq!((buffer.size(), buffer.read(0, 8).unwrap()), (size, vec![0; 8]));
                assert_eq!(buffer.read(size - 8, 8).unwrap(), [0; 8]);
                buffer.write(0, &vec![7; size]).unwrap();
                assert!(buffer.write(size, &[7]).is_err() && buffer.read(size, 1).is_err());
                let beyond = buffer.view(size, DType::UInt8, &[1]);
                assert_fails(beyond, ErrorKind::InvalidRequest, &["do not fit"]);
            }
            assert_eq!(rig.gpus()[0].free_memory().unwrap(), 7 * MIB);
        });
    }
}

#[test]
fn a_dropped_buffer_goes_to_no_other_client_and_not_while_a_view_has_it() {
    on_stand_ins(Spec::new("6.2.0", 1), |rig| {
        let daemon = rig.daemon(&["builtin:identity"]);
        let ((client, model), other) = (daemon.open("identity"), daemon.client());
        let allocate = |client: &Client| {
            let buffer = client.allocate_on(&rig.device(0), 4).unwrap();
            let place = rig.machine().place_of(std::process::id(), buffer.as_ptr().addr());
            (buffer, place.unwrap())
        };
        let (first, place) = allocate(&client);
        first.write(0, &3_f32.to_le_bytes()).unwrap();
        let view = first.view(0, DType::Float32, &[1]).unwrap();
        drop(first);
        let (_second, elsewhere) = allocate(&client);
        assert_ne!(elsewhere, place);
        assert_eq!(floats(&model.request().input("input", &view).infer().unwrap(), "output"), [3.]);

        drop(view);
        assert_ne!(allocate(&other).1, place);
        let (again, same) = allocate(&client);
        assert_eq!(same, place);
        let view = again.view(0, DType::Float32, &[1]).unwrap();
        assert_eq!(floats(&model.request().input("input", &view).infer().unwrap(), "output"), [0.]);
    });
}

#[test]
fn a_buffer_that_is_dropped_stays_until_the_programs_own_work_is_done() {
    on_each_gpu(|rig| {
        let (daemon, gpu) = (rig.daemon(&[]), rig.gpus()[0]);
        let client = daemon.client();
        let buffer = client.allocate_on(&rig.device(0), 4).unwrap();
        buffer.write(0, &[7; 4]).unwrap();
        let (mut stream, fetched) = (Stream::new(gpu).unwrap(), gpu.allocate_pinned(4).unwrap());
        let start = std::ptr::NonNull::new(buffer.as_ptr().cast()).unwrap();
        // SAFETY: dropping the buffer waits for the copy.
        let source = unsafe { Span::borrowed(start, 4, Some(gpu)) };
        stream.copy(&fetched, &source, Runs::one(0, 0, 4)).unwrap();
        // A violation aborts this process, which would leave the daemon running.
        drop(daemon);
        drop(buffer);
        assert_eq!(fetched.to_vec(), [7; 4]);
    });
}

#[test]
fn an_allocation_with_the_handle_of_a_freed_one_gives_its_own_values() {
    on_stand_ins(Spec::new("7.2.4", 1), |rig| {
        // SAFETY: the scenario's only other thread sleeps.
        unsafe { std::env::set_var("STAND_IN_REUSE_ADDRESSES", "1") };
        let (daemon, gpu) = (rig.daemon(&["builtin:identity"]), rig.gpus()[0]);
        let (client, model) = daemon.open("identity");
        let call = |value| {
            let x = OnDevice::floats(&client, gpu, &[1], &[value]);
            let response = model.request().input("input", &x.view).infer().unwrap();
            (floats(&response, "output"), gpu.export(x.span.as_ptr().addr(), 4).unwrap())
        };
        let is_importing = || {
            let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
            let mut names = threads.flat_map(|it| fs::read_to_string(it.path().join("comm")));
            names.any(|name| name == "importer\n")
        };

        let closing = rig.machine().inject(Rule::new("ipc_close", Action::Hold));
        let (_, handle) = call(1.);
        eventually("the daemon closes it", || {
            client.status_json().is_ok() && count(rig, &daemon, "ipc_close") == 1 && !is_importing()
        });
        thread::scope(|scope| {
            let second = scope.spawn(|| call(2.));
            eventually("the daemon has the second", || is_importing() || second.is_finished());
            drop(closing);
            assert_eq!(second.join().unwrap(), (vec![2.], handle));
        });
    });
}

#[test]
fn nor_does_another_connection_of_its_process_keep_the_freed_one_open() {
    on_stand_ins(Spec::new("7.2.4", 1), |rig| {
        // SAFETY: the scenario's only other thread sleeps.
        unsafe { std::env::set_var("STAND_IN_REUSE_ADDRESSES", "1") };
        let (daemon, gpu) = (rig.daemon(&["builtin:identity"]), rig.gpus()[0]);
        let (both, device) = ([(); 2].map(|()| daemon.open("identity")), OnDevice::device(gpu));
        let (mut stream, staged) = (Stream::new(gpu).unwrap(), gpu.allocate_pinned(4).unwrap());
        for round in 0..20_u8 {
            let memory = gpu.allocate(4).unwrap();
            staged.write(0, &[round; 4]).unwrap();
            stream.copy(&memory, &staged, Runs::one(0, 0, 4)).unwrap();
            stream.wait().unwrap();
            let (device, pointer) = (Some(&device), memory.as_ptr());
            let placed = Placement { device, pointer, dtype: DType::UInt8, shape: &[4] };
            let (client, model) = &both[usize::from(round % 2)];
            let x = locate(client, placed).unwrap().unwrap();
            let response = model.request().input("input", &x).infer().unwrap();
            assert_eq!(response.get::<u8>("output").unwrap()[..], [round; 4]);
            drop((x, memory));
            // It is freed on another thread.
            let (freed, wait) = std::sync::mpsc::channel::<()>();
            pillion_memory::device::release(move || drop(freed));
            wait.recv().unwrap_err();
        }
    });
}
