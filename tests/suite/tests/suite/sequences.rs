//! Streams whose state the daemon keeps. `running_sum` gives the sum of all rows so far.

use std::time::Duration;

use pillion::ErrorKind::{
    Cancelled, DeadlineExceeded, InvalidRequest, ModelError, NotFound, Overloaded,
};
use pillion::{Input, LoadOptions, Model, Request, Sequence};
use pillion_suite::{Daemon, assert_fails, eventually, fixture, floats};
use rustix::process::Signal;

use crate::full_batches;

fn summing(options: LoadOptions) -> LoadOptions {
    options.state("sum", "next")
}

fn load(daemon: &Daemon, options: LoadOptions) -> Model {
    daemon.load("running_sum", summing(options)).1
}

fn step<'a>(sequence: &'a Sequence, x: &'a [f32; 1]) -> Request<'a> {
    sequence.request().input("x", Input::slice(&[1, 1], x))
}

fn add(sequence: &Sequence, x: f32) -> pillion::Result<f32> {
    Ok(floats(&step(sequence, &[x]).infer()?, "y")[0])
}

/// For a model that runs in pairs.
fn add_beside(sequence: &Sequence, partner: &Sequence, x: f32) -> pillion::Result<f32> {
    let other = step(partner, &[0.]).submit()?;
    let sum = add(sequence, x)?;
    other.wait().map(|_| sum)
}

fn open(daemon: &Daemon) -> u64 {
    daemon.model_status("running_sum")["sequences"]["open"].as_u64().unwrap()
}

#[test]
fn requests_run_in_order_and_different_sequences_share_batches() {
    let daemon = Daemon::start(&[]);
    let first = load(&daemon, full_batches(2)).sequence().unwrap();
    let model = daemon.open("running_sum").1;
    let second = model.request().input("sum", Input::slice(&[1, 1], &[100_f32])).start_sequence();
    let sequences = [first, second.unwrap()];
    let pending = sequences.each_ref().map(|it| [1., 2., 4.].map(|x| step(it, &[x]).submit()));
    let sums = pending.map(|all| {
        all.map(|pending| {
            let response = pending.unwrap().wait().unwrap();
            assert_eq!((response.stats().batch_size, response.outputs().count()), (2, 1));
            floats(&response, "y")[0]
        })
    });
    assert_eq!(sums, [[1., 3., 7.], [101., 103., 107.]]);
}

#[test]
fn the_state_can_be_read_and_a_plain_call_still_gives_its_own() {
    let daemon = Daemon::start(&[]);
    let model = load(&daemon, LoadOptions::new());
    assert_eq!(model.info().state, [("sum".into(), "next".into())]);
    let sequence = model.sequence().unwrap();
    assert_eq!((sequence.info().inputs.len(), sequence.info().outputs.len()), (1, 1));
    let read = step(&sequence, &[5.]).output("next").infer().unwrap();
    let plain = pillion_suite::request(&model, &[1.]).input("sum", read.get_any("next").unwrap());
    assert_eq!(floats(&plain.infer().unwrap(), "next"), [6.]);
    assert_eq!((add(&sequence, 2.), floats(&read, "next")), (Ok(7.), vec![5.]));
}

#[test]
fn zeros_have_the_rows_of_the_first_request() {
    let daemon = Daemon::start(&[]);
    let sequence = load(&daemon, LoadOptions::new()).sequence().unwrap();
    let three = || sequence.request().input("x", Input::slice(&[3, 1], &[1_f32, 2., 3.])).infer();
    three().unwrap();
    assert_eq!(floats(&three().unwrap(), "y"), [2., 4., 6.]);
}

#[tokio::test]
async fn prepared_and_awaited_calls_are_steps_too() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("running_sum", summing(LoadOptions::new()));
    let sequence = model.request().start_sequence_async().await.unwrap();
    let (x, y) = (client.tensor(&[1, 1], &[1_f32]), client.empty::<f32>(&[1, 1]));
    let request = sequence.request().input("x", x.unwrap()).output_into("y", y.unwrap());
    let mut prepared = request.prepare().unwrap();
    for round in 0..50_u8 {
        assert_eq!(floats(&prepared.run().unwrap(), "y"), [f32::from(round) * 3. + 1.]);
        step(&sequence, &[2.]).infer_async().await.unwrap();
    }
    sequence.close();
    assert_fails(prepared.run(), InvalidRequest, &["closed"]);
    eventually("it has ended", || open(&daemon) == 0);
}

#[test]
fn a_request_that_fails_leaves_the_state_as_it_was() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("running_sum", summing(full_batches(2)));
    let [sequence, partner] = [(); 2].map(|()| model.sequence().unwrap());
    assert_eq!(add_beside(&sequence, &partner, 1.), Ok(1.));

    let wide = sequence.request().input("x", Input::slice(&[1, 2], &[9_f32; 2]));
    assert_fails(wide.infer(), InvalidRequest, &["\"x\""]);
    let own = step(&sequence, &[9.]).input("sum", Input::slice(&[1, 1], &[9_f32]));
    assert_fails(own.infer(), InvalidRequest, &["\"sum\""]);
    // With any time left, it would start a batch of its own.
    let late = step(&sequence, &[9.]).timeout(Duration::from_micros(1));
    assert_fails(late.infer(), DeadlineExceeded, &[]);

    // One is in the model's queue, and two wait behind it.
    let [queued, waiting] = [(); 2].map(|()| step(&sequence, &[9.]).submit().unwrap());
    assert_fails(
        step(&sequence, &[9.]).timeout(Duration::from_millis(5)).infer(),
        DeadlineExceeded,
        &[],
    );
    for pending in [waiting, queued] {
        pending.cancel();
        assert_fails(pending.wait(), Cancelled, &[]);
    }
    daemon.await_queued("running_sum", 0);

    // The model runs and writes the state, and then the output does not fit.
    let misfit = step(&sequence, &[9.]).output_into("y", client.empty::<f32>(&[2, 1]).unwrap());
    let other = step(&partner, &[0.]).submit().unwrap();
    assert_fails(misfit.infer(), InvalidRequest, &["\"y\""]);
    other.wait().unwrap();
    assert_eq!(add_beside(&sequence, &partner, 1.), Ok(2.));
}

#[test]
fn a_cancel_that_crosses_the_answer_undoes_it_or_ends_the_sequence() {
    let daemon = Daemon::start(&[]);
    let sequence = load(&daemon, LoadOptions::new()).sequence().unwrap();
    let await_answers = |count: u64| {
        eventually("it has answered", || {
            daemon.model_status("running_sum")["queues"][0]["answered"] == count
                && daemon.status()["clients"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|it| it["in_flight"] == 0)
        });
    };
    assert_eq!(add(&sequence, 1.), Ok(1.));
    let unread = step(&sequence, &[9.]).submit().unwrap();
    await_answers(2);
    unread.cancel();
    assert_fails(unread.wait(), Cancelled, &[]);
    assert_eq!(add(&sequence, 1.), Ok(2.));

    let [earlier, _later] = [(); 2].map(|()| step(&sequence, &[9.]).submit().unwrap());
    await_answers(5);
    earlier.cancel();
    assert_fails(add(&sequence, 1.), NotFound, &["lost", "cancelled"]);
}

#[test]
fn whatever_times_out_or_is_cancelled_the_sum_is_that_of_the_answered_requests() {
    let daemon = Daemon::start(&[]);
    let model = load(&daemon, LoadOptions::new());
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (sequence, mut random) =
                (model.sequence().unwrap(), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                let mut sum = 0.;
                for _ in 0..300 {
                    let moment = Duration::from_micros(random.u64(..600));
                    let outcome = match random.u8(..3) {
                        0 => step(&sequence, &[1.]).infer(),
                        1 => step(&sequence, &[1.]).timeout(moment).infer(),
                        _ => {
                            let pending = step(&sequence, &[1.]).submit().unwrap();
                            std::thread::sleep(moment);
                            pending.cancel();
                            pending.wait()
                        }
                    };
                    match outcome {
                        Ok(response) => {
                            sum += 1.;
                            assert_eq!(floats(&response, "y"), [sum]);
                        }
                        Err(it) => {
                            assert!([Cancelled, DeadlineExceeded].contains(&it.kind()), "{it}")
                        }
                    }
                }
            });
        }
    });
}

#[test]
fn a_newer_frame_takes_the_place_of_one_that_waits_in_its_own_sequence_only() {
    let daemon = Daemon::start(&[]);
    let model = load(&daemon, full_batches(2));
    let [camera, other] = [(); 2].map(|()| model.sequence().unwrap());
    let frame = |sequence, x| step(sequence, &[x]).latest_only("").submit().unwrap();
    let [first, stale, newest] = [1., 2., 4.].map(|x| frame(&camera, x));
    assert_fails(stale.wait(), Cancelled, &["newer"]);
    let partners = [frame(&other, 0.), frame(&other, 0.)];
    assert_eq!([first, newest].map(|it| floats(&it.wait().unwrap(), "y")[0]), [1., 5.]);
    assert!(partners.map(|it| it.wait().is_ok()) == [true; 2]);
}

#[test]
fn lost_state_is_never_replaced_by_zeros() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("running_sum", summing(LoadOptions::new()));
    let is_lost = |sequence: &Sequence, cause| {
        (0..2).for_each(|_| assert_fails(add(sequence, 1.), NotFound, &["state", "lost", cause]));
    };
    let started = || model.sequence().inspect(|it| assert_eq!(add(it, 1.), Ok(1.))).unwrap();

    let sequence = started();
    daemon.crash(Signal::KILL);
    eventually("the client has noticed", || client.status_json().is_ok());
    is_lost(&sequence, "restarted");

    // Other settings for the same content leave the state as good as it was.
    let sequence = started();
    let named = || summing(LoadOptions::new().name("running_sum"));
    client.load(fixture("running_sum"), &named().max_batch(3)).unwrap();
    assert_eq!(add(&sequence, 1.), Ok(2.));
    client.load(fixture("running_difference"), &named()).unwrap();
    is_lost(&sequence, "replaced");
    client.load(fixture("running_sum"), &named()).unwrap();
    is_lost(&sequence, "replaced");

    let sequence = started();
    client.unload("running_sum").unwrap();
    is_lost(&sequence, "unloaded");
}

#[test]
fn state_outlasts_its_models_sleep() {
    let daemon = Daemon::configured("model_memory = '1KiB'");
    let sequence = load(&daemon, LoadOptions::new()).sequence().unwrap();
    assert_eq!(add(&sequence, 1.), Ok(1.));
    daemon.load("heavy", LoadOptions::new());
    eventually("it sleeps", || daemon.model_status("running_sum")["state"] == "asleep");
    assert_eq!(add(&sequence, 1.), Ok(2.));
}

#[test]
fn state_goes_after_the_idle_limit_and_with_its_connection() {
    let daemon = Daemon::start(&[]);
    let brief = LoadOptions::new().sequence_timeout(Duration::from_millis(20));
    let sequence = load(&daemon, brief).sequence().unwrap();
    eventually("it has expired", || {
        daemon.model_status("running_sum")["sequences"]["expired"] == 1
    });
    assert_fails(add(&sequence, 1.), NotFound, &["lost", "20ms"]);

    let (client, model) = daemon.load("running_sum", summing(full_batches(8)));
    let sequences = [(); 3].map(|()| model.sequence().unwrap());
    let _queued = [(); 2].map(|()| step(&sequences[0], &[1.]).submit().unwrap());
    assert_eq!(open(&daemon), 3);
    let text = String::from_utf8(daemon.command(&["status"]).output().unwrap().stdout).unwrap();
    assert!(text.contains("3 open sequences"), "{text}");
    client.close();
    eventually("they have gone", || open(&daemon) == 0);
    assert_eq!(daemon.model_status("running_sum")["sequences"]["state_bytes"], 0);
}

#[test]
fn state_counts_against_the_quota() {
    let daemon = Daemon::configured("quotas.process.held_bytes = '1MiB'");
    let (model, large) = (load(&daemon, LoadOptions::new()), vec![0_f32; 150_000]);
    let start =
        || model.request().input("sum", Input::slice(&[large.len(), 1], &large)).start_sequence();
    let first = start().unwrap();
    assert_fails(start(), Overloaded, &["quotas.process.held_bytes"]);
    drop(first);
    start().unwrap();
}

#[test]
fn wrong_settings_and_first_values_name_their_cause() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let with = |name, options: LoadOptions| client.load(fixture(name), &options);
    let state = |input, output| LoadOptions::new().state(input, output);
    assert_fails(
        with("running_sum", state("s\"um\n", "next")),
        InvalidRequest,
        &["no input", "\"sum\""],
    );
    assert_fails(with("running_sum", state("sum", "nxt")), InvalidRequest, &["no output \"nxt\""]);
    assert_fails(
        with("running_sum", state("sum", "y").state("x", "y")),
        InvalidRequest,
        &["only one"],
    );
    assert_fails(with("nonzero", state("x", "where")), InvalidRequest, &["cannot feed"]);
    let limit = LoadOptions::new().sequence_timeout(Duration::from_secs(1));
    assert_fails(with("running_sum", limit), InvalidRequest, &["without `state`"]);
    let plain = with("running_sum", LoadOptions::new()).unwrap();
    assert_fails(plain.sequence(), InvalidRequest, &["no state", "`state`"]);

    let model = with("running_sum", state("sum", "next")).unwrap();
    let start = |name, shape| model.request().input(name, Input::slice(shape, &[0_f32; 2]));
    assert_fails(start("x", &[2, 1]).start_sequence(), InvalidRequest, &["no state \"x\""]);
    assert_fails(start("sum", &[1, 2]).start_sequence(), InvalidRequest, &["\"sum\"", "[-1, 1]"]);

    let misfit = with("pair", state("b", "mixed")).unwrap().sequence().unwrap();
    let outcome = misfit.request().input("a", Input::slice(&[1, 3], &[0_f32; 3])).infer();
    assert_fails(outcome, ModelError, &["\"mixed\" is float32 [1, 2]", "cannot feed"]);
}

#[test]
fn state_may_grow_from_a_first_value_and_hold_strings() {
    let daemon = Daemon::start(&[]);
    let (_, model) = daemon.load("strings", LoadOptions::new().state("text", "twice"));
    let unsettled = model.sequence().unwrap();
    assert_fails(unsettled.request().infer(), InvalidRequest, &["\"text\"", "first value"]);
    let first = model.request().input("text", Input::strings(&[1], ["ab"]));
    let sequence = first.start_sequence().unwrap();
    for count in [2, 4, 8] {
        assert_eq!(sequence.request().infer().unwrap().get_any("twice").unwrap().shape(), [count]);
    }
}
