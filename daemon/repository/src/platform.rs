//! What runs a model of Triton's, and from which file.

use std::path::{Path, PathBuf};

use pillion_config::has_extension;

use super::folders;
use crate::proto::ModelConfig;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Platform {
    Engine,
    Python,
    Identity,
    Ensemble,
}

const ENGINE_FILES: [&str; 2] = ["model.onnx", "model.mxr"];

/// The backends that we lack: how their names start, their files' extension, and what they are.
const LACKING: [(&str, &str, &str); 6] = [
    ("tensorrt", "plan", "TensorRT"),
    ("pytorch", "pt", "PyTorch"),
    ("tensorflow", "savedmodel", "TensorFlow"),
    ("tensorflow", "graphdef", "TensorFlow"),
    ("openvino", "xml", "OpenVINO"),
    ("dali", "dali", "DALI"),
];

impl Platform {
    /// `version` is a folder to guess from, for a configuration that does not say.
    pub fn of(config: &ModelConfig, version: &Path) -> Result<Self, String> {
        let is_ensemble = config.is_ensemble();
        let named = if config.backend.is_empty() { &config.platform } else { &config.backend };
        match &**named {
            "" | "ensemble" if is_ensemble => Ok(Self::Ensemble),
            "ensemble" => Err("an ensemble needs `ensemble_scheduling`".into()),
            _ if is_ensemble => {
                Err(format!("`ensemble_scheduling` needs the platform \"ensemble\", got {named:?}"))
            }
            "onnxruntime" | "onnxruntime_onnx" | "migraphx" | "pillion" => Ok(Self::Engine),
            "python" => Ok(Self::Python),
            "identity" | "minimal" => Ok(Self::Identity),
            "" => Self::guess(config, version),
            other => {
                let known = LACKING.iter().find(|(start, ..)| other.starts_with(start));
                Err(lacking(&known.map_or(format!("{other:?}"), |(.., name)| name.to_string())))
            }
        }
    }

    fn guess(config: &ModelConfig, version: &Path) -> Result<Self, String> {
        let files = match &*config.default_model_filename {
            "" => folders::children(version),
            name => vec![name.into()],
        };
        let has = |extension| files.iter().any(|file| has_extension(file, extension));
        match LACKING.iter().find(|(_, extension, _)| has(extension)) {
            _ if has("onnx") || has("mxr") => Ok(Self::Engine),
            Some((.., name)) => Err(lacking(name)),
            None if has("py") => Ok(Self::Python),
            None => Ok(Self::Engine),
        }
    }

    /// Fills in what Triton would.
    pub fn name_in(self, config: &mut ModelConfig) {
        let (platform, backend) = match self {
            Self::Engine if ["", "onnxruntime"].contains(&&*config.backend) => {
                ("onnxruntime_onnx", "onnxruntime")
            }
            Self::Python => ("", "python"),
            Self::Ensemble => ("ensemble", ""),
            _ => return,
        };
        for (field, name) in [(&mut config.platform, platform), (&mut config.backend, backend)] {
            if field.is_empty() {
                *field = name.into();
            }
        }
    }

    pub fn has_a_file(self) -> bool {
        matches!(self, Self::Engine | Self::Python)
    }

    pub fn file(self, config: &ModelConfig, version: &Path) -> Result<PathBuf, String> {
        let names = match (self, &*config.default_model_filename) {
            (Self::Identity, _) => return Ok("builtin:identity".into()),
            (Self::Ensemble, _) => return Ok(pillion_protocol::PIPELINE.into()),
            (Self::Python, "") => vec!["model.py"],
            (_, "") => ENGINE_FILES.into(),
            (_, name) => vec![name],
        };
        for name in &names {
            let path = folders::inside(version, name)?;
            // A model with external weights is a folder of that name.
            if let Some(file) =
                [path.join(ENGINE_FILES[0]), path].into_iter().find(|it| it.is_file())
            {
                return Ok(file);
            }
        }
        Err(format!("{version:?} has no {}", names.join(" or ")))
    }
}

pub(super) fn lacking(backend: &str) -> String {
    format!(
        "pillion has no {backend} backend; export the model to ONNX, or run it in a model.py or a \
         provider (docs/pipelines.md)"
    )
}
