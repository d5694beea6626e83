//! Which GPU a model and a request go to.

use pillion::{DType, ErrorKind};
use pillion_suite::{OnDevice, assert_fails, eventually, on_stand_ins};
use serde_json::json;
use stand_in_machine::{Action, Rule};

use crate::*;

fn with_memory(mebibytes: &[usize]) -> Spec {
    let mut spec = Spec::new("7.1.1", mebibytes.len());
    spec.gpus.iter_mut().zip(mebibytes).for_each(|(gpu, size)| gpu.memory = size << 20);
    spec
}

#[test]
fn instances_go_where_most_memory_is_free() {
    on_stand_ins(with_memory(&[200, 70, 210]), |rig| {
        let daemon = rig.daemon(&[]);
        let place = |name: &str, options: LoadOptions| {
            daemon.client().load(fixture("heavy"), &options.name(name)).unwrap();
            daemon.model_status(name)["devices"].take()
        };
        assert_eq!(place("first", compiled(1).instances(1)), json!([2]));
        assert_eq!(place("second", compiled(1).instances(1)), json!([0]));
        assert_eq!(place("everywhere", compiled(1)), json!([2, 0]));
        assert_eq!(place("three", compiled(1).instances(3)), json!([2, 0, 2]));
    });
}

#[test]
fn a_full_gpu_fails_that_load_or_request_only_and_nothing_lands_in_host_memory() {
    on_stand_ins(with_memory(&[110]), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[4, 1 << 20]));
        let too_many = client.load(fixture("heavy"), &compiled(1).instances(4));
        assert_fails(too_many, ErrorKind::Overloaded, &["needs 80.0", "free"]);
        assert_fails(
            client.allocate_on(&rig.device(0), 1 << 30),
            ErrorKind::Overloaded,
            &["out of memory"],
        );

        call_double(&model, 1, 4).unwrap();
        let free = rig.gpus()[0].free_memory().unwrap();
        let hog = rig.gpus()[0].allocate(free - (1 << 20)).unwrap();
        assert_fails(call_double(&model, 1, 1 << 20), ErrorKind::Overloaded, &["out of memory"]);
        assert_fails(client.load(fixture("pair"), &compiled(1)), ErrorKind::Overloaded, &["free"]);
        call_double(&model, 1, 4).unwrap();
        drop(hog);
        call_double(&model, 1, 1 << 20).unwrap();
        assert_eq!(rig.machine().events_at("host_fallback"), []);
    });
}

#[test]
fn a_gpu_that_fills_during_a_compile_fails_the_load() {
    on_stand_ins(with_memory(&[110]), |rig| {
        let hold = rig.machine().inject(Rule::new("compile", Action::Hold).containing("gpu"));
        let daemon = rig.daemon(&[]);
        std::thread::scope(|scope| {
            let load = scope.spawn(|| daemon.client().load(fixture("heavy"), &compiled(1)));
            eventually("the compile starts", || compiles(rig).len() == 1);
            let _hog = rig.gpus()[0].allocate(60 << 20).unwrap();
            drop(hold);
            assert_fails(load.join().unwrap(), ErrorKind::Overloaded, &["free"]);
        });
        assert_eq!(rig.machine().events_at("host_fallback"), []);
    });
}

#[test]
fn host_requests_go_to_the_gpu_that_is_least_busy_with_any_model() {
    on_stand_ins(Spec::new("7.1.1", 2), |rig| {
        let daemon = rig.daemon(&[]);
        let ((client, slow), (_other, model)) =
            (daemon.load("double", compiled(1).pad(1, &[2])), daemon.load("pair", compiled(1)));
        for (busy, free) in [(0, 1), (1, 0)] {
            let x = OnDevice::floats(&client, rig.gpus()[busy], &[1, 2], &[1., 2.]);
            let kernels = count(rig, &daemon, "kernel");
            let hold = rig.machine().inject(Rule::new("kernel", Action::Hold).times(1));
            let pending = slow.request().input("x", &x.view).submit().unwrap();
            eventually("its kernel runs", || count(rig, &daemon, "kernel") > kernels);
            assert_eq!(call_pair(&model, 1).unwrap().device, Some(free));
            drop(hold);
            assert_eq!(pending.wait().unwrap().stats().device, Some(busy as u32));
        }
    });
}

#[test]
fn a_gpu_is_known_by_its_address_whatever_its_number() {
    on_stand_ins(Spec::new("7.1.1", 3), |rig| {
        let addresses: Vec<_> =
            (0..3).map(|number| rig.device(number).pci_address().to_owned()).collect();
        let daemon = rig.daemon_with(|command| {
            command
                .env("HIP_VISIBLE_DEVICES", "2,0,1")
                .args(["--devices", &format!("0,{}", addresses[1].to_uppercase())]);
        });
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]));
        for (ours, its) in [(2, 0), (1, 2)] {
            let x = OnDevice::floats(&client, rig.gpus()[ours], &[1, 2], &[1., 2.]);
            assert_eq!(
                model.request().input("x", &x.view).infer().unwrap().stats().device,
                Some(its)
            );
            assert_eq!(rig.machine().events_at("launch").last().unwrap().device, Some(ours));
        }
        assert_fails(
            client.allocate_on(&rig.device(0), 8),
            ErrorKind::NotFound,
            &[&addresses[0], "--devices"],
        );

        let missing =
            rig.command(&["serve", "--devices", "7", "--socket", "never"]).output().unwrap();
        assert!(String::from_utf8(missing.stderr).unwrap().contains("`devices` names GPU 7"));
    });
}

#[test]
fn tensors_on_a_gpu_without_an_instance_are_copied_across() {
    on_stand_ins(with_memory(&[200, 100]), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", compiled(1).pad(1, &[2]).instances(1));
        let (x, y) = (
            OnDevice::floats(&client, rig.gpus()[1], &[1, 2], &[1., 2.]),
            OnDevice::empty(&client, rig.gpus()[1], DType::Float32, &[1, 2]),
        );
        let stats =
            *model.request().input("x", &x.view).output_into("y", &y.view).infer().unwrap().stats();
        assert_eq!((y.read(), stats.device, stats.bytes_copied), (vec![2., 4.], Some(0), 4 * 8));
    });
}

#[test]
fn an_integrated_gpu_serves_only_if_it_is_named_or_alone() {
    on_stand_ins(Spec::new("7.2.4", 2).with_integrated(0), |rig| {
        for (visible, arguments, used) in
            [("0,1", &[][..], 1), ("0,1", &["--devices", "0"], 0), ("0", &[], 0)]
        {
            let daemon = rig.daemon_with(|command| {
                command.env("HIP_VISIBLE_DEVICES", visible).args(arguments);
            });
            let (_client, model) = daemon.load("pair", compiled(1));
            assert_eq!(daemon.model_status("pair")["devices"], json!([used]));
            assert_eq!(call_pair(&model, 1).unwrap().device, Some(used));
            assert_eq!(daemon.log().contains("is an integrated GPU"), used == 1);
        }
    });
}

#[test]
fn with_the_flags_of_the_rocm_overlays_a_daemon_whose_gpu_is_unusable_does_not_start() {
    let overlay = pillion_suite::repository().join("deploy/kubernetes/rocm/gpu/kustomization.yaml");
    let overlay = std::fs::read_to_string(overlay).unwrap();
    let added = overlay.lines().filter_map(|line| line.split_once("/args/-, value: "));
    let flags: Vec<_> = added.map(|(_, flag)| flag.trim_end_matches(" }")).collect();
    // Each patch that gives a GPU gives the same flag.
    assert_eq!(flags.len(), overlay.matches("amd.com/gpu").count());
    assert!(flags.iter().all(|flag| *flag == flags[0]));
    on_stand_ins(Spec::new("7.1.1", 0), |rig| {
        let arguments = ["serve", flags[0], "--socket", "never", "--idle-exit", "1ms"];
        let output = rig.command(&arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains("no AMD GPU can be used"), "{said}");
    });
}
