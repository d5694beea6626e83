//! Runs a check on a thread of its own, so that a model can be served before its probe has ended.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_protocol::{Result, error, fail};

use super::check::{Check, CheckResults, Observer};
use super::check_cache::CacheEntry;
use crate::files::Contents;

/// Each slow check holds a copy of its model. Further ones wait, and then start again.
const SLOW_AT_ONCE: usize = 2;
const POLL: Duration = Duration::from_millis(50);
/// A probe that takes no CPU time is waited for this many times its haste.
const STALLED: u32 = 20;

static SLOW: AtomicUsize = AtomicUsize::new(0);

/// Dropping it ends the check.
pub struct BackgroundCheck {
    shared: Arc<Shared>,
    /// Its sender goes on after nobody listens.
    events: Mutex<mpsc::Receiver<Event>>,
    haste: Duration,
}

/// What a check is run with.
pub struct Setup {
    pub check: Check,
    pub haste: Duration,
    pub contents: Arc<Contents>,
    pub cache: Option<CacheEntry>,
    pub on_end: Box<dyn Fn() + Send>,
}

#[derive(Default)]
struct Shared {
    is_dropped: AtomicBool,
    outcome: Mutex<Option<Result<CheckResults>>>,
}

enum Event {
    Progress(String),
    Interim(CheckResults),
    Slow,
    End,
}

struct Reporter<'a> {
    setup: &'a Setup,
    shared: Arc<Shared>,
    events: mpsc::Sender<Event>,
    last: Option<CheckResults>,
    is_slow: bool,
    has_permit: bool,
}

impl BackgroundCheck {
    pub fn start(setup: Setup) -> Result<Self> {
        let (shared, (sender, events), haste) =
            (Arc::<Shared>::default(), mpsc::channel(), setup.haste);
        let own = shared.clone();
        // Its children end with the thread that started them.
        let thread = std::thread::Builder::new().name("check".into()).spawn(move || {
            let (is_slow, has_permit) = (haste.is_zero(), false);
            Reporter {
                setup: &setup,
                shared: own,
                events: sender,
                last: None,
                is_slow,
                has_permit,
            }
            .run();
        });
        thread.map_err(|cause| error!(Overloaded, "cannot start a thread: {cause}"))?;
        Ok(Self { shared, events: events.into(), haste })
    }

    /// Gives the best results that can be had in haste, or with none `so_far` the first that the
    /// model can be served by.
    pub fn wait(
        &self,
        mut so_far: Option<CheckResults>,
        observer: &mut dyn Observer,
    ) -> Result<CheckResults> {
        let (is_first, started) = (so_far.is_none(), Instant::now());
        while observer.is_wanted() {
            let event = self.events.lock().recv_timeout(POLL);
            match (event, &so_far) {
                (Ok(Event::Progress(text)), _) => observer.progress(&text),
                (Ok(Event::Interim(results)), _) if is_first => return Ok(results),
                (Ok(Event::Interim(results)), _) => so_far = Some(results),
                (Ok(Event::End) | Err(mpsc::RecvTimeoutError::Disconnected), _) => {
                    return self
                        .take_outcome()
                        .unwrap_or_else(|| Err(error!(ModelError, "the check went wrong")));
                }
                (Ok(Event::Slow), Some(results)) => return Ok(results.clone()),
                (Err(_), Some(results)) if started.elapsed() / STALLED > self.haste => {
                    return Ok(results.clone());
                }
                _ => {}
            }
        }
        fail!(Cancelled, "the load was ended")
    }

    /// Once it has ended.
    pub fn take_outcome(&self) -> Option<Result<CheckResults>> {
        self.shared.outcome.lock().take()
    }
}

impl Drop for BackgroundCheck {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, SeqCst);
    }
}

impl Reporter<'_> {
    fn run(mut self) {
        let Setup { check, haste, contents, cache, on_end } = self.setup;
        let hasty = (!self.is_slow).then(|| check.run(*haste, &mut self));
        let outcome = hasty.filter(|_| !self.is_slow || self.has_permit).unwrap_or_else(|| {
            while self.is_wanted() && !self.take_permit() {
                std::thread::sleep(4 * POLL);
            }
            check.run(Duration::ZERO, &mut self)
        });
        SLOW.fetch_sub(self.has_permit.into(), SeqCst);
        // Its children have read the files for themselves.
        let outcome = outcome.and_then(|results| contents.confirm().map(|()| results));
        cache.iter().zip(&outcome).for_each(|(entry, results)| entry.write(results));
        *self.shared.outcome.lock() = Some(outcome);
        let _ = self.events.send(Event::End);
        on_end();
    }

    fn take_permit(&mut self) -> bool {
        let take = |taken| (taken < SLOW_AT_ONCE).then_some(taken + 1);
        self.has_permit = self.has_permit || SLOW.fetch_update(SeqCst, SeqCst, take).is_ok();
        self.has_permit
    }
}

impl Observer for Reporter<'_> {
    fn progress(&mut self, text: &str) {
        let _ = self.events.send(Event::Progress(text.into()));
    }

    fn interim(&mut self, results: CheckResults) {
        let _ = self.events.send(Event::Interim(self.last.insert(results).clone()));
    }

    fn may_be_slow(&mut self) -> bool {
        let Setup { contents, cache, .. } = self.setup;
        if !std::mem::replace(&mut self.is_slow, true) {
            let _ = self.events.send(Event::Slow);
            let opened = cache.as_ref().zip(self.last.as_ref());
            opened.filter(|_| contents.confirm().is_ok()).inspect(|(entry, it)| entry.write(it));
        }
        self.take_permit()
    }

    fn is_wanted(&self) -> bool {
        !self.shared.is_dropped.load(SeqCst)
    }
}
