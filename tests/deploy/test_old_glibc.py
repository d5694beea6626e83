"""The wheels and the tarball on glibc 2.28, which is RHEL 8's."""

import re
import zipfile

import pytest
from containers import ROOT, docker, run, started
from main_job import (
    PYTHON_PROGRAM,
    assert_two_share_a_model,
    compile_c,
    compile_onnxruntime_program,
)

# What manylinux_2_28 allows, of what a Rust program needs.
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}
LIBRARIES = {
    "ld-linux-x86-64.so.2",
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
}
OLD_PYTHON = ROOT / ".cache/old-linux-python"
OLD_GLIBC = ROOT / ".cache/glibc-2.28"
OLD_SYSROOT = OLD_GLIBC / "x86_64-conda-linux-gnu/sysroot"
EMPTY_TAR = "\0" * 1024
MODEL = "/models/double.onnx"


def test_nothing_needs_a_newer_symbol_or_another_library(unpacked, tmp_path):
    for wheel in ROOT.glob("dist/*.whl"):
        assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path)
    files = [it for top in (tmp_path, unpacked) for it in top.rglob("*") if it.is_file()]
    binaries = [it for it in files if not it.is_symlink() and it.read_bytes()[:4] == b"\x7fELF"]
    both = ["pillion", "libpillion_onnxruntime.so"] * 2
    names = sorted(["_native.abi3.so", "libpillion.so.0", *both])
    assert sorted(binary.name for binary in binaries) == names
    for binary in binaries:
        headers = run("objdump", "--private-headers", binary).stdout
        assert set(re.findall(r"NEEDED +(\S+)", headers)) <= LIBRARIES, binary
        assert not re.search("RPATH|RUNPATH", headers), binary
        versions = re.findall(r" (GLIBC|GCC)_(\S+)$", headers, re.M)
        assert versions, binary
        for library, version in versions:
            assert tuple(map(int, version.split("."))) <= NEWEST[library], (binary, version)


@pytest.fixture
def on_old_glibc(has_docker, unpacked, models):
    """A command that runs another in a container whose only C library is that one."""
    if docker("image", "inspect", "pillion-test-empty", check=False).returncode:
        docker("import", "-", "pillion-test-empty", input=EMPTY_TAR)
    mounts = {
        "/lib64": OLD_SYSROOT / "lib64",
        "/usr/lib64/libgcc_s.so.1": OLD_PYTHON / "lib/libgcc_s.so.1",
        "/usr/lib64/libstdc++.so.6": OLD_PYTHON / "lib/libstdc++.so.6",
        OLD_PYTHON: OLD_PYTHON,
        "/etc/host-certificates.crt": "/etc/ssl/certs/ca-certificates.crt",
        "/libonnxruntime.so": next(ROOT.glob(".venv/lib/*/*/onnxruntime/capi/libonnxruntime.so.*")),
        "/usr/local": unpacked,
        "/dist": ROOT / "dist",
        "/program.py": PYTHON_PROGRAM,
        "/models": models,
    }
    flags = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
    flags += ["--tmpfs=/tmp", "--env=PIP_CERT=/etc/host-certificates.crt"]
    idle = OLD_PYTHON / "bin/python", "-c", "import signal; signal.pause()"
    with started(*flags, "pillion-test-empty", *idle) as container:

        def command(*words, **variables):
            flags = (f"--env={name}={value}" for name, value in variables.items())
            return ["docker", "exec", "--interactive", *flags, container, *words]

        ask = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
        assert (
            run(*command(OLD_PYTHON / "bin/python", "-c", ask), input="").stdout == "glibc 2.28\n"
        )
        yield command


def test_the_wheels_install_on_it_and_share_a_model(on_old_glibc):
    client, daemon = (next(ROOT.glob(f"dist/{it}-*.whl")) for it in ("pillion", "pillion_daemon"))
    python = OLD_PYTHON / "bin/python"
    run(*on_old_glibc(python, "-m", "venv", "--without-pip", "/venv"), input="")
    install = python, "-m", "pip", "--python=/venv/bin/python", "install", "--no-compile"
    run(*on_old_glibc(*install, f"/dist/{client.name}", f"/dist/{daemon.name}[cpu]"), input="")

    pillion = on_old_glibc("/venv/bin/pillion")
    assert_two_share_a_model([*pillion, "run", "/venv/bin/python", "/program.py", MODEL], pillion)


@pytest.mark.parametrize("library", ["libpillion.so", "libpillion.a", "ONNX Runtime"])
def test_programs_in_c_share_a_model_on_it_through_the_tarball(
    on_old_glibc, unpacked, models, library
):
    (libgcc,) = OLD_GLIBC.glob("lib/gcc/*/*")
    old = f"--sysroot={OLD_SYSROOT}", f"-B{OLD_SYSROOT}/usr/lib64", f"-B{libgcc}"
    old += (f"-Wl,-rpath-link={libgcc}:{OLD_SYSROOT}/lib64",)
    if library == "ONNX Runtime":
        compile_onnxruntime_program(models / "program", *old)
    else:
        flags = f"-I{unpacked}/include", f"-L{unpacked}/lib", f"-l:{library}", "-lpthread", "-ldl"
        compile_c("client_program.c", models / "program", *old, *flags)
    variables = {"ORT_DYLIB_PATH": "/libonnxruntime.so", "LD_LIBRARY_PATH": "/usr/local/lib"}
    pillion = on_old_glibc("/usr/local/bin/pillion", **variables)
    assert_two_share_a_model([*pillion, "run", "/models/program", MODEL], pillion)
