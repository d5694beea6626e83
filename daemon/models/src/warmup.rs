//! Runs a repository's `model_warmup` on a model that is not served yet.

use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use pillion_access::{Access, Credentials};
use pillion_memory::Span;
use pillion_protocol::{Result, error};
use pillion_repository::{self as repository, Listing};
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{
    Answer, Data, Home, RequestBuilder, ResponseSink, Room, Steered, Ticket,
};
use pillion_scheduler::Urgency;
use pillion_tensor::{Tensor, about, memory_error};

use super::Model;

struct Warmup {
    account: Arc<Account>,
    outcomes: mpsc::Sender<Result<()>>,
}

pub(super) fn run(model: &Model, listing: &Listing, access: &Access) -> Result<()> {
    let own = Credentials { uid: rustix::process::geteuid().as_raw(), ..Credentials::default() };
    let (rights, (sender, outcomes)) = (access.rights(&own, ""), mpsc::channel());
    let caller = Arc::new(Warmup { account: access.account(&own, &rights), outcomes: sender });
    let run_once = |inputs: &[(&str, Tensor)]| {
        let mut draft = RequestBuilder::derived(model.signature());
        for (name, Tensor { layout, data }) in inputs {
            draft.input(name, layout.clone(), Data::Shared(data.clone()))?;
        }
        let urgency = Urgency {
            owner: rights.owner,
            priority: 0,
            arrived: Instant::now(),
            deadline: None,
            stream: None,
        };
        model.submit(draft.finish(&caller, Ticket::default(), urgency, 0, None)?);
        outcomes.recv().map_err(|_| error!(Unavailable, "it was not answered"))?
    };
    for (sample, written) in repository::samples(listing).zip(&listing.config.model_warmup) {
        let outcome =
            sample.and_then(|(inputs, runs)| (0..runs).try_for_each(|_| run_once(&inputs)));
        outcome.map_err(|error| about(format_args!("`model_warmup` {:?}", written.name), error))?;
    }
    Ok(())
}

impl ResponseSink for Warmup {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn make_room(&self, _: Ticket, room: Room<'_>) -> Result<(Span, Home)> {
        Ok((Span::private(room.size).map_err(memory_error)?, Home::Given))
    }

    fn take_reins(&self, _: Ticket, _: Weak<dyn Steered>) {}

    fn answer(&self, _: Ticket, outcome: Result<Answer<'_>>, _: &Receipt) {
        let _ = self.outcomes.send(outcome.map(drop));
    }
}
