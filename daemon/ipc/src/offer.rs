//! Checks what a client offers to run.

use std::sync::Arc;

use pillion_config::{OfferSettings, RUN_TIMEOUT};
use pillion_models::Offer;
use pillion_protocol::{Result, TensorSpec, fail, limits, wire};
use pillion_runtime::provider::{Settings, Terms};
use pillion_runtime::sequence::StateSettings;
use pillion_tensor::signature::{Port, Signature};

pub fn decode(message: wire::Provide<'_>) -> Result<Offer> {
    let inputs = ports("input", &wire::TensorSpec::decode_all(message.inputs()))?;
    let outputs = ports("output", &wire::TensorSpec::decode_all(message.outputs()))?;
    let settings = OfferSettings::parse(message.settings().unwrap_or_default())?;
    let streams = message.streams();
    if streams && (settings.max_batch.is_some() || settings.cache.is_some()) {
        fail!(InvalidRequest, "a provider that streams takes neither `max_batch` nor `cache`");
    }
    if streams && !settings.state.is_empty() {
        fail!(InvalidRequest, "a provider that streams takes no `state`");
    }
    let has_no_rows = |port: &&Port| port.shape.is_some() && !port.is_free(0);
    if let Some(port) = settings.max_batch.and(inputs.iter().chain(&outputs).find(has_no_rows)) {
        fail!(
            InvalidRequest,
            "with `max_batch`, every tensor's first axis must be -1, but there is {}",
            port.spec()
        );
    }
    let device = message.device().map(|device| device.decode()).transpose()?;
    let signature = Arc::new(Signature { inputs, outputs });
    let pci = device.as_ref().map(|device| device.pci.clone());
    let settings = Settings {
        max_batch: settings.max_batch.map(|rows| rows.0),
        splits: !settings.whole_requests,
        max_wait: settings.max_wait,
        latency_target: settings.latency_target,
        run_timeout: settings.run_timeout.unwrap_or(RUN_TIMEOUT),
        cache: settings.cache,
        state: StateSettings { pairs: settings.state, idle_limit: settings.sequence_timeout },
    };
    let terms = Terms { signature, settings, streams, pci };
    Ok(Offer { name: message.name().into(), terms, device })
}

fn ports(role: &str, specs: &[TensorSpec]) -> Result<Vec<Port>> {
    let (count, most) = (specs.len(), limits::TENSORS);
    if count > most {
        fail!(InvalidRequest, "a model has at most {most} {role}s, got {count}");
    }
    let port = |(at, spec): (usize, &TensorSpec)| {
        if specs[..at].iter().any(|earlier| earlier.name == spec.name) {
            fail!(InvalidRequest, "{role} {:?} is offered twice", spec.name);
        }
        Port::described(&spec.name, spec.dtype, spec.shape.as_deref())
    };
    specs.iter().enumerate().map(port).collect()
}
