//! All that decides what a compiled program is, but for its shapes and its GPU.

use pillion_engine::ModelFile;
use pillion_engine_migraphx::{self as migraphx, Mxr, Options};
use pillion_memory::device::{Description, Gpu, Version};
use pillion_protocol::{Result, error};
use pillion_runtime::programs::Failure;
use pillion_tensor::Layout;

use super::cache::Cache;
use super::child;
use crate::files::Source;
use crate::inspect::Inspected;
use crate::options;

/// How MIGraphX's own variables start, of those that change what it compiles.
const SWITCHES: [&str; 5] =
    ["MIGRAPHX_DISABLE_", "MIGRAPHX_ENABLE_", "MIGRAPHX_MLIR_", "MIGRAPHX_SET_", "MIGRAPHX_USE_"];

pub struct Recipe {
    source: Source,
    file: ModelFile,
    digest: blake3::Hash,
    /// Of what is compiled, which for a variant is not the user's file.
    content: blake3::Hash,
    options: Options,
    pub cache: Cache,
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
        Ok(Self { source: source.clone(), file: file.clone(), digest, content, options, cache })
    }

    /// Equal for GPUs that can share a program.
    pub fn key(&self, inputs: &[Layout], gpu: Option<Gpu>) -> Result<String> {
        let variables = std::env::vars_os()
            .map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let target = gpu.map_or("ref".into(), |gpu| {
            let Description { architecture, runtime: Version(major, minor, _), .. } =
                gpu.description();
            format!("{architecture} hip {major}.{minor}")
        });
        Ok(key(self.content, inputs, self.options, &target, migraphx::version()?, variables))
    }

    pub fn cached(&self, key: &str) -> Option<Mxr> {
        Mxr::new(self.cache.find(key)?).ok()
    }

    /// Gives up, as if after a crash, once `is_wanted` says no.
    pub fn compile(
        &self,
        inputs: &[Layout],
        gpu: Option<Gpu>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Mxr, Failure> {
        let compiled = child::run(&self.file, inputs, self.options, gpu, is_wanted)?;
        // The child has read external weights from their files, which `pillion compile` does not copy.
        if self.source.has_external_weights() && self.source.digest().ok() != Some(self.digest) {
            let changed = "its weights have changed on disk since it was loaded; load it again";
            return Err(error!(ModelError, "{changed}").into());
        }
        Ok(compiled)
    }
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
    let mut switches: Vec<_> =
        variables.filter(|line| SWITCHES.iter().any(|start| line.starts_with(start))).collect();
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
