use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pillion_memory::{Span, ring};
use pillion_protocol::{
    Envelope, Fill, FixedFrame, Receiver, Sender, Stats, Violation, body, limits, wire,
};
use proptest::prelude::*;

fn send_load(sender: &mut Sender, socket: &UnixStream, envelope: Envelope<'_>, path: &str) {
    let sent = sender.send(socket.as_fd(), envelope, |builder| {
        body!(
            builder,
            Load,
            LoadArgs { path: Some(builder.create_string(path)), ..Default::default() }
        )
    });
    sent.unwrap();
}

fn load_frame() -> Vec<u8> {
    let (near, mut far) = UnixStream::pair().unwrap();
    send_load(&mut Sender::default(), &near, Envelope::new(7), "/model.onnx");
    drop(near);
    let mut frame = Vec::new();
    far.read_to_end(&mut frame).unwrap();
    frame
}

/// The paths of the `Load` messages in `bytes`.
fn receive(bytes: &[u8]) -> Result<Vec<String>, Violation> {
    let (mut near, far) = UnixStream::pair().unwrap();
    near.write_all(bytes).unwrap();
    drop(near);
    let (mut receiver, mut paths) = (Receiver::default(), Vec::new());
    while receiver.fill(far.as_fd())? != Fill::Closed {
        while let Some(frame) = receiver.next_frame()? {
            // Printing visits every field.
            assert!(format!("{:?}", frame.message).starts_with("Message"));
            paths.extend(frame.message.body_as_load().map(|load| load.path().to_owned()));
        }
    }
    Ok(paths)
}

#[test]
fn a_frame_cut_anywhere_is_truncated() {
    let frame = load_frame();
    assert_eq!(receive(&frame).unwrap(), ["/model.onnx"]);
    for cut in 1..frame.len() {
        assert!(matches!(receive(&frame[..cut]), Err(Violation::Truncated)), "cut at {cut}");
    }
}

#[test]
fn an_oversized_frame_is_refused_from_its_prefix() {
    let prefix = (limits::FRAME_BYTES as u32).to_le_bytes();
    assert!(matches!(receive(&prefix), Err(Violation::FrameSize(_))));
}

#[test]
fn the_bytes_of_protocol_1_still_read() {
    let frame = b"L\0\0\0\x18\0\0\0PLN\x31\0\0\0\0\0\0\x0a\0\x16\0\x0c\0\x07\0\x08\0\x0a\0\0\0\
        \0\0\0\x03\x14\0\0\0\x07\0\0\0\0\0\0\0\0\0\x06\0\x08\0\x04\0\x06\0\0\0\x04\0\
        \0\0\x0b\0\0\0/model.onnx\0";
    assert_eq!(receive(frame).unwrap(), ["/model.onnx"]);
}

proptest! {
    #[test]
    fn damaged_frames_never_panic(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut frame = load_frame();
        for (place, byte) in damage {
            *place.get_mut(&mut frame) = byte;
        }
        prop_assert!(receive(&frame).map_or(true, |paths| paths.len() <= 1));
    }

    #[test]
    fn messages_keep_their_order_and_descriptors_through_a_full_socket(
        messages in prop::collection::vec((prop_oneof![0..40_usize, 0..40_usize, 0..150_000_usize], any::<bool>()), 1..12),
    ) {
        let (near, far) = UnixStream::pair().unwrap();
        let file = File::open("/dev/null").unwrap();
        let mut sender = Sender::default();
        for (id, &(length, with_file)) in messages.iter().enumerate() {
            let envelope = Envelope { descriptor: with_file.then(|| file.as_fd()), ..Envelope::new(id as u64) };
            send_load(&mut sender, &near, envelope, &"x".repeat(length));
        }
        let (mut receiver, mut received) = (Receiver::default(), Vec::new());
        while received.len() < messages.len() {
            sender.flush(near.as_fd()).unwrap();
            receiver.fill(far.as_fd()).unwrap();
            while let Some(frame) = receiver.next_frame().unwrap() {
                prop_assert_eq!(frame.message.id(), received.len() as u64);
                let load: wire::Load<'_> = frame.message.body_as_load().unwrap();
                received.push((load.path().len(), frame.descriptor.is_some()));
            }
        }
        prop_assert_eq!(received, messages);
        prop_assert_eq!(sender.backlog_bytes(), 0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// Between messages the reader may poll its ring, or read as a sleeper does: when the socket
    /// wakes it.
    #[test]
    fn with_a_ring_too_each_message_comes_in_order_and_wakes_its_reader(
        steps in prop::collection::vec((prop_oneof![8 => 0..40_usize, 4 => 0..5000_usize, 1 => 0..150_000_usize], 0..8_u8, 0..12_u8), 1..80),
    ) {
        let ((near, far), region) = (UnixStream::pair().unwrap(), Span::private(ring::RINGS_BYTES).unwrap());
        let (mut sender, mut receiver, mut received) = (Sender::default(), Receiver::default(), Vec::new());
        sender.attach(ring::of_client(&region).unwrap().0);
        receiver.attach(ring::of_daemon(&region).unwrap().1);
        let mut read = |receiver: &mut Receiver, is_polling: bool| {
            if is_polling {
                receiver.ring().unwrap().watch();
                receiver.fill_for_ring(far.as_fd()).unwrap();
            } else {
                receiver.fill(far.as_fd()).unwrap();
                receiver.ring().unwrap().park();
            }
            while let Some(frame) = receiver.next_frame().unwrap() {
                let length = frame.message.body_as_load().map(|load| load.path().len());
                received.extend(length.map(|length| (length, frame.descriptor.is_some())));
            }
        };
        let send = |sender: &mut Sender, length: usize, with_file: bool| {
            let envelope = Envelope { descriptor: with_file.then(|| near.as_fd()), ..Envelope::new(1) };
            sender.flush(near.as_fd()).unwrap();
            send_load(sender, &near, envelope, &"x".repeat(length));
            (length, with_file)
        };
        let mut sent = Vec::new();
        for (length, file, reading) in steps {
            sent.push(send(&mut sender, length, file == 0));
            (reading < 4).then(|| read(&mut receiver, reading < 2));
        }
        read(&mut receiver, false);
        sent.extend([1, 2].map(|length| send(&mut sender, length, false)));
        while sender.flush(near.as_fd()).is_ok() && rustix::io::ioctl_fionread(&far).unwrap() > 0 {
            read(&mut receiver, false);
        }
        prop_assert_eq!(received, sent);
    }
}

#[test]
fn a_bare_reply_is_taken_only_by_its_own_call_and_in_its_turn() {
    let (near, far) = UnixStream::pair().unwrap();
    let region = Span::private(ring::RINGS_BYTES).unwrap();
    let (mut sender, mut receiver) = (Sender::default(), Receiver::default());
    sender.attach(ring::of_daemon(&region).unwrap().0);
    receiver.attach(ring::of_client(&region).unwrap().1);
    receiver.ring().unwrap().watch();
    let mut stats = Stats::default();
    (stats.batch_size, stats.compute_us, stats.device) = (3, 1.5, Some(2));
    let reply = |sender: &mut Sender, id| {
        sender.send_fixed(near.as_fd(), &FixedFrame::bare_reply(id, &stats)).unwrap();
    };
    // More than the ring holds, so each must give its room back.
    for id in 1..1000 {
        reply(&mut sender, id);
        assert_eq!(receiver.take_bare_reply(id + 1), None);
        assert_eq!(receiver.take_bare_reply(id), Some(stats));
        assert_eq!(receiver.take_bare_reply(id), None);
    }
    for descriptor in [None, Some(near.as_fd())] {
        send_load(&mut sender, &near, Envelope { descriptor, ..Envelope::new(7) }, "/model.onnx");
        reply(&mut sender, 7);
        assert_eq!(receiver.take_bare_reply(7), None);
        receiver.fill_for_ring(far.as_fd()).unwrap();
        assert!(receiver.next_frame().unwrap().unwrap().message.body_as_load().is_some());
        assert!(receiver.next_frame().unwrap().unwrap().message.body_as_infer_reply().is_some());
    }
}
