"""Runs Docker, on base images that are made here. The benchmark uses this too."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / ".cache/fixtures"
PILLION = os.environ.get("PILLION", str(ROOT / ".venv/bin/pillion"))
TOOLS = ROOT / ".cache/deploy/bin"
PATIENCE = 120
BUILD_PATIENCE = 3600
CONFINED = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--network=none"]


def run(*command, timeout=PATIENCE, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def eventually(holds):
    """Gives its first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def with_plugins():
    """The environment in which Docker has buildx and Compose."""
    settings = ROOT / ".cache/docker"
    if not (settings / "cli-plugins").exists():
        (settings / "cli-plugins").mkdir(parents=True)
        for plugin in "docker-buildx", "docker-compose":
            (settings / "cli-plugins" / plugin).symlink_to(TOOLS / plugin)
    return {**os.environ, "DOCKER_CONFIG": str(settings)}


def docker(*arguments, variables=None, **options):
    return run("docker", *arguments, env=with_plugins() | (variables or {}), **options)


def what_is_missing():
    if not shutil.which("docker") or docker("info", check=False).returncode:
        return "Docker"
    return None if shutil.which("debootstrap") and os.geteuid() == 0 else "debootstrap, as root"


def base(suite):
    """Gives its name."""
    script = Path(__file__).with_name("make-base")
    name = f"pillion-test-base:{suite}-{hashlib.sha256(script.read_bytes()).hexdigest()[:8]}"
    if docker("image", "inspect", name, check=False).returncode:
        trust = " ".join(
            f"{it}=/etc/host-certificates.crt" for it in ("PIP_CERT", "CARGO_HTTP_CAINFO")
        )
        with tempfile.NamedTemporaryFile() as archive:
            run(script, suite, archive.name, timeout=BUILD_PATIENCE)
            docker("import", f"--change=ENV {trust}", archive.name, name)
    return name


def build_arguments():
    return dict.fromkeys(["BASE", "ROCM_BASE", "BUILDER"], base("bookworm")) | {"DIST": "prebuilt"}


def build(target, **arguments):
    """Builds it as `make dist` does, from the packages that are there. Gives the image's id."""
    flags = [f"--build-arg={key}={value}" for key, value in (build_arguments() | arguments).items()]
    with tempfile.TemporaryDirectory() as folder:
        flags.append(f"--iidfile={folder}/id")
        command = "make", "--old-file=packages", "images", f"IMAGES={target}"
        settings = "IMAGE_NAME=pillion-test", f"IMAGE_FLAGS={' '.join(flags)}"
        run(*command, *settings, cwd=ROOT, env=with_plugins(), timeout=BUILD_PATIENCE)
        return Path(folder, "id").read_text()


def inspect(name, template):
    return docker("inspect", f"--format={template}", name).stdout.strip()


def logs(container):
    result = docker("logs", container)
    return result.stdout + result.stderr


@contextlib.contextmanager
def started(*arguments):
    container = docker("run", "--detach", *arguments).stdout.strip()
    try:
        yield container
    except BaseException:
        print(logs(container))
        raise
    finally:
        docker("rm", "--force", "--volumes", container)


def wait_until_ready(container):
    def is_ready():
        assert inspect(container, "{{.State.Running}}") == "true"
        return not docker("exec", container, "pillion", "status", "--ready", check=False).returncode

    eventually(is_ready)
