//! What is found out about a model before it is served.

use std::sync::Arc;

use pillion_config::Settings;
use pillion_engine::{Model, Passthrough};
use pillion_memory::device::Gpu;
use pillion_onnx::{first_axis, labels};
use pillion_protocol::{Error, ModelInfo, Result, printable};
use pillion_repository::{Dialect, Listing, ports};
use pillion_runtime::execute::Plan;
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Padding, about};

use super::Decision;
use super::batch_check::{EXPORT_AGAIN, free_fixed_rows};
use super::sandbox_load::{self, Batching, Findings, Form};
use crate::backends::{Kind, Source};

/// A model that has passed its trial.
pub struct Inspected {
    pub decision: Decision,
    pub settings: Settings,
    pub(super) listing: Option<Arc<Listing>>,
    pub(super) findings: Findings,
}

impl Inspected {
    pub fn new(
        mut decision: Decision,
        settings: &Settings,
        listing: Option<Arc<Listing>>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let no_free_axes = Signature::default();
        let declared = decision.source.facts().map_or(&no_free_axes, |facts| &facts.signature);
        let padding = settings.pad.as_ref().map(|pad| pad.resolve(declared)).transpose()?;
        let has_one_row = first_axis::is_fixed_at_one(declared);
        let batching = batching(settings, listing.as_deref());
        let mut findings =
            sandbox_load::run(&decision, Form::AsExported, batching, padding.clone(), progress);
        if let (Err(refusal), true) = (&findings, decision.is_open) {
            decision = decision.onto_cpu(refusal.message());
            let refusal = Some(refusal.message().to_owned());
            findings =
                sandbox_load::run(&decision, Form::AsExported, batching, padding.clone(), progress)
                    .map(|findings| Findings { refusal, ..findings });
        }
        // The notes say how it came to this engine.
        let mut findings = findings.map_err(|error| {
            decision.notes.iter().rfold(error, |error, note| about(note, error))
        })?;
        if settings.batch == Some(false) {
            findings.batching = Err("the setting `batch` is false".into());
        }
        let mut inspected = Self { decision, settings: settings.clone(), listing, findings };
        if has_one_row && settings.batch != Some(false) && settings.max_batch.0 > 1 {
            progress("freeing its first axis");
            if let Err(reason) = inspected.free_first_axis(padding, progress) {
                inspected.findings.batching = Err(format!(
                    "its first axis is fixed at 1, and cannot be freed ({}); {EXPORT_AGAIN}",
                    reason.trim_end()
                ));
            }
        }
        Ok(inspected)
    }

    /// Changes nothing unless the variant passes. Its trial is its own, as it may crash an engine.
    fn free_first_axis(
        &mut self,
        padding: Option<Padding>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<(), String> {
        let reason = |error: Error| error.message().to_owned();
        let batching = batching(&self.settings, self.listing.as_deref());
        let findings =
            sandbox_load::run(&self.decision, Form::FirstAxisFreed, batching, padding, progress)
                .map_err(reason)?;
        findings.batching.clone()?;
        if self.findings.runs_on_cpu && !findings.runs_on_cpu {
            return Err("ONNX Runtime would no longer open it".into());
        }
        self.decision.source = findings.form.of(&self.decision.source).map_err(reason)?;
        self.findings = Findings { refusal: self.findings.refusal.take(), ..findings };
        Ok(())
    }

    /// For a model that has had its trial before.
    pub(super) fn again(
        decision: Decision,
        settings: &Settings,
        listing: Option<Arc<Listing>>,
        findings: Findings,
    ) -> Result<Self> {
        let mut decision =
            findings.refusal.iter().fold(decision, |decision, refusal| decision.onto_cpu(refusal));
        decision.source = findings.form.of(&decision.source)?;
        Ok(Self { decision, settings: settings.clone(), listing, findings })
    }

    pub fn padding(&self) -> Option<&Padding> {
        self.findings.padding.as_ref()?.as_ref().ok()
    }

    /// The built-in model of a repository has the tensors that its configuration states.
    pub(super) fn open(&self, gpu: Option<Gpu>) -> Result<Arc<dyn Model>> {
        match (self.decision.kind, &self.listing) {
            (Kind::Builtin, Some(listing)) => {
                Ok(Arc::new(Passthrough(ports::passthrough(&listing.config)?)))
            }
            (kind, _) => kind.load(&self.decision.source, gpu, self.settings.engine_options()),
        }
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
        let mut signature = self.decision.source.original_signature().unwrap_or(signature).clone();
        for port in &mut signature.inputs {
            port.exact_up_to =
                self.decision.integer_limits.get(&port.name).map(|&limit| limit as u64);
        }
        let listing = self.listing.as_deref();
        listing.map(|listing| ports::narrow(&listing.config, &mut signature)).transpose()?;
        let fills_rows = batching(&self.settings, listing).fills_fixed_rows;
        let fixed_rows = fills_rows.then(|| free_fixed_rows(&mut signature)).flatten();
        let max_batch =
            fixed_rows.or(self.findings.batching.is_ok().then_some(self.settings.max_batch.0));
        Ok(Plan {
            has_fixed_rows: fixed_rows.is_some(),
            conditions: self.findings.batching.clone().ok(),
            signature: Arc::new(signature),
            max_batch,
            padding: self.padding().cloned(),
            splits: true,
            is_provided: false,
        })
    }

    pub fn describe(&self, name: String, plan: &Plan) -> ModelInfo {
        let Findings { batching, padding, form, .. } = &self.findings;
        let mut notes = self.decision.notes.clone();
        if *form == Form::FirstAxisFreed {
            notes
                .push("its first axis of 1 was freed, so requests of one row share batches".into());
        }
        notes.extend(self.settings.preprocess.iter().filter_map(|it| Some(it.doubt()?.into())));
        notes.extend(self.listing.iter().flat_map(|listing| listing.warnings.clone()));
        notes.extend(batching.as_ref().err().map(|reason| format!("not batched: {reason}")));
        let unpadded = padding.iter().filter_map(|padding| padding.as_ref().err());
        notes.extend(unpadded.map(|reason| format!("not padded: {reason}")));
        if self.decision.is_to_compile() && plan.programs().is_empty() {
            notes.push("not compiled ahead: no `pad` covers its free axes, so each shape that recurs gets a program".into());
        }
        let onnx = match &self.decision.source {
            Source::Onnx(model) => Some(model),
            Source::Mxr { twin, .. } => twin.as_ref(),
            Source::Builtin(_) => None,
        };
        let labels = onnx.map(|model| labels::read(&model.facts)).unwrap_or_default();
        if !labels.left_out.is_empty() {
            notes.push(format!("metadata left out, as it is too large: {:?}", labels.left_out));
        }
        let mut info = ModelInfo::default();
        (info.properties, info.metadata) = (labels.properties, labels.metadata);
        let draws = onnx.and_then(|model| model.facts.draws);
        info.properties.extend(draws.map(|kind| ("draws".into(), kind.into())));
        info.name = name;
        info.engine = self.decision.kind.name().into();
        info.inputs = plan.signature.inputs.iter().map(Port::spec).collect();
        info.outputs = plan.signature.outputs.iter().map(Port::spec).collect();
        info.max_batch = plan.max_batch.map(|rows| rows as u32);
        info.notes = notes.iter().map(|note| printable(note)).collect();
        info
    }
}

fn batching(settings: &Settings, listing: Option<&Listing>) -> Batching {
    let has_rows = |it: &Listing| it.dialect == Dialect::Amd || it.config.max_batch_size > 0;
    Batching { setting: settings.batch, fills_fixed_rows: listing.is_some_and(has_rows) }
}
