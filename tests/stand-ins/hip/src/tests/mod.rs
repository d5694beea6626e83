//! Shows that each quirk and each check fires. Every machine here has two GPUs.

mod captures;
mod device;
mod graphs;
mod kernels;
mod memory;
mod sharing;
mod signals;
mod streams;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};
use std::{slice, thread};

use stand_in_gpu::{Error, Out, Status};
use stand_in_machine::{Action, ActiveRule, Buffer, Rule, Scenario, Spec};

use crate::GPU;
use crate::device::*;
use crate::graphs::*;
use crate::kernels::stand_in_launch;
use crate::memory::*;
use crate::streams::*;

const BYTES: usize = 4096;
const THREAD_LOCAL: u32 = 1;

fn on(rocm: &str) -> Scenario {
    Scenario::on(Spec::new(rocm, 2))
}

#[track_caller]
fn ok(status: Status) {
    assert_eq!(status, 0);
}

#[track_caller]
fn fails(status: Status, error: Error) {
    assert_eq!(status, error as Status);
}

#[track_caller]
fn get<T>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut out = MaybeUninit::uninit();
    ok(call(Some(&mut out)));
    // SAFETY: a call that succeeds has written its result.
    unsafe { out.assume_init() }
}

fn unused<T>() -> Out<'static, T> {
    Some(Box::leak(Box::new_uninit()))
}

fn malloc() -> usize {
    get(|out| hipMalloc(out, BYTES))
}

fn host_malloc() -> usize {
    get(|out| hipHostMalloc(out, BYTES, 0))
}

fn stream() -> usize {
    get(|out| hipStreamCreateWithFlags(out, 1))
}

fn event() -> usize {
    get(|out| hipEventCreateWithFlags(out, 2))
}

extern "C" fn do_nothing(_: usize, _: Status, _: usize) {}

/// Gives the executable graph of what `work` adds to the stream.
#[track_caller]
fn capture(stream: usize, work: impl FnOnce() -> Status) -> usize {
    ok(hipStreamBeginCapture(stream, THREAD_LOCAL) | work());
    let graph = get(|out| hipStreamEndCapture(stream, out));
    let executable = get(|out| hipGraphInstantiateWithFlags(out, graph, 0));
    ok(hipGraphDestroy(graph));
    executable
}

fn bytes_in_use() -> usize {
    (4 << 30) - get(|free| hipMemGetInfo(free, unused()))
}

fn copy(to: usize, from: usize, bytes: usize, stream: usize) {
    // SAFETY: the tests keep their host memory, unless the point is that it is missed.
    ok(unsafe { hipMemcpyAsync(to, from, bytes, 4, stream) });
}

fn peek(host: usize) -> u8 {
    // SAFETY: it is the address of host memory, unless the point is that this faults.
    unsafe { (host as *const u8).read_volatile() }
}

fn read(address: usize, stream: usize) -> u8 {
    let host = host_malloc();
    copy(host, address, 1, stream);
    ok(hipStreamSynchronize(stream));
    peek(host)
}

/// Queues a kernel that adds one to each byte.
fn increment(address: usize, stream: usize) -> Status {
    extern "C" fn run(_: *mut c_void, host: *const *mut u8) {
        if !host.is_null() {
            // SAFETY: this is the one buffer that the launch names.
            let bytes = unsafe { slice::from_raw_parts_mut(*host, BYTES) };
            bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
        }
    }
    let buffer = Buffer { pointer: address as *mut c_void, bytes: BYTES, is_written: true };
    // SAFETY: there is one buffer.
    unsafe { stand_in_launch(stream, c"increment".as_ptr(), &buffer, 1, run, 0) }
}

fn inject(point: &str, action: Action) -> ActiveRule {
    GPU.machine().inject(Rule::new(point, action))
}

fn details(point: &str) -> Vec<String> {
    GPU.machine().events_at(point).into_iter().map(|event| event.detail).collect()
}

fn eventually(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !is_so() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(1));
    }
}
