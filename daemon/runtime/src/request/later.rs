//! Keeps what follows from an answer out of the locks under which that answer was given.
//!
//! A request is answered wherever its last owner drops it. If its caller is a pipeline, the next
//! step then has to find its model and join a queue.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::marker::PhantomData;

thread_local! {
    static IS_HELD: Cell<bool> = const { Cell::new(false) };
    static HAS_WORK: Cell<bool> = const { Cell::new(false) };
    static WORK: RefCell<VecDeque<Box<dyn FnOnce()>>> = RefCell::default();
}

/// While it lives, this thread's work waits. Make it before taking the lock, so that it goes last.
pub struct Hold {
    is_outermost: bool,
    _on_one_thread: PhantomData<*const ()>,
}

pub fn hold() -> Hold {
    Hold { is_outermost: !IS_HELD.replace(true), _on_one_thread: PhantomData }
}

/// On this thread, as soon as nothing holds it back. No work is ever started inside other work.
pub fn run(work: impl FnOnce() + 'static) {
    let hold = hold();
    if hold.is_outermost {
        return work();
    }
    WORK.with_borrow_mut(|queue| queue.push_back(Box::new(work)));
    HAS_WORK.set(true);
}

impl Drop for Hold {
    fn drop(&mut self) {
        /// Even a panic in the work must not leave the thread held for ever.
        struct Release;
        impl Drop for Release {
            fn drop(&mut self) {
                IS_HELD.set(false);
            }
        }
        let Some(_release) = self.is_outermost.then(|| Release) else { return };
        while HAS_WORK.get() {
            match WORK.with_borrow_mut(VecDeque::pop_front) {
                Some(work) => work(),
                None => HAS_WORK.set(false),
            }
        }
    }
}
