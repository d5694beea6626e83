//! Sends a repository's `model_warmup` to a model that is not served yet. Unlike the warm-up of an
//! engine, these are the user's own requests, and one that fails ends the load.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use pillion_access::{Access, Credentials};
use pillion_protocol::{Result, error};
use pillion_repository::{self as repository, Listing};
use pillion_runtime::completions::Completions;
use pillion_runtime::observe::Receipt;
use pillion_runtime::quota::Account;
use pillion_runtime::request::{Answer, RequestBuilder, ResponseSink, Ticket};
use pillion_scheduler::Urgency;
use pillion_tensor::{Tensor, about};

use super::model::Model;

struct Sink {
    account: Arc<Account>,
    outcomes: mpsc::Sender<Result<()>>,
}

pub fn run(model: &Model, listing: &Listing, access: &Access) -> Result<()> {
    let own = Credentials { uid: rustix::process::geteuid().as_raw(), ..Credentials::default() };
    let (rights, (sender, outcomes)) = (access.rights(&own, ""), mpsc::channel());
    let sink = Arc::new(Sink { account: access.account(&own, &rights), outcomes: sender });
    let run_once = |inputs: &[(&str, Tensor)]| {
        let mut builder = RequestBuilder::derived(model.signature());
        inputs.iter().try_for_each(|(name, input)| builder.tensor(name, input.clone()))?;
        let (owner, arrived) = (rights.owner, Instant::now());
        let urgency = Urgency { owner, priority: 0, arrived, deadline: None, stream: None };
        let request = builder.finish(&sink, Ticket::default(), urgency, 0, None)?;
        Completions::scope(|done| model.submit(request, done));
        outcomes.recv().map_err(|_| error!(Unavailable, "it was not answered"))?
    };
    for (sample, written) in repository::samples(listing).zip(&listing.config.model_warmup) {
        let outcome =
            sample.and_then(|(inputs, runs)| (0..runs).try_for_each(|_| run_once(&inputs)));
        outcome.map_err(|error| about(format_args!("`model_warmup` {:?}", written.name), error))?;
    }
    Ok(())
}

impl ResponseSink for Sink {
    fn account(&self) -> Arc<Account> {
        self.account.clone()
    }

    fn answer(&self, _: Ticket, outcome: Result<Answer<'_>>, _: &Receipt, _: &mut Completions) {
        let _ = self.outcomes.send(outcome.map(drop));
    }
}
