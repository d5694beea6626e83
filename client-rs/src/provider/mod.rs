//! A function of this process, served as a model.

mod batch;
mod channel;
mod keeping;
mod offer;
mod tensor;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use litemap::LiteMap;
use pillion_memory::sync::Mutex;
use pillion_protocol::{Error, ErrorKind, Result, body, error, fail, wire};

pub use self::batch::Batch;
use self::channel::{Channel, Task};
pub use self::offer::Offer;
pub use self::tensor::BatchTensor;
use crate::Client;
use crate::errors::{cannot_poll, device_error};
use crate::event_fd::EventFd;
use crate::link::{Control, Reply};

/// What a provider's function gives. Its error goes to the caller: as `InvalidRequest` if it is an
/// [`Error`] of that kind, and else as `ModelError`.
pub type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An offer to run a model, which stands until this is dropped. It works on one batch at a time:
/// for more, offer the same name again, in this process or another.
pub struct Provider {
    client: Client,
    name: String,
    offer: Offer,
    /// `None` once it has been withdrawn or lost.
    channel: Mutex<Option<Channel>>,
    is_stopped: AtomicBool,
    stop: EventFd,
}

/// What the loop of a provider calls.
trait Work {
    /// Gives whether there are outputs.
    fn run(&mut self, stream: u64, resumes: bool, batch: &Batch<'_>) -> Outcome<bool>;

    /// Of one stream, or of all.
    fn close(&mut self, _stream: Option<u64>) {}
}

struct Batches<F>(F);

struct Streams<Open, Next> {
    open: Open,
    generators: LiteMap<u64, Next>,
}

impl Client {
    /// Offers to run a model called `name`. Requests wait until the provider serves.
    pub fn provide(&self, name: &str, offer: &Offer) -> Result<Provider> {
        let stop = EventFd::new().map_err(cannot_poll)?;
        let (channel, is_stopped) = Default::default();
        let (client, name, offer) = (self.clone(), name.to_owned(), offer.clone());
        let provider = Provider { client, name, offer, channel, is_stopped, stop };
        *provider.channel.lock() = Some(provider.open_channel()?);
        Ok(provider)
    }
}

impl Provider {
    /// Calls `function` for each batch until [`Provider::stop`]. After an error or a panic, each
    /// request of that batch is tried alone, so that only the one at fault fails.
    ///
    /// If the daemon goes, the offer is made again. This fails if that cannot be done within the
    /// client's timeout, and with `NotFound` if the model is unloaded.
    pub fn serve(&self, function: impl FnMut(&Batch<'_>) -> Outcome) -> Result<()> {
        self.work(false, &mut Batches(function))
    }

    /// [`Provider::serve`] for an offer that streams. `open` gets each request's inputs, and gives
    /// its generator. That is called whenever the reader has room: it writes one part's outputs and
    /// gives true, or gives false at the end. It is dropped when the stream ends for any reason.
    /// Streams take turns, so one whose reader has stalled holds up no other.
    pub fn serve_streams<Next: FnMut(&Batch<'_>) -> Outcome<bool>>(
        &self,
        open: impl FnMut(&Batch<'_>) -> Outcome<Next>,
    ) -> Result<()> {
        self.work(true, &mut Streams { open, generators: LiteMap::new() })
    }

    /// Has serving return once the present batch is answered, and withdraws the offer. Any thread
    /// or signal handler may call it.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        if !self.client.link.epoch.is_inherited() {
            self.stop.signal();
        }
    }

    fn work(&self, streams: bool, work: &mut dyn Work) -> Result<()> {
        self.client.link.check_own()?;
        if streams != self.offer.streams {
            let verb = if self.offer.streams { "streams" } else { "does not stream" };
            fail!(InvalidRequest, "the offer of {:?} {verb}, so serve it that way", self.name);
        }
        let Some(mut slot) = self.channel.try_lock() else {
            fail!(
                InvalidRequest,
                "{:?} is being served; offer it again for another thread",
                self.name
            );
        };
        while !self.is_stopped.load(Relaxed) {
            let Some(channel) = &mut *slot else {
                // The first try may go to a connection whose loss has not been noticed yet.
                let again = |error: Error| match error.kind() {
                    ErrorKind::Unavailable => self.open_channel(),
                    _ => Err(error),
                };
                *slot = Some(self.open_channel().or_else(again)?);
                continue;
            };
            if let Err(error) = self.handle_message(channel, work) {
                *slot = None;
                close(work, None);
                if error.kind() != ErrorKind::Unavailable {
                    return Err(error);
                }
            }
        }
        self.withdraw(slot.take());
        Ok(())
    }

    fn handle_message(&self, channel: &mut Channel, work: &mut dyn Work) -> Result<()> {
        let task = channel.next_task(&self.stop)?;
        let outcome = task.map_or(Ok(()), |task| answer(channel, task, work));
        channel.closed.drain(..).for_each(|stream| close(work, Some(stream)));
        outcome
    }

    fn open_channel(&self) -> Result<Channel> {
        let offer = Control::Provide(self.name.clone(), Box::new(self.offer.clone()));
        match self.client.ask(offer)?.wait()? {
            Reply::Channel(socket) => {
                Ok(Channel::new(socket, self.offer.device.as_ref().map(|device| device.0)))
            }
            other => other.unexpected(),
        }
    }

    /// The daemon then knows that any task which it has sent meanwhile was not started.
    fn withdraw(&self, channel: Option<Channel>) {
        let Some(mut channel) = channel else { return };
        if self.client.link.epoch.is_inherited() {
            return std::mem::forget(channel);
        }
        let _ = channel.send(0, |builder| {
            body!(builder, Unload, UnloadArgs { name: Some(builder.create_string(&self.name)) })
        });
    }
}

fn answer(channel: &mut Channel, task: Task, work: &mut dyn Work) -> Result<()> {
    let (Task { id, stream, resumes, mut inputs, rows, parameters }, gpu) = (task, channel.gpu);
    let lent = channel.lend(&mut inputs);
    let batch = Batch::new(channel, inputs, rows, parameters);
    let outcome = lent.and_then(|()| guarded(|| work.run(stream, resumes, &batch)));
    let finished = gpu.map_or(Ok(()), |gpu| gpu.wait_for_all().map_err(device_error));
    let outputs = batch.into_outputs();
    channel.recall()?;
    match finished.and(outcome) {
        Ok(true) => channel.send(id, |builder| batch::encode_reply(builder, &outputs)),
        Ok(false) => channel.send(id, |builder| body!(builder, Done, DoneArgs {})),
        Err(error) => channel.send(id, |builder| wire::Failure::encode(builder, &error)),
    }
}

/// Nobody is left to hear of a generator's panic.
fn close(work: &mut dyn Work, stream: Option<u64>) {
    let _ = panic::catch_unwind(AssertUnwindSafe(|| work.close(stream)));
}

fn guarded<T>(call: impl FnOnce() -> Outcome<T>) -> Result<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(call)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or_default();
        error!(ModelError, "it panicked: {text}")
    })?;
    outcome.map_err(|cause| match cause.downcast() {
        Ok(error) => *error,
        Err(cause) => error!(ModelError, "{cause}"),
    })
}

impl<F: FnMut(&Batch<'_>) -> Outcome> Work for Batches<F> {
    fn run(&mut self, _: u64, _: bool, batch: &Batch<'_>) -> Outcome<bool> {
        self.0(batch).map(|()| true)
    }
}

impl<Open, Next> Work for Streams<Open, Next>
where
    Open: FnMut(&Batch<'_>) -> Outcome<Next>,
    Next: FnMut(&Batch<'_>) -> Outcome<bool>,
{
    fn run(&mut self, stream: u64, resumes: bool, batch: &Batch<'_>) -> Outcome<bool> {
        let mut next = match self.generators.remove(&stream) {
            Some(next) => next,
            None if resumes => return Ok(false),
            None => (self.open)(batch)?,
        };
        let has_part = next(batch)?;
        if has_part {
            self.generators.insert(stream, next);
        }
        Ok(has_part)
    }

    fn close(&mut self, stream: Option<u64>) {
        match stream {
            Some(stream) => drop(self.generators.remove(&stream)),
            None => self.generators.clear(),
        }
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        self.withdraw(self.channel.try_lock().and_then(|mut channel| channel.take()));
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Provider({:?})", self.name)
    }
}
