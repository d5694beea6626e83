//! The status in Prometheus's text format. docs/monitoring.md lists the metrics.

use std::collections::BTreeMap;

use pillion_runtime::observe::{Histogram, ModelStatus, NameStatus, SequenceCounts, Status};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

type Families = BTreeMap<&'static str, MetricFamily>;

/// Adds metrics that have the same labels.
struct Labelled<'a>(&'a mut Families, Vec<LabelPair>);

pub fn render(status: &Status) -> String {
    let all = &mut Families::new();
    labelled(all, &[])
        .gauge("ready", "Whether the daemon is ready.", status.ready.into())
        .counter("restarts_total", "Restarts of the serving process.", status.restarts as f64)
        .gauge("quarantined", "Clients and models in quarantine.", status.quarantined.len() as f64)
        .gauge(
            "resident_bytes",
            "Host memory of the serving process.",
            status.resident_bytes as f64,
        )
        .gauge(
            "pinned_bytes",
            "Memory of clients that is pinned for GPUs.",
            status.pinned_bytes as f64,
        );
    for usage in &status.usage {
        let mut device = labelled(all, &[("device", &usage.device)]);
        let help = "Time in which the device had a batch.";
        device.counter("device_busy_seconds_total", help, usage.busy_s);
    }
    for gpu in &status.devices {
        let mut device = labelled(all, &[("device", &gpu.label())]);
        device.gauge("device_memory_bytes", "Memory of the GPU.", gpu.total_bytes as f64);
        if let Some(free) = gpu.free_bytes {
            device.gauge("device_memory_free_bytes", "Free memory of the GPU.", free as f64);
        }
    }
    status.models.iter().for_each(|model| add_model(all, model));
    status.names.iter().for_each(|name| add_client(all, name));
    let families: Vec<_> = std::mem::take(all).into_values().collect();
    TextEncoder.encode_to_string(&families).unwrap_or_default()
}

fn add_model(all: &mut Families, model: &ModelStatus) {
    let (is_ready, memory) = (model.state == "ready", model.memory_bytes as f64);
    labelled(all, &[("model", &model.name)])
        .gauge("model_ready", "Whether the model has its engines.", is_ready.into())
        .gauge("model_memory_bytes", "What the model counts against model_memory.", memory);
    let SequenceCounts { open, state_bytes, started, expired } = model.sequences;
    if model.has_sequences() {
        labelled(all, &[("model", &model.name)])
            .gauge("model_sequences", "Sequences that are open.", open as f64)
            .gauge("model_state_bytes", "State of the open sequences.", state_bytes as f64)
            .counter("model_sequences_started_total", "Sequences started.", started as f64)
            .counter("model_sequences_expired_total", "Sequences ended as idle.", expired as f64);
    }
    for queue in &model.queues {
        let labels = [("model", &*model.name), ("device", &queue.device)];
        let copied = queue.tally.bytes_copied as f64;
        labelled(all, &labels)
            .gauge("model_queued_requests", "Requests in the queue.", queue.queued as f64)
            .counter("model_requests_total", "Requests that were accepted.", queue.requests as f64)
            .counter("model_busy_seconds_total", "Device time of its batches.", queue.busy_s)
            .counter("model_copied_bytes_total", "Tensor bytes that the daemon copied.", copied)
            .histogram("model_queue_seconds", "Time of a request in the queue.", &queue.queue_s)
            .histogram(
                "model_compute_seconds",
                "Time of a batch, with its copies.",
                &queue.compute_s,
            )
            .histogram("model_batch_rows", "Rows in a batch.", &queue.batch_sizes);
        for (kind, &count) in &queue.failures {
            let mut failures = labelled(all, &[labels[0], labels[1], ("kind", kind)]);
            failures.counter(
                "model_failures_total",
                "Accepted requests that failed.",
                count as f64,
            );
        }
    }
}

fn add_client(all: &mut Families, client: &NameStatus) {
    let NameStatus { name, uid, tally, connections, in_flight, mapped_bytes, open_sequences } =
        client;
    let (queue_s, compute_s) = (tally.queue_us as f64 / 1e6, tally.compute_us / 1e6);
    let (failed, rows) = (tally.failed as f64, tally.batch_rows as f64);
    let copied = tally.bytes_copied as f64;
    labelled(all, &[("client", name), ("uid", &uid.map_or(String::new(), |uid| uid.to_string()))])
        .gauge("client_connections", "Open connections.", *connections as f64)
        .gauge("client_requests_in_flight", "Requests not yet answered.", *in_flight as f64)
        .gauge("client_mapped_bytes", "Size of its regions.", *mapped_bytes as f64)
        .gauge("client_sequences", "Sequences that are open.", *open_sequences as f64)
        .counter("client_requests_total", "Requests that were answered.", tally.answered as f64)
        .counter("client_failures_total", "Requests that failed or were refused.", failed)
        .counter("client_queue_seconds_total", "Time of its requests in queues.", queue_s)
        .counter("client_compute_seconds_total", "Its part of the time of batches.", compute_s)
        .counter("client_batch_rows_total", "Rows in the batch of each of its requests.", rows)
        .counter("client_copied_bytes_total", "Tensor bytes that the daemon copied.", copied);
}

fn labelled<'a>(all: &'a mut Families, labels: &[(&str, &str)]) -> Labelled<'a> {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    };
    Labelled(all, labels.iter().map(pair).collect())
}

impl Labelled<'_> {
    fn gauge(&mut self, name: &'static str, help: &str, value: f64) -> &mut Self {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE).set_gauge(gauge);
        self
    }

    fn counter(&mut self, name: &'static str, help: &str, value: f64) -> &mut Self {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER).set_counter(counter);
        self
    }

    fn histogram(&mut self, name: &'static str, help: &str, values: &Histogram) -> &mut Self {
        let (mut histogram, mut below) = (proto::Histogram::default(), 0);
        let bucket = |(at, count): (i32, &u64)| {
            below += count;
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(values.first * 2_f64.powi(at));
            bucket.set_cumulative_count(below);
            bucket
        };
        histogram.set_bucket((0..).zip(&values.buckets).map(bucket).collect());
        histogram.set_sample_count(values.count);
        histogram.set_sample_sum(values.sum);
        self.add(name, help, MetricType::HISTOGRAM).set_histogram(histogram);
        self
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType) -> &mut Metric {
        let family = self.0.entry(name).or_default();
        family.set_name(format!("pillion_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.mut_metric().push(Metric::from_label(self.1.clone()));
        family.mut_metric().last_mut().expect("it has just been added")
    }
}
