use std::ffi::c_int;
use std::{env, fs, mem, process};

use stand_in_gpu::{AccessGrant, AllocationProperties, IpcHandle, Location};

use super::*;
use crate::sharing::*;

const FIRST_DEVICE: Location = Location { kind: 1, ordinal: 0 };
const SHAREABLE: AllocationProperties =
    AllocationProperties { kind: 1, handle_type: 1, location: FIRST_DEVICE, reserved: [0; 2] };

/// Has a peer with these variables export the second half of an allocation that is full of sevens.
/// The peer stays until the child is dropped.
fn handle_from_peer(variables: &[(&str, &str)]) -> (IpcHandle, process::Child) {
    if env::var_os("IS_EXPORTER").is_some() {
        let memory = malloc();
        ok(hipMemsetAsync(memory, 7, BYTES, 0) | hipDeviceSynchronize());
        let handle = get(|out| hipIpcGetMemHandle(out, memory + BYTES / 2));
        // SAFETY: a handle is plain bytes.
        fs::write("handle", unsafe { mem::transmute::<IpcHandle, [u8; 64]>(handle) }).unwrap();
        std::io::stdin().lines().count();
        process::exit(0);
    }
    let mut peer = Scenario::peer();
    peer.env("IS_EXPORTER", "1").envs(variables.iter().copied()).stdin(process::Stdio::piped());
    let peer = peer.spawn().unwrap();
    let written = || fs::read("handle").ok()?.try_into().ok();
    eventually(|| written().is_some());
    // SAFETY: a handle is plain bytes.
    (unsafe { mem::transmute::<[u8; 64], IpcHandle>(written().unwrap()) }, peer)
}

fn open(handle: IpcHandle) -> usize {
    get(|out| hipIpcOpenMemHandle(out, handle, 1))
}

fn create() -> usize {
    get(|out| hipMemCreate(out, BYTES, Some(&SHAREABLE), 0))
}

fn map(handle: usize, bytes: usize) -> usize {
    let base = get(|out| hipMemAddressReserve(out, bytes, 0, 0, 0));
    ok(hipMemMap(base, bytes, 0, handle, 0));
    base
}

fn grant(base: usize, bytes: usize) -> Status {
    // SAFETY: there is one grant.
    unsafe { hipMemSetAccess(base, bytes, &AccessGrant { location: FIRST_DEVICE, flags: 3 }, 1) }
}

#[test]
fn an_opened_allocation_outlives_its_exporter_until_the_last_close() {
    on("7.0.2").violates("not open", || {
        let (handle, mut peer) = handle_from_peer(&[]);
        fails(hipIpcOpenMemHandle(unused(), handle, 0), Error::InvalidValue);
        let base = open(handle);
        assert_eq!(open(handle), base);
        assert_eq!(get(|out| hipMemGetAddressRange(out, unused(), base)), base);
        peer.kill().and(peer.wait()).unwrap();
        ok(hipIpcCloseMemHandle(base));
        assert_eq!((read(base, 0), bytes_in_use()), (7, BYTES));
        ok(hipIpcCloseMemHandle(base));
        assert_eq!((details("device_sync").len(), bytes_in_use()), (3, 0));
        fails(hipIpcOpenMemHandle(unused(), handle, 1), Error::InvalidDevicePointer);
        hipIpcCloseMemHandle(base);
    });
}

#[test]
fn the_log_says_whose_memory_a_launch_or_a_copy_got() {
    on("7.1.1").passes(|| {
        let (handle, peer) = handle_from_peer(&[]);
        let (machine, base) = (GPU.machine(), open(handle));
        let in_peer = machine.events_at("fill")[0].pointers[0];
        let exported = machine.place_of(peer.id(), in_peer).unwrap();
        assert_eq!((exported.owner, exported.offset), (peer.id(), 0));
        assert_eq!(machine.place_of(peer.id(), in_peer + BYTES), None);
        ok(increment(base, 0));
        read(base + 9, 0);
        assert_eq!(machine.events_at("launch")[0].places, [Some(exported)]);
        assert_eq!(machine.events_at("copy")[0].places, [None, Some(exported.plus(9))]);
    });
}

#[test]
fn a_forged_size_is_believed() {
    on("7.0.2").violates("past the end", || {
        let (mut handle, _peer) = handle_from_peer(&[]);
        handle.bytes *= 2;
        let base = open(handle);
        assert_eq!(get(|out| hipMemGetAddressRange(unused(), out, base)), 2 * BYTES);
        increment(base + 1, 0);
    });
}

#[test]
fn opening_depends_on_pid_mode_and_network() {
    let opens = |variables: &[_]| {
        let (handle, _peer) = handle_from_peer(variables);
        hipIpcOpenMemHandle(unused(), handle, 1)
    };
    let (dma_buf, apart) = ([("HSA_ENABLE_IPC_MODE_LEGACY", "0")], [("STAND_IN_NETWORK", "other")]);
    on("7.0.2").with("STAND_IN_PID", "1").passes(|| fails(opens(&[]), Error::InvalidContext));
    on("6.2.0").passes(|| ok(opens(&dma_buf)));
    on("7.0.2").passes(|| fails(opens(&dma_buf), Error::InvalidDevicePointer));
    on("7.0.2").passes(|| ok(opens(&apart)));
    on("7.2.0").passes(|| ok(opens(&dma_buf)));
    on("7.2.0").passes(|| {
        fails(opens(&apart), Error::InvalidDevicePointer);
        assert_eq!(details("ipc_open"), ["unreachable"]);
    });
    on("7.0.2").with("STAND_IN_MAINLINE_KERNEL", "1").passes(|| {
        fails(hipIpcGetMemHandle(unused(), malloc()), Error::InvalidValue);
    });
}

#[test]
fn exported_memory_leaks_in_7_2() {
    for (rocm, left) in [("7.1.1", 0), ("7.2.0", BYTES)] {
        on(rocm).passes(|| {
            let memory = malloc();
            ok(hipIpcGetMemHandle(unused(), memory) | hipFree(memory));
            assert_eq!(bytes_in_use(), left);
        });
    }
}

#[test]
fn released_virtual_memory_leaks_in_6_2_and_early_in_6_4() {
    for (rocm, left) in [("6.2.4", BYTES), ("6.3.3", 0), ("6.4.1", BYTES), ("6.4.2", 0)] {
        on(rocm).passes(|| {
            ok(hipMemRelease(create()));
            assert_eq!(bytes_in_use(), left);
        });
    }
}

#[test]
fn a_descriptor_goes_by_pointer_until_7_1() {
    let export = |handle| get(|out| hipMemExportToShareableHandle(out, handle, 1, 0));
    // SAFETY: the argument is a descriptor, or points to one.
    let import =
        |out: Out<usize>, shared| unsafe { hipMemImportFromShareableHandle(out, shared, 1) };
    let by_value = |fd: &c_int| *fd as usize;
    let by_pointer = |fd: &c_int| fd as *const c_int as usize;
    let share = |pass: fn(&c_int) -> usize| {
        let handle = create();
        let (fd, base) = (export(handle), map(handle, BYTES));
        ok(grant(base, BYTES) | increment(base, 0) | hipDeviceSynchronize());
        ok(hipMemUnmap(base, BYTES) | hipMemAddressFree(base, BYTES) | hipMemRelease(handle));
        assert_eq!(bytes_in_use(), BYTES);
        let base = map(get(|out| import(out, pass(&fd))), BYTES);
        ok(grant(base, BYTES));
        assert_eq!(read(base, 0), 0);
    };
    on("7.0.2").passes(|| share(by_pointer));
    on("7.0.2").violates("pointer to the descriptor", || share(by_value));
    on("7.1.1").passes(|| share(by_value));
    on("7.1.1")
        .passes(|| fails(import(unused(), by_pointer(&export(create()))), Error::InvalidValue));
}

#[test]
fn mapping_fails_silently_and_unmapping_does_not_wait() {
    let map_too_much = || {
        let base = map(create(), 2 * BYTES);
        fails(grant(base, 2 * BYTES), Error::InvalidValue);
        fails(hipMemUnmap(base, 2 * BYTES), Error::InvalidValue);
    };
    on("7.1.1").passes(map_too_much);
    on("6.2.0").violates("not mapped", map_too_much);
    on("7.1.1").violates("no such access", || _ = increment(map(create(), BYTES), 0));
    on("7.1.1").violates("queued kernel increment", || {
        let base = map(create(), BYTES);
        ok(grant(base, BYTES) | increment(base, stream()) | hipMemUnmap(base, BYTES));
    });
    Scenario::on(Spec { has_virtual_memory: false, ..Spec::new("7.1.1", 1) }).passes(|| {
        fails(hipMemAddressReserve(unused(), BYTES, 0, 0, 0), Error::OutOfMemory);
        fails(hipMemCreate(unused(), BYTES, Some(&SHAREABLE), 0), Error::OutOfMemory);
    });
}
