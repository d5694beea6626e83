//! A model that has passed its sandbox load, and the plan for its batches.

use std::sync::Arc;

use pillion_config::Settings;
use pillion_engine::{Model, Passthrough};
use pillion_memory::device::Gpu;
use pillion_onnx::{first_axis, labels};
use pillion_protocol::{Error, ModelInfo, Result, printable};
use pillion_repository::{Dialect, Listing, ports};
use pillion_runtime::execute::Plan;
use pillion_tensor::about;
use pillion_tensor::signature::{Port, Signature};

use super::batch_check::{Checked, EXPORT_AGAIN, free_fixed_rows};
use super::decision::Decision;
use super::sandbox_load::{self, BATCH_IS_OFF, CheckResults, Checks};
use crate::files::Source;
use crate::options;

pub struct Inspected {
    pub decision: Decision,
    pub settings: Settings,
    pub(crate) listing: Option<Arc<Listing>>,
    pub(crate) results: CheckResults,
}

impl Inspected {
    /// There is no sandbox load if one has given `earlier` results.
    pub fn new(
        mut decision: Decision,
        settings: Settings,
        listing: Option<Arc<Listing>>,
        earlier: Option<CheckResults>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        if let Some(results) = earlier {
            decision = results.refusal.iter().fold(decision, |it, why| it.onto_cpu(why));
            if results.frees_first_axis {
                decision.source = decision.source.with_first_axis_freed()?;
            }
            return Ok(Self { decision, settings, listing, results });
        }
        let declared = decision.source.facts().map(|it| it.signature.clone()).unwrap_or_default();
        let checks = Checks {
            frees_first_axis: false,
            batch: settings.batch,
            fills_fixed_rows: fills_fixed_rows(listing.as_deref()),
            padding: settings.pad.as_ref().map(|pad| pad.resolve(&declared)).transpose()?,
            session: settings.onnxruntime.clone(),
        };
        let mut results = sandbox_load::run(&decision, &checks, progress);
        if let (Err(refusal), true) = (&results, decision.is_automatic) {
            decision = decision.onto_cpu(refusal.message());
            let refusal = Some(refusal.message().to_owned());
            let on_cpu = sandbox_load::run(&decision, &checks, progress);
            results = on_cpu.map(|results| CheckResults { refusal, ..results });
        }
        // The notes say how it came to this engine.
        let explain = |error| decision.notes.iter().rfold(error, |error, note| about(note, error));
        let results = results.map_err(explain)?;
        let (batch, max_batch) = (settings.batch, settings.max_batch.0);
        let mut inspected = Self { decision, settings, listing, results };
        if batch == Some(false) {
            inspected.results.batching = Err(BATCH_IS_OFF.into());
        } else if first_axis::is_fixed_at_one(&declared) && max_batch > 1 {
            progress("freeing its first axis");
            if let Err(reason) = inspected.free_first_axis(checks, progress) {
                inspected.results.batching = Err(format!(
                    "its first axis is fixed at 1, and cannot be freed ({}); {EXPORT_AGAIN}",
                    reason.trim_end()
                ));
            }
        }
        Ok(inspected)
    }

    /// Changes nothing unless the variant passes, in a child of its own, as it may crash an engine.
    fn free_first_axis(&mut self, checks: Checks, progress: &mut dyn FnMut(&str)) -> Checked<()> {
        let reason = |error: Error| error.message().to_owned();
        let checks = Checks { frees_first_axis: true, ..checks };
        let results = sandbox_load::run(&self.decision, &checks, progress).map_err(reason)?;
        results.batching.clone()?;
        if self.results.runs_on_cpu && !results.runs_on_cpu {
            return Err("ONNX Runtime would no longer open it".into());
        }
        self.decision.source = self.decision.source.with_first_axis_freed().map_err(reason)?;
        self.results = CheckResults { refusal: self.results.refusal.take(), ..results };
        Ok(())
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
        Ok(Plan {
            has_fixed_rows: fixed_rows.is_some(),
            max_batch: fixed_rows.or(conditions.as_ref().map(|_| self.settings.max_batch.0)),
            conditions,
            signature: Arc::new(signature),
            padding: self.results.padding.clone().and_then(Result::ok),
            splits: true,
            is_provided: false,
        })
    }

    pub fn describe(&self, name: String, plan: &Plan) -> ModelInfo {
        let CheckResults { batching, padding, frees_first_axis, .. } = &self.results;
        let mut notes = self.decision.notes.clone();
        let freed = "its first axis of 1 was freed, so requests of one row share batches";
        notes.extend(frees_first_axis.then(|| freed.into()));
        notes.extend(self.settings.preprocess.iter().filter_map(|it| Some(it.warning()?.into())));
        notes.extend(self.listing.iter().flat_map(|listing| listing.warnings.clone()));
        notes.extend(batching.as_ref().err().map(|reason| format!("not batched: {reason}")));
        let unpadded = padding.iter().filter_map(|padding| padding.as_ref().err());
        notes.extend(unpadded.map(|reason| format!("not padded: {reason}")));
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

fn fills_fixed_rows(listing: Option<&Listing>) -> bool {
    listing.is_some_and(|it| it.dialect == Dialect::Amd || it.config.max_batch_size > 0)
}
