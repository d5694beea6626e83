"""Runs the real Triton, or pillion's gateway, on loopback. The benchmarks use this too."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = ROOT / ".cache/peers"
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
FIXTURES = ROOT / ".cache/fixtures"
MIGRAPHX_RUN = os.environ.get("MIGRAPHX_RUN", ROOT / ".cache/migraphx/run")
PILLION = os.environ.get("PILLION", str(ROOT / ".venv/bin/pillion"))
HOST = "127.0.0.1"
START_SECONDS = 120
STOP_SECONDS = 10

Word = str | Path


@dataclass
class Server:
    """A server that has finished loading. `http` and `grpc` are HOST:PORT."""

    name: str
    process: subprocess.Popen[str]
    log: Path
    http: str = ""
    grpc: str = ""
    socket: str | None = None

    def address(self, protocol: str) -> str:
        return {"http": self.http, "grpc": self.grpc}[protocol]

    def pids(self) -> list[int]:
        """Its own, and its children's."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [self.process.pid, *(int(pid) for file in lists for pid in file.read_text().split())]

    def run(self, *arguments: Word) -> subprocess.CompletedProcess[str]:
        """One of pillion's commands, as a client of the socket."""
        command = [PILLION, *arguments, f"--socket={self.socket}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not condition():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.name} ended with status {self.process.returncode}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} was not ready after {START_SECONDS} s")
            time.sleep(0.02)


def installed(program: str) -> Path:
    if not (INSTALLED / program).exists():
        sys.exit(f"{program} is not installed: run `make install-peers`")
    return INSTALLED / program


@contextlib.contextmanager
def running(
    command: Sequence[Word], output: IO[str] | int, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block, or with this process if that is killed."""
    with subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", *command],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            # The group holds the processes of its Python models.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _logged(name: str, command: Sequence[Word], environment: Mapping[str, str]) -> Iterator[Server]:
    """The log is shown only after a failure."""
    with tempfile.NamedTemporaryFile("a", prefix=f"{name}-", suffix=".log") as log:
        try:
            with running(command, log, {**os.environ, **environment}) as process:
                yield Server(name, process, Path(log.name))
        except BaseException:
            sys.stderr.write(Path(log.name).read_text())
            raise


def _free_ports() -> dict[str, int]:
    with socket.create_server((HOST, 0)) as http, socket.create_server((HOST, 0)) as grpc:
        return {"http": http.getsockname()[1], "grpc": grpc.getsockname()[1]}


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def triton(
    repository: Word,
    *flags: str,
    backends: Word | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """`backends` replaces the installed folder of them, and `environment` adds to this one's."""
    # Triton cannot choose its own.
    ports = _free_ports()
    regions = f"triton{uuid.uuid4().hex}"
    command = [
        installed("tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={backends or INSTALLED / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={regions}",
        "--allow-metrics=false",
        *(f"--{protocol}-address={HOST}" for protocol in ports),
        *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        *flags,
    ]
    variables = {
        # The Python backend needs NumPy 1, and takes its packages from the first `python3`.
        "PATH": f"{INSTALLED / 'numpy1/bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        **(environment or {}),
    }
    try:
        with _logged("triton", command, variables) as server:
            server.http, server.grpc = f"{HOST}:{ports['http']}", f"{HOST}:{ports['grpc']}"
            # It opens its ports only once the models are loaded.
            server.wait_until(lambda: all(map(_listens, ports.values())))
            yield server
    finally:
        # A process that was killed has left its regions.
        for region in Path("/dev/shm").glob(f"{regions}*"):
            region.unlink(missing_ok=True)


@contextlib.contextmanager
def pillion(
    *arguments: Word,
    prefix: Sequence[Word] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """`pillion serve ARGUMENTS`, started through `prefix` if there is one."""
    with tempfile.TemporaryDirectory(prefix="pillion-") as folder:
        path = f"{folder}/socket"
        command = [*prefix, PILLION, "serve", *arguments, "--socket", path]
        command += ["--http", f"{HOST}:0", "--grpc", f"{HOST}:0"]
        variables = {
            # Where it finds ONNX Runtime, and the Python for a model.py.
            "VIRTUAL_ENV": os.environ.get("VIRTUAL_ENV", str(ROOT / ".venv")),
            "XDG_CACHE_HOME": folder,
            **(environment or {}),
        }
        with _logged("pillion", command, variables) as server:

            def logged(protocol: str) -> str:
                found = re.search(rf"\b{protocol}=(\S+:[1-9]\d*)\s", server.log.read_text())
                return found[1] if found else ""

            server.wait_until(lambda: bool(logged("http") and logged("grpc")))
            server.http, server.grpc, server.socket = logged("http"), logged("grpc"), path
            server.wait_until(lambda: server.run("status", "--ready").returncode == 0)
            yield server
            # In good order, so that it ends its providers and removes its files.
            server.process.terminate()
            server.process.wait(STOP_SECONDS)
