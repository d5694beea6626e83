//! The statistics extension, from each model's meters. Native clients' requests count too.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use pillion_repository::Card;
use pillion_repository::proto::statistics::{Batches, Model, Requests, Time};
use pillion_repository::proto::{ModelName, Statistics};
use pillion_runtime::observe::ModelStatus;
use tonic::Code;

use super::fault::{Fault, Result};
use super::visitor::Visitor;

impl Visitor {
    /// With no name, of all models.
    pub fn statistics(&self, model: &ModelName) -> Result<Statistics> {
        let as_triton_does = |fault: Fault| match fault.code {
            Code::NotFound => Fault { code: Code::InvalidArgument, ..fault },
            _ => fault,
        };
        let served = if model.name.is_empty() {
            self.served()
        } else {
            self.versions(model).map_err(as_triton_does)?
        };
        let (models, rights) = (&self.gateway.models, self.rights());
        let of = |(name, _): &(String, _)| {
            models.with(name, 0, &rights, |found| Ok(of_model(found.card(), &found.status()))).ok()
        };
        Ok(Statistics { model_stats: served.iter().filter_map(of).collect() })
    }
}

fn time(count: u64, micros: f64) -> Option<Time> {
    Some(Time { count, ns: (micros * 1e3) as u64 })
}

fn of_model(card: &Card, status: &ModelStatus) -> Model {
    let ModelStatus { queues, activity, cache_hits, cache_misses, .. } = status;
    let tally = status.tally();
    let (ran, queue_us) = (tally.answered - tally.failed, tally.queue_us as f64);
    let mut by_rows = BTreeMap::<u64, (u64, f64)>::new();
    for (rows, &(count, took)) in
        queues.iter().flat_map(|it| (0..).zip(&it.by_rows)).filter(|(_, it)| it.0 > 0)
    {
        let sum = by_rows.entry(if card.has_rows() { rows } else { 1 }).or_default();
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
        name: card.listing.name.clone(),
        version: card.listing.version.to_string(),
        last_inference: last.unwrap_or_default().as_millis() as u64,
        inference_count: if has_batches && card.has_rows() { activity.rows } else { ran },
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
