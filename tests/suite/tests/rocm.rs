//! `make test-rocm`: the real MIGraphX's `gpu` target, over the stand-in for HIP. Its kernels are
//! logged and never run, so these tests look at whose memory each one gets, and at no values.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pillion::{Client, DType, ErrorKind, Input, LoadOptions, Model, Replay, Request, Response};
use pillion_suite::{Daemon, OnDevice, Rig, assert_fails, eventually, fixture, on_stand_ins};
use stand_in_machine::{Event, Place, Spec};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A machine with a GPU of each architecture. A violation in any process fails the test.
fn on_gpus(architectures: [&str; 2], body: impl FnOnce(&Rig)) {
    let mut spec = Spec::new("7.1.1", 2).with_real_migraphx(in_repository(".cache/migraphx-gpu"));
    spec.gpus.iter_mut().zip(architectures).for_each(|(gpu, name)| gpu.arch = name.into());
    on_stand_ins(spec, body);
}

fn on_twin_gpus(body: impl FnOnce(&Rig)) {
    on_gpus(["gfx1100"; 2], body);
}

/// A load then waits for its programs, which compute nothing here, and nothing else can answer.
fn replaying() -> LoadOptions {
    LoadOptions::new().set("fallback", "false").set("check_answers", "false")
}

/// The same, with no capture whose launches and copies would mix with a request's.
fn gpu_only() -> LoadOptions {
    replaying().set("replay", "false")
}

/// One row at a time, so that a model with a free first axis has one program.
fn one_row() -> LoadOptions {
    gpu_only().max_batch(1)
}

/// All daemons of a test share one cache.
fn start(rig: &Rig, arguments: &[&str]) -> Daemon {
    let cache = rig.machine().folder().join("cache");
    rig.daemon_with(|command| {
        command.arg("--cache-dir").arg(cache).args(arguments);
        // MIGraphX itself uploads its weights with a copy that blocks.
        command.env_remove("STAND_IN_FORBID_PAGEABLE");
    })
}

fn cached_programs(rig: &Rig) -> Vec<PathBuf> {
    pillion_suite::cached_programs(&rig.machine().folder().join("cache"))
}

/// The one program that the daemon compiles for a fixture on this GPU, as a model file.
fn compile_to_file(rig: &Rig, name: &str, options: LoadOptions, gpu: &str) -> PathBuf {
    start(rig, &["--devices", gpu]).load(name, options);
    let [program] = cached_programs(rig).try_into().unwrap();
    let file = rig.machine().folder().join("saved.mxr");
    fs::rename(program, &file).unwrap();
    file
}

/// What `action` gives, and the events at `point` meanwhile.
fn watch<T>(rig: &Rig, point: &str, action: impl FnOnce() -> T) -> (T, Vec<Event>) {
    let before = rig.machine().events_at(point).len();
    (action(), rig.machine().events_at(point).split_off(before))
}

/// The answer, which must be the GPU's own, and the kernels that were launched for it.
fn launch(rig: &Rig, request: Request<'_>) -> (Response, Vec<Event>) {
    let (response, kernels) = watch(rig, "launch", || request.infer().unwrap());
    assert_eq!(response.stats().fallback, None);
    assert!(!kernels.is_empty(), "no kernel was launched");
    (response, kernels)
}

fn place(rig: &Rig, tensor: &OnDevice) -> Place {
    rig.machine().place_of(std::process::id(), tensor.span.as_ptr().addr()).unwrap()
}

fn places(events: &[Event]) -> Vec<Place> {
    events.iter().flat_map(|event| event.places.iter().flatten().copied()).collect()
}

#[track_caller]
fn assert_given(rig: &Rig, kernels: &[Event], tensors: &[&OnDevice]) {
    for wanted in tensors.iter().map(|tensor| place(rig, tensor)) {
        assert!(places(kernels).contains(&wanted), "no kernel got {wanted:?}: {kernels:#?}");
    }
}

/// Calls `pair` with one row on a GPU, and checks that it is bound where it lies.
#[track_caller]
fn assert_runs_in_place(rig: &Rig, client: &Client, model: &Model, number: usize) {
    let empty = |width| OnDevice::empty(client, rig.gpus()[number], DType::Float32, &[1, width]);
    let [a, b, sum, mixed] = [3, 3, 3, 2].map(empty);
    let outputs = &model.info().outputs;
    let request = model.request().input("a", &a.view).input("b", &b.view);
    let request =
        request.output_into(&outputs[0].name, &sum.view).output_into(&outputs[1].name, &mixed.view);

    let ((response, kernels), copies) = watch(rig, "copy", || launch(rig, request));
    assert_eq!((response.stats().bytes_copied, copies), (0, vec![]));
    assert_eq!(response.stats().device, Some(number as u32));
    assert!(kernels.iter().all(|kernel| kernel.device == Some(number)), "{kernels:#?}");
    assert_given(rig, &kernels, &[&a, &b, &sum, &mixed]);
}

/// Of the second GPU.
fn free_memory(rig: &Rig) -> usize {
    rig.gpus()[1].free_memory().unwrap()
}

/// Until a first request, the GPU then holds the program and nothing else.
fn never_run(options: LoadOptions) -> LoadOptions {
    options.set("warm_up", "false")
}

/// The daemon works a program's size out from its file, before it loads it.
#[track_caller]
fn assert_takes_what_it_claims(rig: &Rig, daemon: &Daemon, name: &str, free_before: usize) {
    let claimed = daemon.await_programs(name)["bytes"].as_u64().unwrap() as usize;
    let taken = free_before - free_memory(rig);
    assert!(claimed.abs_diff(taken) < taken / 10, "it claims {claimed} bytes and took {taken}");
}

fn counts(daemon: &Daemon, name: &str) -> [u64; 2] {
    let programs = daemon.await_programs(name);
    ["compiles", "from_cache"].map(|count| programs[count].as_u64().unwrap())
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_child_compiles_into_the_cache_and_a_restart_compiles_nothing() {
    on_twin_gpus(|rig| {
        let first = start(rig, &[]);
        let mut children = Vec::new();
        let options = one_row().name("pair");
        let model = first.client().load_with_progress(fixture("pair"), &options, |stage| {
            if stage.starts_with("compiling") && children.is_empty() {
                eventually("a child compiles", || {
                    children = compiling_children(&first);
                    !children.is_empty()
                });
            }
        });
        assert_eq!(model.unwrap().info().engine, "migraphx");
        assert_eq!(children.len(), 1);
        assert_eq!(counts(&first, "pair"), [1, 0], "GPUs of one kind share a program");
        let saved = cached_programs(rig);
        assert_eq!(saved.len(), 1);
        drop(first);

        let second = start(rig, &[]);
        let (client, model) = second.load("pair", one_row());
        assert_eq!((counts(&second, "pair"), cached_programs(rig)), ([0, 1], saved));
        assert_runs_in_place(rig, &client, &model, 0);
    });
}

fn compiling_children(daemon: &Daemon) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let compiles = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains("\0build\0"))
    };
    lists.collect::<String>().split_whitespace().filter(compiles).map(Into::into).collect()
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_lone_request_runs_on_the_clients_memory_on_whichever_gpu_holds_it() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &[]);
        let (client, model) = daemon.load("pair", one_row());
        for number in [1, 0, 1] {
            assert_runs_in_place(rig, &client, &model, number);
        }
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_batch_of_host_and_device_rows_runs_on_the_daemons_own_block() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "1"]);
        let options = gpu_only().max_batch(2).max_wait(Duration::from_secs(60)).pad(1, &[4]);
        let (client, model) = daemon.load("double", options);
        let x = OnDevice::floats(&client, rig.gpus()[1], &[1, 4], &[1.; 4]);
        let y = OnDevice::empty(&client, rig.gpus()[1], DType::Float32, &[1, 4]);
        let (other_client, other_model) = daemon.open("double");
        let on_host = other_client.tensor(&[1, 4], &[2_f32; 4]).unwrap();

        let ((response, kernels), copies) = watch(rig, "copy", || {
            let first = model.request().input("x", &x.view).output_into("y", &y.view);
            let first = first.submit().unwrap();
            daemon.await_queued("double", 1);
            let second = launch(rig, other_model.request().input("x", on_host));
            assert_eq!(first.wait().unwrap().stats().batch_size, 2);
            second
        });
        assert_eq!(response.stats().batch_size, 2);
        let [input, output] = places(&kernels).try_into().unwrap();
        assert_eq!([input.owner, output.owner], [daemon.pid(); 2]);

        let copies: Vec<_> = copies.iter().map(|copy| (copy.places[0], copy.places[1])).collect();
        for to_and_from in [
            (Some(input), Some(place(rig, &x))),
            (Some(input.plus(size_of::<[f32; 4]>())), None),
            (Some(place(rig, &y)), Some(output)),
        ] {
            assert!(copies.contains(&to_and_from), "{to_and_from:?} is not among {copies:#?}");
        }
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn views_constants_and_scalars_come_back_dense() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &[]);
        let (client, model) = daemon.load("plumbing", gpu_only());
        let values = [1., 2., 3., 4., 5., 6.];
        let x = OnDevice::floats(&client, rig.gpus()[1], &[2, 3], &values);
        let request = model.request().input("x", &x.view).input("k", Input::slice(&[], &[3_f32]));
        let (response, kernels) = launch(rig, request);
        assert_given(rig, &kernels, &[&x]);
        let shapes: Vec<_> = response.outputs().map(|(_, tensor)| tensor.shape()).collect();
        assert_eq!(shapes, [&[2, 3][..], &[3, 2], &[3, 2], &[2, 3], &[]]);
        // No kernel computes these, so they are right even here.
        assert_eq!(response.get::<f32>("x").unwrap()[..], values);
        assert_eq!(response.get::<f32>("w").unwrap()[..], [1., 0., 0., 1., 2., -1.]);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn fp16_computes_in_halves_behind_float32_inputs_and_outputs() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &[]);
        let (client, model) = daemon.load("pair", one_row().set("precision", "\"fp16\""));
        assert_runs_in_place(rig, &client, &model, 0);
        let [program] = cached_programs(rig).try_into().unwrap();
        assert!(String::from_utf8_lossy(&fs::read(program).unwrap()).contains("half_type"));
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_saved_program_runs_on_the_gpus_of_its_architecture_and_no_others() {
    on_gpus(["gfx1100", "gfx90a:sramecc+:xnack-"], |rig| {
        let saved = compile_to_file(rig, "pair", one_row(), "1");

        let daemon = start(rig, &[]);
        let client = daemon.client();
        let model = client.load(&saved, &LoadOptions::new()).unwrap();
        assert_eq!(daemon.model_status("saved")["devices"], serde_json::json!([1]));
        assert_runs_in_place(rig, &client, &model, 1);

        let refused = start(rig, &["--devices", "0"]).client().load(&saved, &LoadOptions::new());
        assert_fails(refused, ErrorKind::ModelError, &["compiled for", "gfx90a", "gfx1100"]);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_saved_program_takes_no_integers_that_it_would_round() {
    on_twin_gpus(|rig| {
        let saved = compile_to_file(rig, "lookup", one_row().pad(1, &[2]), "0");
        let daemon = start(rig, &[]);
        let model = daemon.client().load(saved, &LoadOptions::new()).unwrap();
        launch(rig, model.request().input("ids", Input::slice(&[1, 2], &[1_i64, 2])));
        let large = model.request().input("ids", Input::slice(&[1, 2], &[1_i64, (1 << 24) + 1]));
        assert_fails(large.infer(), ErrorKind::InvalidRequest, &["ids", "exact_integers"]);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_program_saved_with_offload_copy_is_given_host_memory() {
    on_twin_gpus(|rig| {
        let saved = rig.machine().folder().join("offloading.mxr");
        let mut save = rig.machine().command(in_repository(".venv/bin/python"));
        save.arg(in_repository("tests/python/save_mxr.py")).arg(fixture("pair")).arg(&saved);
        assert!(save.args(["1", "gpu", "offload_copy"]).status().unwrap().success());

        let daemon = start(rig, &["--devices", "1"]);
        let client = daemon.client();
        let model = client.load(saved, &LoadOptions::new()).unwrap();
        let a = OnDevice::floats(&client, rig.gpus()[1], &[1, 3], &[1.; 3]);
        let request = model.request().input("a", &a.view);
        let request = request.input("b", Input::slice(&[1, 3], &[2_f32; 3]));
        let ((response, kernels), copies) = watch(rig, "copy", || launch(rig, request));
        assert_eq!(copies[0].places, [None, Some(place(rig, &a))], "`a` comes to the host first");
        let shapes: Vec<_> = response.outputs().map(|(_, tensor)| tensor.shape()).collect();
        assert_eq!(shapes, [[1, 3], [1, 2]]);
        assert!(kernels.iter().all(|kernel| kernel.device == Some(1)), "{kernels:#?}");
        assert!(places(&kernels).iter().all(|place| place.owner == daemon.pid()), "{kernels:#?}");
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn scratch_memory_is_counted_and_unloading_frees_it() {
    on_twin_gpus(|rig| {
        // Long enough for the shifted ids to outweigh the file.
        const LENGTH: usize = 1 << 18;
        let daemon = start(rig, &["--devices", "1"]);
        let before = free_memory(rig);
        let options = one_row().pad(1, &[LENGTH]).set("exact_integers", "false");
        let (client, model) = daemon.load("shifted_lookup", never_run(options.clone()));
        assert_takes_what_it_claims(rig, &daemon, "shifted_lookup", before);
        launch(rig, model.request().input("ids", Input::slice(&[1, 2], &[1_i64, 2])));
        client.unload("shifted_lookup").unwrap();
        eventually("the memory is free", || free_memory(rig) == before);

        let (client, _) = daemon.load("shifted_lookup", options);
        client.unload("shifted_lookup").unwrap();
        eventually("warm-up's memory is free too", || free_memory(rig) == before);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn minilm_is_padded_to_its_bucket_and_takes_the_memory_that_status_says() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "1"]);
        let before = free_memory(rig);
        let (client, model) = daemon.load("minilm", never_run(one_row().pad(1, &[16])));
        assert_takes_what_it_claims(rig, &daemon, "minilm", before);
        let before_a_run = free_memory(rig);

        let with_tokens = |count: usize| {
            let ones = client.tensor(&[1, count], &vec![1_i64; count]).unwrap().freeze();
            let inputs = model.info().inputs.iter();
            inputs.fold(model.request(), |request, input| request.input(&input.name, &ones))
        };
        let (response, _) = launch(rig, with_tokens(5));
        assert_eq!(response.get::<f32>("last_hidden_state").unwrap().shape(), [1, 5, 384]);
        // A first run allocates rocBLAS's workspace, which must fit in what a load leaves spare.
        let taken_by_a_run = before_a_run - free_memory(rig);
        assert!(taken_by_a_run < 64 << 20, "its first run took {taken_by_a_run} bytes");

        let states = OnDevice::empty(&client, rig.gpus()[1], DType::Float32, &[1, 16, 384]);
        let (_, kernels) =
            launch(rig, with_tokens(16).output_into("last_hidden_state", &states.view));
        assert_given(rig, &kernels, &[&states]);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn kernels_read_a_camera_frame_where_it_lies() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "0"]);
        for setting in ["{ mean = [1, 2, 3], std = 4, swap_rb = true }", "{ scale = 0.5 }"] {
            let (client, model) = daemon.load("picture", one_row().set("preprocess", setting));
            let frame = OnDevice::empty(&client, rig.gpus()[0], DType::UInt8, &[1, 4, 8, 3]);
            let request = || model.request().input("x", &frame.view);
            eventually("the shape has a program", || request().infer().is_ok());
            let (response, kernels) = launch(rig, request());
            assert_eq!(response.get::<f32>("y").unwrap().shape(), [1, 3, 4, 8]);
            assert_given(rig, &kernels, &[&frame]);
        }
    });
}

fn names(kernels: &[Event]) -> Vec<&str> {
    kernels.iter().map(|kernel| kernel.detail.as_str()).collect()
}

/// `plumbing` returns an input, so its answer changes even here, and its graph can be proven.
#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_replay_runs_the_kernels_of_a_plain_run_without_migraphx() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "1"]);
        let (_client, model) = daemon.load("plumbing", replaying());
        let call = |value: f32| {
            let (x, k) = ([value; 6], [value]);
            let request = model.request().input("x", Input::slice(&[2, 3], &x));
            let response = request.input("k", Input::slice(&[], &k)).infer().unwrap();
            assert_eq!(response.get::<f32>("x").unwrap()[..], x);
            assert_eq!(response.get::<f32>("w").unwrap()[..], [1., 0., 0., 1., 2., -1.]);
            response.stats().replay
        };
        let (_, plain) = watch(rig, "launch", || call(1.));
        eventually("it is replayed", || call(2.) == Some(Replay::Replayed));
        let ((replay, kernels), launches) =
            watch(rig, "launch", || watch(rig, "kernel", || call(3.)));
        assert_eq!((replay, launches), (Some(Replay::Replayed), vec![]));
        assert!(!plain.is_empty());
        assert_eq!(names(&kernels), names(&plain));
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn a_capture_has_rocblas_kernels_too_and_is_not_trusted_while_its_answer_never_changes() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "1"]);
        let (_client, model) = daemon.load("pair", replaying().max_batch(1));
        let row = || Input::slice(&[1, 3], &[1_f32; 3]);
        let request = || model.request().input("a", row()).input("b", row());
        let (_, plain) = launch(rig, request());
        // That is how Tensile names a product.
        assert!(
            names(&plain).iter().any(|name| name.starts_with("Cijk_") || name.contains("rocblas")),
            "{plain:#?}"
        );
        let replay = || request().infer().unwrap().stats().replay;
        eventually("it is decided", || replay() != Some(Replay::Pending));

        let nodes: Vec<_> = names(&plain).iter().map(|name| format!("kernel {name}")).collect();
        assert_eq!(names(&rig.machine().events_at("graph_instantiate")), [nodes.join(", ")]);
        let reason = daemon.model_status("pair")["replay"]["reason"].to_string();
        assert!(reason.contains("no made-up input changed its answer"), "{reason}");
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn the_layout_operator_writes_a_transposed_output_in_the_clients_place() {
    on_twin_gpus(|rig| {
        let daemon = start(rig, &["--devices", "0"]);
        let (client, model) = daemon.load("plumbing", gpu_only());
        let turned = OnDevice::empty(&client, rig.gpus()[0], DType::Float32, &[3, 2]);
        let request = model.request().input("x", Input::slice(&[2, 3], &[1_f32; 6]));
        let request = request.input("k", Input::slice(&[], &[3_f32]));
        let (_, mut kernels) = launch(rig, request.output_into("transposed", &turned.view));
        kernels.retain(|kernel| kernel.places.contains(&Some(place(rig, &turned))));
        assert_eq!(names(&kernels), ["layout_kernel"]);
    });
}

#[test]
#[ignore = "needs 5 GB of ROCm: make test-rocm"]
fn the_check_of_answers_notices_that_these_kernels_compute_nothing() {
    on_twin_gpus(|rig| {
        let checked = one_row().set("check_answers", "true");
        let refused = start(rig, &[]).client().load(fixture("pair"), &checked);
        assert_fails(refused, ErrorKind::ModelError, &["answers differently"]);
    });
}
