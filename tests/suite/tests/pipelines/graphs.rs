//! Pipelines with no stream in them.

use pillion::ErrorKind::{Cancelled, DeadlineExceeded, InvalidRequest, ModelError, Overloaded};
use pillion::LoadOptions;
use rustix::process::Signal;

use crate::*;

#[test]
fn each_step_is_batched_across_callers_and_reported() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("double", LoadOptions::new().max_batch(3).max_wait(PATIENCE));
    let _serving = Serving::map(&client, "f", &rows(), |x| x + 1.);
    client.load_pipeline("inner", &chain(&["double", "f"])).unwrap();
    let info = client.load_pipeline("p", &chain(&["f", "inner", "double"])).unwrap().info().clone();
    assert_eq!(info.inputs[0].to_string(), "\"x\" float32 [-1, -1]");
    assert_eq!((&*info.engine, info.streams), ("pipeline", false));
    let pending = [1., 2., 3.].map(|x| (x, submit(&daemon.open("p").1, &[x])));
    for (x, pending) in pending {
        let response = pending.wait().unwrap();
        assert_eq!(floats(&response, "y"), [((x + 1.) * 2. + 1.) * 2.]);
        let steps =
            response.steps().iter().map(|step| (&*step.name, step.runs, step.stats.batch_size));
        assert_eq!(steps.collect::<Vec<_>>(), [("s1", 1, 1), ("s2", 1, 3), ("s3", 1, 3)]);
        let compute: f64 = response.steps().iter().map(|step| step.stats.compute_us).sum();
        assert!(compute > 0. && (response.stats().compute_us - compute).abs() < 0.01);
    }
    assert_eq!(daemon.model_status("p")["requests"], 3);
}

#[test]
fn between_engines_nothing_is_copied() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("double", LoadOptions::new());
    daemon.load("echo", LoadOptions::new());
    let model = client.load_pipeline("p", &chain(&["double", "echo", "double"])).unwrap();
    let request = model.request().input("x", client.tensor(&[1, 2], &[1_f32, 2.]).unwrap());
    let mut prepared =
        request.output_into("y", client.empty::<f32>(&[1, 2]).unwrap()).prepare().unwrap();
    for x in 0..200 {
        prepared.input_mut::<f32>("x").unwrap()[0] = x as f32;
        let response = prepared.run().unwrap();
        assert_eq!((floats(&response, "y"), response.steps().len()), (vec![4. * x as f32, 8.], 3));
        assert_eq!(response.stats().bytes_copied, 0);
    }
}

#[test]
fn brief_steps_of_many_callers_all_get_their_own_answers() {
    let daemon = Daemon::start_with(|_| ());
    let client = daemon.client();
    let mut steps = String::new();
    for (name, from) in [("a", "x"), ("b", "a.output"), ("c", "a.output"), ("d", "b.output")] {
        client.load("builtin:identity", &LoadOptions::new().name(name)).unwrap();
        steps += &format!("steps.{name}.inputs.input = '{from}'\n");
    }
    let outputs = "outputs = { y = 'd.output', z = 'c.output', same = 'c.output', x = 'x' }";
    client.load_pipeline("p", &format!("inputs = ['x']\n{outputs}\n{steps}")).unwrap();
    std::thread::scope(|scope| {
        for caller in 0..4 {
            let (_, model) = daemon.open("p");
            scope.spawn(move || {
                for x in 0..500 {
                    let row = [caller as f32, x as f32];
                    let response = request(&model, &row).infer().unwrap();
                    assert_eq!(
                        ["y", "z", "same", "x"].map(|name| floats(&response, name)),
                        [row; 4]
                    );
                }
            });
        }
    });
}

#[test]
fn branches_run_at_once() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("pair", LoadOptions::new());
    let gates = ["left", "right"].map(|name| Gate::new(&client, name, &rows()));
    let definition = "inputs = ['x']\noutputs.y = 'pair.sum'\n[steps]\nleft.inputs.x = 'x'\n\
                      right.inputs.x = 'x'\npair.inputs = { a = 'left.y', b = 'right.y' }";
    let pending = submit(&client.load_pipeline("p", definition).unwrap(), &[1., 2., 3.]);
    gates.iter().for_each(|gate| drop(gate.await_batch()));
    gates.iter().for_each(Gate::open);
    assert_eq!(floats(&pending.wait().unwrap(), "y"), [4., 6., 8.]);
}

#[test]
fn a_step_is_skipped_on_a_condition() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("double", LoadOptions::new());
    let _serving = Serving::map(&client, "negate", &rows(), |x| -x);
    let definition = "inputs = ['x', 'flag']\noutputs = { y = 'double.y', after = 'after.y' }\n[steps]\n\
        negate = { inputs.x = 'x', unless = 'flag' }\n\
        after = { model = 'negate', inputs.x = 'negate.y' }\n\
        double = { inputs.x = 'x', when = 'flag', otherwise.y = 'negate.y' }";
    let model = client.load_pipeline("p", definition).unwrap();
    let send = |flag: &[bool]| {
        request(&model, &[3.]).input("flag", Input::slice(&[flag.len()], flag)).infer()
    };
    let runs =
        |response: &Response| response.steps().iter().map(|step| step.runs).collect::<Vec<_>>();
    let (yes, no) = (send(&[true]).unwrap(), send(&[false]).unwrap());
    assert_eq!((floats(&yes, "y"), runs(&yes)), (vec![6.], vec![0, 0, 1]));
    assert_eq!(yes.get::<f32>("after").unwrap().shape(), [0, 0]);
    assert_eq!(
        (floats(&no, "y"), floats(&no, "after"), runs(&no)),
        (vec![-3.], vec![3.], vec![1, 1, 0])
    );
    assert_fails(send(&[true, false]), InvalidRequest, &["step \"negate\"", "one number or bool"]);
}

#[test]
fn a_failure_names_its_step_and_withdraws_the_others() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let gate = Gate::new(&client, "gate", &rows());
    let _serving = Serving::batches(&client, "bad", &rows(), |_| Err("out of ink".into()));
    let definition =
        "inputs = ['x']\noutputs.y = 'gate.y'\nsteps = { gate.inputs.x = 'x', bad.inputs.x = 'x' }";
    let model = client.load_pipeline("p", definition).unwrap();
    let ahead = submit(&client.model("gate").unwrap(), &[0.]);
    gate.await_batch();
    assert_fails(request(&model, &[1.]).infer(), ModelError, &["step \"bad\": out of ink"]);
    daemon.await_queued("gate", 0);
    gate.open();
    ahead.wait().unwrap();
}

#[test]
fn deadline_cancellation_and_priority_reach_a_later_step() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("echo", LoadOptions::new());
    let (gate, last) = (Gate::new(&client, "gate", &rows()), Counter::default());
    let counter = last.clone();
    let _serving = Serving::batches(&client, "last", &rows(), move |batch| {
        counter.add();
        map(batch, |x| x)
    });
    let model = client.load_pipeline("p", &chain(&["echo", "gate", "last"])).unwrap();
    let running = submit(&model, &[0.]);
    gate.await_batch();

    let late = request(&model, &[1.]).timeout(Duration::from_millis(200)).infer();
    assert_fails(late, DeadlineExceeded, &[]);
    daemon.await_queued("gate", 0);
    let (leaver, leavers_model) = daemon.open("p");
    let (cancelled, _left) = (submit(&model, &[2.]), submit(&leavers_model, &[3.]));
    daemon.await_queued("gate", 2);
    cancelled.cancel();
    leaver.close();
    daemon.await_queued("gate", 0);

    let frame = |x| request(&model, &[x]).latest_only("camera").submit().unwrap();
    let stale = frame(4.);
    daemon.await_queued("gate", 1);
    let fresh = frame(5.);
    assert_fails(stale.wait(), Cancelled, &["step \"s2\"", "newer"]);
    let urgent = request(&model, &[6.]).priority(1).submit().unwrap();
    daemon.await_queued("gate", 2);

    running.cancel();
    synchronise(&client);
    gate.open();
    assert_eq!([gate.pass(), gate.pass()], [[6.], [5.]]);
    assert_eq!([urgent, fresh].map(|it| floats(&it.wait().unwrap(), "y")), [[7.], [6.]]);
    assert_eq!(last.get(), 2);
}

#[test]
fn a_flood_through_a_pipeline_is_charged_to_its_caller() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("echo", LoadOptions::new());
    let gate = Gate::new(&client, "gate", &rows());
    let model = client.load_pipeline("p", &chain(&["echo", "gate"])).unwrap();
    let _flood: Vec<_> = (0..50).map(|_| submit(&model, &[0.])).collect();
    gate.await_batch();
    let _polite = submit(&daemon.open("p").1, &[1.]);
    daemon.await_queued("gate", 50);
    gate.open();
    assert!([gate.pass(), gate.pass()].contains(&vec![1.]));
}

#[test]
fn a_tensor_is_freed_after_its_last_use_and_counts_until_then() {
    // Room for two tensors of 4 MiB.
    let daemon = Daemon::configured("[quotas.process]\nheld_bytes = '10 MiB'");
    let (client, _) = daemon.load("double", LoadOptions::new());
    let row = vec![1_f32; 1 << 20];
    let send = |model: &Model| {
        let place = client.empty::<f32>(&[1, row.len()]).unwrap();
        request(model, &row).output_into("y", place).infer()
    };
    let long = client.load_pipeline("long", &chain(&["double"; 10])).unwrap();
    assert_eq!(floats(&send(&long).unwrap(), "y")[0], 1024.);
    // Here the first step's output is still needed when the third is made.
    let wide =
        chain(&["double"; 4]) + "steps.s5 = { model = 'double', inputs.x = 's1.y', when = 's4.y' }";
    let wide = client.load_pipeline("wide", &wide).unwrap();
    assert_fails(send(&wide), Overloaded, &["step \"s3\"", "held_bytes"]);
    assert!(send(&long).is_ok());
}

#[test]
fn it_follows_its_models_as_they_change() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("double", LoadOptions::new());
    let model = client.load_pipeline("p", &chain(&["double", "double"])).unwrap();
    let replace = |with| {
        client.load(pillion_suite::fixture(with), &LoadOptions::new().name("double")).unwrap()
    };
    replace("echo");
    assert_eq!(call(&model, &[1.]), [1.]);
    replace("lookup");
    assert_fails(
        request(&model, &[1.]).infer(),
        InvalidRequest,
        &["step \"s1\"", "no input \"x\""],
    );
    eventually("the status says so", || daemon.model_status("p")["error"].is_string());
    replace("double");
    assert_eq!(call(&model, &[1.]), [4.]);
    eventually("the status is clear", || daemon.model_status("p")["error"].is_null());
}

#[test]
fn one_that_loads_before_its_step_waits_for_it() {
    let daemon = Daemon::configured("");
    // A model's load would keep the loader busy until all the pipelines had come.
    let _serving = Serving::map(&daemon.client(), "f", &rows(), |x| 2. * x);
    let table = |name: &str, steps: &[&str]| format!("[pipelines.{name}]\n{}", chain(steps));
    // They load in the order of their names, so the step comes long after.
    let between: String = (0..1000).map(|at| table(&format!("m{at}"), &["f"])).collect();
    assert!(daemon.reconfigure(&(table("a", &["z", "z"]) + &between + &table("z", &["f"]))));
    eventually("it is served", || daemon.client().model("a").is_ok());
    daemon.crash(Signal::KILL);
    assert_eq!(call(&daemon.open("a").1, &[1.]), [4.]);
    assert!(!daemon.log().contains("no model is called"));
}

#[test]
fn an_accepted_request_reaches_its_last_step_while_the_daemon_stops() {
    let mut daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("double", LoadOptions::new());
    let gate = Gate::new(&daemon.client(), "gate", &rows());
    let model = client.load_pipeline("p", &chain(&["gate", "double", "gate"])).unwrap();
    let pending = submit(&model, &[1.]);
    gate.await_batch();
    daemon.signal(Signal::TERM);
    eventually("it is stopping", || daemon.log().contains("stopping once"));
    assert_fails(request(&model, &[1.]).infer(), pillion::ErrorKind::Unavailable, &["stopping"]);
    gate.open();
    gate.pass();
    assert_eq!(floats(&pending.wait().unwrap(), "y"), [5.]);
    assert!(daemon.await_exit().success());
}
