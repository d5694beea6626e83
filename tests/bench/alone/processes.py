"""Starts a contender's programs, with or without a daemon, and reads what they use."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[3]
PILLION = os.environ.get("PILLION", str(ROOT / ".venv/bin/pillion"))
VAD = ROOT / ".cache/vad/silero_vad/data/silero_vad.onnx"
UNDER_PILLION = (PILLION, "run", "--")

Process = subprocess.Popen[str]
Reading = TypeVar("Reading")


class Side:
    """A contender's processes, from `side`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._variables = {**os.environ, "PILLION_QUIET": "1"}
        self._everyone: list[Process] = []

    def start(self, command: Sequence[object]) -> Process:
        """It takes orders and answers in lines."""
        words, pipe = [str(word) for word in command], subprocess.PIPE
        process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, env=self._variables)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._everyone.append(process)
        return process

    def serve(self, cache: Path) -> None:
        """Starts a daemon with no settings, for the programs that follow."""
        own = Path(tempfile.mkdtemp(dir=cache))
        self._variables |= {
            "PILLION_CACHE_DIR": str(cache),
            "XDG_RUNTIME_DIR": str(cache),
            "PILLION_SOCKET": str(own / "socket"),
        }
        daemon = self.start(["sh", "-c", 'exec "$@" 2>"$0"', own / "log", PILLION, "serve"])
        # Otherwise a program would start its own.
        while self._status().returncode != 0:
            if daemon.poll() is not None:
                sys.exit((own / "log").read_text())
            time.sleep(0.01)

    def _status(self) -> subprocess.CompletedProcess[bytes]:
        command = [PILLION, "status", "--json"]
        return subprocess.run(command, capture_output=True, env=self._variables)

    def served(self, count: str) -> int:
        """The daemon's `requests`, `rows` or `batches` so far, over all its models."""
        return sum(model[count] for model in json.loads(self._status().stdout)["models"])

    def cpu_seconds(self) -> float:
        """So far, of the programs and the daemon."""
        # The clock that clock_getcpuclockid would give. /proc would round to ticks of 10 ms.
        return sum(self._of_each(lambda pid: time.clock_gettime(~pid << 3 | 2)))

    def mebibytes(self) -> float:
        """Their PSS, which counts a shared page once among those who map it."""
        rollups = self._of_each(lambda pid: Path(f"/proc/{pid}/smaps_rollup").read_text())
        return sum(int(it.split("\nPss:")[1].split()[0]) for it in rollups if it) / 1024

    def _of_each(self, read: Callable[[int], Reading]) -> Iterator[Reading]:
        for pid in (pid for process in self._everyone for pid in family(process.pid)):
            # A child that checks a model may have ended meanwhile.
            with contextlib.suppress(OSError):
                yield read(pid)


@contextlib.contextmanager
def side(cache: Path | None) -> Iterator[Side]:
    """Its processes end with the block. It has a daemon if it has a folder for that one's cache."""
    with contextlib.ExitStack() as stack:
        contender = Side(stack)
        if cache:
            contender.serve(cache)
        yield contender


def family(pid: int) -> list[int]:
    """A process and its descendants. The daemon's models are in a child."""
    children: list[str] = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            children += (thread / "children").read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def tell(process: Process, order: object) -> None:
    """Sends a line of JSON."""
    print(json.dumps(order), file=process.stdin, flush=True)


def answer(process: Process) -> Any:
    """Its next line, which is JSON."""
    assert process.stdout
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args!r} failed"))
