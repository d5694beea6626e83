//! A `config.pbtxt` as our model settings.

use pillion_config::LONGEST_WAIT;
use toml::{Table, Value};

use super::listing::Listing;
use super::platform::Platform;
use super::{ports, sequences};
use crate::proto::instance_group::Kind;
use crate::proto::{ModelConfig, Plugin};

/// Clients read it from the configuration, and no backend does.
const FOR_CLIENTS: &str = "metadata";
/// Of the migraphx accelerator's parameters.
const ONLY_TUNING: [&str; 4] = [
    "int8_calibration_table_name",
    "int8_use_native_calibration_table",
    "hip_graph_enable",
    "coalesce_io",
];

pub(super) fn settings(listing: &mut Listing, platform: Platform) -> Table {
    let (config, mut table) = (listing.config.clone(), Table::new());
    batching(&config, &mut table, listing);
    let count: i64 = config.instance_group.iter().map(|group| i64::from(group.count.max(1))).sum();
    // One instance is Triton's for each GPU, which is our default too.
    if count > 1 {
        table.insert("instances".into(), count.into());
    }
    if platform == Platform::Python {
        return table;
    }
    table.extend(sequences::native_state(&config).map(|pairs| ("state".into(), pairs.into())));
    match Vec::from_iter(ports::optional(&config)) {
        none if none.is_empty() => {}
        _ if platform == Platform::Identity => {
            listing.refuse("the identity backend needs every input; remove `optional`")
        }
        names => _ = table.insert("optional_inputs".into(), names.into()),
    }
    let is_on_cpu =
        config.instance_group.iter().map(|it| it.kind() == Kind::Cpu).reduce(|a, b| a && b);
    if is_on_cpu == Some(true) && platform == Platform::Engine {
        table.insert("engine".into(), "onnxruntime".into());
    }
    if config.is_decoupled() {
        listing.refuse("only a model.py can be decoupled; remove `model_transaction_policy`");
    }
    if platform == Platform::Identity && !is_identity(&config) {
        listing.refuse(
            "each output of the identity backend needs an input of its type at the same position",
        );
    }
    for key in config.parameters.keys().filter(|key| *key != FOR_CLIENTS) {
        listing.warn(format!("the parameter {key:?} only tunes Triton's backend, and is ignored"));
    }
    let accelerators =
        config.optimization.and_then(|it| it.execution_accelerators).unwrap_or_default();
    for Plugin { name, parameters } in
        [accelerators.gpu_execution_accelerator, accelerators.cpu_execution_accelerator].concat()
    {
        match &*name {
            "migraphx" => table.extend(parameters.iter().filter_map(|it| migraphx(it, listing))),
            _ => listing.warn(format!("the accelerator {name:?} is ignored, with its parameters")),
        }
    }
    table
}

fn batching(config: &ModelConfig, table: &mut Table, listing: &mut Listing) {
    if config.max_batch_size > 0 {
        table.insert("max_batch".into(), config.max_batch_size.into());
    } else if !config.input.is_empty() && config.sequences().is_none() {
        table.insert("batch".into(), false.into());
    }
    // Triton cannot batch state whose batch axis is not its first, but the proof may allow it here.
    let of_sequences = config.sequences().filter(|_| config.max_batch_size > 0);
    let of_sequences = of_sequences.map(|it| it.batching(config.max_batch_size));
    let Some(batching) = config.batching().or(of_sequences.as_ref()) else { return };
    table.entry("batch").or_insert(true.into());
    // Triton's batches leave as soon as they reach it.
    let preferred = batching.preferred_batch_size.iter().copied().max();
    table.extend(preferred.map(|rows| ("max_batch".into(), rows.into())));
    if batching.preferred_batch_size.len() > 1 {
        listing.warn("of `preferred_batch_size`, only the largest counts");
    }
    let (delay, longest) = (batching.max_queue_delay_microseconds, LONGEST_WAIT.as_micros() as u64);
    if delay > longest {
        listing.warn(format!("`max_queue_delay_microseconds` is cut to {longest}"));
    }
    if delay > 0 {
        table.insert("max_wait".into(), format!("{}us", delay.min(longest)).into());
    }
}

fn is_identity(ModelConfig { input, output, .. }: &ModelConfig) -> bool {
    let is_alike =
        input.iter().zip(output).all(|(input, output)| input.data_type == output.data_type);
    !input.is_empty() && output.len() <= input.len() && is_alike
}

/// The setting that one of the accelerator's parameters stands for, if any.
fn migraphx((key, value): (&String, &String), listing: &mut Listing) -> Option<(String, Value)> {
    let (lower, mut ignore) =
        (value.to_lowercase(), |why| listing.warn(format!("`{key}` is ignored; {why}")));
    match (key.strip_prefix("migraphx_").unwrap_or(key), &*lower) {
        ("precision_mode", "fp8" | "int8") => listing.refuse(format!(
            "`precision_mode` {value} needs quantising, which pillion does not do; quantise the \
             ONNX file, or compile it to a .mxr file, or use FP16"
        )),
        ("precision_mode", _) => return Some(("precision".into(), lower.into())),
        (name @ "exhaustive_tune", "true" | "1") => return Some((name.into(), true.into())),
        (name @ "exhaustive_tune", "false" | "0") => return Some((name.into(), false.into())),
        (name @ "exhaustive_tune", _) => return Some((name.into(), value.clone().into())),
        ("max_dynamic_batch", "0") => {}
        ("max_dynamic_batch", _) => {
            let rows = value.parse::<i64>().map_or(value.clone().into(), Into::into);
            return Some(("max_batch".into(), rows));
        }
        ("model_cache_dir" | "cache_dir", _) => {
            ignore("`cache_dir` in pillion.toml is for all models")
        }
        ("compile_batches" | "precompile_at_load", _) => {
            ignore("each power of two is compiled at load")
        }
        (name, _) if ONLY_TUNING.contains(&name) => {
            listing.warn(format!("`{key}` only tunes Triton's backend, and is ignored"))
        }
        _ => {
            listing.refuse(format!("the migraphx accelerator has no parameter {key:?}; remove it"))
        }
    }
    None
}
