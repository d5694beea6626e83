//! What a client offers to run, checked.

use std::sync::Arc;

use pillion_protocol::device::Address;
use pillion_protocol::{ModelInfo, Result, TensorSpec, fail, limits, wire};
use pillion_tensor::signature::{Port, Signature};

use crate::config::OfferSettings;

pub struct Offer {
    pub name: String,
    pub terms: Terms,
    pub device: Option<Address>,
}

/// What all who offer one name must agree on.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub signature: Arc<Signature>,
    pub settings: OfferSettings,
    pub streams: bool,
    /// The address of the GPU that it wants its inputs on.
    pci: Option<String>,
}

impl Offer {
    pub fn decode(message: wire::Provide<'_>) -> Result<Self> {
        let inputs = ports("input", &wire::TensorSpec::decode_all(message.inputs()))?;
        let outputs = ports("output", &wire::TensorSpec::decode_all(message.outputs()))?;
        let settings = OfferSettings::parse(message.settings().unwrap_or_default())?;
        let streams = message.streams();
        if streams && (settings.max_batch.is_some() || settings.cache.is_some()) {
            fail!(InvalidRequest, "a provider that streams takes neither `max_batch` nor `cache`");
        }
        if settings.max_batch.is_some() {
            let has_no_rows = |port: &&Port| port.shape.is_some() && !port.is_free(0);
            if let Some(port) = inputs.iter().chain(&outputs).find(has_no_rows) {
                fail!(
                    InvalidRequest,
                    "with `max_batch`, every tensor's first axis must be -1, but there is {}",
                    port.spec()
                );
            }
        }
        let device = message.device().map(|device| device.decode()).transpose()?;
        let signature = Arc::new(Signature { inputs, outputs });
        let pci = device.as_ref().map(|device| device.pci.clone());
        Ok(Self {
            name: message.name().into(),
            terms: Terms { signature, settings, streams, pci },
            device,
        })
    }

    pub fn describe(&self) -> ModelInfo {
        let Terms { signature, settings, streams, .. } = &self.terms;
        let mut info = signature.describe(&self.name, "provider", &format!("{:?}", self.terms));
        info.max_batch = settings.max_batch.map(|rows| rows.0 as u32);
        info.streams = *streams;
        info
    }
}

impl Terms {
    /// What `other` differs in, if anything.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("inputs", self.signature.inputs != other.signature.inputs),
            ("outputs", self.signature.outputs != other.signature.outputs),
            ("settings", self.settings != other.settings),
            ("way of answering", self.streams != other.streams),
            ("device", self.pci != other.pci),
        ];
        differences.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }
}

fn ports(role: &str, specs: &[TensorSpec]) -> Result<Vec<Port>> {
    if specs.len() > limits::TENSORS {
        fail!(
            InvalidRequest,
            "a model has at most {} {role}s, got {}",
            limits::TENSORS,
            specs.len()
        );
    }
    let port = |(at, spec): (usize, &TensorSpec)| {
        if specs[..at].iter().any(|earlier| earlier.name == spec.name) {
            fail!(InvalidRequest, "{role} {:?} is offered twice", spec.name);
        }
        Port::described(&spec.name, spec.dtype, spec.shape.as_deref())
    };
    specs.iter().enumerate().map(port).collect()
}
