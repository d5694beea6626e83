//! Who reads the sockets of a model's regular clients.
//!
//! Waking a second thread costs as much as the socket does, so the model's own threads read them
//! while they are free. While all of them compute, the reader thread stands in. With one thread
//! reading and another computing, a no-op takes three to four times a bare ping-pong.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::poller::{EventSource, Poller};
use super::ring_poller::RingPoller;
use super::timer::Timer;

/// After a batch this short, the next is expected to be over before a stand-in would be of use.
pub(super) const BRIEF: Duration = Duration::from_micros(50);
/// If it is not, the reader thread steps in after at most this long.
const GRACE: Duration = Duration::from_millis(2);

pub struct PollGroup {
    pub poller: Arc<Poller>,
    pub rings: RingPoller,
    reader: Arc<Poller>,
    /// Tells the reader thread to look whether it is needed.
    reminder: Timer,
    presence: Mutex<Presence>,
}

struct Presence {
    free_threads: usize,
    has_stand_in: bool,
    reminder_due: Option<Instant>,
}

impl PollGroup {
    /// It starts with no thread of its own, and is read by `reader` for as long as it has none.
    pub fn new(reader: &Arc<Poller>) -> io::Result<Arc<Self>> {
        let presence = Presence { free_threads: 0, has_stand_in: true, reminder_due: None };
        let poll_group = Arc::new(Self {
            poller: Poller::new()?,
            rings: RingPoller::new(),
            reader: reader.clone(),
            reminder: Timer::new()?,
            presence: Mutex::new(presence),
        });
        let source: Weak<Self> = Arc::downgrade(&poll_group);
        reader.add(poll_group.poller.as_fd(), source.clone())?;
        reader.add(poll_group.reminder.as_fd(), source)?;
        Ok(poll_group)
    }

    /// Whether nobody stands in for the next absence after one like this.
    pub fn is_brief(absence: Duration) -> bool {
        absence <= BRIEF
    }

    /// The calling thread will soon sleep on the poller.
    pub fn arrive(&self) {
        let presence = &mut *self.presence.lock();
        presence.free_threads += 1;
        self.set_stand_in(presence, false);
    }

    /// The calling thread is about to be busy, as it was for `last_absence` the time before.
    pub fn leave(&self, now: Instant, last_absence: Duration) {
        let mut presence = self.presence.lock();
        presence.free_threads -= 1;
        if presence.free_threads == 0 && Self::is_brief(last_absence) {
            if presence.reminder_due.is_none_or(|due| due < now + GRACE / 2) {
                // Under steady brief work it is put off again and again, and never goes off.
                presence.reminder_due = Some(now + GRACE);
                self.reminder.set(GRACE);
            }
            return;
        } else if presence.free_threads == 0 {
            self.set_stand_in(&mut presence, true);
        }
        drop(presence);
        self.rings.end();
    }

    /// After [`PollGroup::leave`]: the absence may be long after all. Gives whether no thread is free.
    pub fn stay_away(&self) -> bool {
        let mut presence = self.presence.lock();
        let is_needed = presence.free_threads == 0;
        if is_needed {
            self.set_stand_in(&mut presence, true);
            drop(presence);
            self.rings.end();
        }
        is_needed
    }

    fn set_stand_in(&self, presence: &mut Presence, is_needed: bool) {
        if std::mem::replace(&mut presence.has_stand_in, is_needed) != is_needed {
            self.reader.set_paused(self.poller.as_fd(), !is_needed);
        }
    }
}

impl EventSource for PollGroup {
    fn read(&self) {
        let mut presence = self.presence.lock();
        self.reminder.acknowledge();
        presence.reminder_due = None;
        drop(presence);
        if self.stay_away() {
            self.poller.read_waiting();
        }
    }
}

impl Drop for PollGroup {
    fn drop(&mut self) {
        self.reader.remove(self.poller.as_fd());
        self.reader.remove(self.reminder.as_fd());
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use super::*;

    /// Reports the name of each thread that reads a byte from it.
    struct Probe(UnixStream, mpsc::Sender<String>);

    impl EventSource for Probe {
        fn read(&self) {
            if (&self.0).read(&mut [0]).is_ok() {
                self.1.send(std::thread::current().name().unwrap().to_owned()).unwrap();
            }
        }
    }

    #[test]
    fn a_free_thread_reads_its_clients_and_the_reader_stands_in_for_a_busy_one() {
        let poll_group = PollGroup::new(&Poller::start("reader").unwrap()).unwrap();
        let ((mut client, socket), (report, readers)) =
            (UnixStream::pair().unwrap(), mpsc::channel());
        socket.set_nonblocking(true).unwrap();
        let probe = Arc::new(Probe(socket, report));
        poll_group.poller.add(probe.0.as_fd(), Arc::<Probe>::downgrade(&probe)).unwrap();
        let next_reader = || readers.recv_timeout(Duration::from_secs(60)).unwrap();

        poll_group.arrive();
        client.write_all(&[0]).unwrap();
        poll_group.poller.sleep(());
        assert_ne!(next_reader(), "reader");
        // Whether the absence was expected to be brief or not, and again after each kind.
        for last_absence in [Duration::ZERO, Duration::ZERO, Duration::MAX, Duration::ZERO] {
            poll_group.leave(Instant::now(), last_absence);
            client.write_all(&[0]).unwrap();
            assert_eq!(next_reader(), "reader");
            poll_group.arrive();
        }
    }
}
