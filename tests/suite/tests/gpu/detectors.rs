//! Models whose body runs on a GPU, and whose tail runs on the CPU.

use pillion::{DType, ErrorKind};
use pillion_suite::{OnDevice, on_stand_ins};

use crate::*;

const IMAGE: [usize; 4] = [1, 3, 32, 32];

#[track_caller]
fn assert_found(response: &Response, whole: &Model, shape: &[usize], x: &[f32]) {
    let expected = floats(&call(whole, shape, x).unwrap(), "found");
    assert!(!expected.is_empty());
    assert_close(&floats(response, "found"), &expected);
}

#[test]
fn three_clients_share_a_batch_of_the_body_and_each_gets_its_own_rows() {
    on_stand_ins(one_gpu(), |rig| {
        let (daemon, mut random) = (rig.daemon(&[]), fastrand::Rng::with_seed(1));
        let (client, model) = daemon.load("detector", compiled(3).set("max_wait", "'60s'"));
        assert_eq!(model.info().engine, "migraphx");
        assert!(notes(&daemon, "detector").contains("its tail runs on the CPU"));
        let (whole, clients) =
            (on_cpu(&client, "detector"), [(); 3].map(|()| daemon.open("detector")));
        for _ in 0..6 {
            let images = [(); 3].map(|()| random_floats(&mut random, &IMAGE));
            let submit = |((_, model), x): (&(Client, Model), &Vec<f32>)| {
                model.request().input("x", Input::slice(&IMAGE, x)).submit().unwrap()
            };
            let pending: Vec<_> = clients.iter().zip(&images).map(submit).collect();
            for (pending, x) in pending.into_iter().zip(&images) {
                let response = pending.wait().unwrap();
                let pillion::Stats { batch_size, device, fallback, .. } = *response.stats();
                assert_eq!((batch_size, device, fallback), (3, Some(0), None));
                assert_found(&response, &whole, &IMAGE, x);
            }
        }
    });
}

#[test]
fn a_request_of_several_images_on_the_gpu_is_split_for_the_body_and_whole_for_the_tail() {
    on_stand_ins(one_gpu(), |rig| {
        let (daemon, shape) = (rig.daemon(&[]), [5, 3, 32, 32]);
        let (client, model) = daemon.load("detector", compiled(2));
        let x = random_floats(&mut fastrand::Rng::with_seed(2), &shape);
        let images = OnDevice::floats(&client, rig.gpus()[0], &shape, &x);
        let response = model.request().input("x", &images.view).infer().unwrap();
        assert_found(&response, &on_cpu(&client, "detector"), &shape, &x);

        let expected = floats(&response, "found");
        let place =
            OnDevice::empty(&client, rig.gpus()[0], DType::Float32, &[expected.len() / 7, 7]);
        model.request().input("x", &images.view).output_into("found", &place.view).infer().unwrap();
        assert_close(&place.read(), &expected);
    });
}

#[test]
fn requests_outlast_a_reload_and_a_sleep_and_can_be_cancelled() {
    on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("detector", compiled(2).set("max_wait", "'60s'"));
        let x = random_floats(&mut fastrand::Rng::with_seed(3), &IMAGE);
        let submit = || {
            let pending = model.request().input("x", Input::slice(&IMAGE, &x)).submit().unwrap();
            daemon.await_queued("detector", 1);
            pending
        };
        let cancelled = submit();
        cancelled.cancel();
        assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);

        let waiting = submit();
        daemon.load("detector", compiled(1));
        let whole = on_cpu(&client, "detector");
        assert_found(&waiting.wait().unwrap(), &whole, &IMAGE, &x);

        // Loading the other puts it to sleep.
        let sleepy = rig.daemon_with(|it| pillion_suite::configure(it, "model_memory = 0"));
        let (_client, model) = sleepy.load("detector", compiled(1));
        sleepy.load("pair", compiled(1));
        eventually("it sleeps", || sleepy.model_status("detector")["state"] == "asleep");
        assert_found(&call(&model, &IMAGE, &x).unwrap(), &whole, &IMAGE, &x);
    });
}
