//! A queue whose work is done in other processes, and whose threads come and go with those.
//!
//! Such a thread only waits. So if one of its batches is followed by another provider's step, it
//! runs that too, which saves waking that provider's thread. If a request comes for its own queue
//! meanwhile, a new thread takes its place there.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_engine::Context;
use pillion_protocol::Result;

use super::devices::Devices;
use super::executor::Executor;
use super::instance::Label;
use super::model_queue::{Capacity, InlineExecutor, ModelQueue};
use super::plan::Plan;
use super::poll_group::PollGroup;
use super::ring_poller::CoresTaken;
use super::serve::{serve, serve_for};
use super::worker::{Worker, cannot_start};
use crate::completions::{Completions, InlineQueue};
use crate::observe::Meter;
use crate::request::Shared;

/// A queue that has had to replace a thread is busy, and lends none for this long.
const BACKOFF: Duration = Duration::from_secs(1);

/// It shares its time among its callers, and takes none from any other model. So its work can
/// wait for other models. Dropping it closes it.
pub struct ProviderQueue {
    queue: Arc<ModelQueue>,
    threads: Mutex<Weak<Threads>>,
}

/// What the threads that run a queue's batches share. It ends with the last of them.
struct Threads {
    queue: Arc<ModelQueue>,
    new_context: Box<dyn Fn() -> Box<dyn Context + Send> + Send + Sync>,
    /// For another queue's thread.
    inline: Mutex<InlineExecutor>,
    loan: Mutex<Loan>,
}

#[derive(Default)]
struct Loan {
    /// A thread waits for another provider, and has not been replaced.
    is_out: bool,
    last_replaced: Option<Instant>,
}

impl ProviderQueue {
    pub fn new(
        plan: &Arc<Plan>,
        label: &Arc<Label>,
        meter: &Arc<Meter>,
        devices: &Devices,
    ) -> Result<Self> {
        let (device, meter) = (devices.make_private(), meter.clone());
        let poll_group = PollGroup::new(&devices.reader).map_err(cannot_start)?;
        let capacity = Capacity { concurrency: 1, fills_buckets: false, tunes_threads: false };
        let queue = ModelQueue::new(device, poll_group, (plan, label), meter, capacity);
        Ok(Self { queue, threads: Mutex::default() })
    }

    /// Adds a thread that runs batches, until it is removed or the queue is closed and empty.
    pub fn add_thread(
        &self,
        new_context: impl Fn() -> Box<dyn Context + Send> + Send + Sync + 'static,
    ) -> Result<()> {
        let mut known = self.threads.lock();
        let threads = known.upgrade().unwrap_or_else(|| {
            let inline = Mutex::new(InlineExecutor::of(new_context(), &self.queue.plan));
            let (queue, new_context) = (self.queue.clone(), Box::new(new_context));
            Arc::new(Threads { queue, new_context, inline, loan: Mutex::default() })
        });
        *known = Arc::downgrade(&threads);
        drop(known);
        threads.add()
    }

    /// As [`ProviderQueue::add_thread`], for work that no other thread can do.
    pub fn add_worker(&self, mut worker: impl Worker + Send + 'static) -> Result<()> {
        let queue = self.queue.clone();
        spawn(move || serve(&queue, &mut worker))
    }

    /// Whichever thread is next free goes.
    pub fn remove_thread(&self) {
        self.queue.remove_thread();
    }

    pub fn set_concurrency(&self, batches: usize) {
        self.queue.set_concurrency(batches);
    }

    pub fn submit(&self, request: Shared, done: &mut Completions) {
        let stale = self.queue.drop_stale(&request, done);
        if self.queue.push(request, stale, done) {
            match self.recall() {
                Some(threads) => done.wake(&threads),
                None => done.wake(&self.queue),
            }
        }
    }

    /// For a stream's next task, which replaces no other request.
    pub fn submit_again(&self, request: Shared, done: &mut Completions) {
        self.queue.submit(request, Some(Instant::now()), done);
    }

    pub fn withdraw_all(&self) -> Vec<Shared> {
        self.queue.withdraw_all()
    }

    pub fn poll_group(&self) -> &Arc<PollGroup> {
        &self.queue.poll_group
    }

    pub fn queued(&self) -> usize {
        self.queue.queued()
    }

    /// Takes no more requests.
    pub fn close(&self) {
        self.queue.close();
        self.recall();
    }

    /// Replaces the thread that has been lent, if one has.
    fn recall(&self) -> Option<Arc<Threads>> {
        let threads = self.threads.lock().upgrade()?;
        let mut loan = threads.loan.lock();
        if loan.is_out {
            // If no thread can be started, the queue waits for the one that it has.
            *loan = Loan { is_out: threads.add().is_err(), last_replaced: Some(Instant::now()) };
        }
        drop(loan);
        Some(threads)
    }
}

impl Threads {
    fn add(self: &Arc<Self>) -> Result<()> {
        let threads = self.clone();
        spawn(move || {
            let Self { queue, new_context, .. } = &*threads;
            serve_for(&*threads, queue, &mut Executor::new(new_context(), &queue.plan));
        })
    }
}

impl InlineQueue for Threads {
    fn run_inline(&self, home: Option<&dyn InlineQueue>, done: &mut Completions) -> bool {
        let Some((home, mut inline)) = home.zip(self.inline.try_lock()) else { return false };
        let mut running = None;
        home.lend_thread(&mut || {
            let _cores = CoresTaken::new(self.queue.label.threads);
            running = inline.run(&self.queue, Duration::MAX, done);
        });
        drop(inline);
        let Some(running) = running else { return false };
        self.queue.end(running, done);
        // The next step may be on another device, whose run would not wake this one's threads.
        self.wake_neighbours();
        done.deliver_without_waking();
        true
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn lend_thread(&self, wait: &mut dyn FnMut()) {
        let mut loan = self.loan.lock();
        let is_busy = loan.last_replaced.is_some_and(|at| at.elapsed() < BACKOFF);
        if loan.is_out || is_busy || self.queue.queued() > 0 {
            return;
        }
        loan.is_out = true;
        drop(loan);
        self.queue.poll_group.stay_away();
        wait();
        let was_replaced = !std::mem::take(&mut self.loan.lock().is_out);
        if was_replaced {
            self.queue.remove_thread();
        }
    }

    fn wake(&self) {
        self.queue.wake();
    }

    fn wake_neighbours(&self) {
        self.queue.wake_neighbours();
    }
}

impl Drop for ProviderQueue {
    fn drop(&mut self) {
        self.close();
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name("provider".into()).spawn(work).map(drop).map_err(cannot_start)
}
