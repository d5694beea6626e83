//! The regions and models that a client has, and which of them its connection still lacks.

use std::sync::Arc;

use litemap::LiteMap;
use pillion_protocol::{Error, ModelInfo, Result, error};

use super::outgoing::get_model;
use super::writer::Writer;
use crate::errors::about;
use crate::load::ModelSource;
use crate::memory::{Memory, SharedMemory};
use crate::message::Address;

#[derive(Default)]
pub(crate) struct Inventory {
    pub regions: LiteMap<u64, SharedMemory>,
    models: LiteMap<u64, ServedModel>,
    /// Regions and models alike. It is usually empty.
    pub(super) missing: LiteMap<u64, Missing>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Missing {
    Unasked,
    /// By a request under its own id, on behalf of the calls up to this one.
    Asked {
        last_call: u64,
    },
}

/// What any number of `Model`s stand for.
pub(crate) struct ServedModel {
    /// Its name in the present daemon.
    name: String,
    /// Its fingerprint, and then its steps', as a daemon last told them.
    seen: Vec<u64>,
    /// It was loaded with no name, and so follows no swap.
    is_pinned: bool,
    /// If this client loaded it, and it has not been unloaded or swapped since.
    source: Option<Arc<ModelSource>>,
    claims: usize,
}

impl ServedModel {
    pub fn new(info: &ModelInfo, is_pinned: bool, source: Option<Arc<ModelSource>>) -> Self {
        Self { name: info.name.clone(), seen: info.seen().collect(), is_pinned, source, claims: 1 }
    }

    fn fingerprint(&self) -> Option<u64> {
        self.seen.first().copied()
    }

    /// What was loaded under a name is kept unclaimed, since `Client::model` can claim it again.
    fn is_needed(&self) -> bool {
        self.claims > 0 || self.source.is_some() && !self.is_pinned
    }
}

impl Inventory {
    /// Gives the id that it is counted under: `id`, unless it was here already.
    pub(super) fn add_model(&mut self, id: u64, model: ServedModel) -> u64 {
        let is_namesake =
            |known: &ServedModel| known.name == model.name && known.is_pinned == model.is_pinned;
        if model.source.is_some() && !model.is_pinned {
            let swapped = self.models.iter().filter(|(_, known)| is_namesake(known));
            for id in swapped.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.note_swap(id, model.seen.clone());
            }
        }
        for (&known_id, known) in &mut self.models {
            if is_namesake(known) && known.seen == model.seen {
                known.claims += 1;
                known.source = model.source.or(known.source.take());
                return known_id;
            }
        }
        self.models.insert(id, model);
        id
    }

    pub(super) fn note_swap(&mut self, id: u64, seen: Vec<u64>) {
        let Some(model) = self.models.get_mut(&id) else { return };
        let before = model.fingerprint();
        model.seen = seen;
        // No later daemon should get the model that was swapped out.
        if model.fingerprint() != before {
            self.forget_source(id);
        }
    }

    /// Gives its name, if that was the last claim to any model of that name.
    pub(super) fn drop_claim_to_model(&mut self, id: u64) -> Option<String> {
        let model = self.models.get_mut(&id)?;
        model.claims -= 1;
        let name = (model.claims == 0).then(|| model.name.clone());
        self.prune(id);
        name.filter(|name| self.models.values().all(|it| it.claims == 0 || it.name != *name))
    }

    /// From now on, the model is only looked for under its name.
    pub fn forget_source(&mut self, id: u64) {
        if let Some(model) = self.models.get_mut(&id) {
            model.source = None;
            self.prune(id);
        }
    }

    pub fn note_unload(&mut self, name: &str) {
        while let Some(id) = self.loaded_as(name) {
            self.forget_source(id);
        }
    }

    fn prune(&mut self, id: u64) {
        if !self.models.get(&id).is_some_and(ServedModel::is_needed) {
            self.models.remove(&id);
            self.missing.remove(&id);
        }
    }

    pub(super) fn address(&self, id: u64) -> Address<'_> {
        let model = self.models.get(&id);
        model.map(|model| Address { name: &model.name, last_seen: &model.seen }).unwrap_or_default()
    }

    pub(super) fn rename(&mut self, id: u64, name: &str) {
        self.models.get_mut(&id).into_iter().for_each(|model| name.clone_into(&mut model.name));
    }

    /// The load by which this client gave the daemon a model of that name.
    pub(super) fn loaded_as(&self, name: &str) -> Option<u64> {
        let loads = self.loads().filter(|(_, model)| model.name == name);
        loads.min_by_key(|(_, model)| model.is_pinned).map(|(&id, _)| id)
    }

    /// If model `id` is missing, what to ask for next: a load that may bring it, or else itself.
    pub(super) fn next_step_to(&self, id: u64) -> Option<u64> {
        let model = self.models.get(&id).filter(|_| self.missing.contains_key(&id))?;
        let load = model.source.is_none().then(|| self.loaded_as(&model.name)).flatten();
        load.filter(|load| self.missing.contains_key(load)).or(Some(id))
    }

    fn loads(&self) -> impl Iterator<Item = (&u64, &ServedModel)> {
        self.models.iter().filter(|(_, model)| model.source.is_some())
    }

    pub(super) fn lose_all(&mut self) {
        self.missing.clear();
        for &id in self.regions.keys().chain(self.models.keys()) {
            self.missing.insert(id, Missing::Unasked);
        }
    }

    /// Tells a new connection what it lacks. Whatever is left out is asked for at its first use.
    pub(super) fn restore(&mut self, writer: &mut Writer, last_call: u64) {
        let mut wanted = Vec::new();
        // Those with a name go first, or one without could take it.
        for has_name in [true, false] {
            let loads = self.loads().filter(|(_, model)| model.is_pinned != has_name);
            wanted.extend(loads.filter(|(_, model)| model.claims > 0).map(|(&id, _)| id));
        }
        wanted.extend(self.regions.iter().filter(|(_, it)| it.is_eager).map(|(&id, _)| id));
        for id in wanted {
            // A backlog would hold a copy of each descriptor.
            if !(self.regions.contains_key(&id) && writer.has_backlog()) {
                let _ = self.ask_for(id, writer, last_call);
            }
        }
    }

    /// Does nothing if it has been asked for already.
    pub(super) fn ask_for(&mut self, id: u64, writer: &mut Writer, last_call: u64) -> Result<()> {
        if self.missing.get(&id) != Some(&Missing::Unasked) {
            return Ok(());
        }
        self.check_not_lost(id)?;
        match (self.regions.get(&id), self.models.get(&id)) {
            (Some(region), _) => {
                writer.send(id, region.descriptor(), |builder, _| region.encode(builder, id))?
            }
            (_, Some(model @ ServedModel { source: Some(source), .. })) => {
                let loaded = model.fingerprint();
                writer.send(id, source.descriptor(), |builder, _| source.encode(builder, loaded))?
            }
            _ => writer.send(id, None, |builder, _| get_model(builder, self.address(id).name))?,
        }
        self.missing.insert(id, Missing::Asked { last_call });
        Ok(())
    }

    pub fn check_not_lost(&self, region: u64) -> Result<()> {
        match self.regions.get(&region).map(|region| &region.memory) {
            Some(Memory::OfDaemon) if self.missing.contains_key(&region) => Err(error!(
                NotFound,
                "this memory on a GPU went with the daemon that allocated it, as its driver \
                 shares memory only by IPC handle; allocate it again"
            )),
            _ => Ok(()),
        }
    }

    /// Why a request cannot run, given the daemon's refusal of `id`.
    pub(super) fn explain(&self, id: u64, refusal: &Error) -> Error {
        let context = match self.models.get(&id) {
            Some(ServedModel { source: None, .. }) => return refusal.clone(),
            Some(model) => format!("cannot load model {:?} again", model.name),
            None => "cannot register one of its regions again".to_owned(),
        };
        about(format_args!("{context} after reconnecting"), refusal)
    }
}
