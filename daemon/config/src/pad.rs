//! The `pad` setting, and what it means for one model's inputs.

use std::collections::BTreeMap;

use itertools::Itertools;
use pillion_protocol::{DType, Result, error, fail, limits};
use pillion_tensor::signature::{IndexedAxis, Port, Signature, find_port};
use pillion_tensor::{Padding, about, values};
use serde::{Deserialize, Deserializer, de};

use super::values::Count;

const BUCKETS: usize = 256;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { axis = 1, buckets = [32, 64] }")]
pub struct Pad {
    axis: Count<{ limits::RANK - 1 }>,
    #[serde(deserialize_with = "buckets")]
    buckets: Vec<usize>,
    fill: Option<Fill>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a number, or a table of numbers by input name")]
enum Fill {
    All(f64),
    ByInput(BTreeMap<String, f64>),
}

fn buckets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<usize>, D::Error> {
    let counts = Vec::<Count<{ 1 << 24 }>>::deserialize(deserializer)?;
    let buckets = counts.into_iter().map(|count| count.0).sorted().dedup().collect_vec();
    if !(1..=BUCKETS).contains(&buckets.len()) {
        return Err(de::Error::custom(format!("expected 1 to {BUCKETS} buckets")));
    }
    Ok(buckets)
}

impl Pad {
    /// For sentences. Longer ones keep a CPU busy by themselves.
    pub fn automatic() -> Self {
        Self { axis: Count(1), buckets: vec![32, 64, 128], fill: None }
    }

    /// Every input whose axis is free gets padded. Which outputs to trim is still open.
    pub fn resolve(&self, signature: &Signature) -> Result<Padding> {
        let (axis, ports) = (self.axis.0, &signature.inputs);
        if let Some(Fill::ByInput(fills)) = &self.fill {
            for name in fills.keys() {
                let index =
                    find_port(ports, "input", name, 0).map_err(|error| about("pad.fill", error))?;
                if !ports[index].is_free(axis) {
                    fail!(
                        InvalidRequest,
                        "pad.fill: input {name:?} is not padded, as its axis {axis} is not free"
                    );
                }
            }
        }
        let fill = |port: &Port| port.is_free(axis).then(|| self.fill(port)).transpose();
        let fills: Vec<_> = ports.iter().map(fill).collect::<Result<_>>()?;
        if fills.iter().all(Option::is_none) {
            let specs = ports.iter().map(Port::spec).join(", ");
            fail!(InvalidRequest, "pad: axis {axis} is free in no input; the inputs are {specs}");
        }
        Ok(Padding { axis, buckets: self.buckets.clone(), fills, trimmed: Vec::new(), mask: None })
    }

    fn fill(&self, port: &Port) -> Result<Vec<u8>> {
        let value = match &self.fill {
            Some(Fill::All(value)) => *value,
            Some(Fill::ByInput(fills)) => fills.get(&port.name).copied().unwrap_or(0.0),
            None => 0.0,
        };
        let name = &port.name;
        let dtype = port.dtype.filter(|&dtype| dtype != DType::Bytes);
        let dtype = dtype
            .ok_or_else(|| error!(InvalidRequest, "pad: input {name:?} does not hold numbers"))?;
        let bytes = values::encode(dtype, value);
        let is_changed = !values::is_float(dtype) && values::decode(dtype, &bytes) != [value];
        if is_changed || values::overflows(dtype, value) {
            fail!(InvalidRequest, "pad.fill: input {name:?} is {dtype}, which cannot hold {value}");
        }
        for indexed in &port.indexes {
            if let IndexedAxis::Fixed(length) = *indexed
                && !(-(length as f64)..length as f64).contains(&value)
            {
                fail!(
                    InvalidRequest,
                    "pad.fill: input {name:?} holds indices below {length}, got {value}"
                );
            }
        }
        Ok(bytes)
    }
}
