"""Runs Triton with the settings that make it fastest."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import servers
from models import PREFIX, Models

FLAGS = [
    "--disable-auto-complete-config",
    "--log-info=false",
    # The default of 8 is slower where there are fewer cores.
    f"--http-thread-count={min(8, len(os.sched_getaffinity(0)))}",
]


@dataclass(kw_only=True)
class Server(servers.Server):
    """A running Triton, and what it serves."""

    models: Models


@contextlib.contextmanager
def repository(models: Models) -> Iterator[str]:
    """Afterwards, also removes the regions that clients of these models have left."""
    with tempfile.TemporaryDirectory(prefix="models-") as folder:
        models.write(Path(folder))
        try:
            yield folder
        finally:
            for region in Path("/dev/shm").glob(f"{PREFIX}*"):
                region.unlink(missing_ok=True)


@contextlib.contextmanager
def serving(models: Models) -> Iterator[Server]:
    with repository(models) as folder, servers.triton(folder, *FLAGS) as server:
        yield Server(**vars(server), models=models)
