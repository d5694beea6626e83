//! Runs the requests that Triton hands to one instance of a model.

use std::sync::Arc;
use std::time::Duration;

use pillion::raw::fail;
use pillion::{ErrorKind, Pending, Result, Stream};

use crate::job::Job;
use crate::memory::Copier;
use crate::model::Served;
use crate::staging::Staging;
use crate::triton::{Request, Statistics, Times, now};

/// Parts that a stream may make before we have taken them.
const PREFETCH: usize = 4;
/// Triton tells of a cancellation only when it is asked.
const CANCELLATION_POLL: Duration = Duration::from_millis(50);

pub struct Instance {
    served: Arc<Served>,
    copier: Copier,
    staging: Staging,
}

/// Dropping it cancels the request in the daemon.
enum Submitted {
    Single(Pending),
    Stream(Stream),
}

impl Instance {
    pub fn new(served: Arc<Served>) -> Self {
        Self { served, copier: Copier::default(), staging: Staging::default() }
    }

    pub fn execute(&mut self, requests: Vec<Request>, statistics: &Statistics) {
        let Self { served, copier, staging } = self;
        let started = now();
        // All copying comes first, so that the requests reach the daemon's queue together.
        let jobs: Vec<_> =
            requests.iter().map(|request| Job::gather(served, request, copier, staging)).collect();
        let submitted = now();
        let in_flight: Vec<_> = jobs
            .into_iter()
            .map(|job| job.and_then(|job| Ok((submit(served, &job)?, job))))
            .collect();

        let (mut times, mut rows) = (Times { started, submitted, answered: submitted }, 0);
        for (mut request, in_flight) in requests.into_iter().zip(in_flight) {
            let outcome = in_flight.and_then(|(submitted, job)| {
                times.answered = relay(submitted, &job, &mut request, copier)?;
                rows += job.rows.unwrap_or(1);
                job.into_buffers().for_each(|buffer| staging.give_back(buffer));
                Ok(())
            });
            let has_succeeded = outcome.is_ok();
            if let Err(error) = outcome {
                // With some drivers, memory on a GPU is lost with the daemon that allocated it.
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotFound) {
                    staging.clear();
                }
                request.fail(error);
            }
            statistics.count_request(&request, has_succeeded, times);
        }
        if rows > 0 {
            statistics.count_batch(rows, times);
        }
    }
}

fn submit(served: &Served, job: &Job<'_>) -> Result<Submitted> {
    let request = job.request(&served.model)?;
    if served.model.info().streams {
        request.stream(PREFETCH).map(Submitted::Stream)
    } else {
        request.submit().map(Submitted::Single)
    }
}

/// Passes the daemon's answers on to Triton, and gives the time at which the last came.
fn relay(
    submitted: Submitted,
    job: &Job<'_>,
    request: &mut Request,
    copier: &mut Copier,
) -> Result<u64> {
    match submitted {
        Submitted::Single(pending) => {
            wait(request, |limit| pending.wait_for(limit))?;
            let (answer, answered) = (pending.wait()?, now());
            request.respond(true, |response| job.scatter(&answer, response, copier))?;
            Ok(answered)
        }
        Submitted::Stream(mut stream) => loop {
            wait(request, |limit| stream.wait_for(limit))?;
            let Some(part) = stream.next().transpose()? else {
                return request.end_stream().map(|()| now());
            };
            request.respond(false, |response| job.scatter(&part, response, copier))?;
        },
    }
}

fn wait(request: &Request, is_ready_within: impl Fn(Duration) -> Result<bool>) -> Result<()> {
    while !request.is_cancelled() {
        if is_ready_within(CANCELLATION_POLL)? {
            return Ok(());
        }
    }
    fail!(Cancelled, "the request was cancelled")
}
