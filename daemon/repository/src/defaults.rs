//! What Triton fills into a configuration before a model or a client reads it.

use itertools::Itertools;

use super::sequences::IDLE_MICROSECONDS;
use crate::proto::instance_group::Kind;
use crate::proto::model_config::Scheduling;
use crate::proto::sequence_batching::Strategy;
use crate::proto::{InstanceGroup, ModelConfig, Switch};

/// `gpus` are those that the model may run on. A group that names none of them gets all.
pub fn with_defaults(mut config: ModelConfig, gpus: &[usize]) -> ModelConfig {
    let rows = config.max_batch_size;
    let prefer_full_batches = |sizes: &mut Vec<i32>| {
        sizes.extend((sizes.is_empty() && rows > 0).then_some(rows));
    };
    match &mut config.scheduling {
        Some(Scheduling::EnsembleScheduling(_)) => {
            config.model_transaction_policy.get_or_insert_default();
            return config;
        }
        Some(Scheduling::DynamicBatching(it)) => prefer_full_batches(&mut it.preferred_batch_size),
        Some(Scheduling::SequenceBatching(it)) => {
            if it.max_sequence_idle_microseconds == 0 {
                it.max_sequence_idle_microseconds = IDLE_MICROSECONDS;
            }
            if let Some(Strategy::Oldest(oldest)) = &mut it.strategy {
                prefer_full_batches(&mut oldest.preferred_batch_size);
            }
        }
        None => {}
    }
    if config.default_model_filename.is_empty() {
        config.default_model_filename = match &*config.backend {
            "python" => "model.py".into(),
            "onnxruntime" => "model.onnx".into(),
            _ => String::new(),
        };
    }
    let optimization = config.optimization.get_or_insert_default();
    for pinned in [&mut optimization.input_pinned_memory, &mut optimization.output_pinned_memory] {
        pinned.get_or_insert(Switch { enable: true });
    }
    if config.instance_group.is_empty() {
        let name = config.name.clone();
        config.instance_group.push(InstanceGroup { name, ..InstanceGroup::default() });
    }
    for (at, group) in config.instance_group.iter_mut().enumerate() {
        if group.name.is_empty() {
            group.name = format!("{}_{at}", config.name);
        }
        if group.kind() == Kind::Auto {
            group.set_kind(if gpus.is_empty() { Kind::Cpu } else { Kind::Gpu });
        }
        let present = gpus.iter().map(|&gpu| gpu as i32).unique();
        group.gpus.retain(|gpu| present.clone().contains(gpu));
        if group.kind() == Kind::Gpu && group.gpus.is_empty() {
            group.gpus = present.collect();
        }
        group.count = group.count.max(1);
    }
    config
}
