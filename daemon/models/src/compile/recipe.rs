//! All that decides what a compiled program is, but for its shapes and its GPU.

use std::io;

use pillion_engine::ModelFile;
use pillion_engine_migraphx::{self as migraphx, Mxr, Options};
use pillion_memory::device::{Description, Gpu};
use pillion_protocol::{Result, error};
use pillion_runtime::programs::Failure;
use pillion_tensor::Layout;
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::child::{self, Built};
use crate::answers::Verdict;
use crate::files::Source;
use crate::inspect::Inspected;
use crate::options;

/// What follows `MIGRAPHX_` in the variables that change no program. Any other may, in some release.
const HARMLESS: [&str; 9] = [
    "DEBUG_",
    "GPU_COMPILE_PARALLEL",
    "GPU_DUMP_",
    "LOG_",
    "MLIR_DUMP",
    "TIME_",
    "TRACE_",
    "VALIDATE_",
    "VERIFY_",
];

pub struct Recipe {
    source: Source,
    file: ModelFile,
    digest: blake3::Hash,
    /// Of what is compiled, which for a variant is not the user's file.
    content: blake3::Hash,
    options: Options,
    checks_answers: bool,
    pub cache: Cache,
}

/// A verdict in the cache.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The hash of the program that it let pass.
    program: Option<String>,
    /// The versions that came to it.
    judge: String,
    verdict: Verdict,
}

impl Recipe {
    /// `digest` is the source's.
    pub fn new(model: &Inspected, digest: blake3::Hash, cache: Cache) -> Result<Self> {
        let (source, options) = (&model.decision.source, options::for_compiler(&model.settings));
        let file =
            source.file().ok_or(error!(InvalidRequest, "a built-in model is not compiled"))?;
        let content = match source.original_signature() {
            Some(_) => blake3::keyed_hash(digest.as_bytes(), &file.bytes),
            None => digest,
        };
        let (source, file) = (source.clone(), file.clone());
        let checks_answers = model.settings.check_answers;
        Ok(Self { source, file, digest, content, options, checks_answers, cache })
    }

    /// Equal for GPUs that can share a program.
    pub fn key(&self, inputs: &[Layout], gpu: Option<Gpu>) -> Result<String> {
        let variables = std::env::vars_os()
            .map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let target = gpu.map_or("ref".into(), |gpu| {
            let Description { architecture, compute_units, runtime, .. } = gpu.description();
            format!("{architecture} units {} hip {runtime}", compute_units.unwrap_or(0))
        });
        let migraphx = format!("{} {}", migraphx::version()?, migraphx::build_id()?);
        Ok(key(self.content, inputs, self.options, &target, &migraphx, variables))
    }

    /// A program that should have a verdict and has none counts as missing.
    pub fn cached(&self, key: &str) -> Option<Built> {
        let find = || Mxr::new(self.cache.find(key)?).ok();
        if !self.checks_answers {
            return Some(Built { program: Some(find()?), verdict: None });
        }
        let record: Record = serde_json::from_slice(&self.cache.find_verdict(key)?).ok()?;
        // Another release may be able to check it, or think better of it.
        if !matches!(record.verdict, Verdict::Agrees(_)) && record.judge != judge() {
            return None;
        }
        let program = match record.verdict.objection() {
            Some(_) => None,
            None => Some(find().filter(|it| Some(hash(it)) == record.program)?),
        };
        Some(Built { program, verdict: Some(record.verdict) })
    }

    pub fn store(&self, key: &str, Built { program, verdict }: &Built) -> io::Result<()> {
        if let Some(program) = program {
            // Compiling twice need not give the same bytes.
            self.cache.forget(key);
            self.cache.store(key, &program.file.bytes)?;
        }
        let Some(verdict) = verdict.clone() else { return Ok(()) };
        let record = Record { program: program.as_ref().map(hash), judge: judge(), verdict };
        self.cache.store_verdict(key, &serde_json::to_vec(&record)?)
    }

    /// What each of its programs holds of the host's memory, also on a GPU.
    pub fn weight_bytes(&self) -> usize {
        self.source.weight_bytes()
    }

    /// Gives up, as if after a crash, once `is_wanted` says no.
    pub fn compile(
        &self,
        inputs: &[Layout],
        gpu: Option<Gpu>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Built, Failure> {
        let how = (self.options, self.checks_answers);
        let compiled = child::run(&self.file, inputs, how, gpu, is_wanted)?;
        // The child has read external weights from their files, which `pillion compile` does not copy.
        if self.source.has_external_weights() && self.source.digest().ok() != Some(self.digest) {
            let changed = "its weights have changed on disk since it was loaded; load it again";
            return Err(error!(ModelError, "{changed}").into());
        }
        Ok(compiled)
    }
}

fn hash(program: &Mxr) -> String {
    blake3::hash(&program.file.bytes).to_string()
}

fn judge() -> String {
    format!("{} {:?}", env!("CARGO_PKG_VERSION"), pillion_engine_ort::version())
}

/// Stored caches depend on every byte of this: add a line only where its value is not the default.
fn key(
    model: blake3::Hash,
    inputs: &[Layout],
    options: Options,
    target: &str,
    migraphx: &str,
    variables: impl Iterator<Item = String>,
) -> String {
    let matters = |name: &str| !HARMLESS.iter().any(|start| name.starts_with(start));
    let mut switches: Vec<_> =
        variables.filter(|line| line.strip_prefix("MIGRAPHX_").is_some_and(matters)).collect();
    switches.sort();
    let mut lines = vec![
        format!("model {model}"),
        format!("precision {}", options.precision.name()),
        format!("exhaustive_tune {}", options.exhaustive_tune),
        format!("target {target}"),
        format!("migraphx {migraphx}"),
    ];
    lines.extend(options.nhwc.map(|nhwc| format!("nhwc {nhwc}")));
    lines.extend(options.fuse_attention.map(|fuses| format!("fuse_attention {fuses}")));
    lines.extend(inputs.iter().map(|layout| format!("input {layout}")));
    lines.extend(switches);
    blake3::hash(lines.join("\n").as_bytes()).to_hex()[..32].to_owned()
}

#[cfg(test)]
mod tests {
    use pillion_engine_migraphx::Precision;
    use pillion_protocol::DType;

    use super::*;

    #[test]
    fn a_key_never_changes_and_follows_all_that_changes_a_program() {
        let (model, plain) = (blake3::hash(b"model"), Options::default());
        let inputs = [Layout::new(DType::Float32, &[1, 3])];
        let with = |variable: &str| std::iter::once(variable.to_owned());
        let first = key(model, &inputs, plain, "gfx1100 hip 7.1", "2.14.0", with("HOME=/"));
        assert_eq!(first, "36a19fec06743ea5cf9cdbc080246dc2");

        let fp16 = Options { precision: Precision::Fp16, ..plain };
        let tuned = Options { exhaustive_tune: true, ..plain };
        let others = [
            key(blake3::hash(b"other"), &inputs, plain, "gfx1100 hip 7.1", "2.14.0", with("")),
            key(model, &[inputs[0].with_axis(0, 2)], plain, "gfx1100 hip 7.1", "2.14.0", with("")),
            key(model, &inputs, fp16, "gfx1100 hip 7.1", "2.14.0", with("")),
            key(model, &inputs, tuned, "gfx1100 hip 7.1", "2.14.0", with("")),
            key(model, &inputs, plain, "gfx942 hip 7.1", "2.14.0", with("")),
            key(model, &inputs, plain, "gfx1100 hip 7.1", "2.15.0", with("")),
            key(model, &inputs, plain, "gfx1100 hip 7.1", "2.14.0", with("MIGRAPHX_ENABLE_NHWC=1")),
        ];
        assert!(!others.contains(&first));
    }
}
