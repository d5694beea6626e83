//! Quotas, reloads and the memory budget, where they differ on a GPU.

use pillion::ErrorKind::Overloaded;
use pillion_suite::{assert_fails, configure, eventually, on_stand_ins};
use stand_in_machine::{Action, Rule};

use crate::*;

#[test]
fn device_memory_has_a_quota_and_memory_beyond_the_pinned_one_is_staged() {
    on_stand_ins(one_gpu(), |rig| {
        let quotas = "quotas.process = { device_bytes = '3 MiB', pinned_bytes = '20 MiB' }";
        let daemon = rig.daemon_with(|command| configure(command, quotas));
        let (first, second, device) = (daemon.client(), daemon.client(), rig.device(0));
        let held = first.allocate_on(&device, 2 << 20).unwrap();
        assert_fails(
            second.allocate_on(&device, 2 << 20),
            Overloaded,
            &["quotas.process.device_bytes"],
        );
        drop(held);
        eventually("it is given back", || second.allocate_on(&device, 2 << 20).is_ok());

        // Each client's arena is a region of 16 MiB.
        let pinned = || daemon.status()["pinned_bytes"].as_u64().unwrap();
        let clients = [(); 2].map(|()| daemon.load("double", compiled(1).pad(1, &[1 << 16])));
        for (client, model) in clients.iter().cycle().take(8) {
            let (x, y) = (
                client.tensor(&[1, 1 << 16], &[2_f32; 1 << 16]).unwrap(),
                client.empty::<f32>(&[1, 1 << 16]).unwrap(),
            );
            assert_eq!(
                floats(&model.request().input("x", x).output_into("y", y).infer().unwrap(), "y"),
                [4.; 1 << 16]
            );
            assert_eq!(pinned(), 16 << 20);
        }
    });
}

#[test]
fn each_program_has_run_before_the_model_is_ready() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        daemon.load("double", compiled(2).pad(1, &[2]));
        assert_eq!(count(rig, &daemon, "kernel"), 2);
    });
}

#[test]
fn the_old_version_keeps_the_gpu_until_the_new_one_has_its_programs() {
    on_stand_ins(one_gpu(), |rig| {
        let (daemon, options) = (rig.daemon(&[]), LoadOptions::new().max_batch(1).pad(1, &[2]));
        let (client, model) = daemon.load("double", options.clone());
        daemon.await_programs("double");
        let compiling = rig.machine().inject(Rule::new("compile", Action::Hold).containing("gpu "));
        std::thread::scope(|scope| {
            let loading =
                scope.spawn(|| client.load(fixture("echo"), &options.name("double")).unwrap());
            eventually("it compiles", || compiles(rig).len() == 2);
            assert_eq!(call_double(&model, 1, 2).unwrap().fallback, None);
            drop(compiling);
            loading.join().unwrap();
        });
        let response = call(&model, &[1, 2], &[1., 2.]).unwrap();
        assert_eq!((floats(&response, "y"), response.stats().fallback), (vec![1., 2.], None));
    });
}

#[test]
fn a_model_that_sleeps_frees_the_gpu_and_wakes_from_the_cache() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon_with(|command| configure(command, "model_memory = '16 MiB'"));
        let free = || daemon.status()["devices"][0]["free_bytes"].as_u64().unwrap();
        let (_client, heavy) = daemon.load("heavy", compiled(1));
        let before = free();
        daemon.load("pair", compiled(1));
        assert_eq!(daemon.model_status("heavy")["state"], "asleep");
        eventually("its weights have left the GPU", || free() > before + (8 << 20));
        assert_eq!(
            floats(&call(&heavy, &[1, 1024], &[3.; 1024]).unwrap(), "y")[..1024],
            [3.; 1024]
        );
        assert_eq!(compiles(rig).len(), 2);
    });
}
