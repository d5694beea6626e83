//! A model's folder, as tests/bench/gpu/write_models.py leaves it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pillion::DType;
use serde_json::Value;

pub struct Subject {
    pub folder: PathBuf,
    /// The inputs, and last the output, which is of floats.
    pub tensors: Vec<Samples>,
    /// As a part of an answer's largest value.
    tolerance: f32,
}

/// Rows of one tensor.
pub struct Samples {
    pub name: String,
    pub dtype: DType,
    row: Vec<usize>,
    /// As the model declares them: each a length or a name.
    axes: Vec<Value>,
    bytes: Vec<u8>,
}

impl Subject {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name: &str| {
            fs::read(folder.join(name)).with_context(|| format!("cannot read {name} in {folder:?}"))
        };
        let listed: Value = serde_json::from_slice(&read("samples.json")?)?;
        let samples = |tensor: &Value| {
            let name = tensor["name"].as_str().context("a tensor has no name")?.to_owned();
            let dtype = match tensor["dtype"].as_str() {
                Some("float32") => DType::Float32,
                Some("int64") => DType::Int64,
                other => bail!("{name} is of {other:?}, not float32 or int64"),
            };
            let row = serde_json::from_value(tensor["row"].clone())?;
            let axes = serde_json::from_value(tensor["axes"].clone())?;
            Ok(Samples { bytes: read(&format!("{name}.bin"))?, name, dtype, row, axes })
        };
        let tensors = listed["tensors"].as_array().context("no tensors are listed")?;
        Ok(Self {
            folder: folder.to_owned(),
            tensors: tensors.iter().map(samples).collect::<Result<_>>()?,
            tolerance: listed["tolerance"].as_f64().context("no tolerance is given")? as f32,
        })
    }

    pub fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().display().to_string()
    }

    pub fn model(&self) -> PathBuf {
        self.folder.join("model.onnx")
    }

    pub fn inputs(&self) -> &[Samples] {
        &self.tensors[..self.tensors.len() - 1]
    }

    pub fn output(&self) -> &Samples {
        &self.tensors[self.tensors.len() - 1]
    }

    /// The length of each axis that the model's inputs only name.
    pub fn free_axes(&self, rows: usize) -> BTreeMap<&str, usize> {
        let axes = self.inputs().iter().flat_map(|input| input.axes.iter().zip(input.shape(rows)));
        axes.filter_map(|(axis, length)| Some((axis.as_str()?, length))).collect()
    }

    /// Compares `answer` with the CPU's for the rows from `first` on.
    pub fn check(&self, first: usize, rows: usize, answer: &[f32]) -> Result<()> {
        let expected = floats(&self.output().rows(first, rows));
        ensure!(answer.len() == expected.len(), "{} values, not {}", answer.len(), expected.len());
        let length = expected.len() / rows;
        for (got, expected) in answer.chunks(length).zip(expected.chunks(length)) {
            let most = self.tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
            for (got, expected) in got.iter().zip(expected) {
                ensure!((got - expected).abs() <= most, "got {got}, and the CPU gives {expected}");
            }
        }
        Ok(())
    }
}

impl Samples {
    pub fn shape(&self, rows: usize) -> Vec<usize> {
        [&[rows], &self.row[..]].concat()
    }

    pub fn size(&self, rows: usize) -> usize {
        self.shape(rows).iter().product::<usize>() * self.dtype.size().unwrap_or(0)
    }

    /// The first row follows the last.
    pub fn rows(&self, first: usize, rows: usize) -> Vec<u8> {
        let all = self.bytes.chunks(self.size(1));
        all.clone().cycle().skip(first % all.len()).take(rows).collect::<Vec<_>>().concat()
    }
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}
