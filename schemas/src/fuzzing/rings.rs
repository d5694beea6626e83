//! A peer that sends messages, and scribbles on its ring between them.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pillion_memory::{Span, ring};

use super::{Choices, Parser};
use crate::{Envelope, Receiver, Sender, Violation, body};

pub const RING: Parser = Parser {
    check: |input| converse(&mut Choices(input)).is_ok(),
    seeds: || vec![vec![4, 0, 9, 0, 9, 3, 0, 1, 2, 0, 1, 200, 4, 1, 250, 0, 3, 4, 3]],
};

/// A ring's lines and a socket's buffer hold no more frames than this between them.
const FRAMES_AT_ONCE: usize = 1024;

fn converse(choices: &mut Choices<'_>) -> Result<(), Violation> {
    let ((near, far), region) = (UnixStream::pair()?, Span::private(ring::RINGS_BYTES).unwrap());
    let (mut sender, mut receiver) = (Sender::default(), Receiver::default());
    sender.attach(ring::of_client(&region).unwrap().0);
    receiver.attach(ring::of_daemon(&region).unwrap().1);
    let (mut sent, mut received, mut is_honest) = (0, 0, true);
    while !choices.0.is_empty() {
        match choices.below(6) {
            step @ (0 | 1) => {
                let name = "x".repeat(usize::from(choices.byte()) * [1, 20][step]);
                sent += 1;
                sender.flush(near.as_fd())?;
                sender.send(near.as_fd(), Envelope::new(sent), |builder| {
                    body!(builder, Unload, UnloadArgs { name: Some(builder.create_string(&name)) })
                })?;
            }
            step @ 2..=4 => {
                let outcome = read(&mut receiver, &far, step == 2, |id| {
                    received += 1;
                    assert!(id == received || !is_honest);
                });
                assert!(outcome.is_ok() || !is_honest, "{outcome:?}");
                outcome?;
            }
            _ => {
                let at = usize::from(u16::from_le_bytes([choices.byte(), choices.byte() % 129]));
                region.write(at, &choices.list(16, Choices::byte)).unwrap();
                is_honest = false;
            }
        }
    }
    Ok(())
}

fn read(
    receiver: &mut Receiver,
    socket: &UnixStream,
    is_polling: bool,
    mut take: impl FnMut(u64),
) -> Result<(), Violation> {
    if is_polling {
        receiver.ring().unwrap().watch();
        receiver.fill_for_ring(socket.as_fd())?;
    } else {
        receiver.fill(socket.as_fd())?;
        receiver.ring().unwrap().park();
    }
    for _ in 0..FRAMES_AT_ONCE {
        let Some(frame) = receiver.next_frame()? else { return Ok(()) };
        // Printing visits every field.
        assert!(format!("{:?}", frame.message).starts_with("Message"));
        frame.message.body_as_unload().into_iter().for_each(|_| take(frame.message.id()));
    }
    panic!("the reader is never done");
}
