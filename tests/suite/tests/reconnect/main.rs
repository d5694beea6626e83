//! Clients that outlive their daemon.

mod gpu;
mod memory;
mod models;
mod puppet;
mod random;
mod service;
mod waiting;
mod wire;

use std::time::Duration;

use pillion::{Client, Input, LoadOptions, Model, Request, Response};
use pillion_suite::{PATIENCE, fixture};
use rustix::event::{PollFd, PollFlags};

const SOON: Duration = Duration::from_millis(20);

fn load_double(client: &Client) -> Model {
    client.load(fixture("double"), &LoadOptions::new()).unwrap()
}

/// A request of one row stays in its queue until a second comes.
fn load_double_in_pairs(client: &Client) -> Model {
    client.load(fixture("double"), &LoadOptions::new().max_batch(2).max_wait(PATIENCE)).unwrap()
}

/// For a model whose one input is `x`.
fn request<'a>(model: &'a Model, row: &'a [f32]) -> Request<'a> {
    model.request().input("x", Input::slice(&[1, row.len()], row))
}

#[track_caller]
fn floats(response: pillion::Result<Response>) -> Vec<f32> {
    response.unwrap().outputs().next().unwrap().1.typed::<f32>().unwrap().to_vec()
}

fn is_readable(client: &Client, limit: Duration) -> bool {
    let descriptor = client.poll_fd().unwrap();
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&limit.try_into().unwrap())) == Ok(1)
}

#[track_caller]
fn run_event_loop(client: &Client, mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        assert!(is_readable(client, PATIENCE), "the descriptor stayed silent");
        client.progress().unwrap();
    }
}
