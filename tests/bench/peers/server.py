"""Runs Triton on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from models import PREFIX, Models
from processes import INSTALLED, running

HOST = "127.0.0.1"
# The Python backend needs NumPy 1, and takes its packages from the first `python3` on the path.
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{INSTALLED / 'numpy1/bin'}:{os.environ['PATH']}",
    "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
}


@dataclass
class Server:
    """A running Triton, and its port for each protocol."""

    process: subprocess.Popen[str]
    ports: dict[str, int]
    models: Models

    def pids(self) -> list[int]:
        """Its own, and one for each Python model."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [self.process.pid, *(int(pid) for file in lists for pid in file.read_text().split())]

    def address(self, protocol: str) -> str:
        return f"{HOST}:{self.ports[protocol]}"

    def listens(self) -> bool:
        """It opens its ports only once the models are loaded."""
        try:
            for port in self.ports.values():
                socket.create_connection((HOST, port)).close()
        except ConnectionRefusedError:
            return False
        return True


def free_ports() -> dict[str, int]:
    """Triton cannot choose its own."""
    with socket.create_server((HOST, 0)) as http, socket.create_server((HOST, 0)) as grpc:
        return {"http": http.getsockname()[1], "grpc": grpc.getsockname()[1]}


@contextlib.contextmanager
def serving(models: Models) -> Iterator[Server]:
    """A server that ends with the block. Its log is shown only after a failure."""
    with (
        tempfile.TemporaryDirectory(prefix="triton-") as folder,
        tempfile.TemporaryFile("w+") as log,
    ):
        models.write(Path(folder))
        ports = free_ports()
        arguments = [
            f"--model-repository={folder}",
            f"--backend-directory={INSTALLED / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={PREFIX}",
            "--disable-auto-complete-config",
            "--allow-metrics=false",
            "--log-info=false",
            # The default of 8 is slower where there are fewer cores.
            f"--http-thread-count={min(8, len(os.sched_getaffinity(0)))}",
            *(f"--{protocol}-address={HOST}" for protocol in ports),
            *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        ]
        try:
            with running("tritonserver", arguments, log, ENVIRONMENT) as process:
                server = Server(process, ports, models)
                while not server.listens():
                    if process.poll() is not None:
                        sys.exit(f"Triton ended at its start, with status {process.returncode}")
                    time.sleep(0.02)
                yield server
        except BaseException:
            log.seek(0)
            sys.stderr.write(log.read())
            raise
        finally:
            # A process that was killed has left its regions.
            for region in Path("/dev/shm").glob(f"{PREFIX}*"):
                region.unlink(missing_ok=True)
