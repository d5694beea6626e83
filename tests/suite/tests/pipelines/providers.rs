use pillion::ErrorKind::{
    DeadlineExceeded, InvalidRequest, ModelError, NotFound, PermissionDenied, Unavailable,
};
use pillion::{BatchReason, LoadOptions};
use rustix::process::Signal;

use crate::*;

#[test]
fn callers_share_a_batch_and_an_error_reaches_only_its_cause() {
    let daemon = Daemon::start(&[]);
    let _serving = Serving::batches(&daemon.client(), "f", &full_batches(rows(), 3), |batch| {
        match batch.input::<f32>("x")? {
            x if x.contains(&-1.) => Err("minus one is unlucky".into()),
            x if x.contains(&-2.) => panic!("minus two is worse"),
            _ => map(batch, |x| x * x),
        }
    });
    let models = [(); 3].map(|()| daemon.open("f").1);
    let send = |values: [f32; 3]| {
        [0, 1, 2].map(|at| submit(&models[at], &[values[at]])).map(Pending::wait)
    };
    for (response, expected) in send([1., 2., 3.]).into_iter().zip([1., 4., 9.]) {
        let response = response.unwrap();
        assert_eq!((floats(&response, "y"), response.stats().batch_size), (vec![expected], 3));
    }
    let [unlucky, good, worse] = send([-1., 5., -2.]);
    assert_fails(unlucky, ModelError, &["minus one is unlucky"]);
    assert_fails(worse, ModelError, &["panicked", "minus two is worse"]);
    let good = good.unwrap();
    assert_eq!((floats(&good, "y"), good.stats().batch_reason), (vec![25.], BatchReason::Retried));
}

#[test]
fn byte_strings_are_batched_and_split() {
    let daemon = Daemon::start(&[]);
    let offer =
        Offer::new().input("text", DType::Bytes, &[-1]).output("twice", DType::Bytes, &[-1, 2]);
    let _serving = Serving::batches(&daemon.client(), "f", &full_batches(offer, 4), |batch| {
        let texts = batch.strings("text")?;
        assert!(texts.len() <= 4);
        let twice = texts.iter().flat_map(|text| [text.to_vec(), text.repeat(2)]);
        Ok(batch.output_strings("twice", &[texts.len(), 2], twice)?)
    });
    let mut random = fastrand::Rng::with_seed(7);
    for sizes in [&[1, 3][..], &[2, 1, 1], &[12], &[0]] {
        let mut text = || "é".repeat(random.usize(..2000) * random.usize(..2));
        let all: Vec<Vec<_>> =
            sizes.iter().map(|&size| (0..size).map(|_| text()).collect()).collect();
        let send = |texts: &Vec<String>| {
            daemon
                .open("f")
                .1
                .request()
                .input("text", Input::strings(&[texts.len()], texts))
                .submit()
                .unwrap()
        };
        for (pending, texts) in all.iter().map(send).collect::<Vec<_>>().into_iter().zip(&all) {
            let response = pending.wait().unwrap();
            let expected: Vec<_> =
                texts.iter().flat_map(|text| [text.clone(), text.repeat(2)]).collect();
            let twice = response.get_any("twice").unwrap();
            assert_eq!(twice.shape(), [texts.len(), 2]);
            assert_eq!(
                twice.strings().unwrap(),
                expected.iter().map(String::as_bytes).collect::<Vec<_>>()
            );
            assert_eq!(response.stats().batch_size, if texts.is_empty() { 0 } else { 4 });
        }
    }
}

#[test]
fn it_sees_nothing_else_of_a_callers_region() {
    let daemon = Daemon::start(&[]);
    let (report, reports) = mpsc::channel();
    let _serving = Serving::batches(&daemon.client(), "f", &rows(), move |batch| {
        // The whole of the region that the input lies in.
        let address = batch.tensor("x")?.as_ptr().addr();
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let ranges = maps.lines().filter_map(|line| line.split(' ').next()?.split_once('-'));
        let ranges =
            ranges.map(|(start, end)| [start, end].map(|it| u64::from_str_radix(it, 16).unwrap()));
        let [start, end] =
            { ranges }.find(|&[start, end]| (start..end).contains(&(address as u64))).unwrap();
        let mut region = vec![0; (end - start) as usize];
        std::os::unix::fs::FileExt::read_exact_at(
            &std::fs::File::open("/proc/self/mem")?,
            &mut region,
            start,
        )?;
        report
            .send(region.as_chunks().0.iter().map(|&raw| f32::from_le_bytes(raw)).sum::<f32>())?;
        map(batch, |x| x)
    });
    let (client, model) = daemon.open("f");
    let [_before, sent, _after] =
        [1000_f32, 1., 1000.].map(|value| client.tensor(&[1, 4], &[value; 4]).unwrap());
    model.request().input("x", sent).infer().unwrap();
    assert_eq!(reports.recv().unwrap(), 4.);
}

#[test]
fn its_room_grows_with_its_batches_and_is_used_again() {
    let daemon = Daemon::start(&[]);
    let _serving = Serving::map(&daemon.client(), "f", &rows(), |x| x + 1.);
    let (_client, model) = daemon.open("f");
    for len in (0..23).map(|power| 1 << power).chain([3, 0, 1 << 22]) {
        assert!(call(&model, &vec![len as f32; len]) == vec![len as f32 + 1.; len]);
    }
    let regions = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", daemon.pid())).unwrap();
        maps.matches("memfd:pillion ").count()
    };
    let before = regions();
    (0..20).for_each(|_| drop(call(&model, &[1.; 4096])));
    assert!(regions() <= before && before < 12, "{before} regions");
}

#[test]
fn wrong_outputs_are_the_providers_fault() {
    let daemon = Daemon::start(&[]);
    let _serving = Serving::batches(&daemon.client(), "f", &rows(), |batch| {
        match batch.input::<f32>("x")?[0] {
            0. => {}
            1. => _ = batch.output::<i32>("y", &[1, 1])?,
            2. => _ = batch.output::<f32>("y", &[1])?,
            3. => _ = batch.output::<f32>("z", &[1, 1])?,
            4. => return Err(pillion::Error::new(InvalidRequest, "too small").into()),
            5. => return Err(pillion::Error::new(DeadlineExceeded, "of a call of its own").into()),
            _ => map(batch, |x| x)?,
        }
        Ok(())
    });
    let (_client, model) = daemon.open("f");
    let fails = |x, kind, words: &[&str]| assert_fails(request(&model, &[x]).infer(), kind, words);
    fails(0., ModelError, &["output \"y\"", "missing"]);
    fails(1., ModelError, &["output \"y\"", "expected float32 [-1, -1], got int32"]);
    fails(2., ModelError, &["got float32 [1]"]);
    fails(3., ModelError, &["no output \"z\""]);
    fails(4., InvalidRequest, &["too small"]);
    fails(5., ModelError, &["of a call of its own"]);
    assert_eq!(call(&model, &[6.]), [6.]);
}

#[test]
fn an_offer_is_checked_and_replaces_nothing() {
    let daemon = Daemon::start(&[]);
    let (client, double) = daemon.load("double", LoadOptions::new());
    assert_fails(client.provide("double", &rows()), PermissionDenied, &["another model's"]);
    assert_eq!(call(&double, &[1.]), [2.]);
    let _first = client.provide("f", &rows()).unwrap();
    let fixed = Offer::new().input("x", DType::Float32, &[2]);
    for (name, offer, words) in [
        ("f", rows().max_batch(2), "differs in its settings"),
        ("f", fixed.clone(), "differs in its inputs"),
        ("", rows(), "1 to 1024 bytes"),
        ("g", fixed.max_batch(2), "first axis must be -1"),
        ("g", rows().input("x", DType::Bool, &[]), "offered twice"),
        ("g", rows().input("z", DType::Bool, &[-2]), "a length or -1"),
        ("g", rows().streams().max_batch(2), "neither `max_batch`"),
        ("g", rows().set("max_bach", "2"), "did you mean `max_batch`"),
    ] {
        assert_fails(client.provide(name, &offer), InvalidRequest, &[words]);
    }
    assert_fails(client.model("g"), NotFound, &[]);
}

#[test]
fn providers_of_one_name_work_at_once_and_one_that_stops_loses_nothing() {
    let daemon = Daemon::start(&[]);
    let (client, gates) =
        (daemon.client(), [(); 2].map(|()| Gate::new(&daemon.client(), "f", &rows())));
    let model = client.model("f").unwrap();
    assert_eq!(daemon.model_status("f")["instances"], 2);
    let pending = [1., 2.].map(|x| submit(&model, &[x]));
    assert_eq!(gates.iter().flat_map(Gate::await_batch).sum::<f32>(), 3.);
    gates.iter().for_each(Gate::open);
    assert_eq!(pending.map(|it| floats(&it.wait().unwrap(), "y")), [[2.], [3.]]);

    let mut serving = Serving::map(&client, "f", &rows(), |x| x + 1.);
    drop(gates);
    eventually("the gates have gone", || daemon.model_status("f")["instances"] == 1);
    for _ in 0..20 {
        let pending: Vec<_> = (0..20).map(|x| submit(&model, &[x as f32])).collect();
        serving = Serving::map(&client, "f", &rows(), |x| x + 1.);
        for (x, pending) in pending.into_iter().enumerate() {
            assert_eq!(floats(&pending.wait().unwrap(), "y"), [x as f32 + 1.]);
        }
    }
    drop(serving);
    eventually("the model goes with its last provider", || client.model("f").is_err());
}

#[test]
fn one_that_hangs_fails_its_own_batch_and_offers_again() {
    let daemon = Daemon::start(&[]);
    let gate = Gate::new(&daemon.client(), "f", &rows().set("run_timeout", "'2s'"));
    let (_client, model) = daemon.open("f");
    let (hung, behind) = (submit(&model, &[1.]), submit(&model, &[2.]));
    gate.await_batch();
    assert_fails(hung.wait(), Unavailable, &["run_timeout", "2s"]);
    gate.open();
    assert_eq!(gate.pass(), [2.]);
    assert_eq!(floats(&behind.wait().unwrap(), "y"), [3.]);
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
fn it_may_call_other_models_while_clients_compete() {
    let daemon = Daemon::start_with(|_| ());
    let (client, double) = daemon.load("double", LoadOptions::new());
    let _serving = Serving::batches(&client, "f", &rows().max_batch(2), move |batch| {
        let (x, shape) = (batch.input::<f32>("x")?, batch.tensor("x")?.shape());
        let doubled = double.request().input("x", Input::slice(shape, x)).infer()?;
        batch.output("y", shape)?.copy_from_slice(&doubled.get::<f32>("y")?);
        Ok(())
    });
    let models = ["f", "f", "double"].map(|name| daemon.open(name).1);
    let pending: Vec<_> = (0..90).map(|x| submit(&models[x % 3], &[x as f32])).collect();
    for (x, pending) in pending.into_iter().enumerate() {
        assert_eq!(floats(&pending.wait().unwrap(), "y"), [2. * x as f32]);
    }
}

#[test]
fn it_offers_again_after_a_crash_and_ends_when_unloaded() {
    let daemon = Daemon::start(&[]);
    let serving = Serving::map(&daemon.client(), "f", &rows(), |x| -x);
    let client = daemon.client();
    let model = client.load_pipeline("p", &chain(&["f", "f", "f"])).unwrap();
    for _ in 0..3 {
        daemon.crash(Signal::KILL);
        assert_eq!(call(&daemon.open("p").1, &[1.]), [-1.]);
    }
    let _notices_the_loss = request(&model, &[1.]).infer();
    assert_eq!(call(&model, &[2.]), [-2.]);
    client.unload("f").unwrap();
    assert_fails(serving.outcome(), NotFound, &["unloaded"]);
    assert_fails(request(&model, &[1.]).infer(), NotFound, &["step \"s1\"", "\"f\""]);
}

#[test]
fn it_can_have_requests_whole_and_tell_them_apart() {
    let daemon = Daemon::start(&[]);
    let offer =
        Offer::new().input("x", DType::Float32, &[-1]).output_of_any_shape("y", DType::Float32);
    let offer = full_batches(offer, 3).set("whole_requests", "true");
    let _serving = Serving::batches(&daemon.client(), "f", &offer, |batch| {
        let rows = batch.request_rows().iter().flat_map(|&rows| vec![rows as f32; rows]);
        let rows: Vec<_> = rows.collect();
        batch.output("y", &[rows.len(), 1])?.copy_from_slice(&rows);
        Ok(())
    });
    let (_client, model) = daemon.open("f");
    let send = |rows| {
        model.request().input("x", Input::slice(&[rows], &vec![0_f32; rows])).submit().unwrap()
    };
    for (pending, rows) in [1, 2, 7].map(send).into_iter().zip([1, 2, 7]) {
        let response = pending.wait().unwrap();
        assert_eq!(floats(&response, "y"), vec![rows as f32; rows]);
        assert_eq!(response.stats().batch_size, rows.max(3) as u32);
    }
}

#[test]
fn an_output_holds_nothing_of_an_earlier_callers_answer() {
    let daemon = Daemon::start(&[]);
    let _serving = Serving::batches(&daemon.client(), "f", &rows(), |batch| {
        let y = batch.output::<f32>("y", batch.tensor("x")?.shape())?;
        let positive = y.iter_mut().zip(batch.input::<f32>("x")?).filter(|(_, x)| **x > 0.);
        positive.for_each(|(y, x)| *y = *x);
        Ok(())
    });
    for row in [[11., 22., 33., 44.], [5., 0., 0., 0.]] {
        assert_eq!(call(&daemon.open("f").1, &row), row);
    }
}

#[test]
fn an_input_that_is_kept_stays_as_it_was() {
    let (daemon, (keep, kept)) = (Daemon::start(&[]), mpsc::channel());
    let _serving = Serving::batches(&daemon.client(), "f", &rows(), move |batch| {
        keep.send(batch.tensor("x")?.clone())?;
        map(batch, |x| x)
    });
    let ((_client, model), sent) = (daemon.open("f"), (0..200_u8).map(f32::from));
    sent.clone().for_each(|value| assert_eq!(call(&model, &[value]), [value]));
    // SAFETY: each tensor is one float on the host, and keeps that mapped.
    let values = kept.try_iter().map(|tensor| unsafe { tensor.as_ptr().cast::<f32>().read() });
    assert_eq!(values.collect::<Vec<_>>(), sent.collect::<Vec<_>>());
}

#[test]
fn a_step_that_hangs_holds_up_no_earlier_step() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let _first = Serving::map(&client, "first", &rows(), |x| x * 2.);
    let second = Gate::new(&client, "second", &rows());
    let pipeline = client.load_pipeline("both", &chain(&["first", "second"])).unwrap();
    let (_other, first) = daemon.open("first");
    // The first step's thread runs the second once its cost is known, and reads a regular client.
    for _ in 0..20 {
        let pending = submit(&pipeline, &[1.]);
        second.pass();
        assert_eq!(floats(&pending.wait().unwrap(), "y"), [3.]);
        assert_eq!(call(&first, &[2.]), [4.]);
    }
    let threads = || provider_threads(&daemon);
    assert_eq!(threads(), 2);

    eventually("the first step's thread is replaced while it waits for the second", || {
        let held = submit(&pipeline, &[3.]);
        second.await_batch();
        assert_eq!(call(&first, &[4.]), [8.]);
        let (was_replaced, queued) = (threads() == 3, submit(&pipeline, &[5.]));
        second.open();
        assert_eq!(second.pass(), [10.]);
        assert_eq!([held, queued].map(|it| floats(&it.wait().unwrap(), "y")), [[7.], [11.]]);
        was_replaced
    });
    eventually("each provider has one thread again", || threads() == 2);
    assert_eq!(call(&first, &[6.]), [12.]);
}

#[test]
fn a_later_step_that_times_out_fails_only_its_own_request() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let _first = Serving::map(&client, "first", &rows(), |x| x * 2.);
    let second = Gate::new(&client, "second", &rows().set("run_timeout", "'2s'"));
    let pipeline = client.load_pipeline("both", &chain(&["first", "second"])).unwrap();
    for _ in 0..3 {
        second.open();
        assert_eq!(call(&pipeline, &[1.]), [3.]);
    }
    assert_fails(submit(&pipeline, &[1.]).wait(), Unavailable, &["s2", "run_timeout"]);
    // It offers again once its function has returned.
    (0..2).for_each(|_| second.open());
    assert_eq!(call(&pipeline, &[2.]), [5.]);
}

fn provider_threads(daemon: &Daemon) -> usize {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.trim() == "provider").count()
}
