"""Starts and calls the programs in examples/pipelines."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pillion
from harness import PATIENCE, ROOT

EXAMPLES = ROOT / "examples/pipelines"


@contextlib.contextmanager
def serving(daemon, python, name, *arguments):
    """An example that runs until the block ends. Gives its first line."""
    # Another environment gets this one's client, and none of its other packages.
    packages = daemon.folder / "packages"
    packages.mkdir()
    (packages / "pillion").symlink_to(Path(pillion.__file__).parent)
    environment = {**daemon.environment, "PYTHONPATH": str(packages)}
    command = [python, EXAMPLES / name, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("serving")
            yield line.strip()
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def call_at_once(daemon, model, requests):
    """Each request has a connection of its own."""

    def call(inputs):
        with pillion.connect(daemon.socket) as client:
            return client.model(model).infer(inputs, timeout=PATIENCE)

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(call, requests))
