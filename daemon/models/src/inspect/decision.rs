//! Which engine runs a model, and on which GPUs.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Once};

use pillion_config::{Choice, Precision, Settings};
use pillion_engine::OnnxModel;
use pillion_engine_migraphx::{self as migraphx, Cut, Mxr};
use pillion_memory::device::{Api, Gpu};
use pillion_protocol::{Error, Result, error, fail};

use super::batch_check::free_fixed_rows;
use crate::backends::Engine;
use crate::files::Source;
use crate::gpus;
use crate::options;

#[derive(Clone)]
pub struct Decision {
    /// Not the one given, where a .mxr file is passed over for its ONNX file.
    pub source: Source,
    /// Present if `source` is only the model's body.
    pub cut: Option<Cut>,
    pub engine: Engine,
    /// Those that can run it. Empty for an engine on the CPU.
    pub gpus: Vec<Gpu>,
    /// Why this engine, for the log.
    pub why: String,
    /// For whoever loads or uses the model.
    pub notes: Vec<String>,
    /// Nobody asked for this engine, so the CPU's may take its place.
    pub is_automatic: bool,
    /// By input, the largest integers that the engine computes with exactly.
    pub integer_limits: HashMap<String, f64>,
}

/// The GPUs that `choice` needs, or for `Auto` could use.
pub fn gpus_for(choice: Choice) -> Result<&'static [Gpu]> {
    Engine::chosen(choice).map_or_else(gpu_engine, Ok)?.gpus()
}

/// The first that works. The error is that of the maker whose GPU is there.
fn gpu_engine() -> Result<Engine> {
    let Err(amd) = Engine::MIGRAPHX.gpus() else { return Ok(Engine::MIGRAPHX) };
    gpus::owned(Api::Cuda).map_err(|_| amd)?;
    Engine::CUDA.probe().map(|()| Engine::CUDA)
}

pub fn decide(choice: Choice, source: Source, settings: &Settings) -> Result<Decision> {
    let source = source.edited(settings)?;
    let mut decision = match &source {
        Source::Builtin(_) => Decision::new(source, Engine::BUILTIN, "the model is built in"),
        Source::Onnx(model) => for_onnx(choice, model, settings)?,
        Source::Mxr { mxr, twin } => match (for_mxr(choice, &source, mxr, settings), twin) {
            (Ok(decision), _) => decision,
            (Err(reason), Some(twin)) => {
                let note = format!("built from {:?}: {}", twin.file.path, reason.message());
                for_onnx(choice, twin, settings)?.noting(note)
            }
            (Err(reason), None) => {
                let cure = "give pillion the ONNX file, or put it beside this one";
                return Err(Error::new(reason.kind(), format!("{}; {cure}", reason.message())));
            }
        },
    };
    if let Some(option) = settings.onnxruntime.only_for_onnxruntime()
        && decision.engine.has_programs
    {
        let obstacle = format!("MIGraphX cannot honour ONNX Runtime's option {option:?}");
        if !decision.is_automatic {
            fail!(ModelError, "{obstacle}");
        }
        decision = decision.onto_cpu(&obstacle);
    }
    if settings.precision.is_some() && decision.is_to_compile() {
        let precision = options::for_compiler(settings).precision;
        migraphx::check_precision(precision, decision.gpus.first().copied())?;
    } else if let Some(Precision::Fp16 | Precision::Bf16) = settings.precision {
        let note = "`precision` is not applied: MIGraphX does not compile this model";
        decision.notes.push(note.into());
    }
    Ok(decision)
}

fn for_onnx(choice: Choice, model: &Arc<OnnxModel>, settings: &Settings) -> Result<Decision> {
    let (source, chosen) = (Source::Onnx(model.clone()), Engine::chosen(choice));
    let (engine, why) = match chosen.map_or_else(gpu_engine, Ok) {
        Ok(engine) if chosen.is_some() => (engine, "it was asked for"),
        Ok(engine) if engine.api == Some(Api::Cuda) => (engine, "an NVIDIA GPU works"),
        Ok(engine) => (engine, "an AMD GPU works"),
        Err(reason) => {
            let reason = reason.message();
            log_once_that_no_gpu_works(reason);
            let decision = Decision::new(source, Engine::CPU, "no GPU is usable");
            return Ok(match gpus::owned(Api::Cuda) {
                Ok(_) => decision.onto_cpu(&format!("there is an NVIDIA GPU, but {reason}")),
                Err(_) => decision,
            });
        }
    };
    let (gpus, is_automatic) = (engine.gpus()?.to_vec(), chosen.is_none());
    let decision = Decision { gpus, is_automatic, ..Decision::new(source, engine, why) };
    if !engine.has_programs {
        return Ok(decision);
    }
    // A repository fills up a fixed number of rows, which would have to pass through both halves.
    let has_fixed_rows = free_fixed_rows(&mut model.facts.signature.clone()).is_some();
    let cut = migraphx::cut(model).filter(|_| !has_fixed_rows && Engine::CPU.probe().is_ok());
    let model = &cut.as_ref().map_or(model, |cut| &cut.body).clone();
    let decision = Decision { source: Source::Onnx(model.clone()), cut, ..decision };
    let limits = match engine.api {
        Some(_) => migraphx::check_gpu_model(model, options::rounding(settings)),
        None => migraphx::check_any_target(model).map(|()| HashMap::new()),
    };
    match limits {
        Ok(integer_limits) => Ok(Decision { integer_limits, ..decision }),
        Err(obstacle) if is_automatic => Ok(decision.onto_cpu(&obstacle)),
        Err(obstacle) => {
            fail!(ModelError, "{obstacle}; set engine = \"onnxruntime\" for this model")
        }
    }
}

/// `reason` asks for ROCm, which would gain nothing on a machine that has no GPU.
fn log_once_that_no_gpu_works(reason: &str) {
    static LOGGED: Once = Once::new();
    LOGGED.call_once(|| {
        if Path::new("/dev/kfd").exists() || gpus::of_any_api().is_ok() {
            tracing::warn!("models run on the CPU, as no GPU is usable: {reason}");
        } else {
            tracing::info!("models run on the CPU; if there is a GPU, run `pillion doctor`");
        }
    });
}

fn for_mxr(choice: Choice, source: &Source, mxr: &Mxr, settings: &Settings) -> Result<Decision> {
    mxr.check_usable()?;
    if let Some(twin) = source.onnx() {
        migraphx::check_as_written(twin).map_err(|obstacle| error!(ModelError, "{obstacle}"))?;
    }
    let on = |engine| Decision::new(source.clone(), engine, "only MIGraphX reads .mxr files");
    match (mxr.target.as_deref(), choice) {
        _ if Engine::chosen(choice).is_some_and(|engine| !engine.has_programs) => {
            fail!(InvalidRequest, "ONNX Runtime cannot run a .mxr file")
        }
        (None | Some("ref"), Choice::MigraphxRef) | (Some("ref"), Choice::Auto) => {
            Ok(on(Engine::MIGRAPHX_REF))
        }
        (None, Choice::Auto) if Engine::MIGRAPHX.gpus().is_err() => Ok(on(Engine::MIGRAPHX_REF)),
        (None | Some("gpu"), Choice::Auto | Choice::Migraphx) => {
            let gpus = mxr.fitting(Engine::MIGRAPHX.gpus()?)?;
            let limits = match source.onnx() {
                Some(twin) => migraphx::check_gpu_model(twin, options::rounding(settings)),
                None => migraphx::check_gpu_program(mxr, options::rounding(settings)),
            };
            let integer_limits = limits.map_err(|obstacle| error!(ModelError, "{obstacle}"))?;
            Ok(Decision { gpus, integer_limits, ..on(Engine::MIGRAPHX) })
        }
        (target, _) => fail!(
            ModelError,
            "the program was compiled for the target {:?}, which this engine is not",
            target.unwrap_or_default()
        ),
    }
}

impl Decision {
    fn new(source: Source, engine: Engine, why: &str) -> Self {
        let (cut, gpus, notes, is_automatic, integer_limits) = Default::default();
        Self { source, cut, engine, gpus, why: why.into(), notes, is_automatic, integer_limits }
    }

    /// The model before any cut.
    pub fn whole(&self) -> Source {
        self.cut.as_ref().map_or_else(|| self.source.clone(), |cut| Source::Onnx(cut.whole.clone()))
    }

    /// From now on it is about this copy of [`Decision::whole`].
    pub fn move_to(&mut self, copy: Source) -> Result<()> {
        self.cut = self.cut.as_ref().map(|_| copy.cut()).transpose()?;
        self.source = self.cut.as_ref().map_or(copy, |cut| Source::Onnx(cut.body.clone()));
        Ok(())
    }

    /// Whether each shape needs a program that we have to compile.
    pub fn is_to_compile(&self) -> bool {
        match &self.source {
            Source::Mxr { mxr, .. } => mxr.target.is_none(),
            _ => self.engine.has_programs,
        }
    }

    pub fn onto_cpu(self, obstacle: &str) -> Self {
        let on_cpu = Self::new(self.whole(), Engine::CPU, "the GPU cannot run it");
        Self { notes: self.notes, ..on_cpu }.noting(format!("kept on the CPU: {obstacle}"))
    }

    fn noting(mut self, note: String) -> Self {
        self.notes.push(note);
        self
    }
}
