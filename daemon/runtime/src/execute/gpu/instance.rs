//! The threads of an instance on a GPU. They call its engine, which can block: for plain runs,
//! for captures, and for the CPU where that stands in.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_gpu::Signal;
use pillion_protocol::BatchReason;
use pillion_scheduler::RunId;

use super::Message;
use crate::execute::chain::Chain;
use crate::execute::model_queue::{ModelQueue, survive};
use crate::execute::{Executor, Part, Worker};

/// The loop gets a [`Message::Launched`] for each.
pub enum Task {
    Run {
        parts: Vec<Part>,
        reason: BatchReason,
        /// Follows the copies of a replay that failed.
        after: Option<Signal>,
    },
    /// It is done, and has so much to copy that the loop would keep others waiting.
    Finish(Vec<Chain>),
}

/// Whichever thread is free takes the next.
pub type Tasks = Arc<Mutex<mpsc::Receiver<(RunId, Task)>>>;

/// Returns once the loop has let the instance go.
pub fn serve(station: &ModelQueue, executor: &mut Executor, tasks: &Tasks) {
    let (recorder, next) = (station.recorder(), || tasks.lock().recv());
    while let Ok((run, task)) = next() {
        match task {
            Task::Run { mut parts, reason, after } => {
                drop(after);
                station.run(run, reason, executor, &mut parts);
            }
            Task::Finish(chains) => {
                let now = Instant::now();
                survive(|| chains.into_iter().for_each(|it| it.finish(now, executor.served())));
            }
        }
        let (chains, served) =
            (std::mem::take(&mut executor.chains), std::mem::take(executor.served()));
        station.device.post(Message::Launched { run, chains, served });
        if let Some(capture) = executor.take_capture() {
            recorder.as_ref().inspect(|it| it.begin(std::iter::empty()));
            survive(capture);
            recorder.as_ref().inspect(|it| it.end());
        }
    }
}
