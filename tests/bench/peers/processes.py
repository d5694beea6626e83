"""Starts the installed programs, and reads how much CPU they have used."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

INSTALLED = Path(__file__).resolve().parents[3] / ".cache/peers"


@contextlib.contextmanager
def running(
    program: str,
    arguments: Sequence[str],
    output: IO[str] | int,
    environment: dict[str, str] | None = None,
) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block, or with this process if that is killed."""
    if not (INSTALLED / program).exists():
        sys.exit(f"{program} is not installed: run `make bench-peers`")
    command = ["setpriv", "--pdeathsig", "KILL", str(INSTALLED / program), *arguments]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def cpu_seconds(*pids: int) -> float:
    """User and system time of all their threads. /proc would round it to ticks of 10 ms."""
    # The clock that clock_getcpuclockid would give, which Python lacks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
