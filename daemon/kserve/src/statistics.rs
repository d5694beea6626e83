//! The statistics extension, from each model's meters. Native clients' requests count too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use pillion_repository::Metadata;
use pillion_runtime::observe::ModelStatus;
use tonic::Code;

use crate::catalog::Catalog;
use crate::fault::{Fault, Result};
use crate::proto::statistics::{Batches, Model, Requests, Time};
use crate::proto::{ModelName, Statistics};

/// With no name, of all models.
pub fn statistics(catalog: &Catalog, name: &ModelName) -> Result<Statistics> {
    let served = if name.name.is_empty() { Ok(catalog.served()) } else { catalog.versions(name) };
    // As in Triton.
    let served = served.map_err(|fault| match fault.code {
        Code::NotFound => Fault { code: Code::InvalidArgument, ..fault },
        _ => fault,
    })?;
    let rights = catalog.client.rights();
    let of = |(name, model): &(String, Arc<Metadata>)| {
        catalog.models.with(name, 0, &rights, |found| Ok(of_model(model, &found.status()))).ok()
    };
    Ok(Statistics { model_stats: served.iter().filter_map(of).collect() })
}

fn time(count: u64, micros: f64) -> Option<Time> {
    Some(Time { count, ns: (micros * 1e3) as u64 })
}

fn of_model(model: &Metadata, status: &ModelStatus) -> Model {
    let ModelStatus { queues, activity, cache_hits, cache_misses, .. } = status;
    let tally = status.tally();
    let (ran, queue_us) = (tally.answered - tally.failed, tally.queue_us as f64);
    let mut by_rows = BTreeMap::<u64, (u64, f64)>::new();
    let counts = queues.iter().flat_map(|it| (0..).zip(&it.by_rows));
    for (rows, &(count, took)) in counts.filter(|(_, it)| it.0 > 0) {
        let sum = by_rows.entry(if model.has_rows() { rows } else { 1 }).or_default();
        *sum = (sum.0 + count, sum.1 + took.as_secs_f64() * 1e6);
    }
    // Copying in and out is part of a batch's time here.
    let batches = |(batch_size, (count, micros))| Batches {
        batch_size,
        compute_input: time(count, 0.0),
        compute_infer: time(count, micros),
        compute_output: time(count, 0.0),
    };
    // A pipeline runs no batches of its own, and a stream takes a turn for each part.
    let has_batches = activity.batches > 0 && !status.streams;
    let last = queues.iter().filter_map(|it| it.last_active).max();
    let last =
        last.and_then(|last| (SystemTime::now() - last.elapsed()).duration_since(UNIX_EPOCH).ok());
    Model {
        name: model.listing.name.clone(),
        version: model.listing.version.to_string(),
        last_inference: last.unwrap_or_default().as_millis() as u64,
        inference_count: if has_batches && model.has_rows() { activity.rows } else { ran },
        execution_count: if has_batches { activity.batches } else { ran },
        inference_stats: Some(Requests {
            success: time(ran + cache_hits, queue_us + tally.compute_us),
            fail: time(tally.failed, 0.0),
            queue: time(ran + cache_hits, queue_us),
            compute_input: time(ran, 0.0),
            compute_infer: time(ran, tally.compute_us),
            compute_output: time(ran, 0.0),
            cache_hit: time(*cache_hits, 0.0),
            cache_miss: time(*cache_misses, 0.0),
        }),
        batch_stats: by_rows.into_iter().map(batches).collect(),
    }
}
