"""Runs Triton on loopback with two no-op models."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import INSTALLED, running

HOST = "127.0.0.1"
# perf_analyzer names its files in /dev/shm after the tensors, so this keeps two runs apart.
INPUT, OUTPUT = f"noop{os.getpid()}in", f"noop{os.getpid()}out"
NO_OUTPUT, ONE_BYTE_OUTPUT = "noop", "byte"

# With nothing to compute, a second instance or the dynamic batcher only adds work.
CONFIG = f"""
backend: "noop"
instance_group {{ kind: KIND_CPU count: 1 }}
input {{ name: "{INPUT}" data_type: TYPE_FP32 dims: [1, 4] }}
"""
CONFIGS = {
    NO_OUTPUT: CONFIG,
    ONE_BYTE_OUTPUT: CONFIG + f'output {{ name: "{OUTPUT}" data_type: TYPE_UINT8 dims: [1] }}',
}


@dataclass
class Server:
    """A running Triton, and its port for each protocol."""

    process: subprocess.Popen[str]
    ports: dict[str, int]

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
def serving() -> Iterator[Server]:
    """A server that ends with the block. Its log is shown only after a failure."""
    with (
        tempfile.TemporaryDirectory(prefix="triton-") as models,
        tempfile.TemporaryFile("w+") as log,
    ):
        for name, config in CONFIGS.items():
            Path(models, name, "1").mkdir(parents=True)
            Path(models, name, "config.pbtxt").write_text(config)
        ports = free_ports()
        arguments = [
            f"--model-repository={models}",
            f"--backend-directory={INSTALLED / 'backends'}",
            "--disable-auto-complete-config",
            "--allow-metrics=false",
            "--log-info=false",
            # The default of 8 is slower where there are fewer cores.
            f"--http-thread-count={min(8, len(os.sched_getaffinity(0)))}",
            *(f"--{protocol}-address={HOST}" for protocol in ports),
            *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        ]
        try:
            with running("tritonserver", arguments, log) as process:
                server = Server(process, ports)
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
            # A client that was killed has left its regions.
            for tensor in (INPUT, OUTPUT):
                for region in Path("/dev/shm").glob(f"{tensor}*"):
                    region.unlink(missing_ok=True)
