//! The status in Prometheus's text format. docs/monitoring.md lists the metrics.

use std::collections::BTreeMap;

use pillion_runtime::observe::{Histogram, ModelStatus, NameStatus, Status};
use prometheus::TextEncoder;
use prometheus::proto::{self, Metric, MetricFamily, MetricType};

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

pub fn render(status: &Status) -> String {
    let mut all = Families::default();
    all.gauge("ready", "Whether the daemon is ready.", &[], f64::from(status.ready));
    all.counter("restarts_total", "Restarts of the serving process.", &[], status.restarts as f64);
    all.gauge(
        "quarantined",
        "Clients and models in quarantine.",
        &[],
        status.quarantined.len() as f64,
    );
    all.gauge(
        "resident_bytes",
        "Host memory of the serving process.",
        &[],
        status.resident_bytes as f64,
    );
    all.gauge(
        "pinned_bytes",
        "Memory of clients that is pinned for GPUs.",
        &[],
        status.pinned_bytes as f64,
    );
    for usage in &status.usage {
        let help = "Time in which the device had a batch.";
        all.counter("device_busy_seconds_total", help, &[("device", &usage.device)], usage.busy_s);
    }
    for gpu in &status.devices {
        let labels = [("device", &*gpu.label())];
        all.gauge("device_memory_bytes", "Memory of the GPU.", &labels, gpu.total_bytes as f64);
        if let Some(free) = gpu.free_bytes {
            all.gauge("device_memory_free_bytes", "Free memory of the GPU.", &labels, free as f64);
        }
    }
    status.models.iter().for_each(|model| all.model(model));
    status.names.iter().for_each(|name| all.client(name));
    let families: Vec<_> = all.0.into_values().collect();
    TextEncoder.encode_to_string(&families).unwrap_or_default()
}

impl Families {
    fn model(&mut self, model: &ModelStatus) {
        let own = [("model", &*model.name)];
        self.gauge(
            "model_ready",
            "Whether the model has its engines.",
            &own,
            f64::from(model.state == "ready"),
        );
        self.gauge(
            "model_memory_bytes",
            "What the model counts against model_memory.",
            &own,
            model.memory_bytes as f64,
        );
        for counts in &model.queues {
            let labels = [own[0], ("device", &*counts.device)];
            self.gauge(
                "model_queued_requests",
                "Requests in the queue.",
                &labels,
                counts.queued as f64,
            );
            self.counter(
                "model_requests_total",
                "Requests that were accepted.",
                &labels,
                counts.requests as f64,
            );
            self.counter(
                "model_busy_seconds_total",
                "Device time of its batches.",
                &labels,
                counts.busy_s,
            );
            self.counter(
                "model_copied_bytes_total",
                "Tensor bytes that the daemon copied.",
                &labels,
                counts.tally.bytes_copied as f64,
            );
            self.histogram(
                "model_queue_seconds",
                "Time of a request in the queue.",
                &labels,
                &counts.queue_s,
            );
            self.histogram(
                "model_compute_seconds",
                "Time of a batch, with its copies.",
                &labels,
                &counts.compute_s,
            );
            self.histogram("model_batch_rows", "Rows in a batch.", &labels, &counts.batch_sizes);
            for (kind, &count) in &counts.failures {
                let labels = [labels[0], labels[1], ("kind", kind)];
                self.counter(
                    "model_failures_total",
                    "Accepted requests that failed.",
                    &labels,
                    count as f64,
                );
            }
        }
    }

    fn client(&mut self, client: &NameStatus) {
        let NameStatus { name, uid, tally, connections, in_flight, mapped_bytes } = client;
        let labels =
            [("client", &**name), ("uid", &uid.map_or(String::new(), |uid| uid.to_string()))];
        self.gauge("client_connections", "Open connections.", &labels, *connections as f64);
        self.gauge(
            "client_requests_in_flight",
            "Requests not yet answered.",
            &labels,
            *in_flight as f64,
        );
        self.gauge("client_mapped_bytes", "Size of its regions.", &labels, *mapped_bytes as f64);
        self.counter(
            "client_requests_total",
            "Requests that were answered.",
            &labels,
            tally.answered as f64,
        );
        self.counter(
            "client_failures_total",
            "Requests that failed or were refused.",
            &labels,
            tally.failed as f64,
        );
        self.counter(
            "client_queue_seconds_total",
            "Time of its requests in queues.",
            &labels,
            tally.queue_us as f64 / 1e6,
        );
        self.counter(
            "client_compute_seconds_total",
            "Its part of the time of batches.",
            &labels,
            tally.compute_us / 1e6,
        );
        self.counter(
            "client_batch_rows_total",
            "Rows in the batch of each of its requests.",
            &labels,
            tally.batch_rows as f64,
        );
        self.counter(
            "client_copied_bytes_total",
            "Tensor bytes that the daemon copied.",
            &labels,
            tally.bytes_copied as f64,
        );
    }

    fn gauge(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels, |metric| metric.set_gauge(gauge));
    }

    fn counter(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER, labels, |metric| metric.set_counter(counter));
    }

    fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        values: &Histogram,
    ) {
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
        self.add(name, help, MetricType::HISTOGRAM, labels, |metric| {
            metric.set_histogram(histogram)
        });
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: Labels<'_>,
        fill: impl FnOnce(&mut Metric),
    ) {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("pillion_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name(name.to_owned());
            pair.set_value(value.to_owned());
            pair
        };
        let mut metric = Metric::default();
        metric.set_label(labels.iter().map(pair).collect());
        fill(&mut metric);
        family.mut_metric().push(metric);
    }
}
