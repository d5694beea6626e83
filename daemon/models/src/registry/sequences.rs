//! What a sequence needs of the model that it starts on.

use std::sync::Arc;

use pillion_config::Settings;
use pillion_protocol::{Result, error};
use pillion_runtime::completions::Completions;
use pillion_runtime::endpoint::Endpoint;
use pillion_runtime::observe::SequenceMeter;
use pillion_runtime::quota::Account;
use pillion_runtime::sequence::{Setup, StateMap, StateSettings};
use pillion_tensor::signature::Signature;

use super::found::Found;
use super::models::Models;
use super::served::Body;

/// `None` for a model that has no `state`.
pub fn state_map(model: &Signature, settings: &Settings) -> Result<Option<Arc<StateMap>>> {
    let (pairs, idle_limit) = (settings.state.clone(), settings.sequence_timeout);
    StateMap::of(model, &StateSettings { pairs, idle_limit })
}

impl<'a> Found<'a> {
    /// Fails for a model that has no `state`.
    pub fn state(&self) -> Result<&'a Arc<StateMap>> {
        let map = match &self.served.body {
            Body::Engine(model) => &model.state,
            Body::Provided(provided) => &provided.state,
            Body::Pipeline(pipeline, _) => &pipeline.state,
        };
        map.as_ref().ok_or_else(|| {
            error!(
                InvalidRequest,
                "model {:?} has no state; load it with the setting `state`, which gives for each \
                 such input the output that feeds it",
                self.served.info().name
            )
        })
    }
}

impl Models {
    /// For a model of Triton's that has a free slot, or a new instance.
    pub(crate) fn admit_sequences(&self, name: &str, done: &mut Completions) {
        let table = self.table.read();
        if let Some((served, sequences)) =
            table.find(name).and_then(|it| Some((it, it.sequences()?)))
        {
            sequences.admit(Found::new(served, &table, self), done);
        }
    }

    /// `client` counts the sequences of whoever starts this one.
    pub fn sequence_setup(
        &self,
        model: Found<'_>,
        map: &Arc<StateMap>,
        account: Arc<Account>,
        client: &Arc<SequenceMeter>,
    ) -> Setup {
        let name = &model.served.info().name;
        let meter = model.table.entry(name).map(|it| it.sequences.clone()).unwrap_or_default();
        Setup {
            model: name.clone(),
            fingerprint: model.fingerprint(),
            map: map.clone(),
            directory: Arc::new(self.clone()),
            devices: self.services.devices.clone(),
            account,
            meters: [meter, client.clone()],
        }
    }
}
