//! Compares a replay with a plain run.

use std::sync::Arc;

use pillion_gpu::Stream;
use pillion_protocol::Result;
use pillion_tensor::signature::Signature;
use pillion_tensor::{Copier, Layout, Tensor, memory_error};

use super::{Borrowed, CaptureFailure, Captured, Key, captured};
use crate::samples::{self, Distribution, SAFE_ON_GPU};
use crate::{Context, Model, difference, looks_the_same};

pub struct Prover<'a> {
    context: &'a mut dyn Context,
    stream: Arc<Stream>,
    copier: Copier,
    random: fastrand::Rng,
}

/// A plain run's outputs, and what the replay before it made of them.
pub struct Comparison {
    pub outputs: Vec<Tensor>,
    on_host: Vec<Tensor>,
    /// The first that differed, by its index in the signature.
    differing: Option<usize>,
}

impl Comparison {
    pub fn check(&self, signature: &Signature) -> Result<(), CaptureFailure> {
        self.differing.map_or(Ok(()), |index| {
            let name = &signature.outputs[index].name;
            Err(CaptureFailure::Mismatch(format!(
                "a replay gave another {name:?} than a plain run"
            )))
        })
    }
}

impl<'a> Prover<'a> {
    /// `stream` is the context's.
    pub fn new(context: &'a mut dyn Context, stream: &Arc<Stream>) -> Self {
        let mut copier = Copier::default();
        copier.share(Some(stream));
        Self { context, stream: stream.clone(), copier, random: fastrand::Rng::with_seed(1) }
    }

    /// Captures a run on buffers of its own, and proves it on new values. In between, it runs
    /// `other_shapes`, to show that those leave the graph's memory where it is.
    pub(super) fn capture(
        &mut self,
        model: &dyn Model,
        key: &Key,
        results: &[Layout],
        other_shapes: Option<&[Layout]>,
    ) -> Result<Captured, CaptureFailure> {
        let (signature, none) = (model.signature(), Borrowed::new());
        let layouts = key.shapes.inputs.iter().chain(results);
        let buffers = captured::allocate(self.stream.gpu(), layouts, &none)?;
        let mut job = key.job(&buffers, &none);
        self.fill_with_samples(signature, &job.inputs, SAFE_ON_GPU[0])?;
        let first = self.context.run(&mut job)?;
        let first = self.fetch(&first)?;

        let captured = Captured::new(model, (self.context, &self.stream), key, buffers, &none)?;
        if let Some(layouts) = other_shapes {
            let inputs = samples::make(signature, layouts, SAFE_ON_GPU[0], &mut self.random)?;
            self.context.run_from_host(&inputs, &key.shapes.outputs)?;
        }
        for &distribution in &SAFE_ON_GPU[1..] {
            self.fill_with_samples(signature, &job.inputs, distribution)?;
            let comparison = self.compare(&captured, &none)?;
            comparison.check(signature)?;
            if first.iter().zip(&comparison.on_host).any(|(a, b)| !looks_the_same(a, b)) {
                return Ok(captured);
            }
        }
        let reason = "no made-up input changed its answer, so a stale replay would not show";
        Err(CaptureFailure::Impossible(reason.into()))
    }

    /// On the values that the inputs now hold. The replay goes first, so that it cannot pass on
    /// what the plain run has left behind.
    pub(super) fn compare(
        &mut self,
        captured: &Captured,
        borrowed: &Borrowed,
    ) -> Result<Comparison> {
        let (mut job, results) =
            (captured.key.job(&captured.buffers, borrowed), captured.results(borrowed));
        for result in &results {
            if !job.inputs.iter().any(|input| input.data.overlaps(&result.data)) {
                self.stream.zero(&result.data).map_err(memory_error)?;
            }
        }
        captured.launch(&self.stream, borrowed)?;
        let replayed = self.fetch(&results)?;
        let outputs = self.context.run(&mut job)?;
        let on_host = self.fetch(&outputs)?;
        let differs = |(plain, replayed): (&Tensor, &Tensor)| {
            plain.layout != replayed.layout || difference(plain, replayed, 1.0).is_some()
        };
        let differing = on_host.iter().zip(&replayed).position(differs);
        Ok(Comparison { outputs, on_host, differing: differing.map(|at| job.outputs[at].index) })
    }

    fn fill_with_samples(
        &mut self,
        signature: &Signature,
        inputs: &[Tensor],
        distribution: Distribution,
    ) -> Result<()> {
        let layouts: Vec<_> = inputs.iter().map(|input| input.layout.clone()).collect();
        let values = samples::make(signature, &layouts, distribution, &mut self.random)?;
        inputs.iter().zip(&values).try_for_each(|(to, from)| self.copier.copy(to, from).map(drop))
    }

    fn fetch(&mut self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        tensors.iter().map(|tensor| self.copier.bring(tensor, None)).collect()
    }
}
