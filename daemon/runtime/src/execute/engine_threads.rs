//! The threads that call one instance's engine. On the CPU they grow in number with the scheduler's
//! use for them, and the model is opened with the threads for each run that its tuner asks for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_engine::OnnxModel;
use pillion_protocol::{Result, error};
use pillion_tensor::Tensor;

use super::executor::Executor;
use super::instance::{FallbackEngines, Instance, Label};
use super::launch::Launcher;
use super::model_queue::{ModelQueue, Scaler};
use super::serve::serve;
use super::worker::cannot_start;
use crate::alarm::Alarm;

/// Or `run_timeout`, if that is longer. A first run can take far longer than any other.
const TIME_TO_WARM_UP: Duration = Duration::from_secs(10 * 60);
/// Beyond one for each core, for runs that pass others which overrun.
const SPARE_THREADS: usize = 16;
/// While a model is open twice, it is asked this often whether both are still used.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);

/// Reads the model again, just as it was loaded.
pub type Reopen = Arc<dyn Fn() -> Result<Arc<OnnxModel>> + Send + Sync>;

pub struct EngineThreads {
    queue: Arc<ModelQueue>,
    instance: Instance,
    fallbacks: FallbackEngines,
    reopen: Option<Reopen>,
    most: usize,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// It is only ever brought forward.
    review: Mutex<Option<Alarm>>,
}

impl EngineThreads {
    pub fn new(
        queue: Arc<ModelQueue>,
        instance: Instance,
        fallbacks: FallbackEngines,
        reopen: Option<Reopen>,
        cores: usize,
    ) -> Arc<Self> {
        let (most, (threads, review)) = (cores + SPARE_THREADS, Default::default());
        let this = Arc::new(Self { queue, instance, fallbacks, reopen, most, threads, review });
        this.queue.scaler.get_or_init(|| Arc::<Self>::downgrade(&this));
        this
    }

    /// Returns once its engine has run `sample`, if there is one.
    pub fn add(
        &self,
        sample: Option<Vec<Tensor>>,
        launcher: Option<Arc<Launcher>>,
        serve: impl FnOnce(&Arc<ModelQueue>, &mut Executor) + Send + 'static,
    ) -> Result<()> {
        let Label { name, fingerprint, run_timeout, .. } = &*self.queue.label;
        let patience = run_timeout.unwrap_or_default().max(TIME_TO_WARM_UP);
        match self.spawn(sample, launcher, serve)?.recv_timeout(patience) {
            Err(mpsc::RecvTimeoutError::Timeout) => crate::fatal::die(
                &format!("model {name:?} hung in its warm-up"),
                Some(*fingerprint),
            ),
            outcome => outcome.map_err(|_| error!(ModelError, "the engine failed to start"))?,
        }
    }

    /// The queue must be closed.
    pub fn join(&self) {
        let next = || self.threads.lock().pop();
        std::iter::from_fn(next).for_each(|thread| _ = thread.join());
    }

    fn spawn(
        &self,
        sample: Option<Vec<Tensor>>,
        launcher: Option<Arc<Launcher>>,
        serve: impl FnOnce(&Arc<ModelQueue>, &mut Executor) + Send + 'static,
    ) -> Result<mpsc::Receiver<Result<()>>> {
        let (queue, (ready, is_ready)) = (self.queue.clone(), mpsc::channel());
        let (instance, fallbacks) = (self.instance.clone(), self.fallbacks.clone());
        let work = move || match Executor::of(&instance, &queue.plan, &fallbacks, launcher) {
            Ok(mut executor) => {
                if let Some(sample) = sample {
                    let bytes = sample.iter().map(|input| input.data.len()).sum();
                    executor.warm_up(&sample).into_iter().for_each(|time| queue.learn(bytes, time));
                }
                let _ = ready.send(Ok(()));
                serve(&queue, &mut executor);
            }
            Err(error) => _ = ready.send(Err(error)),
        };
        let thread = thread::Builder::new().name("engine".into()).spawn(work);
        self.threads.lock().push(thread.map_err(cannot_start)?);
        self.queue.engines.fetch_add(1, Relaxed);
        Ok(is_ready)
    }

    fn review(self: Arc<Self>) {
        let (mut state, id) = (self.queue.device.state.lock(), self.queue.id);
        let (now, engines) = (Instant::now(), self.queue.engines.load(Relaxed));
        *self.review.lock() = None;
        let needed = state.scheduler.needs_engine_at(id, engines).filter(|_| engines < self.most);
        let unused = state.scheduler.take_threads_to_close(id, now);
        let again = state.scheduler.has_threads_to_spare(id).then(|| now + REVIEW_INTERVAL);
        drop(state);
        // Without a further thread, the queue waits for those that it has.
        needed.filter(|&due| due <= now).map(|_| self.spawn(None, None, serve));
        if let Some(threads) = unused {
            let model = self.instance.model.clone();
            in_background(move || model.thread_counts().iter().for_each(|it| it.close(threads)));
        }
        if let Some(due) = needed.filter(|&due| due > now).into_iter().chain(again).min() {
            self.review_at(due);
        }
    }

    fn open(&self, threads: usize) -> Option<Result<()>> {
        let (counts, reopen) = self.instance.model.thread_counts().zip(self.reopen.as_ref())?;
        Some(reopen().and_then(|model| counts.open(&model, threads)))
    }
}

impl Scaler for EngineThreads {
    fn review_at(self: Arc<Self>, due: Instant) {
        let mut review = self.review.lock();
        let is_of_use = self.queue.engines.load(Relaxed) < self.most || due > Instant::now();
        if is_of_use && review.as_ref().is_none_or(|alarm| due < alarm.due()) {
            let this = Arc::downgrade(&self);
            *review = Some(Alarm::at(due, move |_| _ = this.upgrade().map(Self::review)));
        }
    }

    fn open_with(self: Arc<Self>, threads: usize) {
        in_background(move || match self.open(threads) {
            Some(Ok(())) => {
                let (queue, now) = (&self.queue, Instant::now());
                queue.device.state.lock().scheduler.note_opened(queue.id, threads, now);
                self.review_at(now + REVIEW_INTERVAL);
            }
            Some(Err(error)) => {
                let (model, cause) = (&self.queue.label.name, error.message());
                tracing::warn!(model, "its runs cannot be tried with {threads} threads: {cause}");
            }
            None => {}
        });
    }
}

/// Without a thread, the model stays as it is.
fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().name("tuner".into()).spawn(work);
}
