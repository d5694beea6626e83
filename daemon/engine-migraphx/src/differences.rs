//! Where MIGraphX would answer differently from ONNX, or not at all. Each `Err` says why.

use std::collections::HashMap;
use std::sync::Arc;

use pillion_engine::OnnxModel;
use pillion_onnx::Values;
use pillion_onnx::integers::{self, Arithmetic};
use pillion_onnx::proto::Node;
use pillion_protocol::DType;

use super::mxr::Mxr;
use super::operators;

/// By input, the largest integers that are computed with exactly.
type Limits = HashMap<String, f64>;

/// What the user accepts being computed in float32.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub of_float64: bool,
    pub of_integers: bool,
}

const FLOAT64: &str =
    "MIGraphX computes float64 as float32 on a GPU, which precision = \"fp32\" accepts";

/// A model in two parts, of which MIGraphX can run the first.
#[derive(Clone)]
pub struct Cut {
    pub whole: Arc<OnnxModel>,
    pub body: Arc<OnnxModel>,
    pub tail: Arc<OnnxModel>,
    /// What is wrong with the first node of the tail.
    pub reason: String,
}

/// `None` if MIGraphX can run all of the model, or too little. The same model gives the same cut.
pub fn cut(whole: &Arc<OnnxModel>) -> Option<Cut> {
    let values = Values::new(&whole.facts);
    let obstacle =
        |node: &Node| operators::differs(node, &values).or_else(|| operators::lacks(node));
    let reason = values.nodes().iter().find_map(|node| obstacle(node))?;
    let (body, tail) = whole.cut(|node| obstacle(node).is_some()).ok()??;
    Some(Cut { whole: whole.clone(), body, tail, reason })
}

/// For the ONNX file of a program that someone else has compiled.
pub fn check_as_written(model: &OnnxModel) -> Result<(), String> {
    let is_cut_short = |node: &&Node| node.op == "Loop" && node.input(0).is_none();
    match Values::new(&model.facts).nodes().iter().any(is_cut_short) {
        true => Err("MIGraphX by itself stops a Loop with no trip count after 10 rounds".into()),
        false => Ok(()),
    }
}

pub fn check_any_target(model: &OnnxModel) -> Result<(), String> {
    let (facts, values) = (&model.facts, Values::new(&model.facts));
    let mut ports = facts.signature.inputs.iter().chain(&facts.signature.outputs);
    if let Some(how) = values.nodes().iter().find_map(|node| operators::differs(node, &values)) {
        Err(how)
    } else if let Some(port) = ports.find(|port| port.dtype == Some(DType::Bytes)) {
        Err(format!("MIGraphX has no strings, and {:?} holds them", port.name))
    } else if facts.external.has_unusual_order {
        Err("MIGraphX misreads external weights whose entries are not location, offset, length"
            .into())
    } else {
        Ok(())
    }
}

pub fn check_gpu_model(model: &OnnxModel, rounding: Rounding) -> Result<Limits, String> {
    check_any_target(model)?;
    let Arithmetic { limits, has_float64 } = integers::analyse(&model.facts, model.file.folder());
    if has_float64 && !rounding.of_float64 {
        return Err(FLOAT64.into());
    }
    if rounding.of_integers {
        return Ok(Limits::new());
    }
    limits.map_err(|op| {
        format!(
            "MIGraphX computes 64-bit integers as float32 on a GPU, and those of {op} may pass \
             2^24, which exact_integers = false accepts"
        )
    })
}

/// With no graph to follow, only the inputs themselves can be checked.
pub fn check_gpu_program(mxr: &Mxr, rounding: Rounding) -> Result<Limits, String> {
    if mxr.inputs.iter().any(|(_, kind)| kind == "double_type") && !rounding.of_float64 {
        return Err(FLOAT64.into());
    }
    let is_wide = |kind: &str| matches!(kind, "int64_type" | "uint64_type" | "uint32_type");
    let limited = mxr.inputs.iter().filter(|(_, kind)| !rounding.of_integers && is_wide(kind));
    Ok(limited.map(|(name, _)| (name.clone(), integers::EXACT)).collect())
}
