//! A call that computes nothing, against the cheapest exchange that a socket allows.
//!
//! That floor is 128 bytes to another process and back. By socket, a call goes through the
//! scheduler, and makes six system calls to the floor's four. By ring it makes none.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use pillion::{Client, LoadOptions, Model, Request, Tensor};
use pillion_suite::Daemon;

use crate::compare::{Race, Schedule};

pub const ECHO: &str = "--echo";
const MESSAGE: [u8; 128] = [0; 128];

/// A call to the model `noop`, with a float32 [1, 4] in shared memory.
pub struct Noop(Model, Tensor<f32>);

impl Noop {
    pub fn new(daemon: &Daemon) -> pillion::Result<Self> {
        Self::of(&daemon.client())
    }

    pub fn of(client: &Client) -> pillion::Result<Self> {
        Ok(Self(client.model("noop")?, client.tensor(&[1, 4], &[1.; 4])?.freeze()))
    }

    pub fn request(&self) -> Request<'_> {
        self.0.request().input("input", &self.1)
    }

    pub fn call(&self) -> anyhow::Result<()> {
        Ok(self.request().infer().map(drop)?)
    }
}

/// One that keeps to the socket, and one that takes up rings.
pub fn noop_daemons() -> pillion::Result<[Daemon; 2]> {
    let daemons = ["fast_lane = false", ""].map(Daemon::configured);
    for daemon in &daemons {
        daemon.client().load("builtin:noop", &LoadOptions::new().name("noop"))?;
    }
    Ok(daemons)
}

pub fn run() -> anyhow::Result<()> {
    let (mut near, far) = UnixStream::pair()?;
    let mut echo =
        Command::new(std::env::current_exe()?).arg(ECHO).stdin(OwnedFd::from(far)).spawn()?;
    let mut ping_pong = || {
        let mut message = MESSAGE;
        near.write_all(&message)?;
        Ok(near.read_exact(&mut message)?)
    };

    let daemons = noop_daemons()?;
    let [socket, ring] = daemons.each_ref().map(Noop::new);
    let (socket, ring) = (socket?, ring?);
    let (mut on_socket, mut on_ring) = (socket.request().prepare()?, ring.request().prepare()?);

    let schedule = Schedule {
        rounds: 30,
        turn: Duration::from_millis(100),
        warm_up: Duration::from_millis(20),
    };
    let mut race = Race::new();
    race.servers = daemons.iter().map(Daemon::pid).chain([echo.id()]).collect();
    race.run(
        &schedule,
        [
            &mut ping_pong,
            &mut || socket.call(),
            &mut || Ok(on_socket.run().map(drop)?),
            &mut || ring.call(),
            &mut || Ok(on_ring.run().map(drop)?),
        ],
    )?;
    let contenders = [
        "bare Unix socket ping-pong",
        "no-op by socket",
        "no-op by socket, prepared",
        "no-op by ring",
        "no-op by ring, prepared",
    ];
    race.report("A round trip between two processes", contenders);
    race.record("noop.socket", 2)?;
    race.record("noop.ring", 4)?;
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
