//! Replayed graphs give the answers of plain runs.

use std::time::Duration;

use pillion::{DType, Replay};
use pillion_suite::{OnDevice, eventually, on_each_gpu};

use super::{PICTURE, padded, warm_up};
use crate::*;

/// For each input: its name, type, shape and bytes.
type Inputs = Vec<(&'static str, DType, Vec<usize>, Vec<u8>)>;

fn picture(random: &mut fastrand::Rng) -> Inputs {
    let bytes = random_floats(random, &PICTURE).iter().flat_map(|x| x.to_le_bytes()).collect();
    vec![("x", DType::Float32, PICTURE.into(), bytes)]
}

fn sentence(random: &mut fastrand::Rng) -> Inputs {
    let tokens = random.usize(3..=8);
    let inputs = [("input_ids", 1000..30000), ("attention_mask", 1..2), ("token_type_ids", 0..1)];
    let input = |(name, range): (_, std::ops::Range<i64>)| {
        let bytes = (0..tokens).flat_map(|_| random.i64(range.clone()).to_le_bytes()).collect();
        (name, DType::Int64, vec![1, tokens], bytes)
    };
    inputs.map(input).into()
}

fn submit(model: &Model, inputs: &Inputs) -> pillion::Pending {
    let request = inputs.iter().fold(model.request(), |request, (name, dtype, shape, bytes)| {
        request.input(name, Input::bytes(*dtype, shape, bytes))
    });
    request.submit().unwrap()
}

/// The third client's inputs lie on the GPU.
fn three_clients_share_replayed_batches(
    rig: &Rig,
    name: &str,
    options: LoadOptions,
    make: fn(&mut fastrand::Rng) -> Inputs,
) {
    let daemon = rig.daemon(&["--devices", "0"]);
    let first = daemon.load(name, options.max_wait(Duration::from_secs(60)));
    let (reference, output) = (on_cpu(&first.0, name), first.1.info().outputs[0].name.clone());
    if name == "ocr_cls" {
        warm_up(&daemon, &first.1, 3);
    }
    let (second, (client, third)) = (daemon.open(name), daemon.open(name));
    let (mut random, mut replayed) = (fastrand::Rng::with_seed(3), 0);
    eventually("three batches have been replayed", || {
        let inputs = [(); 3].map(|()| make(&mut random));
        let upload = |(_, dtype, shape, bytes): &(_, _, Vec<_>, Vec<u8>)| {
            OnDevice::empty(&client, rig.gpus()[0], *dtype, shape).holding([bytes.clone()])
        };
        let tensors: Vec<_> = inputs[2].iter().map(upload).collect();
        let on_gpu = (inputs[2].iter().zip(&tensors))
            .fold(third.request(), |request, ((name, ..), it)| request.input(name, &it.view));
        let pending =
            [submit(&first.1, &inputs[0]), submit(&second.1, &inputs[1]), on_gpu.submit().unwrap()];
        let responses = pending.map(|pending| pending.wait().unwrap());
        for (response, inputs) in responses.iter().zip(&inputs) {
            assert_eq!((response.stats().batch_size, response.stats().fallback), (3, None));
            let expected = submit(&reference, inputs).wait().unwrap();
            assert_close(&floats(response, &output), &floats(&expected, &output));
        }
        let is_replayed = |response: &Response| response.stats().replay == Some(Replay::Replayed);
        replayed += usize::from(responses.iter().all(is_replayed));
        assert_eq!(replay_reason(&daemon, name), "null");
        replayed == 3
    });
}

#[test]
fn minilm_is_right_for_three_clients_in_shared_replayed_batches() {
    on_each_gpu(|rig| {
        three_clients_share_replayed_batches(rig, "minilm", padded(3, &[8]), sentence)
    });
}

#[test]
fn a_convolutional_model_is_right_for_three_clients_in_shared_replayed_batches() {
    on_each_gpu(|rig| {
        let options = LoadOptions::new().max_batch(3);
        three_clients_share_replayed_batches(rig, "ocr_cls", options, picture);
    });
}

#[test]
fn a_lone_call_on_the_same_device_tensors_is_replayed_in_place_whatever_lay_there_before() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) = daemon.load("double", padded(1, &[64]));
        let (gpu, mut random) = (rig.gpus()[0], fastrand::Rng::with_seed(4));
        // The driver may give each pair the addresses of the one before.
        for _ in 0..3 {
            let [x, y] = [(); 2].map(|()| OnDevice::empty(&client, gpu, DType::Float32, &[1, 64]));
            let request = model.request().input("x", &x.view).output_into("y", &y.view);
            let mut prepared = request.prepare().unwrap();
            let mut call = || {
                let values = random_floats(&mut random, &[64]);
                x.start_writing(values.iter().map(|value| value.to_le_bytes())).wait().unwrap();
                let stats = *prepared.run()?.stats();
                assert_eq!((y.read(), stats.bytes_copied), (doubled(&values), 0));
                assert_eq!(x.read(), values);
                Ok(stats)
            };
            until_replayed(&mut call);
            (0..3).for_each(|_| assert_eq!(call().unwrap().replay, Some(Replay::Replayed)));
        }
    });
}

#[test]
fn graphs_of_many_buckets_and_outputs_stay_right_among_each_other_and_plain_runs() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (_client, model) = daemon.load("pair", compiled(4));
        let (reference, mut random) =
            (on_cpu(&daemon.client(), "pair"), fastrand::Rng::with_seed(5));
        let mut replayed = 0;
        eventually("many calls have been replayed", || {
            let mut send = |_| {
                let shape = [random.usize(1..6), 3];
                let [a, b] = [(); 2].map(|()| random_floats(&mut random, &shape));
                let output = random.choice(["sum", "mixed"]).unwrap();
                let pending = [&model, &reference].map(|model| {
                    let request = model.request().input("a", Input::slice(&shape, &a));
                    request.input("b", Input::slice(&shape, &b)).output(output).submit().unwrap()
                });
                (pending, output)
            };
            for (pending, output) in (0..3).map(&mut send).collect::<Vec<_>>() {
                let [actual, expected] = pending.map(|pending| pending.wait().unwrap());
                assert_close(&floats(&actual, output), &floats(&expected, output));
                replayed += usize::from(actual.stats().replay == Some(Replay::Replayed));
            }
            replayed >= 40
        });
        assert_eq!(replay_reason(&daemon, "pair"), "null");
    });
}

#[test]
fn control_flow_and_random_numbers_are_never_replayed_and_status_says_why() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let fixed = |name| {
            let loaded = daemon.load(name, LoadOptions::new().set("batch", "false"));
            (0..3).for_each(|_| drop(call(&loaded.1, &[1, 4], &[1.; 4]).unwrap()));
            daemon.await_programs(name);
            loaded
        };
        let ((_client, branch), (_other, noise)) = (fixed("branch"), fixed("noise"));
        let mut draws = Vec::new();
        for sign in [1., -1.].repeat(4) {
            let response = call(&branch, &[1, 4], &[sign; 4]).unwrap();
            assert_eq!(floats(&response, "y"), [2. * sign; 4]);
            assert_eq!(response.stats().replay, Some(Replay::Unsupported));
            let draw = floats(&call(&noise, &[1, 4], &[0.; 4]).unwrap(), "y");
            assert!(!draws.contains(&draw));
            draws.push(draw);
        }
        let status = daemon.command(&["status"]).output().unwrap().stdout;
        let status = String::from_utf8(status).unwrap();
        assert!(status.contains("not replayed: it has control flow (If)"), "{status}");
        // MIGraphX would draw only once, so the CPU has it there.
        let why = if rig.api == "hip" { notes } else { replay_reason };
        assert!(why(&daemon, "noise").contains("RandomUniformLike"));
    });
}
