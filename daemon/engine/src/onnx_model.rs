//! An ONNX model as it is handed to an engine: read into private memory, and checked.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use pillion_onnx::proto::Node;
use pillion_onnx::{Edits, Facts, convolutions, cut, first_axis, rewrite};
use pillion_protocol::{Result, fail};
use pillion_tensor::signature::Signature;

use crate::file::{ModelFile, WEIGHTS_BYTES, file_error, hash_file, open, regular_len};

/// The host decides what runs next.
const CONTROL_FLOW: [&str; 3] = ["If", "Loop", "Scan"];

pub struct OnnxModel {
    pub file: ModelFile,
    pub facts: Facts,
    /// What makes `file.bytes` of the graph in `file.file`.
    edits: Option<Edits>,
    /// Present if `file.bytes` and `facts` are those of a variant, which answers as its original.
    original: Option<Original>,
}

/// What a variant keeps of the model that the user asked for.
struct Original {
    signature: Signature,
    /// Has taken in its bytes.
    hasher: blake3::Hasher,
}

impl OnnxModel {
    pub fn new(file: ModelFile) -> Result<Arc<Self>> {
        let facts = pillion_onnx::read(file.bytes.clone())?;
        let model = Self { facts, file, edits: None, original: None };
        model.external_files().try_for_each(|file| file.map(drop))?;
        Ok(Arc::new(model))
    }

    /// A variant in private memory, in which a first axis of 1 is free.
    pub fn with_first_axis_freed(&self) -> Result<Arc<Self>> {
        let original = Original { signature: self.facts.signature.clone(), hasher: self.hasher() };
        Ok(Arc::new(Self { original: Some(original), ..self.rewritten(first_axis::free)? }))
    }

    /// Its body and its tail, as [`cut::cut`] makes them. The body is a variant, with its digest.
    pub fn cut(
        &self,
        is_for_tail: impl Fn(&Node) -> bool,
    ) -> Result<Option<(Arc<Self>, Arc<Self>)>> {
        let Some(halves) = cut::cut(&self.facts, is_for_tail)? else { return Ok(None) };
        let (body, tail) =
            (self.rewritten(|_| Ok(halves.body))?, self.rewritten(|_| Ok(halves.tail))?);
        let original = Original { signature: body.facts.signature.clone(), hasher: self.hasher() };
        Ok(Some((Arc::new(Self { original: Some(original), ..body }), Arc::new(tail))))
    }

    /// Whether a further session of it can be kept from drawing the first one's random numbers again.
    pub fn may_be_copied(&self) -> bool {
        self.facts.draws.is_none() || rewrite::can_be_seeded(&self.facts)
    }

    /// For such a session. `None` if it draws none.
    pub fn with_new_seeds(&self) -> Result<Option<Self>> {
        // A seed is a float32.
        let seed = |facts: &Facts| rewrite::seed(facts, || fastrand::u32(1..1 << 24) as f32);
        self.facts.draws.map(|_| self.rewritten(seed)).transpose()
    }

    /// A graph with the same answers, which may be quicker for batches on the CPU.
    pub fn for_batches(&self) -> Result<Self> {
        self.rewritten(convolutions::with_rows_side_by_side)
    }

    /// Unlike a variant, this is another model, with a signature and a digest of its own.
    pub fn with_edits(&self, edits: Edits) -> Result<Arc<Self>> {
        let model = self.rewritten(|facts| edits.apply(facts))?;
        Ok(Arc::new(Self { edits: Some(edits), ..model }))
    }

    /// What [`OnnxModel::with_edits`] has done to its file's graph.
    pub fn edits(&self) -> Option<&Edits> {
        self.edits.as_ref()
    }

    /// What its original declares, if this is a variant.
    pub fn original_signature(&self) -> Option<&Signature> {
        Some(&self.original.as_ref()?.signature)
    }

    /// What in its graph rules out a replay on any engine.
    pub fn obstacle_to_capture(&self) -> Option<String> {
        let operators = &self.facts.operators;
        if let Some(op) = CONTROL_FLOW.into_iter().find(|&op| operators.contains(op)) {
            return Some(format!("it has control flow ({op})"));
        }
        // The host advances their seed.
        let op = operators.iter().filter(|op| pillion_onnx::is_random(op)).min()?;
        Some(format!("a replay would repeat the same draws of {op}"))
    }

    /// Equal for equal content, external weights included. A variant has its original's.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let mut hasher = self.hasher();
        for file in self.external_files() {
            let (path, file) = file?;
            hasher.update(hash_file(&file).map_err(|cause| file_error(&path, &cause))?.as_bytes());
        }
        Ok(hasher.finalize())
    }

    fn rewritten(&self, rewrite: impl FnOnce(&Facts) -> Result<Bytes>) -> Result<Self> {
        // ONNX Runtime opens such a model by its path, so it would run the original.
        if self.facts.external.has_nested_tensors {
            fail!(ModelError, "its nodes or subgraphs keep tensors in external files");
        }
        let bytes = rewrite(&self.facts)?;
        Ok(Self {
            facts: pillion_onnx::read(bytes.clone())?,
            file: ModelFile { bytes, ..self.file.clone() },
            edits: self.edits.clone(),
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

    /// Opens them, in the order of `facts.external.files`.
    pub fn external_files(&self) -> impl Iterator<Item = Result<(PathBuf, File)>> {
        self.facts.external.files.iter().map(|(name, &needed)| {
            if !self.file.is_at_its_path() {
                if self.file.is_replaced() {
                    fail!(
                        NotFound,
                        "{:?} has changed on disk, so {name:?} may hold another model's weights; \
                         load it again",
                        self.file.path
                    );
                }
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
