"""Runs commands before a deadline, and keeps all that they print in one log."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

Command = Sequence[str | Path]
LAST_LINES = 25


class Jobs:
    def __init__(self, log: TextIO, deadline: float, environment: Mapping[str, str]) -> None:
        self.log, self.deadline, self.environment = log, deadline, environment
        self.passed = 0
        self.failed: list[str] = []
        self.not_run: list[str] = []
        self.writing = threading.Lock()

    def run(self, name: str, command: Command, seconds: float, *, shows: bool = False) -> None:
        """Prints the end of a failure's output, and with `shows` that of a success too."""
        started = time.time()
        if started >= self.deadline:
            self.not_run.append(name)
            return
        failure, output = self.capture(command, min(seconds, self.deadline - started))
        heading = f"{failure or 'ok'}: {name} ({time.time() - started:.0f} s)"
        with self.writing:
            print(f"\n===== {heading}\n{output}", file=self.log, flush=True)
            if failure or shows:
                print(
                    heading, *(line[:300] for line in output.splitlines()[-LAST_LINES:]), sep="\n"
                )
            if failure:
                self.failed.append(heading)
            else:
                self.passed += 1

    def capture(self, command: Command, seconds: float) -> tuple[str | None, str]:
        """How it failed, if it did, and its output. No process of its group outlives it."""
        # A pipe would stay open for as long as any daemon that it started.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                process = subprocess.Popen(
                    command,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                return "NOT STARTED", str(error)
            try:
                status = process.wait(seconds)
                failure = f"FAILED with {status}" if status else None
            except subprocess.TimeoutExpired:
                failure = "TIMED OUT"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            return failure, output.read()

    def summarise(self) -> bool:
        """Whether all went well."""
        lines = [*self.failed, *(f"no time left for {name}" for name in self.not_run)]
        lines.append(
            f"{self.passed} passed, {len(self.failed)} failed, {len(self.not_run)} not run"
        )
        for file in (self.log, None):
            print("", *lines, sep="\n", file=file)
        return not self.failed and not self.not_run
