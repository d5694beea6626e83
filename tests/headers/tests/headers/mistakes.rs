//! Shows that the check can fail, and for the right reason.

use pillion_headers::{HIP, Headers, Library, MIGRAPHX, check};

#[track_caller]
fn assert_caught(library: &Library, source: &str, complaint: &str) {
    let Err(error) = check(library, source, &Headers::in_use()) else { panic!("{source} passed") };
    // The compiler also quotes the lines that it rejects, assertions' messages included.
    let error = format!("{error:#}");
    let mut messages = error.lines().filter(|line| !line.contains(" | "));
    assert!(messages.any(|line| line.contains(complaint)), "no `{complaint}` in: {error}");
}

/// Makes one mistake in a crate's real source.
#[track_caller]
fn assert_edit_caught(library: &Library, right: &str, wrong: &str, complaint: &str) {
    let source = library.source().unwrap();
    assert!(source.contains(right), "{} no longer has `{right}`", library.folder);
    assert_caught(library, &source.replacen(right, wrong, 1), complaint);
}

#[test]
fn a_wrong_signature() {
    for signature in [
        "(*mut *mut c_void) -> hipError_t",
        "(*mut *mut c_void, usize, usize) -> hipError_t",
        "(*mut *mut c_void, c_uint) -> hipError_t",
        "(*mut *mut c_void, i64) -> hipError_t",
        "(*mut c_void, usize) -> hipError_t",
        "(*mut *mut c_char, usize) -> hipError_t",
        "(*const *mut c_void, usize) -> hipError_t",
        "(*mut *mut c_void, usize) -> usize",
        "() -> hipError_t",
    ] {
        let source = format!("type hipError_t = c_uint; api! {{ hipMalloc{signature}; }}");
        assert_caught(&HIP, &source, "hipMalloc has the wrong type");
    }
    let (by_value, by_pointer) = (", hipIpcMemHandle_t,", ", *mut hipIpcMemHandle_t,");
    assert_edit_caught(&HIP, by_value, by_pointer, "hipIpcOpenMemHandle has the wrong type");
    let (right, wrong) = ("shapes_destroy(*mut Shapes)", "shapes_destroy(*mut Shape)");
    assert_edit_caught(&MIGRAPHX, right, wrong, "shapes_destroy has the wrong type");
}

#[test]
fn a_wrong_optional_function() {
    let source = "type Status = c_uint; api! { @optional quantize_fp16(usize); }";
    assert_caught(&MIGRAPHX, source, "quantize_fp16 has the wrong type");
}

#[test]
fn a_name_that_the_header_lacks() {
    assert_caught(&HIP, "api! { hipMaloc() -> c_uint; }", "hipMaloc");
    assert_caught(&HIP, "const hipSucces: c_uint = 0;", "hipSucces");
    assert_caught(&HIP, "opaque! { ihipSteam_t }", "ihipSteam_t");
}

#[test]
fn a_function_that_the_header_renames() {
    let (right, wrong) = ("hipGetDevicePropertiesR0600(", "hipGetDeviceProperties(");
    assert_edit_caught(&HIP, right, wrong, "hipGetDeviceProperties is a macro");
}

#[test]
fn a_wrong_constant() {
    assert_edit_caught(&HIP, "= 600;", "= 601;", "hipErrorNotReady has the wrong value");
    assert_caught(&HIP, "const hipStreamNonBlocking: c_uint = 2;", "has the wrong value");
    assert_edit_caught(&MIGRAPHX, "Status = 0;", "Status = 1;", "SUCCESS has the wrong value");
}

#[test]
fn a_wrong_alias() {
    assert_caught(&HIP, "type hipError_t = c_ushort;", "hipError_t has the wrong type");
    let (right, wrong) = ("fn(hipStream_t, hipError_t,", "fn(hipError_t, hipStream_t,");
    assert_edit_caught(&HIP, right, wrong, "hipStreamCallback_t has the wrong type");
}

#[test]
fn a_wrong_struct() {
    assert_edit_caught(&HIP, "[u8; 768]", "[u8; 764]", "gcnArchName has the wrong offset");
    assert_edit_caught(&HIP, "[u8; 56]", "[u8; 48]", "hipDeviceProp_tR0600 has the wrong size");
    assert_edit_caught(&HIP, "id: c_int", "id: c_uint", "hipMemLocation.id has the wrong type");
    assert_edit_caught(&HIP, "pub gpuDirectRDMACapable: c_uchar,", "", "missing-field-init");
    let bytes = "#[repr(C)] struct hipMemLocation { _all: [u8; 8] }";
    assert_caught(&HIP, bytes, "hipMemLocation has the wrong alignment");
}

#[test]
fn an_item_that_is_not_understood() {
    for item in [
        "mod more;",
        "pub use other::*;",
        "use std::ffi::c_long as c_int;",
        "include!(\"more.rs\");",
        "enum hipMemcpyKind { Default = 4 }",
        "union hipMemLocation { id: c_int }",
        "static hipSuccess: c_uint = 0;",
        "unsafe extern \"C\" { fn hipInit(flags: c_uint); }",
        "impl Api { const hipSuccess: c_uint = 1; }",
        "const hipSuccess: c_uint = 1 - 1;",
        "#[cfg(any())] const hipSuccess: c_uint = 0;",
        "struct hipMemLocation { r#type: c_uint, id: c_int }",
        "#[repr(C, packed)] struct hipMemLocation { r#type: c_uint, id: c_int }",
        "type hipDeviceptr_t = &'static c_void;",
        "type hipHostFn_t = fn(*mut c_void);",
        "macro_rules! more { () => {}; }",
    ] {
        assert_caught(&HIP, item, "cannot check");
    }
}

#[test]
fn an_item_inside_the_definition_of_a_macro() {
    for (place, with_item) in [
        ("pub struct Api {", "pub struct Api { pub hipInit: unsafe extern \"C\" fn(),"),
        ("impl Api {", "impl Api { pub const hipSuccess: c_uint = 1;"),
        ("impl Api {", "pub const hipErrorUnknown: c_uint = 1; impl Api {"),
    ] {
        assert_edit_caught(&HIP, place, with_item, "what the macro declares is unknown");
    }
}
