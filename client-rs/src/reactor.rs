//! Lets a tokio runtime drive a connection, through its one descriptor.

use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use pillion_protocol::{Result, error};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{self, Handle};

use crate::call::Call;
use crate::link::{Event, Link, Poller, Reply};

/// Each runtime that awaits a call gets its own, since any other may stop or stand still.
struct Driver {
    poller: Option<AsyncFd<Arc<Poller>>>,
    link: Weak<Link>,
    runtime: runtime::Id,
}

impl Driver {
    fn start(link: &Arc<Link>) -> Result<()> {
        let handle = Handle::try_current()
            .map_err(|_| error!(InvalidRequest, "a call can only be awaited in a tokio runtime"))?;
        let mut runtimes = link.runtimes.lock();
        if !runtimes.contains(&handle.id()) {
            let poller = link.poller()?.clone();
            // SAFETY: a poller owns its descriptor, and never changes it.
            let poller = unsafe { AsyncFd::register_with_interest(poller, Interest::READABLE) }
                .map_err(|cause| error!(Unavailable, "cannot watch the connection: {cause}"))?;
            runtimes.push(handle.id());
            drop(runtimes);
            let link = Arc::downgrade(link);
            handle.spawn(Self { poller: Some(poller), link, runtime: handle.id() }.run());
        }
        Ok(())
    }

    async fn run(self) -> Option<()> {
        loop {
            self.poller.as_ref()?.readable().await.ok()?.clear_ready();
            self.link.upgrade()?.progress().ok()?;
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A runtime can watch a descriptor only once, so let go before a successor can start.
        self.poller = None;
        if let Some(link) = self.link.upgrade() {
            link.runtimes.lock().retain(|&runtime| runtime != self.runtime);
        }
    }
}

impl Future for Call {
    type Output = Result<Reply>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Event::Settled(outcome) = ready!(self.poll_event(context))? {
                return Poll::Ready(outcome);
            }
        }
    }
}

impl Call {
    pub fn poll_event(&self, context: &mut Context<'_>) -> Poll<Result<Event>> {
        self.link.check_own()?;
        self.note_wait();
        if let Some(event) = self.link.calls.lock().take_event(self.id, Some(context.waker())) {
            return Poll::Ready(Ok(event));
        }
        Driver::start(&self.link)?;
        Poll::Pending
    }
}
