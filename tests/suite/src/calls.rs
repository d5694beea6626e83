//! Short forms of what most tests do with a client.

use std::time::Duration;

use pillion::{Client, Input, Model, Request, Response};
use rustix::event::{PollFd, PollFlags};

use crate::PATIENCE;

/// For a model whose one input is `x`.
pub fn request<'a>(model: &'a Model, row: &'a [f32]) -> Request<'a> {
    model.request().input("x", Input::slice(&[1, row.len()], row))
}

#[track_caller]
pub fn floats(response: &Response, name: &str) -> Vec<f32> {
    response.get::<f32>(name).unwrap().to_vec()
}

pub fn is_readable(client: &Client, limit: Duration) -> bool {
    let descriptor = client.poll_fd().unwrap();
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&limit.try_into().unwrap())) == Ok(1)
}

#[track_caller]
pub fn run_event_loop(client: &Client, mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        assert!(is_readable(client, PATIENCE), "the descriptor stayed silent");
        client.progress().unwrap();
    }
}
