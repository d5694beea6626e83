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

use pillion::{Client, Input, LoadOptions, Model, Response};
use pillion_suite::{PATIENCE, fixture, is_readable, request, run_event_loop};

const SOON: Duration = Duration::from_millis(20);

fn load_double(client: &Client) -> Model {
    client.load(fixture("double"), &LoadOptions::new()).unwrap()
}

/// A request of one row stays in its queue until a second comes.
fn load_double_in_pairs(client: &Client) -> Model {
    client.load(fixture("double"), &LoadOptions::new().max_batch(2).max_wait(PATIENCE)).unwrap()
}

#[track_caller]
fn floats(response: pillion::Result<Response>) -> Vec<f32> {
    response.unwrap().outputs().next().unwrap().1.typed::<f32>().unwrap().to_vec()
}
