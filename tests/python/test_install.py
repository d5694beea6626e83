"""The packages as users get them, outside the checkout. Git URLs give the last commit."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from harness import FIXTURES, PATIENCE, PILLION, ROOT, Daemon, assert_fails
from main_job import PYTHON_PROGRAM, assert_two_share_a_model, compile_c

TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BUILDING = {"CARGO_TARGET_DIR": str(TARGET / "clones"), "MATURIN_PEP517_ARGS": "--profile dev"}
# A daemon that is built elsewhere takes its dependencies from the checkout's build. The wrapper
# only gives its own crates other file names, so that neither build takes the other's for fresh.
# The Python client cannot do this, as cargo gives a shared library one name.
SHARING = {
    "CARGO_BUILD_BUILD_DIR": str(TARGET),
    "CARGO_INCREMENTAL": "0",
    "RUSTC_WORKSPACE_WRAPPER": shutil.which("env"),
}
OURS = ("VIRTUAL_ENV", "PYTHONPATH", "ORT_DYLIB_PATH")


def run(*command, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in OURS}
    options = {"env": {**environment, **BUILDING, **variables}, "timeout": 4 * PATIENCE}
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_the_readmes_python_example_runs_and_two_programs_share_a_model(tmp_path, source):
    if source == "wheels":
        client, daemon = (
            next(TARGET.glob(f"wheels/{name}-*")) for name in ("pillion", "pillion_daemon")
        )
        assert "-cp39-abi3-" in client.name
        daemon = daemon.as_uri()
    else:
        client, daemon = f"git+file://{ROOT}", f"git+file://localhost{ROOT}#subdirectory=daemon"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, pillion = (tmp_path / "venv/bin" / name for name in ("python", "pillion"))
    run(python, "-m", "pip", "install", client)
    installed = set(re.findall(r"^[\w-]+", run(python, "-m", "pip", "freeze"), re.M))
    assert installed == {"numpy", "pillion"}
    run(python, "-m", "pip", "install", f"pillion-daemon[cpu] @ {daemon}", **SHARING)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    example += f"print(client.load({str(FIXTURES / 'double.onnx')!r}).infer([[1, 2]])['y'])"
    unset = [word for name in OURS for word in ("-u", name)]
    served = Daemon(tmp_path, prefix=["env", *unset], program=pillion)
    try:
        served.wait_until_listening()
        printed = run(python, "-c", example, cwd=tmp_path, PILLION_SOCKET=str(served.socket))
        maps = run(pillion, "run", "--socket", served.socket, "cat", "/proc/self/maps")
        command = ["env", *unset, pillion, "--socket", served.socket]
        program = [*command, "run", python, PYTHON_PROGRAM, FIXTURES / "double.onnx"]
        assert_two_share_a_model(program, command, cwd=tmp_path)
    finally:
        served.stop()
    assert printed.startswith("0.5 Stats(batch_size=1") and "[[2. 4.]]" in printed
    assert str(tmp_path / "venv/lib/pillion/libpillion_onnxruntime.so") in maps
    assert str(tmp_path / "venv") in served.log.read_text()


def gpu_build(folder, name):
    """A wheel of that name, which has a file that every real build has."""
    stem = f"{name.replace('-', '_')}-1.22.0"
    about = f"{stem}.dist-info"
    files = {
        "onnxruntime/__init__.py": f"BUILD = {name!r}\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.22.0\n"
        "Provides-Extra: cuda\nProvides-Extra: cudnn\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return wheel.filename


@pytest.mark.parametrize(
    ("build", "extra"),
    [("onnxruntime-gpu", "[nvidia]"), ("onnxruntime-migraphx", "[amd]"), ("onnxruntime-rocm", "")],
)
def test_a_build_of_onnxruntime_for_a_gpu_survives(tmp_path, build, extra):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # With no index, any other requirement fails the installation.
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-index"
    run(*install, gpu_build(tmp_path, build))
    run(*install, f"{next(TARGET.glob('wheels/pillion_daemon-*'))}{extra}")
    assert run(python, "-c", "import onnxruntime; print(onnxruntime.BUILD)") == f"{build}\n"
    assert (tmp_path / "venv/bin/pillion").exists()


def test_with_no_extra_a_load_says_which_engine_to_install(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    install = sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install"
    run(*install, "--no-index", next(TARGET.glob("wheels/pillion_daemon-*")))
    alone = "env", "-u", "VIRTUAL_ENV", "-u", "ORT_DYLIB_PATH"
    served = Daemon(tmp_path, prefix=alone, program=tmp_path / "venv/bin/pillion")
    try:
        result = served.wait_until_listening().run("load", FIXTURES / "double.onnx")
    finally:
        served.stop()
    assert_fails(result, "cannot load ONNX Runtime", "pip install")


def test_the_rust_example_builds_on_the_git_url(daemon, tmp_path):
    project = shutil.copytree(ROOT / "examples/rust", tmp_path / "project")
    manifest = (project / "Cargo.toml").read_text()
    (project / "Cargo.toml").write_text(
        manifest.replace('path = "../../client-rs"', f'git = "file://{ROOT}"')
    )
    command = ["cargo", "run", "--quiet", "--", FIXTURES / "double.onnx", "1,1000"]
    lines = run(*command, cwd=project, PILLION_SOCKET=str(daemon.socket)).splitlines()
    assert [line.split(" in ")[0] for line in lines] == [f"{at}: {2 * at}" for at in range(256)]


def test_the_c_library_installs_from_the_git_url(daemon, tmp_path):
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    run("git", "clone", f"file://{ROOT}", clone)
    run("make", "install-c", f"PREFIX={prefix}", cwd=clone, MAKEFLAGS="", **SHARING)
    shutil.rmtree(clone)
    ask = "pkg-config", "--cflags", "--libs", "pillion"
    flags = run(*ask, PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig")).split()
    program = compile_c(
        "client_program.c", tmp_path / "program", *flags, f"-Wl,-rpath,{prefix}/lib"
    )
    assert_two_share_a_model([program, FIXTURES / "double.onnx"], [PILLION], env=daemon.environment)


def test_the_crates_build_from_what_cargo_package_gives(tmp_path, pytestconfig):
    members = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT))
    # `publish = false` is an empty list of registries.
    crates = {it["name"]: it["version"] for it in members["packages"] if it["publish"] != []}
    assert {"pillion", "pillion-daemon"} <= crates.keys()
    flags = [f"--package={name}" for name in crates]
    run("cargo", "package", "--locked", "--allow-dirty", "--no-verify", *flags, cwd=ROOT)

    debug = tomllib.loads((ROOT / "Cargo.toml").read_text())["profile"]["dev"]["debug"]
    manifest = f'workspace = {{ members = ["*"], resolver = "3" }}\nprofile.dev.debug = "{debug}"\n'
    for name, version in crates.items():
        # With --touch, since cargo tells by a file's time that it has changed.
        archive = TARGET / f"clones/package/{name}-{version}.crate"
        run("tar", "--extract", "--touch", f"--file={archive}", cwd=tmp_path)
        manifest += f'patch.crates-io.{name}.path = "{name}-{version}"\n'
    (tmp_path / "Cargo.toml").write_text(manifest)
    shutil.copy(ROOT / "Cargo.lock", tmp_path)
    printed = run("cargo", "run", "--bin=pillion", "--", "--version", cwd=tmp_path, **SHARING)
    assert printed.split() == ["pillion", crates["pillion-daemon"]]
    if pytestconfig.getoption("--each-crate"):
        # Alone, a crate lacks the features that others ask of its dependencies. Finding that takes
        # no code generation, which `cargo package` would repeat for each set of features.
        for flag in flags:
            run("cargo", "check", flag, cwd=tmp_path, **SHARING)
