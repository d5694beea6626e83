//! Real daemons, sockets and engines, driven through the Rust client and the raw protocol.

mod access;
mod accidents;
mod bad_requests;
mod batching;
mod client;
mod fairness;
mod fast_lane;
mod first_axis;
mod frames;
mod lifecycle;
mod prepared;
mod protocol;
mod quotas;
mod reloading;
mod sequences;
mod supervision;
mod tensors;
mod zero_copy;

use std::time::Duration;

use pillion::{Input, LoadOptions, Model, Pending};
use pillion_suite::{floats, request};

/// Batches leave only when they are full, so a test decides who shares one.
fn full_batches(rows: u32) -> LoadOptions {
    LoadOptions::new().max_batch(rows).max_wait(Duration::from_secs(60))
}

/// One row for the `double` fixture.
fn submit_row(model: &Model, row: &[f32]) -> Pending {
    request(model, row).submit().unwrap()
}

/// The first value that it gives for a row of one 1.
fn answer(model: &Model) -> pillion::Result<f32> {
    Ok(floats(&request(model, &[1.]).infer()?, "y")[0])
}

/// What the `lookup` fixture gives for these ids.
fn table_rows(ids: &[i64]) -> Vec<f32> {
    ids.iter().flat_map(|id| (0..4).map(move |column| (4 * id + column) as f32)).collect()
}

/// Calls `double` often enough for its engine's thread to start reading this connection.
fn become_a_regular(model: &Model, rows: usize) {
    for _ in 0..20 {
        model.request().input("x", Input::slice(&[rows, 1], &vec![0_f32; rows])).infer().unwrap();
    }
}
