"""Memory and throughput of rapidocr workers, with their own sessions and under `pillion run`."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from picture import draw

WORKER = Path(__file__).with_name("worker.py")
CORES = len(os.sched_getaffinity(0))
DEFAULT_THREADS = -1
SECONDS_BETWEEN_SAMPLES = 0.5

Settings = dict[str, int]


@dataclass
class Figures:
    """What one way of running gave. Memory is PSS in MiB, of the workers and the daemon."""

    way: str
    pictures_a_second: float
    busy_memory: float
    idle_memory: float
    idle_daemon_memory: float
    texts: set[str]


def family(pid: int) -> list[int]:
    """A process and its descendants. The daemon's models are in a child."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def memory(processes: Sequence[subprocess.Popen[str]]) -> float:
    """Their PSS, which counts a shared page once among those who map it."""
    pids = [pid for process in processes for pid in family(process.pid)]
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(rollup.split("\nPss:")[1].split()[0]) for rollup in rollups) / 1024


@contextlib.contextmanager
def running(
    command: Sequence[object], count: int, **variables: str
) -> Iterator[list[subprocess.Popen[str]]]:
    """Processes that end with the block."""
    words, pipe = [str(word) for word in command], subprocess.PIPE
    environment = {**os.environ, **variables}
    processes = [
        subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, env=environment)
        for _ in range(count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def answer(worker: subprocess.Popen[str]) -> str:
    """Its next line."""
    assert worker.stdout
    return str(worker.stdout.readline()) or sys.exit("a worker failed")


def measure(
    way: str,
    workers: Sequence[subprocess.Popen[str]],
    daemons: Sequence[subprocess.Popen[str]],
    seconds: float,
) -> Figures:
    """Times them from when all have read one picture, until all have finished their last."""
    print(f"measuring {way}", file=sys.stderr)
    texts = {answer(worker) for worker in workers}
    started, samples = time.monotonic(), []
    for worker in workers:
        print(seconds, file=worker.stdin, flush=True)
    while time.monotonic() < started + seconds:
        time.sleep(SECONDS_BETWEEN_SAMPLES)
        samples.append(memory([*workers, *daemons]))
    pictures = sum(int(answer(worker)) for worker in workers)
    rate, busy = pictures / (time.monotonic() - started), sum(samples) / len(samples)
    return Figures(way, rate, busy, memory([*workers, *daemons]), memory(daemons), texts)


def in_process(arguments: argparse.Namespace, picture: Path, threads: int) -> Figures:
    """Each worker has its own sessions."""
    way = f"own sessions, threads = {'default' if threads == DEFAULT_THREADS else threads}"
    with running([sys.executable, WORKER, picture, threads], arguments.workers) as workers:
        return measure(way, workers, [], arguments.seconds)


def shared(
    arguments: argparse.Namespace, picture: Path, threads: int, settings: Settings
) -> Figures:
    """The same workers under `pillion run`."""
    folder = picture.parent
    pillion = [arguments.pillion, "--socket", folder / "socket"]
    serve = [*pillion, "serve", "--threads", threads]
    with running(["sh", "-c", 'exec "$@" 2>"$0"', folder / "log", *serve], 1) as daemons:
        # Otherwise a worker would start its own.
        while subprocess.run([*pillion, "status"], capture_output=True).returncode != 0:
            if daemons[0].poll() is not None:
                sys.exit((folder / "log").read_text())
        status = json.loads(subprocess.check_output([*pillion, "status", "--json"]))
        if status["serving_pid"] not in family(daemons[0].pid):
            sys.exit("this kernel does not list a process's children, so memory cannot be counted")
        with running(
            [*pillion, "run", "--", sys.executable, WORKER, picture, DEFAULT_THREADS],
            arguments.workers,
            PILLION_SESSION_SETTINGS=json.dumps(settings),
            XDG_RUNTIME_DIR=str(folder),
        ) as workers:
            way = f"pillion run, threads = {threads}, {settings or 'defaults'}"
            return measure(way, workers, daemons, arguments.seconds)


def main() -> None:
    """Tries each way with two settings, and marks the faster."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pillion", default="pillion", help="the program")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=20, help="for each setting")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        picture = draw(Path(folder) / "picture.png")
        share_of_cores = max(1, CORES // arguments.workers)
        # On a CPU a batch of pictures saves no time, and needs memory for all of them at once.
        side_by_side = {"instances": min(CORES, arguments.workers), "batch": False}
        setups: list[tuple[int, Settings]] = [(CORES, {}), (share_of_cores, side_by_side)]
        ways = [
            [in_process(arguments, picture, count) for count in (DEFAULT_THREADS, share_of_cores)],
            [shared(arguments, picture, threads, settings) for threads, settings in setups],
        ]

    print(f"{arguments.workers} workers on {CORES} cores. Total PSS in MiB; * is each way's best.")
    print(f"{'':62}{'pictures/s':>11}{'busy':>8}{'idle':>8}{'daemon, idle':>14}")
    for trials in ways:
        best = max(trials, key=lambda trial: trial.pictures_a_second)
        for trial in trials:
            print(
                f"{'*' if trial is best else ' '} {trial.way:60}{trial.pictures_a_second:11.2f}"
                f"{trial.busy_memory:8.0f}{trial.idle_memory:8.0f}{trial.idle_daemon_memory:14.0f}"
            )
    texts = {text for trials in ways for trial in trials for text in trial.texts}
    if len(texts) != 1:
        sys.exit(f"the workers read different texts: {texts}")


if __name__ == "__main__":
    main()
