use std::ffi::CStr;

use super::*;
use crate::fat_binary::FatBinary;
use crate::kernels::*;

const STUB: usize = 0x5000;

/// Describes a kernel with one argument of 24 bytes, after one with 300.
fn bundle() -> &'static [u8] {
    let kernel = |size: &[u8], name: &CStr| {
        let given = [b"\xa5.args\x92\x82\xa5.size", size, b"\xab.value_kind\xa8by_value"].concat();
        let hidden = b"\x82\xa5.size\x02\xab.value_kind\xb0hidden_grid_dims";
        [&given[..], hidden, b"\xa5.name\xa3", name.to_bytes()].concat()
    };
    let code = [kernel(b"\xcd\x01\x2c", c"one"), kernel(&[24], c"two")].concat();
    let table = [2, 0, 0, 0, 80, code.len(), 0].map(usize::to_le_bytes);
    [b"__CLANG_OFFLOAD_BUNDLE__", table.as_flattened(), &code].concat().leak()
}

#[test]
fn a_linked_in_kernel_is_logged_with_the_live_pointers_in_its_arguments() {
    on("7.1.1").passes(|| {
        let (live, freed, beyond) = (malloc(), malloc(), malloc());
        ok(hipFree(freed));
        let binary = FatBinary { magic_and_version: [0; 2], bundle: bundle().as_ptr() };
        let (closure, size) = ([freed, 7, live + 16, beyond], Dimensions::default());
        // SAFETY: the bundle is whole, and the argument is as long as it says.
        unsafe {
            __hipRegisterFunction(&binary, STUB, c"two".as_ptr());
            ok(hipLaunchKernel(STUB, size, size, &closure.as_ptr().cast(), 0, 0));
        }
        let launch = GPU.machine().events_at("launch").remove(0);
        assert_eq!((launch.detail.as_str(), launch.pointers), ("two", vec![live + 16]));
    });
}
