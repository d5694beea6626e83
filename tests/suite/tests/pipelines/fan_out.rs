//! Steps that run for each part of a stream.

use pillion::ErrorKind::ModelError;
use pillion::LoadOptions;

use crate::*;

const SUMS: &str = "inputs = ['x']\noutputs.y = 'all.y'\n[steps]\nparts.inputs.x = 'x'\n\
                    sum.inputs.x = 'parts.y'\nall.collect.y = 'sum.y'\n";

#[test]
fn parts_of_different_sizes_and_callers_share_batches_and_return_in_order() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("sum", LoadOptions::new().max_batch(2).max_wait(PATIENCE));
    let _generator = generator(&client, "parts");
    client.load_pipeline("p", SUMS).unwrap();
    // No caller has two of one size, so every batch is of both. The last is the first to run.
    let pending = [[1., 2., 3.], [3., 2., 1.]].map(|sizes| submit(&daemon.open("p").1, &sizes));
    for (pending, expected) in pending.into_iter().zip([[1., 4., 9.], [9., 4., 1.]]) {
        let response = pending.wait().unwrap();
        assert_eq!(floats(&response, "y"), expected);
        let steps =
            response.steps().iter().map(|step| (&*step.name, step.runs, step.stats.batch_size));
        assert_eq!(steps.collect::<Vec<_>>(), [("parts", 3, 1), ("sum", 3, 2), ("all", 1, 0)]);
    }
}

#[test]
fn any_number_of_parts_is_collected() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("sum", LoadOptions::new().instances(2));
    let _generator = generator(&client, "parts");
    let model = client.load_pipeline("p", SUMS).unwrap();
    for count in [0, 1, 1000] {
        let sizes: Vec<_> = (0..count).map(|at| (at * 5 % 7 + 1) as f32).collect();
        let response = request(&model, &sizes).infer().unwrap();
        assert_eq!(response.get::<f32>("y").unwrap().shape(), [count]);
        assert_eq!(
            floats(&response, "y"),
            sizes.iter().map(|size| size * size).collect::<Vec<_>>()
        );
    }
    let ragged =
        client.load_pipeline("ragged", &SUMS.replace("y = 'sum.y'", "y = 'parts.y'")).unwrap();
    assert_eq!(call(&ragged, &[2., 2.]), [2.; 4]);
    assert_fails(
        request(&ragged, &[1., 2.]).infer(),
        ModelError,
        &["step \"all\"", "[1, 1] and float32 [1, 2]"],
    );
}

#[test]
fn a_condition_filters_parts() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("sum", LoadOptions::new());
    let _generator = generator(&client, "parts");
    let filter = SUMS.to_owned() + "kept = { model = 'sum', inputs.x = 'x', when = 'sum.y' }";
    let collected =
        client.load_pipeline("collected", &filter.replace("y = 'sum.y'", "y = 'kept.y'")).unwrap();
    let sizes = [&[0.; 100][..], &[1., 0., 2.]].concat();
    assert_eq!(call(&collected, &sizes), [3., 3.]);
    let streamed = filter.replace("outputs.y = 'all.y'", "outputs = { y = 'kept.y', x = 'x' }");
    let streamed = client.load_pipeline("streamed", &streamed).unwrap();
    let parts = request(&streamed, &sizes).stream(1).unwrap().map(Result::unwrap);
    let parts: Vec<_> = parts.map(|part| (floats(&part, "y"), floats(&part, "x"))).collect();
    assert_eq!(parts, vec![(vec![3.], sizes); 2]);
}

#[test]
fn a_stream_feeds_a_pipeline_that_fans_out() {
    let daemon = Daemon::start(&[]);
    let (client, _) = daemon.load("sum", LoadOptions::new());
    let _generator = generator(&client, "parts");
    client.load_pipeline("sums", SUMS).unwrap();
    client.load_pipeline("source", &chain(&["parts"])).unwrap();
    let model = client.load_pipeline("p", &chain(&["source", "sums"])).unwrap();
    let parts = request(&model, &[2., 0., 3.]).stream(2).unwrap();
    let parts: Vec<_> = parts.map(|part| floats(&part.unwrap(), "y")).collect();
    assert_eq!(parts, [vec![4.; 2], vec![], vec![9.; 3]]);
}
