//! Which engine runs a model, and on which GPUs.

use std::collections::HashMap;
use std::sync::Arc;

use pillion_config::{Choice, Precision, Settings};
use pillion_engine::{OnnxModel, SessionOptions};
use pillion_engine_migraphx::{self as migraphx, Mxr};
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::{Result, error, fail};

use crate::backends::{Kind, Source};
use crate::gpus;

pub struct Decision {
    /// Not the one given, where a .mxr file is passed over for its ONNX file.
    pub source: Source,
    pub kind: Kind,
    /// Those that can run it. Empty for an engine on the CPU.
    pub gpus: Vec<Gpu>,
    /// For the log.
    pub why: String,
    /// For whoever loads or uses the model.
    pub notes: Vec<String>,
    /// Nobody asked for this engine, so the CPU's may take its place.
    pub is_open: bool,
    /// By input, the largest integers that the engine computes with exactly.
    pub integer_limits: HashMap<String, f64>,
    /// For ONNX Runtime, wherever it runs the model.
    pub session: SessionOptions,
}

/// The GPUs that `choice` needs, or for `Auto` could use.
pub fn gpus_for(choice: Choice) -> Result<&'static [Gpu]> {
    match choice {
        Choice::Auto => gpus_for(Choice::Migraphx).or_else(|amd| {
            // The reason that matters is that of the maker whose GPU is there.
            gpus::owned(Api::Cuda).map_err(|_| amd).and_then(|_| gpus_for(Choice::OnnxruntimeCuda))
        }),
        Choice::Migraphx => Kind::Migraphx.probe().and_then(|()| gpus::owned(Api::Hip)),
        Choice::OnnxruntimeCuda => {
            gpus::owned(Api::Cuda).and_then(|gpus| Kind::OnnxruntimeCuda.probe().map(|()| gpus))
        }
        Choice::MigraphxRef | Choice::Onnxruntime => Ok(&[]),
    }
}

pub fn decide(choice: Choice, source: Source, settings: &Settings) -> Result<Decision> {
    let source = source.preprocessed(settings.preprocess.as_ref())?;
    let mut decision = match &source {
        Source::Builtin(_) => Decision::new(source, Kind::Builtin, "the model is built in"),
        Source::Onnx(model) => for_onnx(choice, model, settings)?,
        Source::Mxr { mxr, twin } => match (for_mxr(choice, &source, mxr, settings), twin) {
            (Err(reason), Some(twin)) => {
                let mut decision = for_onnx(choice, twin, settings)?;
                decision.notes.push(format!(
                    "built from {:?}: {}",
                    twin.file.path,
                    reason.message()
                ));
                decision
            }
            (Err(reason), None) => {
                let message = format!(
                    "{}; give pillion the ONNX file, or put it beside this one",
                    reason.message()
                );
                return Err(pillion_protocol::Error::new(reason.kind(), message));
            }
            (decision, _) => decision?,
        },
    };
    decision.session = settings.onnxruntime.clone();
    if let Some(option) = settings.onnxruntime.only_for_onnxruntime()
        && matches!(decision.kind, Kind::Migraphx | Kind::MigraphxRef)
    {
        let obstacle = format!("MIGraphX cannot honour ONNX Runtime's option {option:?}");
        if !decision.is_open {
            fail!(ModelError, "{obstacle}");
        }
        decision = decision.onto_cpu(&obstacle);
    }
    match settings.precision {
        Some(_) if decision.is_to_compile() => migraphx::check_precision(
            settings.compile_options().precision,
            decision.gpus.first().copied(),
        )?,
        Some(Precision::Fp16 | Precision::Bf16) => decision
            .notes
            .push("`precision` is not applied: MIGraphX does not compile this model".into()),
        _ => {}
    }
    Ok(decision)
}

fn for_onnx(choice: Choice, model: &Arc<OnnxModel>, settings: &Settings) -> Result<Decision> {
    let decide = |kind, why: &str| Decision::new(Source::Onnx(model.clone()), kind, why);
    let asked = |kind| {
        Ok(Decision { gpus: gpus_for(choice)?.to_vec(), ..decide(kind, "it was asked for") })
    };
    let needs_cpu =
        |obstacle| error!(ModelError, "{obstacle}; set engine = \"onnxruntime\" for this model");
    match choice {
        Choice::Onnxruntime => asked(Kind::Onnxruntime),
        Choice::OnnxruntimeCuda => asked(Kind::OnnxruntimeCuda),
        Choice::MigraphxRef => migraphx::check_any_target(model)
            .map_err(needs_cpu)
            .and_then(|()| asked(Kind::MigraphxRef)),
        Choice::Migraphx => {
            let decision = asked(Kind::Migraphx)?;
            Ok(Decision {
                integer_limits: migraphx::check_gpu_model(model, settings.rounding())
                    .map_err(needs_cpu)?,
                ..decision
            })
        }
        Choice::Auto => Ok(match gpus_for(choice) {
            Ok(gpus) if gpus[0].description().api == Api::Cuda => Decision {
                gpus: gpus.to_vec(),
                is_open: true,
                ..decide(Kind::OnnxruntimeCuda, "an NVIDIA GPU works")
            },
            Ok(gpus) => match migraphx::check_gpu_model(model, settings.rounding()) {
                Ok(integer_limits) => Decision {
                    gpus: gpus.to_vec(),
                    is_open: true,
                    integer_limits,
                    ..decide(Kind::Migraphx, "an AMD GPU works")
                },
                Err(obstacle) => decide(Kind::Migraphx, "").onto_cpu(&obstacle),
            },
            Err(reason) if gpus::owned(Api::Cuda).is_ok() => decide(Kind::OnnxruntimeCuda, "")
                .onto_cpu(&format!("there is an NVIDIA GPU, but {}", reason.message())),
            Err(reason) => decide(
                Kind::Onnxruntime,
                &format!("it runs on the CPU, as no GPU is usable ({})", reason.message()),
            ),
        }),
    }
}

fn for_mxr(choice: Choice, source: &Source, mxr: &Mxr, settings: &Settings) -> Result<Decision> {
    mxr.check_usable()?;
    let decide = |kind| Decision::new(source.clone(), kind, "only MIGraphX reads .mxr files");
    match (mxr.target.as_deref(), choice) {
        (_, Choice::Onnxruntime | Choice::OnnxruntimeCuda) => {
            fail!(InvalidRequest, "ONNX Runtime cannot run a .mxr file")
        }
        (None | Some("ref"), Choice::MigraphxRef) | (Some("ref"), Choice::Auto) => {
            Ok(decide(Kind::MigraphxRef))
        }
        (None, Choice::Auto) if gpus_for(Choice::Migraphx).is_err() => {
            Ok(decide(Kind::MigraphxRef))
        }
        (None | Some("gpu"), Choice::Auto | Choice::Migraphx) => {
            let gpus = mxr.fitting(gpus_for(Choice::Migraphx)?)?;
            let integer_limits = match source {
                Source::Mxr { twin: Some(twin), .. } => {
                    migraphx::check_gpu_model(twin, settings.rounding())
                }
                _ => migraphx::check_gpu_program(mxr, settings.rounding()),
            };
            let integer_limits =
                integer_limits.map_err(|obstacle| error!(ModelError, "{obstacle}"))?;
            Ok(Decision { gpus, integer_limits, ..decide(Kind::Migraphx) })
        }
        (Some(target), _) => fail!(
            ModelError,
            "the program was compiled for the target {target:?}, which this engine is not"
        ),
    }
}

impl Decision {
    fn new(source: Source, kind: Kind, why: &str) -> Self {
        let (gpus, notes, integer_limits, session) = Default::default();
        Self { source, kind, gpus, why: why.into(), notes, is_open: false, integer_limits, session }
    }

    /// Whether each shape needs a program that we have to compile.
    pub fn is_to_compile(&self) -> bool {
        match &self.source {
            Source::Mxr { mxr, .. } => mxr.target.is_none(),
            _ => matches!(self.kind, Kind::Migraphx | Kind::MigraphxRef),
        }
    }

    pub fn onto_cpu(mut self, obstacle: &str) -> Self {
        self.notes.push(format!("kept on the CPU: {obstacle}"));
        Self {
            notes: self.notes,
            session: self.session,
            ..Self::new(self.source, Kind::Onnxruntime, "the GPU cannot run it")
        }
    }
}
