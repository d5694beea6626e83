use super::*;

#[test]
fn a_signal_follows_its_streams_work_with_no_further_call() {
    on("7.1.1").passes(|| {
        let (stream, host, word) = (stream(), host_malloc(), host_malloc());
        let rule = inject("kernel", Action::Hold);
        ok(increment(host, stream) | hipStreamWriteValue32(stream, word, 7, 0));
        eventually(|| details("kernel") == ["increment"]);
        assert_eq!(peek(word), 0xff);
        drop(rule);
        eventually(|| peek(word) == 7);
        assert_eq!(peek(host), 0);
        ok(hipStreamQuery(stream));
    });
}

#[test]
fn no_signal_follows_a_fault() {
    on("7.1.1").passes(|| {
        let (stream, word, _rule) = (stream(), host_malloc(), inject("kernel", Action::Fail));
        ok(increment(malloc(), stream) | hipStreamWriteValue32(stream, word, 7, 0));
        fails(hipStreamSynchronize(stream), Error::IllegalAddress);
        assert_eq!((peek(word), details("signal_runs").len()), (0xff, 0));
    });
}

#[test]
fn a_signal_needs_an_aligned_word_that_the_device_reaches() {
    on("7.1.1").passes(|| {
        for word in [host_malloc() + 2, Box::into_raw(Box::new(0u32)) as usize] {
            fails(hipStreamWriteValue32(stream(), word, 7, 0), Error::InvalidValue);
        }
    });
    on("7.1.1").violates("does not record a signal", || {
        let (stream, word) = (stream(), host_malloc());
        capture(stream, || hipStreamWriteValue32(stream, word, 7, 0));
    });
}
