//! Ends the process in a state that only a new one gets out of.

use parking_lot::RwLock;

/// The exit status after a GPU fault or a hung engine.
const FAULTED: i32 = 70;

type Hook = Box<dyn Fn(&str, Option<u64>) + Send + Sync>;

static HOOKS: RwLock<Vec<Hook>> = RwLock::new(Vec::new());

/// Hooks get the arguments of [`die`], in the order in which they were added. One may block, since
/// the supervisor ends the process soon in any case.
pub fn add_hook(hook: impl Fn(&str, Option<u64>) + Send + Sync + 'static) {
    HOOKS.write().push(Box::new(hook));
}

/// `fingerprint` is that of the model at fault, if that is known.
pub fn die(reason: &str, fingerprint: Option<u64>) -> ! {
    HOOKS.read().iter().for_each(|hook| hook(reason, fingerprint));
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(FAULTED) }
}
