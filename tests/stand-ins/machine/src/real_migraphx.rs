//! Debian's MIGraphX over the stand-in for HIP. It compiles and launches real kernels, which are
//! logged but compute nothing. MIOpen needs a compiler that is not there, so convolutions fail.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Debian builds MIGraphX 7.1.1 against HIP 6.4.
pub const HIP_SONAME: &str = "libamdhip64.so.6";

fn libraries(unpacked: &Path) -> PathBuf {
    unpacked.join("usr/lib/x86_64-linux-gnu")
}

/// The unpacked `run` script will not do, as it puts Debian's HIP ahead of the stand-in.
pub fn launcher(unpacked: &Path, stand_ins: PathBuf) -> Vec<OsString> {
    let libraries = libraries(unpacked);
    let search = [stand_ins, libraries.clone(), libraries.join("migraphx/lib")];
    let loader = libraries.join("ld-linux-x86-64.so.2");
    vec![loader.into(), "--library-path".into(), env::join_paths(search).unwrap()]
}

pub fn environment(unpacked: &Path) -> [(&'static str, OsString); 2] {
    let versions = fs::read_dir(libraries(unpacked).join("rocblas"));
    let version = versions.ok().and_then(|mut versions| versions.next()?.ok());
    let rocblas = version.expect("run `scripts/unpack-migraphx --gpu`").path();
    [
        // hipBLASLt crashes over the stand-in.
        ("MIGRAPHX_SET_GEMM_PROVIDER", "rocblas".into()),
        ("ROCBLAS_TENSILE_LIBPATH", rocblas.join("library").into()),
    ]
}
