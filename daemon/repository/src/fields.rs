//! What becomes of each field that a `config.pbtxt` sets. None is passed over in silence.

use prost_reflect::{DynamicMessage, Value};

use super::listing::Listing;
use crate::proto;

/// Each with all that is inside it. Other modules read them.
const HONOURED: &[&str] = &[
    "name",
    "platform",
    "backend",
    "version_policy",
    "max_batch_size",
    "input.name",
    "input.data_type",
    "input.dims",
    "input.reshape",
    "input.format",
    "input.optional",
    "output.name",
    "output.data_type",
    "output.dims",
    "output.reshape",
    "output.label_filename",
    "instance_group.name",
    "instance_group.kind",
    "instance_group.count",
    "default_model_filename",
    "dynamic_batching.max_queue_delay_microseconds",
    "dynamic_batching.preferred_batch_size",
    "dynamic_batching.priority_levels",
    "dynamic_batching.default_priority_level",
    "dynamic_batching.default_queue_policy.allow_timeout_override",
    "sequence_batching.max_sequence_idle_microseconds",
    "sequence_batching.control_input",
    "sequence_batching.direct",
    "sequence_batching.oldest.max_candidate_sequences",
    "sequence_batching.oldest.max_queue_delay_microseconds",
    "sequence_batching.oldest.preferred_batch_size",
    "sequence_batching.state.input_name",
    "sequence_batching.state.output_name",
    "sequence_batching.state.data_type",
    "sequence_batching.state.dims",
    "sequence_batching.state.initial_state",
    "ensemble_scheduling.step.model_name",
    "ensemble_scheduling.step.model_version",
    "ensemble_scheduling.step.input_map",
    "ensemble_scheduling.step.output_map",
    "optimization.execution_accelerators",
    "parameters",
    "model_warmup",
    "model_transaction_policy",
    "response_cache",
];

const ONLY_TENSORRT: &str = "is for TensorRT; export the model to ONNX, and remove it";
const RAGGED: &str = "is for ragged batches, which pillion does not form; remove it, and have the \
                      model take padded rows, which `pad` in pillion.toml can make";

/// These change answers.
const REFUSED: &[(&str, &str)] = &[
    (
        "sequence_batching.iterative_sequence",
        "has the model reschedule its requests, which pillion does not; send the parts from a decoupled model",
    ),
    ("input.allow_ragged_batch", RAGGED),
    ("batch_input", RAGGED),
    ("batch_output", RAGGED),
    ("input.is_shape_tensor", ONLY_TENSORRT),
    ("output.is_shape_tensor", ONLY_TENSORRT),
    ("input.is_non_linear_format_io", ONLY_TENSORRT),
    ("output.is_non_linear_format_io", ONLY_TENSORRT),
    (
        "model_operations",
        "loads custom operators, which pillion does not; run the model in a model.py or a provider",
    ),
    (
        "model_repository_agents",
        "has the files checked or rewritten before a load, which pillion does not; do that beforehand, and remove it",
    ),
    (
        "runtime",
        "names a library of Triton's to run the model; remove it, or run the model in a model.py",
    ),
    (
        "ensemble_scheduling.step.model_namespace",
        "needs namespaces, which pillion lacks; give each model a name of its own",
    ),
];

/// For a field that only tunes, what does its job here.
const INSTEAD: &[(&str, &str)] = &[
    ("instance_group.gpus", "; `devices` in pillion.toml chooses the GPUs"),
    ("instance_group.rate_limiter", "; callers get fair shares of each device"),
    ("dynamic_batching.default_queue_policy", "; a request's own `timeout` and the quotas apply"),
    ("dynamic_batching.priority_queue_policy", "; a request's own `timeout` and the quotas apply"),
    ("dynamic_batching.preserve_ordering", "; a gRPC stream's answers are always in order"),
    ("sequence_batching.oldest.preserve_ordering", "; a gRPC stream's answers are always in order"),
];

pub(super) fn validate(listing: &mut Listing) {
    visit(&proto::reflect(&listing.config), "", listing);
}

fn visit(message: &DynamicMessage, outer: &str, listing: &mut Listing) {
    for (field, value) in message.fields() {
        let path = format!("{outer}{}", field.name());
        let inside = format!("{path}.");
        if let Some((_, why)) = REFUSED.iter().find(|(refused, _)| *refused == path) {
            listing.refuse(format!("`{path}` {why}"));
        } else if HONOURED.iter().any(|honoured| honoured.starts_with(&inside)) {
            let all = value.as_list().unwrap_or(std::slice::from_ref(value));
            all.iter().filter_map(Value::as_message).for_each(|it| visit(it, &inside, listing));
        } else if listing.is_python() && path == "instance_group.gpus" {
            continue;
        } else if !HONOURED.contains(&&*path) {
            let instead = INSTEAD.iter().find(|(tuning, _)| path.starts_with(tuning));
            let instead = instead.map_or("", |&(_, instead)| instead);
            listing.warn(format!("`{path}` only tunes Triton, and is ignored{instead}"));
        }
    }
}
