//! One model's sequences, by their correlation ids. They belong to no connection.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pillion_protocol::{Error, Result, error, fail};
use pillion_repository::Listing;
use pillion_repository::sequences::{Id, Marks, Rules};
use pillion_runtime::alarm;
use pillion_runtime::completions::Completions;
use pillion_runtime::request::{Data, Request, Shared};
use pillion_runtime::sequence::{Sequence, Setup, StateMap, StateSettings, lost};
use pillion_tensor::Tensor;
use pillion_tensor::signature::Signature;

use super::seat::{Seat, Seated};
use super::seating::{Capacity, Seating};
use crate::registry::Found;

/// Of one model, with those that wait for a slot.
const SEQUENCES: usize = 16_384;

/// Dropping it ends them.
pub struct Sequences {
    name: String,
    /// An ensemble has none. It only keeps each sequence's requests in order, for its steps.
    rules: Option<Rules>,
    map: Arc<StateMap>,
    /// By the rules' states.
    first_values: Vec<Tensor>,
    has_rows: bool,
    /// No other lock is taken under it, and no sequence is dropped.
    pub(super) seating: Mutex<Seating<Handle<Weak<Sequence>>>>,
}

#[derive(Clone)]
pub(super) struct Handle<S> {
    serial: u64,
    sequence: S,
}

type Controls = Vec<(String, Tensor)>;

impl Sequences {
    /// `None` for a model that can have none.
    pub fn new(listing: &Listing, model: &Signature) -> Result<Option<Arc<Self>>> {
        let rules = Rules::for_model(&listing.config, model)?;
        if rules.is_none() && !listing.config.is_ensemble() {
            return Ok(None);
        }
        let states = || rules.iter().flat_map(|it| &it.states);
        let pairs = states().map(|it| (it.input.clone(), it.output.clone())).collect();
        let settings = StateSettings { pairs, idle_limit: rules.as_ref().map(|it| it.idle_limit) };
        let controls: Vec<_> =
            rules.iter().flat_map(|it| &it.controls).map(|it| &*it.name).collect();
        Ok(Some(Arc::new(Self {
            name: listing.name.clone(),
            map: StateMap::new(model, &settings, &controls)?,
            first_values: states().map(|it| it.first_value(listing)).collect::<Result<_>>()?,
            rules,
            has_rows: listing.config.max_batch_size > 0,
            seating: Mutex::new(Seating::new()),
        })))
    }

    /// What their requests are checked against.
    pub fn signature(&self) -> &Arc<Signature> {
        &self.map.signature
    }

    /// Gives back an ensemble's request that reaches no sequence.
    pub(super) fn take(
        self: &Arc<Self>,
        request: Shared,
        model: Found<'_>,
        done: &mut Completions,
    ) -> Option<Shared> {
        let marks = Marks::among(request.parameters.as_deref());
        let found = match (&self.rules, &marks.id) {
            (Some(rules), _) => self.find(rules, &marks, &request, model),
            (None, Some(id)) if model.reaches_sequences() => {
                self.find_line(id, &request, model).map(|line| (line, Vec::new()))
            }
            (None, _) => return Some(request),
        };
        match found {
            Ok((Handle { serial, sequence }, controls)) => {
                let place = self.seating.lock().place(serial);
                sequence.submit(request, controls, &Seated { model, place }, done);
                if marks.ends {
                    sequence.let_go();
                }
                if marks.starts || self.rules.is_none() {
                    self.admit(model, done);
                }
            }
            Err(error) => request.reject(error, done),
        }
        None
    }

    /// Lets those of the backlog run that there is room for.
    pub fn admit(&self, model: Found<'_>, done: &mut Completions) {
        // An engine keeps nothing between runs, so its sequences need no slots.
        let capacity = (model.processes().zip(self.rules.as_ref()))
            .map(|(processes, rules)| Capacity { processes, slots: rules.slots });
        let admitted = self.seating.lock().admit(capacity.as_ref());
        admitted.iter().filter_map(|it| it.sequence.upgrade()).for_each(|it| it.resume(done));
    }

    /// No slot would become free for them, once the daemon takes no more requests.
    pub fn end_backlog(&self) {
        let backlog = self.seating.lock().backlog();
        end_all(backlog, &error!(Unavailable, "the daemon is stopping"));
    }

    fn find(
        self: &Arc<Self>,
        rules: &Rules,
        marks: &Marks,
        request: &Request,
        model: Found<'_>,
    ) -> Result<(Handle<Arc<Sequence>>, Controls)> {
        let name = &self.name;
        if self.has_rows && request.rows().is_some_and(|rows| rows != 1) {
            fail!(
                InvalidRequest,
                "a request to {name:?} must specify batch-size 1, as it has sequences"
            );
        }
        let Some(id) = &marks.id else {
            fail!(
                InvalidRequest,
                "a request to {name:?} must specify a non-zero or non-empty correlation ID, as the \
                 gateway's `sequence_id`"
            );
        };
        let controls = rules.controls.iter().map(|it| Ok((it.name.clone(), it.tensor(id, marks)?)));
        let controls = controls.collect::<Result<_>>()?;
        if marks.starts {
            let first = rules.states.iter().zip(&self.first_values).map(|(state, value)| {
                Ok((&*state.input, value.layout.clone(), Data::Shared(value.data.clone())))
            });
            let started =
                self.start(id, request, model, |setup| Sequence::start_detached(setup, first))?;
            self.seating.lock().find(id, marks.ends);
            return Ok((started, controls));
        }
        let Some(found) = self.live(id, marks.ends) else {
            fail!(
                InvalidRequest,
                "the request for sequence {id} to {name:?} must specify the START flag on the first \
                 request of the sequence; an earlier one has ended, lost a request, or been idle \
                 for {:?}",
                rules.idle_limit
            );
        };
        Ok((found, controls))
    }

    /// What an ensemble's requests with this id wait in. It lasts as long as any of them.
    fn find_line(
        self: &Arc<Self>,
        id: &Id,
        request: &Request,
        model: Found<'_>,
    ) -> Result<Handle<Arc<Sequence>>> {
        // Its steps' sequences are the ones to count.
        let start = |setup| Sequence::start(Setup { meters: Default::default(), ..setup }, []);
        self.live(id, false).map_or_else(|| self.start(id, request, model, start), Ok)
    }

    fn live(&self, id: &Id, ends: bool) -> Option<Handle<Arc<Sequence>>> {
        let Handle { serial, sequence } = self.seating.lock().find(id, ends)?;
        Some(Handle { serial, sequence: sequence.upgrade().filter(|it| it.check_live().is_ok())? })
    }

    fn start(
        self: &Arc<Self>,
        id: &Id,
        request: &Request,
        model: Found<'_>,
        start: impl FnOnce(Setup) -> Result<Arc<Sequence>>,
    ) -> Result<Handle<Arc<Sequence>>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if self.seating.lock().len() >= SEQUENCES {
            fail!(
                Overloaded,
                "{:?} has {SEQUENCES} sequences, which is the limit; end some",
                self.name
            );
        }
        let (models, serial) = (model.models, NEXT.fetch_add(1, Relaxed));
        let setup =
            models.sequence_setup(model, &self.map, request.account(), &models.sequences_by_id);
        let seat = Seat {
            models: models.clone(),
            model: setup.model.clone(),
            sequences: Arc::downgrade(self),
            serial,
        };
        let sequence = start(Setup { directory: Arc::new(seat), ..setup })?;
        let earlier = self.seating.lock().add(
            serial,
            id,
            Handle { serial, sequence: Arc::downgrade(&sequence) },
        );
        earlier.and_then(|it| it.sequence.upgrade()).inspect(|it| it.let_go());
        Ok(Handle { serial, sequence })
    }
}

impl Drop for Sequences {
    fn drop(&mut self) {
        let reason = lost(format_args!("model {:?} has been unloaded or replaced", self.name));
        // An ensemble's requests outlast it, as any pipeline's do.
        if self.rules.is_some() {
            end_all(self.seating.get_mut().all(), &reason);
        }
    }
}

fn end_all(sequences: Vec<Handle<Weak<Sequence>>>, reason: &Error) {
    alarm::deliver_elsewhere(|done| {
        for sequence in sequences.iter().filter_map(|it| it.sequence.upgrade()) {
            sequence.end(reason.clone());
            sequence.resume(done);
        }
    });
}
