//! Entries that pass a call on without knowing its signature, which lets them serve any release.

use std::arch::global_asm;

use super::watch;
use crate::real;

/// More than twice the entries of any release so far.
pub const SLOTS: usize = 1024;
const STRIDE: usize = 16;

/// Jumps to the real entry, which is read only then: an older release has fewer.
pub fn forwarding(slot: usize) -> usize {
    (&raw const pillion_forwarding).addr() + slot * STRIDE
}

/// Shows the arguments in registers to [`watch::before`], and jumps to where that says.
pub fn watching(slot: usize) -> usize {
    (&raw const pillion_watching).addr() + slot * STRIDE
}

unsafe extern "C" {
    static pillion_forwarding: u8;
    static pillion_watching: u8;
}

// In the System V ABI, r11 holds no argument and need not be kept. The stack is left as it came.
global_asm!(
    ".pushsection .text.pillion_trampolines, \"ax\", @progbits",
    ".globl pillion_forwarding, pillion_watching",
    ".hidden pillion_forwarding, pillion_watching",
    ".balign {stride}",
    "pillion_forwarding:",
    ".set .Lslot, 0",
    ".rept {slots}",
    "    movq {table}(%rip), %r11",
    "    jmpq *8*.Lslot(%r11)",
    "    .balign {stride}",
    "    .set .Lslot, .Lslot + 1",
    ".endr",
    "pillion_watching:",
    ".set .Lslot, 0",
    ".rept {slots}",
    "    movl $.Lslot, %r11d",
    "    jmp 1f",
    "    .balign {stride}",
    "    .set .Lslot, .Lslot + 1",
    ".endr",
    "1:  subq $136, %rsp",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "    movups %xmm\\n, 16*\\n(%rsp)",
    ".endr",
    ".irp register, r9, r8, rcx, rdx, rsi, rdi",
    "    pushq %\\register",
    ".endr",
    "    movq %r11, %rdi",
    "    movq %rsp, %rsi",
    "    callq {before}",
    ".irp register, rdi, rsi, rdx, rcx, r8, r9",
    "    popq %\\register",
    ".endr",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "    movups 16*\\n(%rsp), %xmm\\n",
    ".endr",
    "    addq $136, %rsp",
    "    jmpq *%rax",
    ".popsection",
    slots = const SLOTS,
    stride = const STRIDE,
    table = sym real::TABLE,
    before = sym watch::before,
    options(att_syntax),
);
