use pillion::ErrorKind::{
    Cancelled, DeadlineExceeded, InvalidRequest, ModelError, NotFound, Unavailable,
};
use pillion::{LoadOptions, Stream};
use rustix::process::Signal;

use crate::*;

const ENDLESS: [f32; 1] = [f32::INFINITY];

fn first_values(stream: impl Iterator<Item = pillion::Result<Response>>) -> Vec<f32> {
    stream.map(|part| part.unwrap().get::<f32>("y").unwrap()[0]).collect()
}

/// The generator itself, and a pipeline that passes its parts on.
fn both_ways(client: &Client) -> [Model; 2] {
    client.load(pillion_suite::fixture("echo"), &LoadOptions::new().name("echo")).unwrap();
    [client.model("parts").unwrap(), client.load_pipeline("p", &chain(&["parts", "echo"])).unwrap()]
}

fn endless(model: &Model, prefetch: usize) -> Stream {
    request(model, &ENDLESS).stream(prefetch).unwrap()
}

#[test]
fn parts_come_in_order_until_the_end_or_an_error() {
    let daemon = Daemon::start(&[]);
    let (client, generator) = (daemon.client(), generator(&daemon.client(), "parts"));
    for model in both_ways(&client) {
        assert!(model.info().streams);
        let sizes: Vec<_> = (1..200).map(|size| (size * 7 % 500 + 1) as f32).collect();
        for prefetch in [1, 5, 1024] {
            assert_eq!(first_values(request(&model, &sizes).stream(prefetch).unwrap()), sizes);
        }
        assert_eq!(request(&model, &[]).stream(1).unwrap().count(), 0);

        let mut failing = request(&model, &[2., f32::NAN]).stream(1).unwrap();
        assert_eq!(floats(&failing.next().unwrap().unwrap(), "y"), [2., 2.]);
        assert_fails(failing.next().unwrap(), ModelError, &["not a number"]);
        assert!(failing.next().is_none());

        assert_fails(request(&model, &[1.]).infer(), InvalidRequest, &["read it as a stream"]);
        let placed = request(&model, &[1.]).output_into("y", client.empty::<f32>(&[1, 1]).unwrap());
        assert_fails(
            placed.stream(1).unwrap().next().unwrap(),
            InvalidRequest,
            &["cannot be given places"],
        );
        assert_fails(request(&model, &[1.]).stream(0), InvalidRequest, &["from 1 to 1024"]);
    }
    assert_eq!(generator.closed.get(), 10);
    assert_eq!(
        first_values(request(&client.model("echo").unwrap(), &[7.]).stream(4).unwrap()),
        [7.]
    );
}

#[test]
fn a_stalled_reader_holds_bounded_memory_and_nobody_up() {
    let daemon = Daemon::start(&[]);
    let (client, generator) = (daemon.client(), generator(&daemon.client(), "parts"));
    for model in both_ways(&client) {
        let (before, mut stalled) = (generator.parts.get(), endless(&model, 3));
        eventually("it has worked ahead", || generator.parts.get() == before + 3);
        let other = daemon.open(&model.info().name).1;
        assert_eq!(request(&other, &[1.; 100]).stream(1).unwrap().count(), 100);
        assert_eq!(generator.parts.get(), before + 103);

        let resident = || daemon.status()["resident_bytes"].as_u64().unwrap();
        let counted = |range: std::ops::Range<u16>| range.map(f32::from).collect::<Vec<_>>();
        assert_eq!(first_values(stalled.by_ref().take(20)), counted(0..20));
        let early = resident();
        assert_eq!(first_values(stalled.by_ref().take(300)), counted(20..320));
        assert!(
            resident() < early + (32 << 20),
            "300 MiB went through, and {} stayed",
            resident() - early
        );
        eventually("it has worked ahead again", || generator.parts.get() == before + 100 + 323);
    }
}

#[test]
fn every_way_of_leaving_closes_the_generator() {
    let mut daemon = Daemon::start(&[]);
    let (client, generator) = (daemon.client(), generator(&daemon.client(), "parts"));
    let closes = |leave: &mut dyn FnMut()| {
        let before = generator.closed.get();
        leave();
        eventually("the generator is closed", || generator.closed.get() == before + 1);
    };
    let started = |model: &Model| {
        let mut stream = endless(model, 2);
        stream.next().unwrap().unwrap();
        stream
    };
    let models = both_ways(&client);
    for model in &models {
        closes(&mut || drop(started(model)));
        closes(&mut || {
            let mut stream = started(model);
            stream.cancel();
            assert_fails(stream.next().unwrap(), Cancelled, &[]);
        });
        closes(&mut || {
            let (leaver, model) = daemon.open(&model.info().name);
            std::mem::forget(started(&model));
            leaver.close();
        });
        // Nobody reads, so only the daemon can notice.
        let mut unread = None;
        closes(&mut || {
            unread = request(model, &ENDLESS).timeout(Duration::from_secs(1)).stream(1).ok()
        });
        assert_fails(unread.unwrap().last().unwrap(), DeadlineExceeded, &[]);
    }
    let streams = models.each_ref().map(started);
    daemon.signal(Signal::TERM);
    assert!(daemon.await_exit().success());
    streams.into_iter().for_each(|it| assert_fails(it.last().unwrap(), Unavailable, &["stopping"]));
}

#[test]
fn a_cancel_that_drops_parts_never_looks_like_the_end() {
    let daemon = Daemon::start(&[]);
    let (client, generator) = (daemon.client(), generator(&daemon.client(), "parts"));
    let model = client.model("parts").unwrap();
    let mut whole = request(&model, &[1., 2.]).stream(4).unwrap();
    eventually("it has given every part", || generator.closed.get() == 1);
    // Its end comes before the parts of a later stream.
    assert_eq!(first_values(request(&model, &[3.]).stream(1).unwrap()), [3.]);

    assert_eq!(first_values(whole.by_ref().take(1)), [1.]);
    whole.cancel();
    assert_fails(whole.next().expect("a part was dropped"), Cancelled, &[]);
    assert!(whole.next().is_none());
}

#[test]
fn a_stream_stays_with_its_provider_and_fails_with_it() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    let [first, second] = [(); 2].map(|()| generator(&client, "parts"));
    let model = client.model("parts").unwrap();
    let [mut one, mut other] = [(); 2].map(|()| endless(&model, 1));
    for count in 0..5 {
        assert_eq!(
            [first_values(one.by_ref().take(1)), first_values(other.by_ref().take(1))],
            [[count as f32]; 2]
        );
    }
    assert!(first.parts.get() >= 5 && second.parts.get() >= 5);
    drop(first);
    assert_fails(one.last().unwrap(), Unavailable, &["in the middle of the stream"]);
    assert_eq!(first_values(other.by_ref().take(1)), [5.]);
    assert_eq!(first_values(request(&model, &[1., 2.]).stream(1).unwrap()), [1., 2.]);
    client.unload("parts").unwrap();
    assert_fails(other.last().unwrap(), NotFound, &["unloaded"]);
}

#[tokio::test]
async fn a_stream_can_be_awaited() {
    let daemon = Daemon::start(&[]);
    let _generator = generator(&daemon.client(), "parts");
    let (mut stream, mut lengths) =
        (request(&daemon.open("parts").1, &[3., 1., 2.]).stream(1).unwrap(), Vec::new());
    while let Some(part) = stream.next_async().await {
        lengths.push(floats(&part.unwrap(), "y").len());
    }
    assert_eq!(lengths, [3, 1, 2]);
}
