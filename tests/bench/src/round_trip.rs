//! A call that computes nothing, against the cheapest exchange that a socket allows.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use pillion_suite::Daemon;

use crate::compare::{Race, Schedule};

pub const ECHO: &str = "--echo";
const MESSAGE: [u8; 128] = [0; 128];

pub fn run() -> anyhow::Result<()> {
    let (mut near, far) = UnixStream::pair()?;
    let mut echo =
        Command::new(std::env::current_exe()?).arg(ECHO).stdin(OwnedFd::from(far)).spawn()?;
    let mut ping_pong = || {
        let mut message = MESSAGE;
        near.write_all(&message)?;
        Ok(near.read_exact(&mut message)?)
    };

    let daemon = Daemon::start(&["builtin:noop", "builtin:identity"]);
    let (client, noop) = daemon.open("noop");
    let identity = client.model("identity")?;
    let input = client.tensor(&[1, 4], &[1_f32; 4])?.freeze();
    let call =
        |model: &pillion::Model| Ok(model.request().input("input", &input).infer().map(drop)?);

    let schedule = Schedule {
        rounds: 40,
        turn: Duration::from_millis(100),
        warm_up: Duration::from_millis(10),
    };
    let mut race = Race::new();
    race.run(&schedule, [&mut ping_pong, &mut || call(&noop), &mut || call(&identity)])?;
    let contenders = [
        ("bare Unix socket ping-pong", None),
        ("pillion, no-op", Some(2.0)),
        ("pillion, identity of 16 bytes", None),
    ];
    race.report("A round trip between two processes", contenders);
    drop(near);
    echo.wait()?;
    Ok(())
}

pub fn echo() -> anyhow::Result<()> {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut message = MESSAGE;
    while socket.read_exact(&mut message).is_ok() {
        socket.write_all(&message)?;
    }
    Ok(())
}
