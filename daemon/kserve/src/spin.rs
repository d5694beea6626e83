//! Keeps a thread awake after a reply, while its callers come straight back. Waking it would take
//! longer than serving them does.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pillion_memory::spin::{Cores, Spinner};
use pillion_runtime::execute::CoresTaken;
use tokio::sync::Notify;

/// One thread's.
#[derive(Default)]
pub struct BusyPoll {
    arrivals: AtomicUsize,
    answered: Notify,
}

impl BusyPoll {
    pub async fn around<T>(
        self: Arc<Self>,
        answer: impl Future<Output = T>,
    ) -> Result<T, Infallible> {
        self.arrivals.fetch_add(1, Relaxed);
        let answer = answer.await;
        self.answered.notify_one();
        Ok(answer)
    }

    /// Never returns.
    pub async fn run(&self) {
        let mut spinner = Spinner::for_slow_peers(Cores::available());
        loop {
            self.answered.notified().await;
            if let Some(_cores) = spinner.is_worthwhile().then(CoresTaken::for_spinning).flatten() {
                let seen = self.arrivals.load(Relaxed);
                let has_news = async || {
                    tokio::task::yield_now().await;
                    self.arrivals.load(Relaxed) != seen
                };
                spinner.spin_in_a_loop(has_news).await;
            }
        }
    }
}
