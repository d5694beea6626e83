//! Finding, describing and choosing devices.

use std::ffi::c_int;

use stand_in_gpu::{Error, Out, Status, put, put_text, status};
use stand_in_machine::{Event, GpuSpec};

use crate::{GPU, call};

/// Offsets in `hipDeviceProp_t`. The name is at 0, and the fields that are not listed read as zero.
struct Layout {
    total_memory: usize,
    warp_size: usize,
    /// Threads in a block, then a block's three dimensions, then a grid's.
    limits: usize,
    /// Followed by the minor number.
    major: usize,
    compute_units: usize,
    integrated: usize,
    threads_per_unit: usize,
    pci: [usize; 3],
    arch: usize,
}

const HIP_5: Layout = Layout {
    total_memory: 256,
    warp_size: 276,
    limits: 280,
    major: 328,
    compute_units: 336,
    integrated: 652,
    threads_per_unit: 344,
    pci: [364, 368, 372],
    arch: 396,
};

const HIP_6: Layout = Layout {
    total_memory: 288,
    warp_size: 308,
    limits: 320,
    major: 360,
    compute_units: 388,
    integrated: 396,
    threads_per_unit: 624,
    pci: [592, 584, 588],
    arch: 1160,
};

fn warp_size(gpu: &GpuSpec) -> u32 {
    if gpu.arch.starts_with("gfx9") { 64 } else { 32 }
}

fn properties<const SIZE: usize>(gpu: &GpuSpec, layout: &Layout) -> [u8; SIZE] {
    let mut all = [0; SIZE];
    let mut set = |at: usize, bytes: &[u8]| all[at..at + bytes.len()].copy_from_slice(bytes);
    set(0, b"Stand-in AMD GPU");
    set(layout.arch, gpu.arch.as_bytes());
    // Shared memory for each block comes next.
    set(layout.total_memory, [gpu.memory, 64 << 10].map(usize::to_ne_bytes).as_flattened());

    let mut set_ints = |at, ints: &[u32]| {
        set(at, &ints.iter().flat_map(|int| int.to_ne_bytes()).collect::<Vec<_>>());
    };
    let hex = |digits| u32::from_str_radix(digits, 16).unwrap();
    let number = gpu.arch.split(':').next().unwrap().trim_start_matches("gfx");
    let (major, minor_and_stepping) = number.split_at(number.len() - 2);
    set_ints(layout.major, &[major.parse().unwrap(), hex(&minor_and_stepping[..1])]);
    set_ints(layout.warp_size, &[warp_size(gpu)]);
    set_ints(layout.limits, &[1024, 1024, 1024, 1024, i32::MAX as u32, 65536, 65536]);
    set_ints(layout.compute_units, &[gpu.compute_units]);
    set_ints(layout.integrated, &[gpu.is_integrated.into()]);
    set_ints(layout.threads_per_unit, &[2048]);
    for (at, part) in layout.pci.into_iter().zip(gpu.pci.split([':', '.'])) {
        set_ints(at, &[hex(part)]);
    }
    all
}

#[unsafe(no_mangle)]
pub extern "C" fn hipInit(flags: u32) -> Status {
    call(|_| if flags == 0 { Ok(()) } else { Err(Error::InvalidValue) })
}

/// The last five digits are a build number, which does not tell ROCm's patch level.
#[unsafe(no_mangle)]
pub extern "C" fn hipRuntimeGetVersion(version: Out<u32>) -> Status {
    let (major, minor) = GPU.machine().spec().hip_version();
    status(put(version, major * 10_000_000 + minor * 100_000 + 43_484))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceCount(count: Out<c_int>) -> Status {
    // It is written even when the call fails for want of a device.
    let written = put(count, GPU.count());
    call(|gpu| gpu.machine().pass(Event::new("init")).map_err(|_| Error::NoDevice).and(written))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(ordinal: c_int) -> Status {
    call(|gpu| gpu.set_current(Some(ordinal)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDeviceFlags(flags: u32) -> Status {
    call(|gpu| gpu.set_flags(gpu.current_ordinal()?, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(ordinal: Out<c_int>) -> Status {
    call(|gpu| put(ordinal, gpu.current_ordinal()?))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevicePropertiesR0600(out: Out<[u8; 1472]>, ordinal: c_int) -> Status {
    call(|gpu| put(out, properties(gpu.spec(ordinal)?, &HIP_6)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceProperties(out: Out<[u8; 792]>, ordinal: c_int) -> Status {
    call(|gpu| put(out, properties(gpu.spec(ordinal)?, &HIP_5)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetAttribute(out: Out<u32>, attribute: u32, ordinal: c_int) -> Status {
    call(|gpu| {
        let spec = gpu.spec(ordinal)?;
        match attribute {
            63 => put(out, spec.compute_units),
            16 => put(out, spec.is_integrated.into()),
            87 => put(out, warp_size(spec)),
            89 => put(out, gpu.machine().spec().has_virtual_memory.into()),
            _ => Err(Error::InvalidValue),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceTotalMem(bytes: Out<usize>, ordinal: c_int) -> Status {
    call(|gpu| put(bytes, gpu.spec(ordinal)?.memory))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipDeviceGetPCIBusId(
    buffer: *mut u8,
    room: c_int,
    ordinal: c_int,
) -> Status {
    call(|gpu| {
        // SAFETY: the caller's buffer has the room that it says.
        unsafe { put_text(buffer, room, &gpu.spec(ordinal)?.pci.to_lowercase()) }?;
        if room < 13 { Err(Error::InvalidValue) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) -> Status {
    call(|gpu| gpu.memory().and_then(|memory| put(free, memory.0).and(put(total, memory.1))))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSynchronize() -> Status {
    call(|gpu| gpu.wait_for_current_device("hipDeviceSynchronize"))
}
