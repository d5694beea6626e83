use super::*;
use crate::errors::hipGetLastError;

#[test]
fn visible_devices_are_renumbered() {
    on("7.1.1").with("HIP_VISIBLE_DEVICES", "1").passes(|| {
        assert_eq!(get(|out| hipGetDeviceCount(out)), 1);
        let mut id = [1; 13];
        // SAFETY: the buffer is long enough for both.
        unsafe {
            fails(hipDeviceGetPCIBusId(id.as_mut_ptr(), 12, 0), Error::InvalidValue);
            ok(hipDeviceGetPCIBusId(id.as_mut_ptr(), 13, 0));
        }
        assert_eq!(&id, b"0000:0b:00.0\0");
        malloc();
        assert_eq!(GPU.machine().events_at("allocate")[0].device, Some(1));
    });
    on("7.1.1").with("HIP_VISIBLE_DEVICES", "-1").passes(|| fails(hipInit(0), Error::NoDevice));
}

#[test]
fn hip_counts_in_what_rocr_leaves() {
    for (list, device) in [("1", 0), ("", 1)] {
        on("7.1.1").with("ROCR_VISIBLE_DEVICES", "1,0").with("HIP_VISIBLE_DEVICES", list).passes(
            || {
                malloc();
                assert_eq!(GPU.machine().events_at("allocate")[0].device, Some(device));
            },
        );
    }
}

#[test]
fn a_wait_spins_until_its_device_is_told_otherwise() {
    on("7.1.1").passes(|| {
        ok(hipDeviceSynchronize() | hipSetDeviceFlags(4) | hipDeviceSynchronize());
        ok(hipSetDevice(1) | hipStreamSynchronize(0));
        assert_eq!(details("spin"), ["hipDeviceSynchronize", "stream_wait"]);
    });
}

#[test]
fn each_thread_has_its_own_device() {
    on("7.1.1").passes(|| {
        ok(hipSetDevice(1));
        assert_eq!(thread::spawn(|| get(|out| hipGetDevice(out))).join().unwrap(), 0);
    });
}

#[test]
fn the_plain_name_gives_the_old_properties() {
    on("6.4.1").passes(|| {
        assert_eq!(get(|out| hipRuntimeGetVersion(out)) / 100_000, 604);
        assert!(get(|out| hipGetDevicePropertiesR0600(out, 0))[1160..].starts_with(b"gfx1100\0"));
        assert!(get(|out| hipGetDeviceProperties(out, 0))[396..].starts_with(b"gfx1100\0"));
    });
}

#[test]
fn a_success_wipes_the_last_error_only_before_7() {
    for (rocm, last) in [("6.4.1", 0), ("7.0.2", Error::InvalidDevice as Status)] {
        on(rocm).passes(|| {
            fails(hipSetDevice(2), Error::InvalidDevice);
            ok(hipSetDevice(1));
            assert_eq!([hipGetLastError(), hipGetLastError()], [last, 0]);
        });
    }
}

#[test]
fn a_fault_aborts_before_7_and_sticks_from_then_on() {
    extern "C" fn note(_: usize, status: Status, _: usize) {
        GPU.machine().log(stand_in_machine::Event::new("called").detail(status.to_string()));
    }
    let fault = || {
        let (_rule, stream) = (inject("kernel", Action::Fail), stream());
        ok(increment(malloc(), stream));
        ok(hipStreamAddCallback(stream, Some(note), 0, 0));
        eventually(|| details("called") == ["0"]);
        fails(hipStreamSynchronize(stream), Error::IllegalAddress);
        fails(hipGetLastError(), Error::IllegalAddress);
        fails(hipMalloc(unused(), 1), Error::IllegalAddress);
    };
    on("6.4.1").dies_of(libc::SIGABRT, fault);
    on("7.0.2").passes(fault);
}
