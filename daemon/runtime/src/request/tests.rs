use std::sync::{Arc, Barrier, mpsc};
use std::time::Instant;

use pillion_protocol::{DType, ErrorKind, Result, error};
use pillion_scheduler::{Owner, Urgency};
use pillion_tensor::signature::{Port, Signature};
use pillion_tensor::{Layout, Tensor};

use super::*;
use crate::completions::Completions;
use crate::observe::Receipt;
use crate::quota::Account;

/// Passes on each answer's id, and the kind of its error.
pub struct Sink(mpsc::Sender<(u64, Option<ErrorKind>)>, Arc<RequestPool>);

impl Sink {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<(u64, Option<ErrorKind>)>) {
        let (sender, answers) = mpsc::channel();
        (Arc::new(Self(sender, RequestPool::for_any())), answers)
    }

    pub fn request(self: &Arc<Self>, id: u64, bytes: usize, urgency: Urgency) -> Shared {
        let signature = Arc::new(Signature { inputs: vec![Port::named("x")], outputs: Vec::new() });
        let mut builder = RequestBuilder::new(&signature, 0, self.1.take());
        builder.tensor("x", Tensor::zeros(Layout::new(DType::UInt8, &[bytes])).unwrap()).unwrap();
        builder.finish(self, Ticket { id, ..Ticket::default() }, urgency, 0, Some(&self.1)).unwrap()
    }
}

impl ResponseSink for Sink {
    fn account(&self) -> Arc<Account> {
        unreachable!("no model gets its requests")
    }

    fn answer(
        &self,
        ticket: Ticket,
        outcome: Result<Answer<'_>>,
        _: &Receipt,
        _: &mut Completions,
    ) {
        let _ = self.0.send((ticket.id, outcome.err().map(|error| error.kind())));
    }
}

pub fn urgency(connection: u64) -> Urgency {
    let owner =
        Owner { path: [7, 8, 9, connection], user_weight: 1.0, weight: 1.0, is_suspect: false };
    Urgency { owner, priority: 0, arrived: Instant::now(), deadline: None, stream: None }
}

#[test]
fn a_request_is_answered_when_its_last_holders_completion_is_delivered() {
    let ((sink, answers), mut done) = (Sink::new(), Completions::default());
    let request = sink.request(1, 4, urgency(1));
    request.clone().reject(error!(Cancelled, "first"), &mut done);
    done.deliver();
    request.reject(error!(Overloaded, "second"), &mut done);
    assert!(answers.try_recv().is_err());
    done.deliver();
    assert_eq!(Vec::from_iter(answers.try_iter()), [(1, Some(ErrorKind::Cancelled))]);
}

#[test]
fn holders_that_finish_at_once_give_one_answer() {
    let ((sink, answers), barrier) = (Sink::new(), Barrier::new(2));
    let requests: Vec<_> = (0..2000).map(|id| sink.request(id, 4, urgency(1))).collect();
    std::thread::scope(|scope| {
        for own in [requests.clone(), requests] {
            scope.spawn(|| {
                barrier.wait();
                let cancel = |it: Shared| {
                    Completions::scope(|done| it.reject(error!(Cancelled, "no"), done))
                };
                own.into_iter().for_each(cancel)
            });
        }
    });
    let mut answers = Vec::from_iter(answers.try_iter());
    answers.sort_by_key(|&(id, _)| id);
    assert_eq!(answers, Vec::from_iter((0..2000).map(|id| (id, Some(ErrorKind::Cancelled)))));
}

#[test]
fn a_request_that_a_bug_drops_is_still_answered() {
    let (sink, answers) = Sink::new();
    crate::alarm::start().unwrap();
    drop(sink.request(1, 4, urgency(1)));
    assert_eq!(answers.recv(), Ok((1, Some(ErrorKind::Unavailable))));
}
