//! What a call asks of the daemon, in a form that can wait for a later connection.

use std::borrow::Cow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use pillion_memory::device::Gpu;
use pillion_protocol::{Body, Builder, body, wire};

use super::inventory::Inventory;
use crate::Offer;
use crate::load::ModelSource;
use crate::message::Message;

pub(crate) enum Outgoing<'a> {
    /// With its deadline.
    Infer(Cow<'a, Message<'a>>, Option<Instant>),
    Control(Control),
    /// Has no message. It is done once a daemon has greeted us, and has this region if one is given.
    Ready(Option<u64>),
}

pub(crate) enum Control {
    GetModel(String),
    Load(Arc<ModelSource>),
    Unload(String),
    GetStatus,
    Allocate { region: u64, gpu: Gpu, size: usize },
    Provide(String, Box<Offer>),
}

impl Outgoing<'_> {
    pub fn into_owned(self) -> Outgoing<'static> {
        match self {
            Self::Infer(message, deadline) => {
                Outgoing::Infer(Cow::Owned(message.into_owned().into_owned()), deadline)
            }
            Self::Control(control) => Outgoing::Control(control),
            Self::Ready(region) => Outgoing::Ready(region),
        }
    }

    /// The regions and models that it needs, and that the daemon lacks so far.
    pub(super) fn missing(&self, inventory: &Inventory) -> Vec<u64> {
        if inventory.missing.is_empty() {
            return Vec::new();
        }
        let is_missing = |id: &u64| inventory.missing.contains_key(id);
        match self {
            Self::Infer(message, _) => {
                // A sequence went with the connection that had its model, and the daemon says so.
                let needs_model = message.sequence == 0 || message.starts_sequence;
                let model = inventory.next_step_to(message.model).filter(|_| needs_model);
                model.into_iter().chain(message.regions().filter(is_missing)).collect()
            }
            Self::Control(Control::GetModel(name) | Control::Unload(name)) => {
                inventory.loaded_as(name).into_iter().filter(is_missing).collect()
            }
            Self::Control(_) => Vec::new(),
            Self::Ready(region) => region.iter().copied().filter(is_missing).collect(),
        }
    }

    /// 0 outside any sequence.
    pub(super) fn sequence(&self) -> u64 {
        if let Self::Infer(message, _) = self { message.sequence } else { 0 }
    }

    /// The model, sequence and stream key of a `latest_only` request.
    pub(super) fn stream(&self) -> Option<(u64, u64, &str)> {
        let Self::Infer(message, _) = self else { return None };
        Some((message.model, message.sequence, message.latest_of.as_deref()?))
    }
}

impl Control {
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let Self::Load(source) = self else { return None };
        source.descriptor()
    }

    pub(super) fn encode(&self, builder: &mut Builder) -> Body {
        match self {
            Self::GetModel(name) => get_model(builder, name),
            Self::Load(source) => source.encode(builder, None),
            Self::Unload(name) => {
                body!(builder, Unload, UnloadArgs { name: Some(builder.create_string(name)) })
            }
            Self::Provide(name, offer) => offer.encode(builder, name),
            Self::GetStatus => body!(builder, GetStatus, GetStatusArgs {}),
            &Self::Allocate { region, gpu, size } => {
                let (device, size) = (Some(wire::Device::encode(builder, gpu)), size as u64);
                body!(builder, AllocateRegion, AllocateRegionArgs { region, device, size })
            }
        }
    }
}

pub(super) fn get_model(builder: &mut Builder, name: &str) -> Body {
    body!(builder, GetModel, GetModelArgs { name: Some(builder.create_string(name)) })
}
