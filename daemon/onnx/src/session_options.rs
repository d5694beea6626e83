//! Those of ONNX Runtime's session options that can change an answer.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};

/// In process too, it changes nothing on a GPU.
const DENORMALS: &str = "session.set_denormal_as_zero";
/// Each decides only how one session's graph is rewritten or computed. Other entries name files,
/// or change the whole process.
const CONFIG_KEYS: [&str; 18] = [
    DENORMALS,
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.graph_optimizations_loop_level",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.strict_shape_type_inference",
    "session.x64quantprecision",
];
const VALUE_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { optimization = \"basic\" }")]
pub struct SessionOptions {
    pub optimization: Optimization,
    pub deterministic: bool,
    #[serde(deserialize_with = "config")]
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimization {
    None,
    Basic,
    Extended,
    Layout,
    #[default]
    All,
}

impl SessionOptions {
    /// One that no other engine can honour. A lower level is none of those: it only leaves out
    /// rewrites that no other engine has.
    pub fn only_for_onnxruntime(&self) -> Option<&str> {
        let entry = self.config.keys().map(String::as_str).find(|&key| key != DENORMALS);
        entry.or(self.deterministic.then_some("deterministic"))
    }

    pub fn flushes_denormals(&self) -> bool {
        self.config.get(DENORMALS).is_some_and(|value| value == "1")
    }
}

fn config<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let entries = BTreeMap::<String, String>::deserialize(from)?;
    for (key, value) in &entries {
        if !CONFIG_KEYS.contains(&key.as_str()) {
            return Err(de::Error::custom(format_args!(
                "a shared model cannot honour the config entry {key:?}"
            )));
        } else if value.len() > VALUE_BYTES || value.contains('\0') {
            return Err(de::Error::custom(format_args!(
                "{key:?}: expected at most {VALUE_BYTES} bytes, with no NUL"
            )));
        }
    }
    Ok(entries)
}
