"""Says where, when and with what a run took place."""

import datetime
import hashlib
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

# The server in the wheel that peers/install-triton pins, which says so only once it runs.
TRITON = "Triton 2.51"


def machine() -> str:
    """Such as "2 virtual cores (AMD EPYC)"."""
    about = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)", about, re.MULTILINE)
    model = re.sub(r"\((R|TM)\)", "", name[1]) if name else platform.machine()
    kind = "virtual cores" if re.search(r"\bhypervisor\b", about) else "cores"
    return f"{len(os.sched_getaffinity(0))} {kind} ({' '.join(model.split())})"


def sentence(program: Path) -> str:
    """For the top of the page."""
    pillion = subprocess.check_output([program, "--version"], text=True).splitlines()[0]
    linux = ".".join(platform.release().split(".")[:2])
    return (
        f"Measured on {datetime.date.today()}, on {machine()} and no GPU, with {pillion}, "
        f"ONNX Runtime {version('onnxruntime')}, {TRITON}, Python {platform.python_version()} "
        f"and Linux {linux}."
    )


def identity(program: Path) -> str:
    """The same only for the same build of the daemon, on a machine that has stayed up."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {machine()} {hashlib.sha256(program.read_bytes()).hexdigest()}"
