use super::*;

#[test]
fn work_runs_only_on_demand() {
    let demands: [fn(usize, usize); 6] = [
        |stream, _| ok(hipStreamSynchronize(stream)),
        |stream, _| eventually(|| hipStreamQuery(stream) == 0),
        |stream, _| ok(hipStreamAddCallback(stream, Some(do_nothing), 0, 0)),
        |_, event| ok(hipEventSynchronize(event)),
        |_, event| ok(hipStreamWaitEvent(0, event, 0) | hipStreamSynchronize(0)),
        |_, _| ok(hipFree(malloc())),
    ];
    on("7.1.1").passes(|| {
        for demand in demands {
            let (stream, event, host) = (stream(), event(), host_malloc());
            ok(increment(host, stream));
            ok(hipEventRecord(event, stream));
            ok(hipStreamSynchronize(0));
            fails(hipStreamQuery(stream), Error::NotReady);
            thread::sleep(Duration::from_millis(10));
            assert_eq!(peek(host), 0xff);
            demand(stream, event);
            eventually(|| peek(host) == 0);
        }
    });
}

#[test]
fn work_after_an_event_is_not_demanded_with_it() {
    on("7.1.1").passes(|| {
        let (stream, event, host) = (stream(), event(), host_malloc());
        ok(increment(host, stream) | hipEventRecord(event, stream) | increment(host, stream));
        ok(hipEventSynchronize(event));
        thread::sleep(Duration::from_millis(10));
        assert_eq!(peek(host), 0);
    });
}

#[test]
fn a_held_stream_stops_no_other() {
    on("7.1.1").passes(|| {
        let (rule, held, memory) = (inject("kernel", Action::Hold), stream(), malloc());
        ok(increment(memory, held) | hipStreamAddCallback(held, Some(do_nothing), 0, 0));
        eventually(|| details("kernel") == ["increment"]);
        assert_eq!(read(malloc(), stream()), 0xff);
        fails(hipStreamQuery(held), Error::NotReady);
        drop(rule);
        assert_eq!(read(memory, held), 0);
    });
}

#[test]
fn streams_that_share_memory_must_be_ordered() {
    let write_then_read = |writer, reader, order: fn(usize, usize)| {
        let memory = malloc();
        ok(increment(memory, writer));
        order(writer, reader);
        read(memory, reader)
    };
    let unordered = || assert_eq!(write_then_read(stream(), stream(), |_, _| {}), 0xff);
    on("7.1.1").violates("races with kernel increment", unordered);
    on("7.1.1").with("STAND_IN_ALLOW_RACES", "1").passes(unordered);
    on("7.1.1").passes(|| {
        let by_event = |writer, reader| {
            let event = event();
            ok(hipEventRecord(event, writer) | hipStreamWaitEvent(reader, event, 0));
        };
        assert_eq!(write_then_read(stream(), stream(), by_event), 0);
        let blocking = get(|out| hipStreamCreateWithFlags(out, 0));
        assert_eq!(write_then_read(blocking, 0, |_, _| {}), 0);
        assert_eq!(write_then_read(0, blocking, |_, _| {}), 0);
    });
}

#[test]
fn misused_streams_and_events_are_violations() {
    on("7.1.1").violates("destroyed", || {
        let stream = stream();
        ok(hipStreamDestroy(stream) | hipStreamQuery(stream));
    });
    on("7.1.1").violates("destroyed", || {
        let event = event();
        ok(hipEventDestroy(event) | hipEventQuery(event));
    });
    on("7.1.1").violates("another device's stream", || {
        let event = event();
        ok(hipSetDevice(1) | hipEventRecord(event, stream()));
    });
    on("7.1.1").violates("callback", || {
        extern "C" fn query(stream: usize, _: Status, _: usize) {
            hipStreamQuery(stream);
        }
        ok(hipStreamAddCallback(0, Some(query), 0, 0) | hipStreamSynchronize(0));
    });
}

#[test]
fn a_call_is_logged_with_its_stream_and_priority() {
    on("7.1.1").passes(|| {
        let greatest = get(|out| hipDeviceGetStreamPriorityRange(unused(), out));
        let (urgent, plain) = (get(|out| hipStreamCreateWithPriority(out, 1, -9)), stream());
        ok(increment(malloc(), urgent) | increment(malloc(), plain));
        for point in ["stream_create", "launch"] {
            let events = GPU.machine().events_at(point);
            let seen: Vec<_> = events.iter().map(|it| (it.stream, it.priority)).collect();
            assert_eq!(seen, [(Some(urgent), greatest), (Some(plain), 0)]);
        }
        ok(hipSetDeviceFlags(4));
        assert_eq!((greatest, details("device_flags")), (-1, vec!["blocking_sync".to_owned()]));
    });
}
