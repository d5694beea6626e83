//! The settings that take one of a few words, in a file and on the command line alike.

use serde::{Deserialize, Serialize};

/// The engine that a user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Choice {
    /// An AMD GPU if one can run the model, else an NVIDIA GPU, else the CPU
    #[default]
    Auto,
    /// MIGraphX on AMD GPUs
    Migraphx,
    /// MIGraphX's slow reference target, on the CPU
    MigraphxRef,
    /// ONNX Runtime on the CPU
    Onnxruntime,
    /// ONNX Runtime on NVIDIA GPUs
    OnnxruntimeCuda,
}

/// What floats are computed in. Inputs and outputs keep their types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Fp32,
    Tf32,
    Fp16,
    Bf16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    /// One object on each line
    Json,
}
