//! What the scheduler makes of models whose times are known, as those of providers that sleep are.

use pillion::BatchReason;
use pillion::ErrorKind::{DeadlineExceeded, ModelError};

use crate::*;

const RUN: Duration = Duration::from_millis(20);

/// A daemon with the default slice, and `f`, which takes up to 8 rows and fails on -1.
fn sleeper(time: fn(u32) -> Duration) -> (Daemon, Serving, Counter) {
    let (daemon, batches) = (Daemon::start_with(|_| ()), Counter::default());
    let counter = batches.clone();
    let serving = Serving::batches(&daemon.client(), "f", &rows().max_batch(8), move |batch| {
        let x = batch.input::<f32>("x")?;
        counter.add();
        std::thread::sleep(time(x.len() as u32));
        if x.contains(&-1.) { Err("minus one is unlucky".into()) } else { map(batch, |x| x + 1.) }
    });
    (daemon, serving, batches)
}

#[track_caller]
fn batch_size(pending: Pending, sent: f32) -> u32 {
    let response = pending.wait().unwrap();
    assert_eq!(floats(&response, "y"), [sent + 1.]);
    response.stats().batch_size
}

#[test]
fn a_model_that_takes_twice_the_slice_for_any_batch_is_batched_across_clients() {
    let (daemon, _serving, _) = sleeper(|_| RUN);
    let models = [(); 2].map(|()| daemon.open("f").1);
    // On a busy machine, the first runs can be mismeasured.
    eventually("most requests are in full batches", || {
        let all: Vec<_> = (0..48).map(|at| (submit(&models[at % 2], &[at as f32]), at)).collect();
        let sizes = all.into_iter().map(|(pending, at)| batch_size(pending, at as f32));
        sizes.filter(|&rows| rows == 8).count() >= 40
    });
}

#[test]
fn batches_are_full_again_after_one_has_failed() {
    let (daemon, _serving, _) = sleeper(|_| RUN);
    let (_client, model) = daemon.open("f");
    let mut all: Vec<_> =
        (0..24).map(|at| submit(&model, &[if at == 5 { -1. } else { 1. }])).collect();
    assert_fails(all.remove(5).wait(), ModelError, &["unlucky"]);
    let sizes: Vec<_> = all.into_iter().map(|pending| batch_size(pending, 1.)).collect();
    assert!(sizes[5..].contains(&8), "{sizes:?}");
}

#[test]
fn while_clients_compete_a_model_whose_time_grows_with_its_rows_is_cut() {
    let (daemon, _serving, _) = sleeper(|rows| rows * RUN);
    let models = [(); 2].map(|()| daemon.open("f").1);
    let call = |model: &Model| {
        let request = model.request().input("x", Input::slice(&[4, 1], &[1_f32; 4]));
        let response = request.infer().unwrap();
        assert_eq!(floats(&response, "y"), [2.; 4]);
        (response.stats().batch_size, response.stats().batch_reason)
    };
    assert_eq!(call(&models[0]).0, 4);
    eventually("it is capped, and status says why", || {
        models.each_ref().map(call) == [(1, BatchReason::Capped); 2]
            && daemon.model_status("f")["not_batching"].to_string().contains("`slice`")
    });
}

#[test]
fn a_request_that_cannot_meet_its_deadline_is_refused_and_never_runs() {
    let (daemon, _serving, batches) = sleeper(|_| RUN);
    let (_client, model) = daemon.open("f");
    let send = |rows: usize| {
        let x = vec![1_f32; rows];
        model.request().input("x", Input::slice(&[rows, 1], &x)).timeout(1000 * RUN).infer()
    };
    (0..8).for_each(|_| drop(send(1).unwrap()));
    assert_fails(send(16_000), DeadlineExceeded, &["cannot be met", "its run takes at least"]);
    assert_eq!(batches.get(), 8);
    assert_eq!(floats(&send(16).unwrap(), "y"), [2.; 16]);
}
