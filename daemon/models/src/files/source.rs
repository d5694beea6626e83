//! A model of any kind, read and checked.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_config::{Settings, builtin_name};
use pillion_engine::{Builtin, ModelFile, OnnxModel};
use pillion_engine_migraphx::{self as migraphx, Cut, Mxr};
use pillion_onnx::{Edits, Facts};
use pillion_protocol::{Result, error, fail};
use pillion_tensor::about;
use pillion_tensor::signature::Signature;

#[derive(Clone)]
pub enum Source {
    Builtin(Builtin),
    Onnx(Arc<OnnxModel>),
    Mxr {
        mxr: Arc<Mxr>,
        /// The ONNX file beside it: a .mxr file names no outputs, and may be too old to load.
        twin: Option<Arc<OnnxModel>>,
    },
}

impl Source {
    /// `file`, if given, is read in place of `path`.
    pub fn read(path: &Path, file: Option<File>) -> Result<Self> {
        if let Some(name) = builtin_name(path) {
            return Builtin::named(name).map(Self::Builtin);
        }
        Self::of(file.map_or_else(|| ModelFile::open(path), |file| ModelFile::read(path, file))?)
    }

    pub fn of(file: ModelFile) -> Result<Self> {
        if !file.is_mxr() {
            return OnnxModel::new(file).map(Self::Onnx);
        }
        let read = |path: PathBuf| OnnxModel::new(ModelFile::open(&path)?);
        let twin = Self::twins(&file.path).find_map(|path| read(path).ok());
        Ok(Self::Mxr { mxr: Arc::new(Mxr::new(file)?), twin })
    }

    /// Where the ONNX file of a .mxr file may be. AMD Inference Server writes `model_b8.mxr`.
    pub fn twins(path: &Path) -> impl Iterator<Item = PathBuf> {
        let stem = path.file_stem().and_then(|stem| stem.to_str()?.rsplit_once("_b"));
        let shorter = stem.filter(|(_, rows)| rows.parse::<u32>().is_ok());
        let shorter = shorter.map(|(stem, _)| path.with_file_name(format!("{stem}.onnx")));
        std::iter::once(path.with_extension("onnx")).chain(shorter)
    }

    /// What a model at `path` is called by default.
    pub fn default_name(path: &Path) -> String {
        let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        builtin_name(path).map_or_else(stem, str::to_owned)
    }

    pub fn file(&self) -> Option<&ModelFile> {
        match self {
            Self::Builtin(_) => None,
            Self::Onnx(model) => Some(&model.file),
            Self::Mxr { mxr, .. } => Some(&mxr.file),
        }
    }

    pub fn facts(&self) -> Option<&Facts> {
        if let Self::Onnx(model) = self { Some(&model.facts) } else { None }
    }

    /// The model itself, or a .mxr file's twin.
    pub fn onnx(&self) -> Option<&OnnxModel> {
        match self {
            Self::Onnx(model) | Self::Mxr { twin: Some(model), .. } => Some(model),
            _ => None,
        }
    }

    pub fn has_external_weights(&self) -> bool {
        self.facts().is_some_and(|facts| !facts.external.files.is_empty())
    }

    pub fn with_first_axis_freed(&self) -> Result<Self> {
        self.graph()?.with_first_axis_freed().map(Self::Onnx)
    }

    /// With the settings `preprocess` and `optional_inputs` applied.
    pub fn edited(self, Settings { preprocess, optional_inputs, .. }: &Settings) -> Result<Self> {
        let key = match preprocess {
            Some(_) => "preprocess",
            None if optional_inputs.is_empty() => return Ok(self),
            None => "optional_inputs",
        };
        let edited = self.graph().and_then(|model| {
            let steps =
                preprocess.as_ref().map(|it| it.resolve(&model.facts.signature)).transpose()?;
            self.with_edits(Edits { steps, optional_inputs: optional_inputs.clone() })
        });
        edited.map_err(|error| about(key, error))
    }

    pub fn with_edits(&self, edits: Edits) -> Result<Self> {
        self.graph()?.with_edits(edits).map(Self::Onnx)
    }

    /// For a model that has been cut before.
    pub fn cut(&self) -> Result<Cut> {
        let cut = if let Self::Onnx(model) = self { migraphx::cut(model) } else { None };
        cut.ok_or_else(|| error!(ModelError, "its graph cannot be cut as it was"))
    }

    pub fn edits(&self) -> Option<&Edits> {
        self.graph().ok()?.edits()
    }

    fn graph(&self) -> Result<&OnnxModel> {
        match self {
            Self::Onnx(model) => Ok(model),
            Self::Builtin(_) => fail!(InvalidRequest, "a built-in model has no graph to rewrite"),
            Self::Mxr { .. } => {
                fail!(InvalidRequest, "a .mxr file cannot be rewritten; load its ONNX file")
            }
        }
    }

    pub fn original_signature(&self) -> Option<&Signature> {
        self.graph().ok()?.original_signature()
    }

    /// About the least that a copy of it takes on a GPU.
    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::Builtin(_) => 0,
            Self::Mxr { mxr, .. } => mxr.footprint,
            Self::Onnx(model) => {
                model.file.bytes.len() + model.facts.external.files.values().sum::<u64>() as usize
            }
        }
    }

    /// Equal for equal content, external weights included. A variant has its original's.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        match self {
            Self::Builtin(model) => _ = hasher.update(&[*model as u8]),
            Self::Mxr { mxr, twin } => {
                hasher.update(&mxr.file.bytes);
                twin.iter().for_each(|twin| _ = hasher.update(&twin.file.bytes));
            }
            Self::Onnx(model) => return model.digest(),
        }
        Ok(hasher.finalize())
    }
}
