//! Where values lie, and which options there are.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use ort_sys::{OrtSession, OrtValue};

use crate::client::{A, API, RELEASE, check, make, open, read, row, upload};
use crate::process::{passes, violates};

/// Input `b` is `A` in host memory. Returns where the second output is left.
fn run(
    session: *mut OrtSession,
    a: *mut OrtValue,
    sum: *mut OrtValue,
) -> Result<*mut c_void, String> {
    let inputs = [a.cast_const(), row(c"Cpu", 0, A.to_vec().leak().as_ptr() as usize, 3)];
    let mut outputs = [sum, null_mut()];
    let names = [c"a", c"b", c"sum", c"mixed"].map(CStr::as_ptr);
    let (names, fetched) = (names.as_ptr(), names[2..].as_ptr());
    // SAFETY: each array has two entries.
    check(unsafe {
        (API.Run)(session, null(), names, inputs.as_ptr(), 2, fetched, 2, outputs.as_mut_ptr())
    })?;
    Ok(make!(GetTensorMutableData(outputs[1])))
}

#[test]
fn device_values_are_used_in_place() {
    passes(RELEASE, |machine| {
        let session = open("pair", &[(c"device_id", c"1"), (c"use_tf32", c"0")]).unwrap();
        let [a, sum] = [upload(), upload()];
        let mixed = run(session, row(c"Cuda", 1, a, 3), row(c"Cuda", 1, sum, 3)).unwrap();
        // SAFETY: an output left to the run is in host memory.
        assert_eq!(unsafe { *mixed.cast::<[f32; 2]>() }, [19., -5.]);
        assert_eq!(read(sum, 0), [2., 4., 6.]);
        assert_eq!(machine.events_at("create_value").len(), 2);
        assert_eq!(machine.events_at("create_session")[0].detail, "device_id=1 use_tf32=0");
        let event = &machine.events_at("run")[0];
        assert_eq!((event.device, event.pointers[0], event.pointers[2]), (Some(1), a, sum));

        assert!(run(session, row(c"Cuda", 1, a, 3), row(c"Cuda", 1, sum, 2)).is_err());
    });
}

#[test]
fn options_are_checked() {
    passes(RELEASE, |_| {
        assert!(
            open("pair", &[(c"device", c"0")]).unwrap_err().contains("Unknown provider option")
        );
        assert!(open("pair", &[(c"use_tf32", c"no")]).unwrap_err().contains("Failed to parse"));
        assert!(open("pair", &[(c"device_id", c"2")]).unwrap_err().contains("Invalid device"));
    });
}

#[test]
fn a_device_value_needs_a_session_on_its_device() {
    for (options, text) in [(&[][..], "CPU session"), (&[(c"device_id", c"0")], "another device")] {
        violates(RELEASE, text, |_| {
            let _ = run(open("pair", options).unwrap(), row(c"Cuda", 1, 0x1000, 3), null_mut());
        });
    }
}
