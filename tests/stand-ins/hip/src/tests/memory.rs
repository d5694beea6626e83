use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;

use super::*;

fn pinned_file() -> (File, usize) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(BYTES as u64).unwrap();
    let (protection, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel picks the place.
    let host = unsafe { libc::mmap(ptr::null_mut(), BYTES, protection, libc::MAP_SHARED, fd, 0) };
    ok(hipHostRegister(host as usize, BYTES, 0));
    (file, host as usize)
}

fn munmap(host: usize) {
    // SAFETY: only the stand-in knows of the mapping.
    ok(unsafe { libc::munmap(host as *mut c_void, BYTES) });
}

#[test]
fn device_memory_is_junk_counted_and_out_of_the_hosts_reach() {
    on("7.1.1").passes(|| {
        let most = get(|out| hipMalloc(out, 3 << 30));
        assert_eq!((read(most + (2 << 30), 0), bytes_in_use()), (0xff, 3 << 30));
        fails(hipMalloc(unused(), 2 << 30), Error::OutOfMemory);
        ok(hipFree(most));
        assert_eq!(bytes_in_use(), 0);
    });
    on("7.1.1").dies_of(libc::SIGSEGV, || _ = peek(malloc()));
}

#[test]
fn work_stays_inside_one_live_allocation() {
    on("7.1.1").violates("past the end", || copy(malloc() + 1, host_malloc(), BYTES, 0));
    on("7.1.1").violates("only some", || copy(malloc(), host_malloc() + 1, BYTES, 0));
    on("7.1.1").violates("not pinned", || _ = increment([0u8; BYTES].as_ptr() as usize, 0));
    on("7.1.1").violates("no live allocation", || {
        let freed = malloc();
        ok(hipFree(freed));
        increment(freed, 0);
    });
}

#[test]
fn only_a_peer_copy_reaches_another_device() {
    let on_first_device = || (malloc(), ok(hipSetDevice(1))).0;
    on("7.1.1").violates("another device's", || _ = increment(on_first_device(), 0));
    on("7.1.1").violates("another device's", || _ = read(on_first_device(), 0));
    on("7.1.1").passes(|| {
        copy(on_first_device(), malloc(), BYTES, 0);
        assert_eq!(details("copy"), ["peer"]);
    });
}

#[test]
fn a_kernel_needs_its_own_devices_address_for_registered_memory() {
    let alias = |host| get(|out| hipHostGetDevicePointer(out, host, 0));
    on("7.1.1").passes(|| {
        let (_, host) = pinned_file();
        ok(increment(alias(host), stream()));
        ok(hipHostUnregister(host));
        assert_eq!((peek(host), details("device_sync")), (1, vec!["hipHostUnregister".into()]));
    });
    on("7.1.1").violates("this device's address", || _ = increment(pinned_file().1, 0));
    on("7.1.1").violates("this device's address", || {
        let on_first_device = alias(pinned_file().1);
        ok(hipSetDevice(1));
        increment(on_first_device, 0);
    });
}

#[test]
fn pinned_memory_must_outlast_its_work() {
    on("7.1.1").violates("unmapped while queued work", || {
        let (_, host) = pinned_file();
        copy(malloc(), host, BYTES, 0);
        munmap(host);
        hipDeviceSynchronize();
    });
    on("7.1.1").violates("unmapped while it was pinned", || {
        let (_, host) = pinned_file();
        munmap(host);
        hipHostUnregister(host);
    });
    // Unpinning waits only for the device that was current at pinning.
    on("7.1.1").violates("queued copy h2d", || {
        let (_, host) = pinned_file();
        ok(hipSetDevice(1));
        copy(malloc(), host, BYTES, 0);
        hipHostUnregister(host);
    });
    on("7.1.1").passes(|| {
        let (file, host) = pinned_file();
        copy(malloc(), host, BYTES, 0);
        file.set_len(0).unwrap();
        fails(hipDeviceSynchronize(), Error::IllegalAddress);
    });
}

#[test]
fn pageable_copies_block_or_are_forbidden() {
    let read_pageable = || {
        let mut byte = 0u8;
        copy(&raw mut byte as usize, malloc(), 1, stream());
        assert_eq!((byte, details("copy")), (0xff, vec!["d2h pageable".into()]));
    };
    let forbidden = || on("7.1.1").with("STAND_IN_FORBID_PAGEABLE", "1");
    on("7.1.1").passes(read_pageable);
    forbidden().violates("pageable blocks", read_pageable);
    // SAFETY: both sides are the stand-in's.
    forbidden().violates("hipMemcpy", || _ = unsafe { hipMemcpy(malloc(), host_malloc(), 1, 4) });
}

#[test]
fn rows_are_copied_with_their_pitch() {
    on("7.1.1").passes(|| {
        let (to, from) = (malloc(), host_malloc());
        ok(hipMemsetAsync(from, 7, BYTES, 0));
        // SAFETY: both sides are the stand-in's.
        let copy_rows = |width| unsafe { hipMemcpy2DAsync(to, 16, from, 8, width, 2, 4, 0) };
        fails(copy_rows(9), Error::InvalidPitch);
        ok(copy_rows(8));
        assert_eq!([7, 8, 16, 24].map(|at| read(to + at, 0)), [7, 0xff, 7, 0xff]);
    });
}
