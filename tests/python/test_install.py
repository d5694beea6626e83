"""The packages as users get them, outside the checkout. Git URLs give the last commit."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import FIXTURES, PATIENCE, ROOT, Daemon

TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# Builds from a clone share their dependencies, and are not optimised, to save time.
BUILDING = {
    "CARGO_TARGET_DIR": str(TARGET / "clones"),
    "MATURIN_PEP517_ARGS": "--profile dev",
    "CARGO_PROFILE_DEV_DEBUG": "false",
}
CRATES = ["pillion", "pillion-daemon", "pillion-memory", "pillion-protocol"]
CRATES += ["pillion-hip-sys", "pillion-migraphx-sys"]
OURS = ("VIRTUAL_ENV", "PYTHONPATH", "ORT_DYLIB_PATH")


def run(*command, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in OURS}
    options = {"env": {**environment, **BUILDING, **variables}, "timeout": 4 * PATIENCE}
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_the_readmes_python_example_runs(tmp_path, source):
    if source == "wheels":
        client, daemon = (
            next(TARGET.glob(f"wheels/{name}-*")) for name in ("pillion", "pillion_daemon")
        )
        assert "-cp39-abi3-" in client.name
    else:
        client, daemon = f"git+file://{ROOT}", f"git+file://{ROOT}#subdirectory=daemon"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, pillion = (tmp_path / "venv/bin" / name for name in ("python", "pillion"))
    run(python, "-m", "pip", "install", client)
    installed = set(re.findall(r"^[\w-]+", run(python, "-m", "pip", "freeze"), re.M))
    assert installed == {"numpy", "pillion"}
    run(python, "-m", "pip", "install", daemon)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    example += f"print(client.load({str(FIXTURES / 'double.onnx')!r}).infer([[1, 2]])['y'])"
    unset = [word for name in OURS for word in ("-u", name)]
    served = Daemon(tmp_path, prefix=["env", *unset], program=pillion)
    try:
        served.wait_until_listening()
        printed = run(python, "-c", example, cwd=tmp_path, PILLION_SOCKET=str(served.socket))
    finally:
        served.stop()
    assert printed.startswith("0.5 Stats(batch_size=1") and "[[2. 4.]]" in printed
    assert str(tmp_path / "venv") in served.log.read_text()


def test_the_rust_example_builds_on_the_git_url(daemon, tmp_path):
    project = shutil.copytree(ROOT / "examples/rust", tmp_path / "project")
    manifest = (project / "Cargo.toml").read_text()
    (project / "Cargo.toml").write_text(
        manifest.replace('path = "../../client-rs"', f'git = "file://{ROOT}"')
    )
    command = ["cargo", "run", "--quiet", "--", FIXTURES / "double.onnx", "1,1000"]
    lines = run(*command, cwd=project, PILLION_SOCKET=str(daemon.socket)).splitlines()
    assert [line.split(" in ")[0] for line in lines] == [f"{at}: {2 * at}" for at in range(256)]


def test_the_crates_pass_cargo_package():
    packages = [word for name in CRATES for word in ("--package", name)]
    run("cargo", "package", "--locked", "--allow-dirty", *packages, cwd=ROOT)
