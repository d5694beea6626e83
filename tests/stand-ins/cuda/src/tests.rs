//! Where CUDA differs from HIP. The stand-in for HIP tests what they share.

use std::mem::MaybeUninit;
use std::sync::mpsc::{self, Sender};
use std::thread;

use stand_in_gpu::{AllocationProperties, Error, Location, Out, Status};
use stand_in_machine::{Action, Machine, Rule, Scenario, Spec};

use crate::cuInit;
use crate::device::*;
use crate::graphs::*;
use crate::memory::*;
use crate::sharing::*;
use crate::streams::*;

/// The oldest release, to show that its quirks do not reach CUDA.
fn scenario() -> Scenario {
    Scenario::on(Spec::new("6.2.0", 1))
}

#[track_caller]
fn get<T>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut out = MaybeUninit::uninit();
    assert_eq!(call(Some(&mut out)), 0);
    // SAFETY: a call that succeeds has written its result.
    unsafe { out.assume_init() }
}

fn start() {
    assert_eq!(cuInit(0) | cuCtxSetCurrent(get(|out| cuDevicePrimaryCtxRetain(out, 0))), 0);
}

#[test]
fn each_thread_needs_a_context() {
    scenario().passes(|| {
        assert_eq!(cuCtxSynchronize(), Error::NotInitialized as Status);
        start();
        assert_eq!(cuCtxSynchronize(), 0);
        let elsewhere = thread::spawn(|| cuCtxSynchronize()).join().unwrap();
        assert_eq!(elsewhere, Error::InvalidContext as Status);
    });
}

#[test]
fn rows_are_copied_from_their_corner() {
    scenario().passes(|| {
        start();
        let (memory, mut host) = (get(|out| cuMemAlloc_v2(out, 8)), [0u8; 4]);
        assert_eq!(cuMemsetD8Async(memory + 6, 7, 1, 0), 0);
        let from = Side { kind: 2, on_device: memory, x: 2, pitch: 4, ..Side::default() };
        let to = Side { kind: 1, on_host: host.as_mut_ptr() as usize, pitch: 2, ..Side::default() };
        let copy = Copy2d { from, to, width: 2, height: 2 };
        // SAFETY: `host` holds two such rows, and a copy to pageable memory is done on return.
        assert_eq!(unsafe { cuMemcpy2DAsync_v2(Some(&copy), 0) }, 0);
        assert_eq!(host, [0xff, 0xff, 7, 0xff]);
    });
}

#[test]
fn an_event_waits_for_the_work_before_it_and_no_more() {
    scenario().passes(|| {
        start();
        let (memory, stream) =
            (get(|out| cuMemAlloc_v2(out, 8)), get(|out| cuStreamCreate(out, 1)));
        let event = get(|out| cuEventCreate(out, 2));
        assert_eq!(cuMemsetD8Async(memory, 1, 8, stream) | cuEventRecord(event, stream), 0);
        assert_eq!(cuMemsetD8Async(memory, 2, 8, stream) | cuEventSynchronize(event), 0);
        assert_eq!(Machine::current().events_at("fill_runs").len(), 1);
        assert_eq!(cuEventDestroy_v2(event), 0);
    });
}

#[test]
fn a_callback_is_told_of_a_fault() {
    extern "C" fn report(_: usize, status: Status, sender: usize) {
        // SAFETY: the test has given up this box.
        unsafe { Box::from_raw(sender as *mut Sender<Status>) }.send(status).unwrap();
    }
    scenario().passes(|| {
        start();
        let _rule = Machine::current().inject(Rule::new("fill_runs", Action::Fail));
        let (sender, receiver) = mpsc::channel::<Status>();
        let sender = Box::into_raw(Box::new(sender)) as usize;
        assert_eq!(cuMemsetD8Async(get(|out| cuMemAlloc_v2(out, 8)), 0, 8, 0), 0);
        assert_eq!(cuStreamAddCallback(0, Some(report), sender, 0), 0);
        assert_eq!(receiver.recv(), Ok(Error::IllegalAddress as Status));
    });
}

#[test]
fn a_descriptor_goes_by_value_and_a_bad_mapping_is_refused() {
    scenario().passes(|| {
        start();
        let location = Location { kind: 1, ordinal: 0 };
        let properties =
            AllocationProperties { kind: 1, handle_type: 1, location, reserved: [0; 2] };
        let bytes = get(|out| cuMemGetAllocationGranularity(out, Some(&properties), 0));
        let made = get(|out| cuMemCreate(out, bytes, Some(&properties), 0));
        let fd = get(|out| cuMemExportToShareableHandle(out, made, 1, 0));
        let imported = get(|out| cuMemImportFromShareableHandle(out, fd as usize, 1));
        let base = get(|out| cuMemAddressReserve(out, 2 * bytes, 0, 0, 0));
        assert_eq!(cuMemMap(base, 2 * bytes, 0, imported, 0), Error::InvalidValue as Status);
        assert_eq!((bytes, cuMemMap(base, bytes, 0, imported, 0)), (2 << 20, 0));
    });
}

fn capture(stream: usize, work: impl FnOnce() -> Status) -> usize {
    assert_eq!(cuStreamBeginCapture_v2(stream, 1) | work(), 0);
    get(|out| cuStreamEndCapture(stream, out))
}

#[test]
fn a_captured_copy_tells_its_ends() {
    scenario().passes(|| {
        start();
        let (memory, stream) =
            (get(|out| cuMemAlloc_v2(out, 8)), get(|out| cuStreamCreate(out, 1)));
        let pageable = [0u8; 8];
        let pageable = pageable.as_ptr() as usize;
        // SAFETY: the graph is never launched.
        let graph = capture(stream, || unsafe {
            cuMemsetD8Async(memory, 0, 8, stream) | cuMemcpyAsync(memory, pageable, 8, stream)
        });
        let (mut nodes, mut count) = ([0; 3], 3);
        // SAFETY: there is room for three.
        assert_eq!(unsafe { cuGraphGetNodes(graph, nodes.as_mut_ptr(), Some(&mut count)) }, 0);
        let kind = |&node: &usize| get(|out| cuGraphNodeGetType(node, out));
        assert_eq!(nodes[..count].iter().map(kind).collect::<Vec<_>>(), [2, 1]);

        let copy = get(|out| cuGraphMemcpyNodeGetParams(nodes[1], out));
        assert_eq!((copy.to.on_device, copy.from.on_device), (memory, pageable));
        let pinned = get(|out| cuMemHostAlloc(out, 8, 0));
        assert_eq!([pinned, memory].map(|at| get(|out| cuPointerGetAttribute(out, 2, at))), [1, 2]);
        let unknown = cuPointerGetAttribute(Some(&mut MaybeUninit::uninit()), 2, pageable);
        assert_eq!(unknown, Error::InvalidValue as Status);
    });
}

#[test]
fn a_spoiled_capture_frees_its_stream_and_a_graphs_launches_take_turns() {
    scenario().passes(|| {
        start();
        let memory = get(|out| cuMemAlloc_v2(out, 8));
        let [first, second] = [(); 2].map(|()| get(|out| cuStreamCreate(out, 1)));
        assert_eq!(cuStreamBeginCapture_v2(first, 1), 0);
        assert_eq!(cuStreamSynchronize(first), Error::CaptureUnsupported as Status);
        let ended = cuStreamEndCapture(first, Some(&mut MaybeUninit::uninit()));
        assert_eq!((ended, cuStreamSynchronize(first)), (Error::CaptureInvalidated as Status, 0));

        let graph = capture(first, || cuMemsetD8Async(memory, 0, 8, first));
        let graph = get(|out| cuGraphInstantiateWithFlags(out, graph, 0));
        assert_eq!(cuGraphLaunch(graph, first) | cuGraphLaunch(graph, second), 0);
        assert_eq!(cuStreamSynchronize(second), 0);
        assert_eq!(Machine::current().events_at("fill_runs").len(), 2);
    });
}
