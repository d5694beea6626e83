use pillion::ErrorKind::{DeadlineExceeded, ModelError};
use pillion::{BatchReason, LoadOptions};
use pillion_suite::fixture;

use crate::*;

fn cached(offer: Offer) -> Offer {
    offer.set("cache", "'1 MiB'")
}

#[track_caller]
fn is_hit(model: &Model, row: &[f32], expected: f32) -> bool {
    let response = request(model, row).infer().unwrap();
    assert_eq!(floats(&response, "y"), vec![expected; row.len()]);
    response.stats().batch_reason == BatchReason::Cached
}

#[test]
fn answers_are_kept_by_content_within_a_size_until_a_reload() {
    let daemon = Daemon::start(&[]);
    let options = LoadOptions::new().name("m").set("cache", "'100 KiB'");
    let client = daemon.client();
    let model = client.load(fixture("double"), &options).unwrap();
    let hits = |values: &[f32]| {
        values.iter().map(|&x| is_hit(&model, &[x; 10_000], 2. * x)).collect::<Vec<_>>()
    };
    assert_eq!(hits(&[1., 2., 1., 3., 1., 2.]), [false, false, true, false, true, false]);
    assert!(is_hit(&daemon.open("m").1, &[2.; 10_000], 4.));
    assert!(
        (80_000..=102_400).contains(&daemon.model_status("m")["cached_bytes"].as_u64().unwrap())
    );
    let reshaped =
        model.request().input("x", Input::slice(&[2, 5000], &[2_f32; 10_000])).infer().unwrap();
    assert_eq!(reshaped.get::<f32>("y").unwrap().shape(), [2, 5000]);
    assert_eq!([(); 2].map(|()| is_hit(&model, &[1.; 30_000], 2.)), [false; 2]);

    client.load(fixture("double"), &options).unwrap();
    assert_eq!(daemon.model_status("m")["cached_bytes"], 0);
    assert_eq!(hits(&[2., 2.]), [false, true]);
    client.load(fixture("echo"), &options).unwrap();
    assert!(!is_hit(&model, &[2.; 10_000], 2.));
}

#[test]
fn a_request_gets_the_outputs_that_it_asked_for() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("pair", LoadOptions::new().set("cache", "'1 MiB'"));
    let row = || Input::slice(&[1, 3], &[1_f32, 2., 3.]);
    let both = || model.request().input("a", row()).input("b", row());
    for _ in 0..2 {
        let mixed = both().output("mixed").infer().unwrap();
        let sum = both().output_into("sum", client.empty::<f32>(&[1, 3]).unwrap()).infer().unwrap();
        assert_eq!(
            (floats(&mixed, "mixed"), floats(&sum, "sum")),
            (vec![19., -5.], vec![2., 4., 6.])
        );
    }
    assert_eq!(daemon.model_status("pair")["requests"], 2);
}

#[test]
fn identical_requests_run_once_and_outlast_the_first() {
    let daemon = Daemon::start(&[]);
    let gate = Gate::new(&daemon.client(), "f", &cached(rows()));
    let [(first, first_model), (second, model)] = [(); 2].map(|()| daemon.open("f"));
    let ahead = submit(&model, &[0.]);
    gate.await_batch();
    let _leader = submit(&first_model, &[1.]);
    daemon.await_queued("f", 1);
    let followers = [(); 3].map(|()| submit(&model, &[1.]));
    assert_fails(
        request(&model, &[1.]).timeout(Duration::from_millis(50)).infer(),
        DeadlineExceeded,
        &[],
    );
    let lone = submit(&model, &[2.]);
    daemon.await_queued("f", 2);
    lone.cancel();
    first.close();
    synchronise(&second);
    daemon.await_queued("f", 1);
    gate.open();
    assert_eq!(gate.pass(), [1.]);
    assert_eq!(followers.map(|it| floats(&it.wait().unwrap(), "y")), [[2.]; 3]);
    ahead.wait().unwrap();
    assert_eq!(daemon.model_status("f")["batches"], 2);
}

#[test]
fn a_client_that_changes_its_input_poisons_nothing() {
    let daemon = Daemon::start(&[]);
    let gate = Gate::new(&daemon.client(), "f", &cached(rows()));
    let (client, model) = daemon.open("f");
    let _ahead = submit(&model, &[0.]);
    gate.await_batch();
    let (file, memory) = pillion_memory::Region::create(4096).unwrap();
    let view =
        client.register_memfd(file, 0, 4096).unwrap().view(0, DType::Float32, &[1, 1]).unwrap();
    memory.write(0, &1_f32.to_le_bytes()).unwrap();
    let pending = model.request().input("x", &view).submit().unwrap();
    daemon.await_queued("f", 1);
    memory.write(0, &666_f32.to_le_bytes()).unwrap();
    gate.open();
    assert_eq!(gate.pass(), [1.]);
    pending.wait().unwrap();
    assert!(is_hit(&daemon.open("f").1, &[1.], 2.));
}

#[test]
fn a_failure_is_not_kept() {
    let daemon = Daemon::start(&[]);
    let mut has_failed = false;
    let _serving = Serving::batches(&daemon.client(), "f", &cached(rows()), move |batch| {
        if std::mem::replace(&mut has_failed, true) {
            map(batch, |x| x)
        } else {
            Err("not yet".into())
        }
    });
    let (_client, model) = daemon.open("f");
    assert_fails(request(&model, &[1.]).infer(), ModelError, &["not yet"]);
    assert_eq!([(); 2].map(|()| is_hit(&model, &[1.], 1.)), [false, true]);
}

#[test]
fn a_new_provider_empties_the_caches_of_steps_and_pipelines() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let old = Serving::map(&client, "f", &rows(), |x| x + 1.);
    let of_step = client
        .load_pipeline("step", &chain(&["f"]).replace("'f',", "'f', cache = '1 MiB',"))
        .unwrap();
    client.load_pipeline("inner", &chain(&["f"])).unwrap();
    let of_whole =
        client.load_pipeline("whole", &format!("cache = '1 MiB'\n{}", chain(&["inner"]))).unwrap();
    let check = |expected| {
        for model in [&of_step, &of_whole] {
            assert_eq!([(); 2].map(|()| is_hit(model, &[1.], expected)), [false, true]);
        }
    };
    check(2.);
    assert_eq!(daemon.model_status("f")["requests"], 2);
    let _new = Serving::map(&client, "f", &rows(), |x| x + 2.);
    drop(old);
    eventually("the old one has gone", || daemon.model_status("f")["instances"] == 1);
    check(3.);
}
