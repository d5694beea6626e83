use super::*;

const GLOBAL: u32 = 0;

fn end(stream: usize) -> Status {
    hipStreamEndCapture(stream, unused())
}

#[test]
fn a_forbidden_call_spoils_the_capture() {
    let calls: [fn(usize, usize) -> Status; 8] = [
        |stream, _| hipStreamSynchronize(stream),
        |stream, _| hipStreamQuery(stream),
        |stream, _| hipStreamAddCallback(stream, Some(do_nothing), 0, 0),
        |_, _| hipStreamSynchronize(stream()),
        |_, _| hipDeviceSynchronize(),
        |_, _| hipMalloc(unused(), BYTES),
        |_, _| hipHostMalloc(unused(), BYTES, 0),
        |_, memory| hipFree(memory),
    ];
    on("7.1.1").passes(|| {
        for call in calls {
            let (stream, memory) = (stream(), malloc());
            ok(hipStreamBeginCapture(stream, THREAD_LOCAL));
            fails(call(stream, memory), Error::CaptureUnsupported);
            fails(increment(memory, stream), Error::CaptureInvalidated);
            fails(end(stream), Error::CaptureInvalidated);
        }
    });
}

#[test]
fn another_thread_spoils_a_local_capture_only_through_its_stream_or_the_whole_device() {
    let allocate: fn(usize) -> Status = |_| hipMalloc(unused(), BYTES);
    // SAFETY: nothing is copied.
    let copy_and_wait = |_| unsafe { hipMemcpy(0, 0, 0, 4) };
    let cases = [
        (THREAD_LOCAL, allocate, false),
        (GLOBAL, allocate, true),
        (THREAD_LOCAL, |stream| hipStreamQuery(stream), true),
        (THREAD_LOCAL, |_| hipDeviceSynchronize(), true),
        (THREAD_LOCAL, copy_and_wait, true),
    ];
    on("7.1.1").passes(|| {
        for (mode, call, spoils) in cases {
            let stream = stream();
            ok(hipStreamBeginCapture(stream, mode));
            let elsewhere = thread::spawn(move || call(stream)).join().unwrap();
            assert_eq!((elsewhere != 0, end(stream) != 0), (spoils, spoils));
        }
    });
}

#[test]
fn a_capture_ends_where_it_began_with_every_stream_joined() {
    on("7.1.1").passes(|| {
        let (first, second, event, memory) = (stream(), stream(), event(), malloc());
        let follow =
            |later, earlier| hipEventRecord(event, earlier) | hipStreamWaitEvent(later, event, 0);
        let graph = capture(first, || {
            ok(follow(second, first) | increment(memory, second));
            fails(end(second), Error::CaptureUnmatched);
            fails(thread::spawn(move || end(first)).join().unwrap(), Error::CaptureWrongThread);
            follow(first, second)
        });
        ok(hipGraphLaunch(graph, first));
        assert_eq!(read(memory, first), 0);

        ok(hipStreamBeginCapture(first, THREAD_LOCAL) | follow(second, first));
        ok(increment(memory, second));
        fails(end(first), Error::CaptureUnjoined);
    });
}

#[test]
fn no_dependency_crosses_the_edge_of_a_capture() {
    on("7.1.1").passes(|| {
        let (inside, outside, event) = (stream(), stream(), event());
        ok(hipEventRecord(event, outside) | hipStreamBeginCapture(inside, THREAD_LOCAL));
        fails(hipStreamWaitEvent(inside, event, 0), Error::CaptureIsolation);
        fails(end(inside), Error::CaptureInvalidated);
    });
}

#[test]
fn a_spoiled_stream_is_useless_until_another_capture_ends_on_it() {
    for (release, is_stuck) in [("6.2.0", true), ("7.2.3", true), ("7.14.0", false)] {
        on(release).passes(|| {
            let (stream, memory) = (stream(), malloc());
            let rule = inject("end_capture", Action::Fail);
            ok(hipStreamBeginCapture(stream, THREAD_LOCAL));
            fails(end(stream), Error::CaptureInvalidated);
            drop(rule);
            assert_eq!(hipStreamSynchronize(stream) != 0, is_stuck);
            assert_eq!(increment(malloc(), stream) != 0, is_stuck);
            capture(stream, || 0);
            ok(increment(memory, stream));
            assert_eq!(read(memory, stream), 0);
        });
    }
}
