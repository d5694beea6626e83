//! Guesses outputs' shapes before a run. ONNX Runtime tells them only afterwards, and can write
//! in place only if it is told first. A wrong guess costs a second run, never a wrong answer.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::{HashMap, HashSet};
use pillion_engine::Job;
use pillion_tensor::signature::Signature;
use pillion_tensor::{Layout, Tensor};

const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct OutputShapes {
    /// By a hash of the inputs' layouts, and the output.
    seen: HashMap<(u64, usize), Layout>,
    /// Outputs whose shape turned out to depend on the inputs' values.
    unpredictable: HashSet<usize>,
}

impl OutputShapes {
    pub fn predict(
        &self,
        signature: &Signature,
        inputs: &[Tensor],
        output: usize,
    ) -> Option<Layout> {
        if self.unpredictable.contains(&output) {
            return None;
        }
        if let Some(layout) = self.seen(inputs, output) {
            return Some(layout.clone());
        }
        signature.outputs[output].layout(|axis, name| {
            let mut named = signature.named_axes(inputs.iter().map(|input| &input.layout));
            match named.find(|&(other, ..)| Some(other) == name) {
                Some((.., length)) => Some(length),
                None if axis == 0 && name.is_none() => inputs.first()?.layout.rows(),
                None => None,
            }
        })
    }

    /// What the first run on such inputs gave.
    pub fn seen(&self, inputs: &[Tensor], output: usize) -> Option<&Layout> {
        self.seen.get(&(self.key(inputs), output))
    }

    pub fn learn(&mut self, job: &Job, outputs: &[Tensor]) {
        if self.seen.len() >= REMEMBERED {
            self.seen.clear();
        }
        let key = self.key(&job.inputs);
        for (wanted, Tensor { layout, .. }) in job.outputs.iter().zip(outputs) {
            if self.seen.entry((key, wanted.index)).or_insert_with(|| layout.clone()) != layout {
                self.unpredictable.insert(wanted.index);
            }
        }
    }

    fn key(&self, inputs: &[Tensor]) -> u64 {
        let mut hasher = self.seen.hasher().build_hasher();
        inputs.iter().for_each(|input| input.layout.hash(&mut hasher));
        hasher.finish()
    }
}
