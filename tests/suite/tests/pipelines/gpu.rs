//! Tensors that stay on a GPU between steps.

use pillion::LoadOptions;
use pillion_suite::{OnDevice, Rig, eventually, on_each_gpu};

use crate::*;

/// The bytes of each copy to or from the host that `action` causes. Empty on a real GPU.
fn host_copies(rig: &Rig, action: impl FnOnce()) -> Vec<usize> {
    let copies = || rig.stand_ins().map(|machine| machine.events_at("copy")).unwrap_or_default();
    let before = copies().len();
    action();
    copies()[before..]
        .iter()
        .filter(|copy| !copy.detail.starts_with("d2d"))
        .map(|copy| copy.bytes)
        .collect()
}

fn load_pair(daemon: &Daemon, name: &str, options: LoadOptions) {
    let options = options.name(name).instances(1).set("fallback", "false");
    daemon.client().load(pillion_suite::fixture("pair"), &options).unwrap();
    daemon.await_programs(name);
}

const TWICE: &str = "inputs = ['x']\noutputs.y = 'second.sum'\n[steps]\nfirst.inputs = { a = 'x', b = 'x' }\n\
                     second.inputs = { a = 'first.sum', b = 'first.sum' }\n";

#[test]
fn any_gpu_passes_a_tensor_between_two_steps_with_no_copy_to_the_host() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        for name in ["first", "second"] {
            load_pair(&daemon, name, LoadOptions::new().max_batch(1));
        }
        let client = daemon.client();
        let model = client.load_pipeline("p", TWICE).unwrap();
        let x = OnDevice::floats(&client, rig.gpus()[0], &[1, 3], &[1., 2., 3.]);
        let y = OnDevice::empty(&client, rig.gpus()[0], DType::Float32, &[1, 3]);
        let copies = host_copies(rig, || {
            let response =
                model.request().input("x", &x.view).output_into("y", &y.view).infer().unwrap();
            assert_eq!(response.stats().bytes_copied, 0);
            assert!(response.steps().iter().all(|step| step.stats.device == Some(0)));
        });
        assert_eq!((copies, y.read()), (vec![], vec![4., 8., 12.]));

        // From the host: the two inputs go up, and the answer comes down.
        eventually("no graph is being proven", || {
            let copies =
                host_copies(rig, || assert_eq!(call(&model, &[3., 2., 1.]), [12., 8., 4.]));
            rig.stand_ins().is_none() || copies == [12; 3]
        });
    });
}

#[test]
fn any_gpu_keeps_a_shared_batch_there_too() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        for name in ["first", "second"] {
            load_pair(&daemon, name, LoadOptions::new().max_batch(2).max_wait(PATIENCE));
        }
        daemon.client().load_pipeline("p", TWICE).unwrap();
        let callers = [1., 2.].map(|value| {
            let ((client, model), gpu) = (daemon.open("p"), rig.gpus()[0]);
            let x = OnDevice::floats(&client, gpu, &[1, 3], &[value; 3]);
            (model, x, OnDevice::empty(&client, gpu, DType::Float32, &[1, 3]))
        });
        let copies = host_copies(rig, || {
            let pending = callers.each_ref().map(|(model, x, y)| {
                model.request().input("x", &x.view).output_into("y", &y.view).submit().unwrap()
            });
            for response in pending.map(Pending::wait) {
                assert!(response.unwrap().steps().iter().all(|step| step.stats.batch_size == 2));
            }
        });
        assert_eq!((copies, callers.map(|(.., y)| y.read())), (vec![], [vec![4.; 3], vec![8.; 3]]));
    });
}
