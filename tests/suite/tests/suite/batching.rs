use std::time::Duration;

use pillion::{BatchReason, ErrorKind, Input, LoadOptions, Response};
use pillion_suite::{Daemon, Spy, assert_fails};

use crate::{become_a_regular, floats, full_batches, submit_row, table_rows};

fn batch(response: &Response) -> (u32, BatchReason) {
    (response.stats().batch_size, response.stats().batch_reason)
}

#[test]
fn clients_share_a_batch_and_each_gets_its_own_rows_and_outputs() {
    let daemon = Daemon::start(&[]);
    let (first, first_model) = daemon.load("pair", full_batches(3));
    let (second, second_model) = daemon.open("pair");
    let one = first.tensor(&[1, 3], &[1_f32, 2., 3.]).unwrap().freeze();
    let two = second.tensor(&[2, 3], &[1_f32, 1., 1., 2., 2., 2.]).unwrap().freeze();
    let pending =
        first_model.request().input("a", &one).input("b", &one).output("sum").submit().unwrap();
    let place = second.empty::<f32>(&[2, 2]).unwrap();
    let mixed = second_model
        .request()
        .input("a", &two)
        .input("b", &two)
        .output_into("mixed", place)
        .infer()
        .unwrap();
    let sum = pending.wait().unwrap();

    assert_eq!(floats(&sum, "sum"), [2., 4., 6.]);
    assert_eq!(floats(&mixed, "mixed"), [3., 0., 12., 0.]);
    assert_eq!([batch(&sum), batch(&mixed)], [(3, BatchReason::Full); 2]);
    assert_eq!([sum.stats().bytes_copied, mixed.stats().bytes_copied], [24 + 12, 48 + 16]);
}

#[test]
fn by_default_a_batch_forms_while_the_engine_is_busy() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new());
    // Its later requests must be read even though the thread that watches for them is held.
    become_a_regular(&model, 1);
    spy.hold_runs();
    let first = submit_row(&model, &[1.]);
    let run = spy.next_run();
    let later = [2., 3., 4.].map(|value| submit_row(&model, &[value]));
    daemon.await_queued("double", 3);
    spy.stop_holding();
    drop(run);
    assert_eq!(batch(&first.wait().unwrap()), (1, BatchReason::Idle));
    for (pending, expected) in later.into_iter().zip([4., 6., 8.]) {
        let response = pending.wait().unwrap();
        assert_eq!(
            (batch(&response), floats(&response, "y")),
            ((3, BatchReason::Idle), vec![expected])
        );
    }
}

#[test]
fn a_lone_request_leaves_when_max_wait_runs_out() {
    let daemon = Daemon::start(&[]);
    let (_client, model) =
        daemon.load("double", LoadOptions::new().max_wait(Duration::from_millis(5)));
    assert_eq!(batch(&submit_row(&model, &[1.]).wait().unwrap()), (1, BatchReason::Waited));
}

#[test]
fn only_equal_shapes_share_a_batch_and_replies_come_in_any_order() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", full_batches(2));
    let short = submit_row(&model, &[1.]);
    let long = [submit_row(&model, &[1., 2.]), submit_row(&model, &[3., 4.])];
    assert_eq!(long.map(|pending| floats(&pending.wait().unwrap(), "y")), [[2., 4.], [6., 8.]]);
    assert!(!short.is_done());
    assert_eq!(floats(&submit_row(&model, &[5.]).wait().unwrap(), "y"), [10.]);
    assert_eq!(floats(&short.wait().unwrap(), "y"), [2.]);
}

#[test]
fn padded_requests_share_a_bucket_and_are_trimmed_back() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("lookup", full_batches(2).pad(1, &[4, 8]));
    let submit = |ids: &[i64]| {
        model.request().input("ids", Input::slice(&[1, ids.len()], ids)).submit().unwrap()
    };
    // In pairs: the first bucket, the second, and past the last.
    let all: [&[i64]; 6] = [&[7], &[1; 5], &[2; 9], &[1, 2, 3, 4], &[3; 7], &[4; 9]];
    for (pending, ids) in all.map(submit).into_iter().zip(all) {
        let response = pending.wait().unwrap();
        assert_eq!(response.get::<f32>("rows").unwrap().shape(), [1, ids.len(), 4]);
        assert_eq!(
            (batch(&response), floats(&response, "rows")),
            ((2, BatchReason::Full), table_rows(ids))
        );
    }
}

#[test]
fn a_large_request_is_split_and_joined_in_place() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new().max_batch(4).instances(3));
    let values: Vec<f32> = (0..206).map(|value| value as f32).collect();
    let response =
        model.request().input("x", client.tensor(&[103, 2], &values).unwrap()).infer().unwrap();
    assert_eq!(response.get::<f32>("y").unwrap().shape(), [103, 2]);
    assert_eq!(floats(&response, "y"), values.iter().map(|value| 2.0 * value).collect::<Vec<_>>());
    assert_eq!((response.stats().batch_size, response.stats().bytes_copied), (4, 0));
    assert_eq!(daemon.model_status("double")["batches"], 26);
}

#[test]
fn zero_rows_succeed_where_the_graph_would_fail_on_them() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("ocr_cls", full_batches(4));
    let response =
        model.request().input("x", client.empty::<f32>(&[0, 3, 48, 192]).unwrap()).infer().unwrap();
    assert_eq!(response.outputs().next().unwrap().1.shape(), [0, 2]);
    assert_eq!(batch(&response), (0, BatchReason::Empty));
}

#[test]
fn bad_values_fail_their_own_request_only() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("shifted_lookup", full_batches(3));
    let submit =
        |id: i64| model.request().input("ids", Input::slice(&[1, 1], &[id])).submit().unwrap();
    let [before, bad, after] = [1, 5000, 2].map(submit).map(|pending| pending.wait());
    assert_fails(bad, ErrorKind::InvalidRequest, &["5001"]);
    for (response, id) in [(before.unwrap(), 2), (after.unwrap(), 3)] {
        assert_eq!(
            (batch(&response), floats(&response, "rows")),
            ((1, BatchReason::Retried), table_rows(&[id]))
        );
    }
    let mut ids = [1_i64; 9];
    ids[4] = 5000;
    assert_fails(
        model.request().input("ids", Input::slice(&[9, 1], &ids)).infer(),
        ErrorKind::InvalidRequest,
        &["5001"],
    );
}

#[test]
fn a_model_that_cannot_be_batched_is_not_split_either() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("nonzero", full_batches(2));
    assert_eq!(model.info().max_batch, None);
    let response =
        model.request().input("x", Input::slice(&[5], &[0_f32, 1., 0., 0., 1.])).infer().unwrap();
    assert_eq!(response.get::<i64>("where").unwrap()[..], [1, 4]);
    assert_eq!(batch(&response), (5, BatchReason::Unbatched));
}

#[test]
fn a_setting_turns_batching_and_splitting_off() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", full_batches(2).set("batch", "false"));
    let response = model.request().input("x", Input::slice(&[3, 1], &[1_f32; 3])).infer().unwrap();
    assert_eq!(batch(&response), (3, BatchReason::Unbatched));
}

#[test]
fn instances_run_at_once_and_priority_orders_the_rest() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (_client, model) = daemon.load("double", LoadOptions::new().max_batch(1).instances(2));
    spy.hold_runs();
    let _running = [submit_row(&model, &[1.]), submit_row(&model, &[2.])];
    let (first, _second) = (spy.next_run(), spy.next_run());
    let submit = |priority| {
        model
            .request()
            .input("x", Input::slice(&[1, 1], &[3_f32]))
            .priority(priority)
            .submit()
            .unwrap()
    };
    let (low, high) = (submit(0), submit(1));
    daemon.await_queued("double", 2);
    first.finish();
    spy.next_run().finish();
    high.wait().unwrap();
    assert!(!low.is_done());
}

#[test]
fn random_traffic_gets_the_answers_that_it_would_get_alone() {
    let daemon = Daemon::start(&[]);
    for seed in [1, 2] {
        let options =
            LoadOptions::new().max_batch(5).instances(seed).pad(1, &[3, 6]).set("pad.fill", "9");
        daemon.load("lookup", options.max_wait(Duration::from_micros(300 * u64::from(seed - 1))));
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let (client, model) = daemon.open("lookup");
                let mut random = fastrand::Rng::with_seed(u64::from(10 * seed + thread));
                let mut submit = move || {
                    let (rows, len) = (random.usize(0..12), random.usize(0..8));
                    let ids: Vec<i64> = (0..rows * len).map(|_| random.i64(0..100)).collect();
                    let mut request =
                        model.request().input("ids", client.tensor(&[rows, len], &ids).unwrap());
                    if random.bool() {
                        request = request
                            .output_into("rows", client.empty::<f32>(&[rows, len, 4]).unwrap());
                    }
                    (request.submit().unwrap(), [rows, len, 4], ids)
                };
                scope.spawn(move || {
                    for _ in 0..60 {
                        for (pending, shape, ids) in [submit(), submit(), submit()] {
                            let rows = pending.wait().unwrap().get::<f32>("rows").unwrap();
                            assert_eq!(
                                (rows.shape(), rows.to_vec()),
                                (&shape[..], table_rows(&ids))
                            );
                        }
                    }
                });
            }
        });
    }
}
