//! What a model's settings ask of the compiler.

use std::env;

use serde::{Deserialize, Serialize};

/// A list of what rocMLIR must take, where `~` before a name says that it must not.
const MLIR_OPERATORS: &str = "MIGRAPHX_MLIR_USE_SPECIFIC_OPS";
/// A JSON object whose quotes may be left out.
const GPU_OPTIONS: &str = "MIGRAPHX_GPU_OPTIONS";

/// What a program computes floats in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    #[default]
    Fp32,
    Fp16,
    Bf16,
}

impl Precision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
        }
    }
}

/// `None` leaves a choice to MIGraphX.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub precision: Precision,
    pub exhaustive_tune: bool,
    pub nhwc: Option<bool>,
    pub fuse_attention: Option<bool>,
}

impl Options {
    /// What to set in the environment of the process that compiles, which MIGraphX reads only once.
    /// Whatever else this process has in those variables is kept.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        self.variables_over(|name| env::var(name).unwrap_or_default())
    }

    fn variables_over(&self, inherited: impl Fn(&str) -> String) -> Vec<(&'static str, String)> {
        let mut variables = Vec::new();
        if let Some(nhwc) = self.nhwc {
            // In ROCm 10 the second took the place of the first. Each release ignores the other's.
            variables.push(("MIGRAPHX_ENABLE_NHWC", u8::from(nhwc).to_string()));
            let object = inherited(GPU_OPTIONS);
            let members = object.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
            let order = if nhwc { "channels_last" } else { "channels_first" };
            let member = format!("convolution_layout:{order}");
            let members = replace(members.unwrap_or_default(), "convolution_layout", &member);
            variables.push((GPU_OPTIONS, format!("{{{members}}}")));
        }
        if let Some(fuses) = self.fuse_attention {
            let entry = if fuses { "attention" } else { "~attention" };
            variables
                .push((MLIR_OPERATORS, replace(&inherited(MLIR_OPERATORS), "attention", entry)));
        }
        variables
    }
}

/// Puts `entry` at the end of a list with commas, in place of any that has `name` in it.
fn replace(list: &str, name: &str, entry: &str) -> String {
    let others = list.split(',').filter(|other| !other.trim().is_empty() && !other.contains(name));
    others.chain([entry]).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_replaces_only_its_own_part_of_a_variable() {
        let inherited = |name: &str| match name {
            GPU_OPTIONS => r#" {"convolution_layout": "channels_last",other:[1,2]}"#.to_owned(),
            _ => "dot,!attention,~fused".to_owned(),
        };
        assert_eq!(Options::default().variables_over(inherited), []);
        let options =
            Options { nhwc: Some(false), fuse_attention: Some(true), ..Options::default() };
        let values = options.variables_over(inherited).into_iter().map(|(_, value)| value);
        assert_eq!(
            values.collect::<Vec<_>>(),
            ["0", "{other:[1,2],convolution_layout:channels_first}", "dot,~fused,attention"]
        );
    }
}
