//! `sequence_batching`, checked: what the daemon adds to each request of a sequence.

mod control;
mod marks;
mod state;

use std::time::Duration;

use itertools::Itertools;
use pillion_protocol::{Error, Result, error, fail};
use pillion_tensor::signature::{Signature, find_port};

pub use self::control::Control;
pub use self::marks::{Id, Marks};
pub use self::state::State;
use super::listing::Listing;
use crate::proto::sequence_batching::{Direct, Strategy};
use crate::proto::{DynamicBatching, ModelConfig, SequenceBatching};

pub(super) const IDLE_MICROSECONDS: u64 = 1_000_000;

pub struct Rules {
    pub controls: Vec<Control>,
    pub states: Vec<State>,
    pub idle_limit: Duration,
    /// How many sequences each instance has at once.
    pub slots: usize,
}

impl Rules {
    /// `None` for a model with no `sequence_batching`.
    pub fn of(config: &ModelConfig) -> Result<Option<Self>> {
        config.sequences().map(|written| Self::new(config, written)).transpose()
    }

    /// Likewise, with each tensor as `model` takes it.
    pub fn for_model(config: &ModelConfig, model: &Signature) -> Result<Option<Self>> {
        let Some(mut rules) = Self::of(config)? else { return Ok(None) };
        let input =
            |name: &str| find_port(&model.inputs, "input", name, 0).map(|at| &model.inputs[at]);
        for control in &mut rules.controls {
            let fitted = input(&control.name).and_then(|port| control.fit(port));
            fitted.map_err(|error| in_field("control_input", &control.name, error))?;
        }
        for state in &mut rules.states {
            let output = find_port(&model.outputs, "output", &state.output, 0);
            let fitted = output.and_then(|at| state.fit(input(&state.input)?, &model.outputs[at]));
            fitted.map_err(|error| in_field("state", &state.input, error))?;
        }
        Ok(Some(rules))
    }

    fn new(config: &ModelConfig, written: &SequenceBatching) -> Result<Self> {
        let has_rows = config.max_batch_size > 0;
        let controls = written.control_input.iter().map(|it| {
            Control::new(it, 1 + usize::from(has_rows))
                .map_err(|error| in_field("control_input", &it.name, error))
        });
        let states = written.state.iter().map(|it| {
            State::new(it, has_rows).map_err(|error| in_field("state", &it.input_name, error))
        });
        let (controls, states): (Vec<_>, Vec<_>) = (controls.try_collect()?, states.try_collect()?);
        let inputs = config.input.iter().map(|it| &*it.name).unique().chain(written.own_inputs());
        let outputs = states.iter().map(|it| &*it.output);
        if let Some(name) = inputs.duplicates().chain(outputs.duplicates()).next() {
            fail!(ModelError, "`sequence_batching`: the tensor {name:?} is listed twice");
        } else if let Some(signal) = controls.iter().map(|it| it.signal).duplicates().next() {
            fail!(ModelError, "`sequence_batching` has {} twice", signal.as_str_name());
        } else if config.response_cache.is_some_and(|cache| cache.enable) {
            fail!(ModelError, "a model with `sequence_batching` takes no `response_cache`");
        } else if config.is_decoupled() && !states.is_empty() {
            fail!(ModelError, "a decoupled model has no implicit `state`; keep it in the model.py");
        }
        let slots = match &written.strategy {
            Some(Strategy::Oldest(it)) if it.max_candidate_sequences > 0 => {
                it.max_candidate_sequences
            }
            _ => config.max_batch_size.max(1),
        };
        let idle = Some(written.max_sequence_idle_microseconds).filter(|&it| it > 0);
        let idle_limit = Duration::from_micros(idle.unwrap_or(IDLE_MICROSECONDS));
        Ok(Self { controls, states, idle_limit, slots: slots as usize })
    }
}

impl SequenceBatching {
    /// The model's inputs that no caller gives.
    pub(super) fn own_inputs(&self) -> impl Iterator<Item = &str> {
        let controls = self.control_input.iter().map(|it| &*it.name);
        controls.chain(self.state.iter().map(|it| &*it.input_name))
    }

    /// How its batches are formed, for a model of up to `rows`.
    pub(super) fn batching(&self, rows: i32) -> DynamicBatching {
        let (preferred_batch_size, max_queue_delay_microseconds) = match &self.strategy {
            Some(Strategy::Oldest(it)) => {
                (it.preferred_batch_size.clone(), it.max_queue_delay_microseconds)
            }
            Some(Strategy::Direct(Direct {
                max_queue_delay_microseconds: delay @ 1..,
                minimum_slot_utilization: share,
            })) if *share > 0.0 => (vec![(share.min(1.0) * rows as f32).ceil() as i32], *delay),
            _ => Default::default(),
        };
        DynamicBatching { preferred_batch_size, max_queue_delay_microseconds, ..Default::default() }
    }
}

/// The setting `state`, if a native client's sequences would run just as Triton's do.
pub(super) fn native_state(config: &ModelConfig) -> Option<toml::Table> {
    let (Rules { controls, states, .. }, written) = (Rules::of(config).ok()??, config.sequences()?);
    let is_plain = controls.is_empty()
        && states.iter().all(|it| it.file.is_none())
        && written.state.iter().all(|it| !it.dims.contains(&-1));
    let pairs = states.into_iter().map(|it| (it.input, it.output.into()));
    Some(pairs.collect()).filter(|pairs: &toml::Table| is_plain && !pairs.is_empty())
}

/// Reads each `data_file` into the listing, or else refuses it.
pub fn read_initial_state(listing: &mut Listing) {
    for state in Rules::of(&listing.config).into_iter().flatten().flat_map(|it| it.states) {
        match state.file.as_ref().map(|name| state.read(listing, name)) {
            Some(Ok(bytes)) => _ = listing.initial_state.insert(state.input, bytes),
            Some(Err(error)) => listing.refuse(in_field("state", &state.input, error).message()),
            None => {}
        }
    }
}

fn in_field(field: &str, name: &str, cause: Error) -> Error {
    error!(ModelError, "`sequence_batching.{field}` {name:?}: {}", cause.message())
}
