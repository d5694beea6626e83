//! A model's settings in the back ends' own terms.

use pillion_config::{Precision, Settings};
use pillion_engine::Options;
use pillion_engine_migraphx::{self as migraphx, Rounding};

pub fn for_engine(settings: &Settings) -> Options {
    let allows_tf32 = settings.precision == Some(Precision::Tf32);
    Options {
        keeps_memory: settings.keep_memory,
        allows_tf32,
        threads: threads(settings),
        session: settings.onnxruntime.clone(),
        has_graph_for_batches: false,
    }
}

/// The most that one run takes on the CPU.
pub fn threads(settings: &Settings) -> usize {
    settings.threads.map_or(usize::MAX, |count| count.0).min(pillion_engine_ort::threads())
}

pub fn for_compiler(settings: &Settings) -> migraphx::Options {
    let precision = match settings.precision {
        None | Some(Precision::Fp32 | Precision::Tf32) => migraphx::Precision::Fp32,
        Some(Precision::Fp16) => migraphx::Precision::Fp16,
        Some(Precision::Bf16) => migraphx::Precision::Bf16,
    };
    let &Settings { exhaustive_tune, nhwc, fuse_attention, .. } = settings;
    migraphx::Options { precision, exhaustive_tune, nhwc, fuse_attention }
}

pub fn rounding(settings: &Settings) -> Rounding {
    // A session that asks for CUDA brings TF32 along, which says nothing of float64.
    let of_float64 = settings.precision.is_some_and(|precision| precision != Precision::Tf32);
    Rounding { of_float64, of_integers: !settings.exact_integers }
}
