//! A model that has passed its sandbox load, and the plan for its batches.

use std::sync::Arc;
use std::time::Duration;

use pillion_config::Settings;
use pillion_engine::{Model, Passthrough};
use pillion_memory::device::Gpu;
use pillion_onnx::labels;
use pillion_protocol::{ModelInfo, Result, printable};
use pillion_repository::{Listing, ports};
use pillion_runtime::execute::Plan;
use pillion_scheduler::Split;
use pillion_tensor::signature::{Port, Signature};

use super::batch_check::free_fixed_rows;
use super::check::{Check, CheckResults, fills_fixed_rows};
use super::decision::Decision;
use crate::files::Source;
use crate::options;

pub struct Inspected {
    pub decision: Decision,
    pub settings: Settings,
    pub(crate) listing: Option<Arc<Listing>>,
    pub(crate) results: CheckResults,
}

impl Inspected {
    /// Waits for the whole check.
    pub fn check(
        decision: Decision,
        settings: Settings,
        listing: Option<Arc<Listing>>,
        mut progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let check = Check::new(&decision, &settings, listing.as_deref())?;
        Self::new(decision, settings, listing, check.run(Duration::MAX, &mut progress)?)
    }

    pub(crate) fn new(
        mut decision: Decision,
        settings: Settings,
        listing: Option<Arc<Listing>>,
        results: CheckResults,
    ) -> Result<Self> {
        decision = results.refusal.iter().fold(decision, |it, why| it.onto_cpu(why));
        if results.frees_first_axis {
            decision.source = decision.source.with_first_axis_freed()?;
        }
        Ok(Self { decision, settings, listing, results })
    }

    /// The built-in model of a repository has the tensors that its configuration states.
    pub(crate) fn open(&self, gpu: Option<Gpu>) -> Result<Arc<dyn Model>> {
        let Decision { source, engine, .. } = &self.decision;
        if let (Source::Builtin(_), Some(listing)) = (source, &self.listing) {
            return Ok(Arc::new(Passthrough(ports::passthrough(&listing.config)?)));
        }
        engine.load(source, gpu, options::for_engine(&self.settings))
    }

    /// For a model that will not be started, as this may have to open it.
    pub fn signature(&self) -> Result<Signature> {
        let Decision { source, gpus, .. } = &self.decision;
        match source.facts() {
            Some(facts) => Ok(facts.signature.clone()),
            None => Ok(self.open(gpus.first().copied())?.signature().clone()),
        }
    }

    pub fn plan(&self, signature: &Signature) -> Result<Plan> {
        // Requests are held to the user's file, whatever a variant would take.
        let Decision { source, integer_limits, .. } = &self.decision;
        let mut signature = source.original_signature().unwrap_or(signature).clone();
        for port in &mut signature.inputs {
            port.exact_up_to = integer_limits.get(&port.name).map(|&limit| limit as u64);
        }
        let listing = self.listing.as_deref();
        listing.map(|listing| ports::narrow(&listing.config, &mut signature)).transpose()?;
        let fixed_rows =
            fills_fixed_rows(listing).then(|| free_fixed_rows(&mut signature)).flatten();
        let conditions = self.results.batching.clone().ok();
        let is_limited = self.settings.max_batch.is_some() || fixed_rows.is_some();
        let split = match self.decision.engine {
            engine if is_limited || engine.has_programs => Split::AtMaxBatch,
            engine if engine.api.is_some() => Split::ByTimeInBuckets,
            _ => Split::ByTime,
        };
        Ok(Plan {
            has_fixed_rows: fixed_rows.is_some(),
            max_batch: fixed_rows.or(conditions.as_ref().map(|_| self.settings.max_batch())),
            conditions,
            signature: Arc::new(signature),
            padding: self.results.padding.clone().and_then(Result::ok),
            split,
            is_provided: false,
        })
    }

    pub fn describe(&self, name: String, plan: &Plan) -> ModelInfo {
        let mut notes = self.decision.notes.clone();
        notes.extend(self.settings.preprocess.iter().filter_map(|it| Some(it.warning()?.into())));
        notes.extend(self.listing.iter().flat_map(|listing| listing.warnings.clone()));
        notes.extend(self.results.notes(self.settings.pad.is_some()));
        if self.decision.is_to_compile() && plan.programs().is_empty() {
            notes.push("not compiled ahead: no `pad` covers its free axes, so each shape that recurs gets a program".into());
        }
        let onnx = self.decision.source.onnx();
        let labels = onnx.map(|model| labels::read(&model.facts)).unwrap_or_default();
        if !labels.left_out.is_empty() {
            notes.push(format!("metadata left out, as it is too large: {:?}", labels.left_out));
        }
        let mut info = ModelInfo::default();
        (info.properties, info.metadata) = (labels.properties, labels.metadata);
        let draws = onnx.and_then(|model| model.facts.draws);
        info.properties.extend(draws.map(|kind| ("draws".into(), kind.into())));
        info.name = name;
        info.engine = self.decision.engine.name.into();
        info.inputs = plan.signature.inputs.iter().map(Port::spec).collect();
        info.outputs = plan.signature.outputs.iter().map(Port::spec).collect();
        info.max_batch = plan.max_batch.map(|rows| rows as u32);
        info.notes = notes.iter().map(|note| printable(note)).collect();
        info
    }
}
