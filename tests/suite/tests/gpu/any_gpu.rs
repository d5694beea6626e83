//! What must hold on every GPU, a real one too.

mod batch_axes;
mod replay;

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::time::Duration;

use pillion::{Client, DType, ErrorKind, Input, LoadOptions, Model};
use pillion_memory::device::{Gpu, Share};
use pillion_suite::{
    Daemon, NamedMemory, OnDevice, Rig, assert_fails, eventually, on_each_gpu, repository,
};
use stand_in_machine::{Action, Rule};

use crate::*;

const PICTURE: [usize; 4] = [1, 3, 48, 192];

/// Gets `ocr_cls` a program for so many rows, as its free axes have no `pad`.
fn warm_up(daemon: &Daemon, model: &Model, rows: usize) {
    let shape = [rows, 3, 48, 192];
    (0..3).for_each(|_| drop(call(model, &shape, &vec![0.0; shape.iter().product()]).unwrap()));
    daemon.await_programs("ocr_cls");
}

fn padded(rows: u32, buckets: &[usize]) -> LoadOptions {
    compiled(rows).pad(1, buckets)
}

#[test]
fn a_lone_device_request_copies_nothing_and_the_engine_gets_the_clients_own_memory() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("ocr_cls", LoadOptions::new());
        warm_up(&daemon, &model, 1);
        let (picture, name) = (
            random_floats(&mut fastrand::Rng::with_seed(1), &PICTURE),
            &model.info().outputs[0].name,
        );
        let expected =
            floats(&call(&on_cpu(&client, "ocr_cls"), &PICTURE, &picture).unwrap(), name);
        for &gpu in rig.gpus() {
            let (x, y) = (
                OnDevice::floats(&client, gpu, &PICTURE, &picture),
                OnDevice::empty(&client, gpu, DType::Float32, &[1, 2]),
            );
            let copies = || rig.stand_ins().map(|machine| machine.events_at("copy").len());
            let before = copies();
            let stats = *model
                .request()
                .input("x", &x.view)
                .output_into(name, &y.view)
                .infer()
                .unwrap()
                .stats();
            assert_eq!(
                (stats.bytes_copied, stats.fallback, stats.device),
                (0, None, Some(gpu.description().ordinal as u32))
            );
            assert_eq!(copies(), before);
            assert_close(&y.read(), &expected);
            if let Some(machine) = rig.stand_ins() {
                let ours = [&x, &y].map(|tensor| {
                    machine.place_of(std::process::id(), tensor.span.as_ptr().addr())
                });
                assert!(ours[0].is_some());
                assert_eq!(machine.events_at("launch").last().unwrap().places[..2], ours);
            }
        }
    });
}

/// Sends one picture or sentence of its own, from a GPU or from the host, and checks the answer.
fn join_a_batch_of_three(client: &Client, name: &str, seed: u64, gpu: Option<Gpu>) {
    let (model, mut random) = (client.model(name).unwrap(), fastrand::Rng::with_seed(seed));
    let tokens = 4 + seed as usize;
    let inputs: Vec<(&str, DType, Vec<usize>, Vec<u8>)> = if name == "minilm" {
        let mut ids = |range: std::ops::Range<i64>| {
            (0..tokens).flat_map(|_| random.i64(range.clone()).to_le_bytes()).collect()
        };
        let inputs = [
            ("input_ids", ids(1000..30000)),
            ("attention_mask", ids(1..2)),
            ("token_type_ids", ids(0..1)),
        ];
        inputs.map(|(name, bytes)| (name, DType::Int64, vec![1, tokens], bytes)).into()
    } else {
        vec![(
            "x",
            DType::Float32,
            PICTURE.into(),
            random_floats(&mut random, &PICTURE).iter().flat_map(|x| x.to_le_bytes()).collect(),
        )]
    };
    let from_host = |model: &Model| {
        let request =
            inputs.iter().fold(model.request(), |request, (name, dtype, shape, bytes)| {
                request.input(name, Input::bytes(*dtype, shape, bytes))
            });
        request.infer().unwrap()
    };
    let output = &model.info().outputs[0].name;
    let expected = from_host(&on_cpu(client, name)).get::<f32>(output).unwrap();

    let (stats, actual) = match gpu {
        None => Some(from_host(&model))
            .map(|response| (*response.stats(), floats(&response, output)))
            .unwrap(),
        Some(gpu) => {
            let upload = |(_, dtype, shape, bytes): &(_, _, Vec<_>, Vec<u8>)| {
                OnDevice::empty(client, gpu, *dtype, shape).holding([bytes.clone()])
            };
            let (tensors, place) = (
                inputs.iter().map(upload).collect::<Vec<_>>(),
                OnDevice::empty(client, gpu, DType::Float32, expected.shape()),
            );
            let request = inputs
                .iter()
                .zip(&tensors)
                .fold(model.request(), |request, ((name, ..), tensor)| {
                    request.input(name, &tensor.view)
                });
            let stats = *request.output_into(output, &place.view).infer().unwrap().stats();
            assert_eq!(stats.device, Some(gpu.description().ordinal as u32));
            (stats, place.read())
        }
    };
    assert_eq!((stats.batch_size, stats.fallback), (3, None));
    assert_close(&actual, &expected);
}

fn three_processes_share_a_batch(rig: &Rig, name: &str, options: LoadOptions) {
    if let Some(role) = rig.role() {
        let (seed, gpu) = role.split_once(' ').unwrap();
        let gpu = rig.gpus()[gpu.parse::<usize>().unwrap()];
        return join_a_batch_of_three(
            &Client::connect().unwrap(),
            name,
            seed.parse().unwrap(),
            Some(gpu),
        );
    }
    let daemon = rig.daemon(&[]);
    let (client, model) = daemon.load(name, options.max_wait(Duration::from_secs(60)));
    on_cpu(&client, name);
    if name == "ocr_cls" {
        warm_up(&daemon, &model, 3);
    }
    for gpu in 0..rig.gpus().len() {
        let peers = [1, 2].map(|seed| rig.peer(&format!("{seed} {gpu}"), &daemon).spawn().unwrap());
        daemon.await_queued(name, 2);
        join_a_batch_of_three(&client, name, 3, None);
        assert!(peers.map(|mut peer| peer.wait().unwrap().success()) == [true; 2]);
    }
}

#[test]
fn two_processes_with_device_tensors_and_one_on_the_host_share_a_convolutional_batch() {
    on_each_gpu(|rig| {
        three_processes_share_a_batch(rig, "ocr_cls", LoadOptions::new().max_batch(3))
    });
}

#[test]
fn sentences_of_three_lengths_from_three_processes_share_a_minilm_batch() {
    on_each_gpu(|rig| three_processes_share_a_batch(rig, "minilm", padded(3, &[8])));
}

#[test]
fn memory_from_the_daemon_and_by_descriptor_works_in_place() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", padded(1, &[64]));
        let (device, gpu) = (rig.device(0), rig.gpus()[0]);
        let x: Vec<f32> = (0..64).map(|at| at as f32).collect();
        let bytes = |x: &[f32]| x.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>();

        let buffer = client.allocate_on(&device, 1024).unwrap();
        assert_eq!(buffer.read(0, 1024).unwrap(), [0; 1024]);
        buffer.write(256, &bytes(&x)).unwrap();
        let (span, Share::Descriptor { file, size }) = gpu.allocate_by_descriptor(1024).unwrap()
        else {
            panic!("no descriptor")
        };
        let region = client.register_device_fd(&device, file.as_fd(), size, 512, 256).unwrap();
        let middle = OnDevice {
            view: region.view(0, DType::Float32, &[1, 64]).unwrap(),
            span: span.slice(512, 256).unwrap(),
            gpu,
        };

        let [first, last] =
            [256, 768].map(|offset| buffer.view(offset, DType::Float32, &[1, 64]).unwrap());
        for (from, to) in [(&first, &middle.view), (&middle.view, &last)] {
            let response = model.request().input("x", from).output_into("y", to).infer().unwrap();
            assert_eq!(response.stats().bytes_copied, 0);
        }
        assert_eq!(middle.read(), doubled(&x));
        assert_eq!(buffer.read(768, 256).unwrap(), bytes(&doubled(&doubled(&x))));
    });
}

#[test]
fn a_sealed_region_is_pinned_once_and_a_named_one_never() {
    on_each_gpu(|rig| {
        const LENGTH: usize = 1 << 16;
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) = daemon.load("double", padded(1, &[LENGTH]));
        let x: Vec<f32> = (0..LENGTH).map(|at| at as f32).collect();
        let sealed = client.tensor(&[1, LENGTH], &x).unwrap().freeze();
        let copied = || {
            let place = client.empty::<f32>(&[1, LENGTH]).unwrap();
            let response =
                model.request().input("x", &sealed).output_into("y", place).infer().unwrap();
            assert_eq!(floats(&response, "y"), doubled(&x));
            response.stats().bytes_copied as usize
        };
        eventually("each tensor moves just once", || copied() == 2 * 4 * LENGTH);
        (0..5).for_each(|_| assert_eq!(copied(), 2 * 4 * LENGTH));

        let named = NamedMemory::new(8 * LENGTH);
        named.write(0, x.iter().map(|x| x.to_le_bytes()));
        let region = client.register_named(&named.name(), 0, 8 * LENGTH).unwrap();
        let [from, to] = [0, 4 * LENGTH]
            .map(|offset| region.view(offset, DType::Float32, &[1, LENGTH]).unwrap());
        for _ in 0..5 {
            let response = model.request().input("x", &from).output_into("y", &to).infer().unwrap();
            assert_eq!(response.stats().bytes_copied as usize, 4 * 4 * LENGTH);
            assert_eq!(named.floats(4 * LENGTH, LENGTH), doubled(&x));
        }
        rig.stand_ins().iter().for_each(|machine| assert_eq!(machine.events_at("pin").len(), 1));
        drop((sealed, from, to, region, model, client));
        eventually("it is unpinned", || daemon.status()["pinned_bytes"] == 0);
    });
}

#[test]
fn a_request_waits_for_the_stream_that_writes_its_input() {
    on_each_gpu(|rig| {
        const LENGTH: usize = 1 << 20;
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("double", padded(1, &[LENGTH]));
        let x = OnDevice::floats(&client, rig.gpus()[0], &[1, LENGTH], &vec![0.0; LENGTH]);
        let hold = rig
            .stand_ins()
            .map(|machine| machine.inject(Rule::new("copy_runs", Action::Hold).times(1)));
        let stream = x.start_writing(vec![1_f32.to_le_bytes(); LENGTH]);
        let raw: *mut c_void = stream.as_ptr();
        // SAFETY: the stream is live, and this device's.
        let pending =
            unsafe { model.request().input("x", &x.view).after_stream(&rig.device(0), raw) }
                .submit()
                .unwrap();
        if hold.is_some() {
            // This answer comes after anything that was sent before.
            assert!(client.status_json().unwrap().contains("\"requests\":0"));
        }
        drop(hold);
        assert!(floats(&pending.wait().unwrap(), "y") == vec![2.0; LENGTH]);
    });
}

#[test]
fn any_mix_of_places_rows_and_lengths_gets_its_own_rows_and_no_padding() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        let options =
            padded(4, &[8, 16384]).set("pad.fill", "7").max_wait(Duration::from_millis(5));
        let (client, model) = daemon.load("double", options);
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..12 {
            let longest = [8, 16384][random.usize(..2)];
            let mut send = |_| {
                let shape = [random.usize(1..7), random.usize(longest / 2 + 1..=longest)];
                let x = random_floats(&mut random, &shape);
                // Each has a row to spare, which must stay as it is.
                let mut on_device = |values: &[f32]| {
                    let (gpu, offset) = (
                        random.choice(rig.gpus()).filter(|_| random.u8(..3) > 0)?,
                        [0, 4][random.usize(..2)],
                    );
                    let whole = OnDevice::at(
                        offset,
                        &client,
                        *gpu,
                        DType::Float32,
                        &[shape[0] + 1, shape[1]],
                    );
                    let whole = whole.holding(
                        values.iter().chain(&vec![-1.0; shape[1]]).map(|x| x.to_le_bytes()),
                    );
                    let region = client
                        .register_device(
                            &OnDevice::device(*gpu),
                            whole.span.as_ptr().cast(),
                            whole.span.len(),
                        )
                        .unwrap();
                    Some((region.view(0, DType::Float32, &shape).unwrap(), whole))
                };
                let (from, to) = (on_device(&x), on_device(&x));
                let request = model.request().input(
                    "x",
                    from.as_ref().map_or(Input::slice(&shape, &x), |(view, _)| view.into()),
                );
                let pending = to
                    .iter()
                    .fold(request, |request, (view, _)| request.output_into("y", view))
                    .submit()
                    .unwrap();
                (pending, doubled(&x), shape, to, from)
            };
            for (pending, expected, shape, to, _from) in (0..4).map(&mut send).collect::<Vec<_>>() {
                let response = pending.wait().unwrap();
                match to {
                    Some((_, whole)) => {
                        assert!(whole.read() == [expected, vec![-1.0; shape[1]]].concat())
                    }
                    None => assert!(floats(&response, "y") == expected),
                }
            }
        }
        assert!(daemon.model_status("double")["largest_batch"] == 4);
    });
}

#[test]
fn indices_on_a_gpu_are_checked_and_fail_their_own_request_only() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        let (client, model) =
            daemon.load("lookup", padded(2, &[2]).max_wait(Duration::from_secs(60)));
        let ids = [[1, 100], [2, -1]]
            .map(|ids| OnDevice::integers(&client, rig.gpus()[0], &[1, 2], &ids));
        let [bad, good] =
            ids.each_ref().map(|ids| model.request().input("ids", &ids.view).submit().unwrap());
        assert_fails(bad.wait(), ErrorKind::InvalidRequest, &["indices from -100 to 99, got 100"]);
        assert_eq!(
            floats(&good.wait().unwrap(), "rows"),
            [8., 9., 10., 11., 396., 397., 398., 399.]
        );
    });
}

#[test]
fn a_model_on_the_cpu_takes_device_tensors_too() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["builtin:identity"]);
        let (client, gpu) = (daemon.client(), rig.gpus()[0]);
        let x = OnDevice::floats(&client, gpu, &[1, 2], &[1., 2.]);
        for (model, from, to, expected) in [
            (on_cpu(&client, "double"), "x", "y", [2., 4.]),
            (client.model("identity").unwrap(), "input", "output", [1., 2.]),
        ] {
            let y = OnDevice::empty(&client, gpu, DType::Float32, &[1, 2]);
            let stats = *model
                .request()
                .input(from, &x.view)
                .output_into(to, &y.view)
                .infer()
                .unwrap()
                .stats();
            assert_eq!((y.read(), stats.device), (expected.into(), None));
            assert!(stats.bytes_copied >= 8);
        }
    });
}

#[test]
fn the_command_line_puts_tensors_on_a_gpu() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        daemon.load("pair", compiled(1));
        let device = format!("{}:0", rig.api);
        let output = daemon
            .command(&["bench", "pair", "--device", &device, "--duration", "0.05", "--json"])
            .output()
            .unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            (&report["bytes_copied_per_request"], &report["fallbacks"]),
            (&0.into(), &0.into())
        );
        let status =
            String::from_utf8(daemon.command(&["status"]).output().unwrap().stdout).unwrap();
        assert!(
            status.contains(rig.device(0).pci_address())
                && status.contains(&format!("{} on [", rig.engine())),
            "{status}"
        );
    });
}

#[test]
fn the_python_client_takes_tensors_on_a_gpu() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&[]);
        daemon.load("double", padded(1, &[64]));
        let mut pytest = std::process::Command::new(repository().join(".venv/bin/pytest"));
        pytest.args(["-q", "tests/python/on_gpu"]).current_dir(repository());
        let output = pytest
            .env("STAND_IN_REUSE_ADDRESSES", "1")
            .env("PILLION_SOCKET", daemon.socket())
            .env("PILLION_TEST_API", &rig.api)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    });
}
