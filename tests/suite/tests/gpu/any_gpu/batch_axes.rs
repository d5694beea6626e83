//! Rows on other axes than the first, and an input with none, on a GPU.

use std::time::Duration;

use pillion::DType;
use pillion_suite::{OnDevice, on_each_gpu};

use crate::*;

const WIDTH: usize = 3;

/// Sends requests of these rows and gains at once to the `stateful` fixture, each with its state
/// and the place for the next on the host or on the GPU, and checks their answers.
fn send(
    (rig, client, model): (&Rig, &Client, &Model),
    random: &mut fastrand::Rng,
    requests: &[(usize, f32)],
) -> Vec<pillion::Stats> {
    let submit = |&(rows, gain): &(usize, f32)| {
        let shape = [2, rows, WIDTH];
        let (x, state) = (random_floats(random, &shape[1..]), random_floats(random, &shape));
        let next: Vec<_> = state.iter().zip(x.iter().cycle()).map(|(a, b)| a + b * gain).collect();
        let gpu = rig.gpus()[0];
        let from = random.bool().then(|| OnDevice::floats(client, gpu, &shape, &state));
        let to = random.bool().then(|| OnDevice::empty(client, gpu, DType::Float32, &shape));
        let (state, gains) = (&state, [gain]);
        let request = (model.request().input("x", Input::slice(&shape[1..], &x)))
            .input(
                "state",
                from.as_ref().map_or(Input::slice(&shape, state), |it| (&it.view).into()),
            )
            .input("gain", Input::slice(&[], &gains))
            .output("y");
        let request = match &to {
            Some(to) => request.output_into("next", &to.view),
            None => request.output("next"),
        };
        let y: Vec<_> = x.iter().map(|x| x * gain).collect();
        (request.submit().unwrap(), y, next, to, from)
    };
    let sent: Vec<_> = requests.iter().map(submit).collect();
    let answers = sent.into_iter().map(|(pending, y, next, to, _from)| {
        let response = pending.wait().unwrap();
        assert_close(&floats(&response, "y"), &y);
        assert_close(&to.map_or_else(|| floats(&response, "next"), |it| it.read()), &next);
        *response.stats()
    });
    answers.collect()
}

#[test]
fn states_in_any_place_share_replayed_batches_where_their_gains_are_equal() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) =
            daemon.load("stateful", compiled(4).max_wait(Duration::from_secs(60)));
        let (mut random, mut replayed) = (fastrand::Rng::with_seed(1), 0);
        eventually("twenty requests have been replayed", || {
            let requests = [(1, 2.0), (6, 3.0), (3, 2.0), (2, 3.0)];
            for stats in send((rig, &client, &model), &mut random, &requests) {
                assert_eq!((stats.batch_size, stats.fallback), (4, None));
                replayed += usize::from(stats.replay == Some(Replay::Replayed));
            }
            replayed >= 20
        });
    });
}

#[test]
fn a_batch_is_filled_up_to_its_bucket_along_each_tensors_own_axis() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) = daemon.load("stateful", compiled(8));
        let mut random = fastrand::Rng::with_seed(2);
        for rows in [3, 5, 1, 7, 11] {
            let stats = send((rig, &client, &model), &mut random, &[(rows, 2.0)])[0];
            assert!(stats.device.is_some() && stats.fallback.is_none());
        }
    });
}

#[test]
fn a_request_whose_unbatched_input_lies_on_a_gpu_runs_alone() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) =
            daemon.load("stateful", compiled(4).max_wait(Duration::from_secs(60)));
        let gain = OnDevice::floats(&client, rig.gpus()[0], &[], &[2.0]);
        let response = (model.request().input("x", Input::slice(&[1, WIDTH], &[1.0_f32; WIDTH])))
            .input("state", Input::slice(&[2, 1, WIDTH], &[5.0_f32; 2 * WIDTH]))
            .input("gain", &gain.view)
            .infer()
            .unwrap();
        assert_eq!(floats(&response, "next"), [7.0; 2 * WIDTH]);
        assert_eq!(response.stats().batch_reason, pillion::BatchReason::Unbatched);
    });
}
