//! A model that has passed its sandbox load, and the plan for its batches.

use std::sync::Arc;
use std::time::Duration;

use pillion_config::Settings;
use pillion_engine::{Model, Options, Passthrough};
use pillion_memory::device::Gpu;
use pillion_onnx::labels;
use pillion_protocol::{ModelInfo, Result, printable};
use pillion_repository::{Listing, ports};
use pillion_runtime::execute::Plan;
use pillion_scheduler::Split;
use pillion_tensor::signature::{Port, Signature};

use super::batch_axes;
use super::batch_check::free_fixed_rows;
use super::check::{Check, CheckResults, fills_fixed_rows};
use super::decision::Decision;
use crate::backends::Engine;
use crate::files::Source;
use crate::options;

pub struct Inspected {
    pub decision: Decision,
    pub settings: Settings,
    pub(crate) listing: Option<Arc<Listing>>,
    pub(crate) results: CheckResults,
    /// Present if it is cut: that of the whole model.
    pub(crate) whole: Option<Arc<Signature>>,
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
        let mut whole = decision.cut.as_ref().map(|cut| cut.whole.facts.signature.clone());
        if let Some((listing, whole)) = listing.as_ref().zip(whole.as_mut()) {
            ports::narrow(&listing.config, whole)?;
        }
        Ok(Self { decision, settings, listing, results, whole: whole.map(Arc::new) })
    }

    /// What requests are held to. `plan` is its own.
    pub fn outer_signature<'a>(&'a self, plan: &'a Plan) -> &'a Arc<Signature> {
        self.whole.as_ref().unwrap_or(&plan.signature)
    }

    /// The built-in model of a repository has the tensors that its configuration states.
    pub(crate) fn open(&self, gpu: Option<Gpu>) -> Result<Arc<dyn Model>> {
        let Decision { source, engine, .. } = &self.decision;
        if let (Source::Builtin(_), Some(listing)) = (source, &self.listing) {
            return Ok(Arc::new(Passthrough(ports::passthrough(&listing.config)?)));
        }
        let has_graph_for_batches = self.results.has_graph_for_batches;
        let options = Options { has_graph_for_batches, ..options::for_engine(&self.settings) };
        engine.load(source, gpu, options)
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
            let mut inputs = self.whole.iter().flat_map(|whole| &whole.inputs);
            inputs.find(|it| it.name == port.name).inspect(|it| port.shape.clone_from(&it.shape));
        }
        let listing = self.listing.as_deref().filter(|_| self.whole.is_none());
        listing.map(|listing| ports::narrow(&listing.config, &mut signature)).transpose()?;
        let fixed_rows =
            fills_fixed_rows(listing).then(|| free_fixed_rows(&mut signature)).flatten();
        let conditions = self.results.batching.clone().ok();
        conditions.iter().for_each(|it| it.set_batch_axes(&mut signature));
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

    /// What is unusual about its batches. Unlike a note, none of it is a drawback.
    pub fn describe_batches(&self, plan: &Plan) -> Vec<String> {
        let rewritten =
            "where it is quicker, a batch runs on a copy whose convolutions take all rows at once";
        let rewritten = self.results.has_graph_for_batches.then(|| rewritten.into());
        let lines = batch_axes::describe(&plan.signature).into_iter().chain(rewritten);
        lines.map(|line| printable(&line)).collect()
    }

    pub fn describe(&self, name: String, plan: &Plan) -> ModelInfo {
        let mut notes = self.decision.notes.clone();
        notes.extend(self.settings.preprocess.iter().filter_map(|it| Some(it.warning()?.into())));
        notes.extend(self.listing.iter().flat_map(|listing| listing.warnings.clone()));
        notes.extend(self.results.notes(self.settings.pad.is_some()));
        notes.extend(batch_axes::note(&plan.signature));
        if self.decision.is_to_compile() && plan.programs().is_empty() {
            notes.push("not compiled ahead: no `pad` covers its free axes, so each shape that recurs gets a program".into());
        }
        notes.extend(self.decision.cut.iter().map(|cut| {
            format!("its tail runs on the CPU, for each request by itself: {}", cut.reason)
        }));
        notes.extend(self.why_unchecked().map(|why| format!("its answers are not checked: {why}")));
        let whole = self.decision.whole();
        let onnx = whole.onnx();
        let labels = onnx.map(|model| labels::read(&model.facts)).unwrap_or_default();
        if !labels.left_out.is_empty() {
            notes.push(format!("metadata left out, as it is too large: {:?}", labels.left_out));
        }
        let mut info = ModelInfo::default();
        (info.properties, info.metadata) = (labels.properties, labels.metadata);
        let draws = onnx.and_then(|model| model.facts.draws);
        info.properties.extend(draws.map(|kind| ("draws".into(), kind.into())));
        let scalars = self.outer_signature(plan).inputs.iter().filter(|it| it.may_have_an_axis);
        info.properties
            .extend(scalars.map(|it| (format!("may_have_an_axis:{}", it.name), "1".into())));
        info.name = name;
        info.engine = self.decision.engine.name.into();
        let Signature { inputs, outputs } = &**self.outer_signature(plan);
        info.inputs = inputs.iter().map(Port::spec).collect();
        info.outputs = outputs.iter().map(Port::spec).collect();
        info.max_batch = plan.max_batch.map(|rows| rows as u32);
        info.notes = notes.iter().map(|note| printable(note)).collect();
        info
    }

    fn why_unchecked(&self) -> Option<&'static str> {
        match &self.decision.source {
            _ if !self.decision.engine.has_programs || !self.settings.check_answers => None,
            Source::Mxr { twin: None, .. } => Some("there is no ONNX file beside it"),
            Source::Mxr { .. } => Engine::CPU.probe().err().map(|_| "ONNX Runtime is missing"),
            _ => {
                (!self.results.runs_on_cpu).then_some("ONNX Runtime is missing, or cannot open it")
            }
        }
    }
}
