//! What a GPU's loop and the threads of its instances send each other.

use std::sync::{Arc, mpsc};

use pillion_gpu::Signal;
use pillion_protocol::BatchReason;
use pillion_scheduler::RunId;

use crate::completions::Completions;
use crate::execute::chain::Chain;
use crate::execute::device::Device;
use crate::execute::instance::FallbackEngines;
use crate::execute::launch::Launcher;
use crate::execute::model_queue::ModelQueue;
use crate::execute::poll_group::PollGroup;
use crate::execute::worker::Part;

#[derive(Clone)]
pub struct Inbox {
    pub(super) messages: mpsc::Sender<Message>,
    pub(super) device: Arc<Device>,
    /// The loop's, which serves all of its models.
    pub poll_group: Arc<PollGroup>,
}

pub enum Message {
    Serve(Instance),
    /// An instance's thread is through with a task.
    Launched {
        run: RunId,
        chains: Vec<Chain>,
        done: Completions,
    },
}

/// The loop lets it go once its queue is closed and empty.
pub struct Instance {
    pub queue: Arc<ModelQueue>,
    pub fallbacks: FallbackEngines,
    pub launcher: Arc<Launcher>,
    /// Last, so that its threads are the ones that free the model.
    pub tasks: mpsc::Sender<(RunId, Task)>,
}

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

impl Inbox {
    pub fn post(&self, message: Message) {
        // The loop looks for messages under this lock, and holds it until it can be woken.
        let state = self.device.state.lock();
        self.messages.send(message).expect("the loop never ends");
        drop(state);
        self.poll_group.poller.wake();
    }
}
