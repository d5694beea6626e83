//! A `config.pbtxt` as our model settings.

use pillion_config::LONGEST_WAIT;
use toml::Table;

use super::Listing;
use super::platform::Platform;
use crate::proto::instance_group::Kind;
use crate::proto::{ModelConfig, Plugin};

/// Clients read it from the configuration, and no backend does.
const FOR_CLIENTS: &str = "metadata";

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
            "migraphx" => {
                parameters.iter().for_each(|(key, value)| migraphx(key, value, &mut table, listing))
            }
            _ => listing.warn(format!("the accelerator {name:?} is ignored, with its parameters")),
        }
    }
    table
}

fn batching(config: &ModelConfig, table: &mut Table, listing: &mut Listing) {
    if config.max_batch_size > 0 {
        table.insert("max_batch".into(), config.max_batch_size.into());
    } else if !config.input.is_empty() {
        table.insert("batch".into(), false.into());
    }
    let Some(batching) = config.batching() else { return };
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

fn migraphx(key: &str, value: &str, table: &mut Table, listing: &mut Listing) {
    let lower = value.to_lowercase();
    let setting = match key.strip_prefix("migraphx_").unwrap_or(key) {
        "precision_mode" if ["fp8", "int8"].contains(&&*lower) => {
            return listing.refuse(format!(
                "`precision_mode` {value} needs quantising, which pillion does not do; quantise the \
                 ONNX file, or compile it to a .mxr file, or use FP16"
            ));
        }
        "precision_mode" => ("precision", lower.into()),
        "exhaustive_tune" => (
            "exhaustive_tune",
            match &*lower {
                "true" | "1" => true.into(),
                "false" | "0" => false.into(),
                _ => value.into(),
            },
        ),
        "max_dynamic_batch" if value == "0" => return,
        "max_dynamic_batch" => ("max_batch", value.parse::<i64>().map_or(value.into(), Into::into)),
        "model_cache_dir" | "cache_dir" => {
            return listing.warn(format!(
                "`{key}` is ignored; `cache_dir` in pillion.toml is for all models"
            ));
        }
        "compile_batches" | "precompile_at_load" => {
            return listing
                .warn(format!("`{key}` is ignored; each power of two is compiled at load"));
        }
        "int8_calibration_table_name"
        | "int8_use_native_calibration_table"
        | "hip_graph_enable"
        | "coalesce_io" => {
            return listing.warn(format!("`{key}` only tunes Triton's backend, and is ignored"));
        }
        _ => {
            return listing
                .refuse(format!("the migraphx accelerator has no parameter {key:?}; remove it"));
        }
    };
    table.insert(setting.0.into(), setting.1);
}
