//! The threads of an instance on a GPU. They call its engine, which can block: for plain runs,
//! for captures, and for the CPU where that stands in.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use pillion_scheduler::RunId;

use super::messages::{Inbox, Message, Task};
use crate::completions::{Completions, survive};
use crate::execute::executor::Executor;
use crate::execute::model_queue::ModelQueue;
use crate::execute::worker::Worker;

/// Whichever thread is free takes the next.
pub type Tasks = Arc<Mutex<mpsc::Receiver<(RunId, Task)>>>;

/// Returns once the loop has let the instance go.
pub fn serve(queue: &ModelQueue, executor: &mut Executor, tasks: &Tasks, inbox: &Inbox) {
    let (recorder, next) = (queue.recorder(), || tasks.lock().recv());
    while let Ok((run, task)) = next() {
        let mut done = Completions::default();
        match task {
            Task::Run { mut parts, reason, after } => {
                drop(after);
                queue.device.state.lock().callers.attach(run, executor.interrupts());
                queue.run((run, reason), executor, &mut parts, None, &mut done);
                queue.device.state.lock().callers.detach(run);
            }
            Task::Finish(chains) => {
                let now = Instant::now();
                survive(|| chains.into_iter().for_each(|it| it.finish(now, &mut done)));
            }
        }
        inbox.post(Message::Launched { run, chains: std::mem::take(&mut executor.chains), done });
        if let Some(capture) = executor.take_capture() {
            recorder.as_ref().inspect(|it| it.begin(std::iter::empty()));
            survive(capture);
            recorder.as_ref().inspect(|it| it.end());
        }
    }
}
