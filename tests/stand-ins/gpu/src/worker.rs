//! The thread behind each stream.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{process, ptr, thread};

use parking_lot::MutexGuard;
use stand_in_machine::Event;

use crate::access::{Access, Place};
use crate::clock::Clock;
use crate::operation::Action;
use crate::{Gpu, Result, State, pages};

thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

pub fn is_this_thread() -> bool {
    IS_WORKER.get()
}

pub struct Work {
    pub name: String,
    pub accesses: Vec<Access>,
    pub after: Clock,
    /// Taken when it starts.
    pub job: Option<Job>,
}

pub enum Job {
    OnDevice { announcement: Box<Event>, action: Action, is_replayed: bool },
    Callback(Box<dyn FnOnce(Result) + Send>),
}

impl Gpu {
    pub(crate) fn start_worker(&'static self, stream: usize, device: usize) {
        // Kernels may be whole models on a CPU engine.
        let builder =
            thread::Builder::new().name(format!("gpu{device}-stream")).stack_size(8 << 20);
        builder.spawn(move || self.work(stream)).unwrap();
    }

    fn work(&self, name: usize) {
        IS_WORKER.set(true);
        let mut state = self.state.lock();
        loop {
            if let Some((job, accesses)) = take_next(&mut state, name) {
                let signal = MutexGuard::unlocked(&mut state, move || self.run(job, &accesses));
                // Under the lock, so that whoever sees the word also finds this work finished.
                if let Some((address, value)) = signal {
                    // SAFETY: the word is aligned, and in memory that the queued work still holds.
                    unsafe { AtomicU32::from_ptr(address as _) }.store(value, Ordering::Release);
                }
                let stream = state.stream(name);
                stream.queue.pop_front();
                stream.finished += 1;
                self.progress.notify_all();
            } else if state.stream(name).is_destroyed && state.stream(name).queue.is_empty() {
                state.streams.remove(&name);
                return;
            } else {
                self.progress.wait(&mut state);
            }
        }
    }

    /// Returns the address and value of a signal that is due.
    fn run(&self, job: Job, accesses: &[Access]) -> Option<(usize, u32)> {
        let (announcement, action, is_replayed) = match job {
            Job::OnDevice { announcement, action, is_replayed } => {
                (*announcement, action, is_replayed)
            }
            Job::Callback(callback) => {
                callback(self.health());
                return None;
            }
        };
        self.health().ok()?;
        if is_replayed {
            let point = "replay_node".to_owned();
            self.machine.pass(Event { point, ..announcement.clone() }).ok()?;
        }
        if self.machine.pass(announcement).is_err()
            || !accesses.iter().all(|access| self.prepare(access))
        {
            self.fault();
        }
        self.health().ok()?;
        match action {
            Action::Kernel(run) => run(accesses),
            Action::Copy => {
                for (to, from) in accesses[0].rows.each().zip(accesses[1].rows.each()) {
                    // SAFETY: device and pinned memory is checked; the caller vouched for the rest.
                    unsafe { ptr::copy(from.start as *const u8, to.start as *mut u8, to.len()) };
                }
            }
            Action::Fill(value) => {
                let rows = accesses[0].rows;
                // SAFETY: a fill's access is checked to lie in device or pinned memory.
                unsafe { (rows.start as *mut u8).write_bytes(value, rows.width) };
            }
            Action::Signal(value) => return Some((accesses[0].rows.start, value)),
        }
        None
    }

    /// False if the memory has gone from under its mapping, as when a file shrinks.
    fn prepare(&self, access: &Access) -> bool {
        let extent = access.rows.extent();
        match &access.place {
            Place::Device { block, .. } => block.fill_if_fresh(extent),
            // The CPU does this copy, and takes any signal that comes of it.
            Place::Pageable => {}
            Place::Pinned { .. } => {
                match pages::populate(extent.start, extent.len(), access.is_written) {
                    Ok(()) => {}
                    Err(error) if error.raw_os_error() == Some(libc::EFAULT) => return false,
                    Err(_) => self.machine.violation(format!(
                        "{:#x} was unmapped while queued work still used it",
                        extent.start
                    )),
                }
            }
        }
        true
    }

    fn fault(&self) {
        self.machine.log(Event::new("fault"));
        if self.is_hip_before(7, 0) {
            eprintln!("stand-in GPU: memory access fault");
            process::abort();
        }
        self.has_faulted.store(true, Ordering::SeqCst);
        // No call will demand anything from now on, so this is the last chance to discard it.
        for stream in self.state.lock().streams.values_mut() {
            stream.demanded = usize::MAX;
        }
        self.progress.notify_all();
    }
}

fn take_next(state: &mut State, name: usize) -> Option<(Job, Vec<Access>)> {
    let stream = &state.streams[&name];
    if stream.finished >= stream.demanded || !state.has_reached(&stream.queue.front()?.after) {
        return None;
    }
    let work = state.stream(name).queue.front_mut()?;
    Some((work.job.take()?, work.accesses.clone()))
}
