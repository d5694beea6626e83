//! The processor's switch for taking denormal numbers as zero. ONNX Runtime sets it on a session's
//! own threads, and leaves it set on whichever thread opened the process's first session.

use std::arch::asm;

/// MXCSR's bits for flush-to-zero and denormals-are-zero.
const AS_ZERO: u32 = 0x8040;

/// `call` must only call the library, since Rust's own arithmetic assumes the default.
pub fn with<T>(as_zero: bool, call: impl FnOnce() -> T) -> T {
    if !as_zero {
        return call();
    }
    let mut before = 0_u32;
    // SAFETY: it writes four bytes to a valid place.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut before, options(nostack)) };
    set(before | AS_ZERO);
    let result = call();
    set(before);
    result
}

fn set(state: u32) {
    // SAFETY: no reserved bit is set, and it changes only how this thread rounds.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const state, options(nostack, readonly)) };
}
