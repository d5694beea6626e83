//! A model as it is handed to an engine: read into private memory, and checked.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use pillion_protocol::{Result, fail};

use super::builtin::Builtin;
use super::file::{ModelFile, WEIGHTS_BYTES, file_error, open, regular_len};
use super::migraphx::Mxr;
use crate::config::{FrameSteps, Preprocess, builtin_name};
use crate::onnx::frames;
use crate::onnx::{self, Facts, first_axis};
use crate::tensor::about;
use crate::tensor::signature::Signature;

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

pub struct OnnxModel {
    pub file: ModelFile,
    pub facts: Facts,
    /// What `file.bytes` has in front of the graph in `file.file`.
    steps: Option<FrameSteps>,
    /// Present if `file.bytes` and `facts` are those of a variant, which answers as its original.
    original: Option<Original>,
}

/// What a variant keeps of the model that the user asked for.
struct Original {
    signature: Signature,
    /// Has taken in its bytes.
    hasher: blake3::Hasher,
}

impl Source {
    /// `file`, if given, is read in place of `path`.
    pub fn read(path: &Path, file: Option<File>) -> Result<Self> {
        if let Some(name) = builtin_name(path) {
            return Builtin::named(name).map(Self::Builtin);
        }
        Self::of(ModelFile::read(path, file.map_or_else(|| open(path), Ok)?)?)
    }

    pub fn of(file: ModelFile) -> Result<Self> {
        if !file.is_mxr() {
            return OnnxModel::new(file).map(Self::Onnx);
        }
        let read = |path: PathBuf| OnnxModel::new(ModelFile::read(&path, open(&path)?)?);
        let twin = Self::twins(&file.path).find_map(|path| read(path).ok());
        Ok(Self::Mxr { mxr: Arc::new(Mxr::new(file)?), twin })
    }

    /// Where the ONNX file of a .mxr file may be. AMD Inference Server writes `model_b8.mxr`.
    fn twins(path: &Path) -> impl Iterator<Item = PathBuf> {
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
        match self {
            Self::Onnx(model) => Some(&model.facts),
            _ => None,
        }
    }

    /// A variant in private memory, in which a first axis of 1 is free.
    pub fn with_first_axis_freed(&self) -> Result<Self> {
        let model = self.graph()?;
        let original =
            Original { signature: model.facts.signature.clone(), hasher: model.hasher() };
        let freed = model.rewritten(first_axis::free)?;
        Ok(Self::Onnx(Arc::new(OnnxModel { original: Some(original), ..freed })))
    }

    /// With the setting of that name applied, if there is one.
    pub fn preprocessed(self, preprocess: Option<&Preprocess>) -> Result<Self> {
        let Some(preprocess) = preprocess else { return Ok(self) };
        let steps = self.graph().and_then(|model| preprocess.resolve(&model.facts.signature));
        steps.and_then(|steps| self.behind(steps)).map_err(|error| about("preprocess", error))
    }

    /// Unlike a variant, this is another model, with a signature and a digest of its own.
    pub fn behind(&self, steps: FrameSteps) -> Result<Self> {
        let model = self.graph()?.rewritten(|bytes| frames::prepend(bytes, &steps))?;
        Ok(Self::Onnx(Arc::new(OnnxModel { steps: Some(steps), ..model })))
    }

    /// What [`Source::behind`] has put in front of its file's graph.
    pub fn steps(&self) -> Option<&FrameSteps> {
        self.graph().ok()?.steps.as_ref()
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

    /// What its original declares, if this is a variant.
    pub fn original_signature(&self) -> Option<&Signature> {
        match self {
            Self::Onnx(model) => Some(&model.original.as_ref()?.signature),
            _ => None,
        }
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
            Self::Onnx(model) => {
                hasher = model.hasher();
                for file in model.external_files() {
                    let (path, file) = file?;
                    let mut part = blake3::Hasher::new();
                    part.update_reader(file).map_err(|cause| file_error(&path, &cause))?;
                    hasher.update(part.finalize().as_bytes());
                }
            }
        }
        Ok(hasher.finalize())
    }
}

impl OnnxModel {
    fn new(file: ModelFile) -> Result<Arc<Self>> {
        let facts = onnx::read(file.bytes.clone())?;
        let model = Self { facts, file, steps: None, original: None };
        model.external_files().try_for_each(|file| file.map(drop))?;
        Ok(Arc::new(model))
    }

    fn rewritten(&self, rewrite: impl FnOnce(&Bytes) -> Result<Bytes>) -> Result<Self> {
        // ONNX Runtime opens such a model by its path, so it would run the original.
        if self.facts.external.has_nested_tensors {
            fail!(ModelError, "its nodes or subgraphs keep tensors in external files");
        }
        let bytes = rewrite(&self.file.bytes)?;
        Ok(Self {
            facts: onnx::read(bytes.clone())?,
            file: ModelFile { bytes, ..self.file.clone() },
            steps: self.steps.clone(),
            original: None,
        })
    }

    /// Has taken in its bytes, or those of its original.
    fn hasher(&self) -> blake3::Hasher {
        match &self.original {
            Some(original) => original.hasher.clone(),
            None => blake3::Hasher::new().update(&self.file.bytes).clone(),
        }
    }

    /// In the order of `facts.external.files`.
    pub fn read_external_files(&self) -> Result<Vec<Bytes>> {
        let read = |(path, file): (PathBuf, File)| {
            Ok(ModelFile::read_at_most(&path, file, WEIGHTS_BYTES)?.bytes)
        };
        self.external_files().map(|file| file.and_then(read)).collect()
    }

    fn external_files(&self) -> impl Iterator<Item = Result<(PathBuf, File)>> {
        self.facts.external.files.iter().map(|(name, &needed)| {
            if !self.file.is_at_its_path() {
                fail!(
                    NotFound,
                    "the model keeps weights in {name:?}, but the daemon does not see its folder \
                     {:?}; mount the folder there at the same path",
                    self.file.folder()
                );
            }
            let path = self.file.folder().join(name);
            let file = open(&path)?;
            let len = regular_len(&path, &file)?;
            if len < needed {
                fail!(
                    ModelError,
                    "the model needs {needed} bytes of weights from {path:?}, which has {len}"
                );
            }
            Ok((path, file))
        })
    }
}
