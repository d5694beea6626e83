"""Unchanged programs under `pillion run`, beside the best sessions of their own."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from compare import WORKER, answer, family, running
from huggingface_hub import hf_hub_download
from picture import draw

ROOT = Path(__file__).parents[3]
PILLION = os.environ.get("PILLION", "pillion")
PROGRAMS = Path(__file__).with_name("programs.py")
VAD = ROOT / ".cache/vad/silero_vad/data/silero_vad.onnx"
MINILM = ROOT / ".cache/models/minilm.onnx"
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
STREAMS, CHUNK_SECONDS = 16, 0.032
ROUNDS = 3
# One thread, and onnxruntime's default.
OWN_THREADS = (1, 0)

Process = subprocess.Popen[str]
Start = Callable[[Sequence[object], int], list[Process]]
Group = tuple[Sequence[object], int]


@dataclass
class Turn:
    """For each group of programs, its calls a second and their seconds; and the CPU time of all."""

    rates: list[float]
    times: list[list[float]]
    cpu: float


@contextlib.contextmanager
def way(folder: Path | None) -> Iterator[tuple[Start, list[Process]]]:
    """Starts programs, through a daemon if it has a folder. Gives the list of all that run."""
    with contextlib.ExitStack() as stack:
        everyone: list[Process] = []
        prefix: list[object] = []
        variables = {"PILLION_QUIET": "1"}
        if folder:
            variables |= {"PILLION_CACHE_DIR": str(folder), "XDG_RUNTIME_DIR": str(folder)}
            pillion = [PILLION, "--socket", tempfile.mkdtemp(dir=folder) + "/socket"]
            serve = ["sh", "-c", 'exec "$@" 2>>"$0"', folder / "log", *pillion, "serve"]
            everyone += stack.enter_context(running(serve, 1, **variables))
            # Otherwise a program would start its own.
            while subprocess.run([*pillion, "status"], capture_output=True).returncode != 0:
                if everyone[0].poll() is not None:
                    sys.exit((folder / "log").read_text())
            prefix = [*pillion, "run", "--"]

        def start(words: Sequence[object], count: int) -> list[Process]:
            command = [*prefix, sys.executable, *words]
            everyone.extend(stack.enter_context(running(command, count, **variables)))
            return everyone[-count:]

        yield start, everyone


def cpu_seconds(processes: Sequence[Process]) -> float:
    """Theirs and their descendants'."""
    pids = [pid for process in processes for pid in family(process.pid)]
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(it[11]) + int(it[12]) for it in fields) / os.sysconf("SC_CLK_TCK")


def take_turn(groups: list[list[Process]], everyone: list[Process], seconds: float) -> Turn:
    """All groups work at once."""
    cpu, started = cpu_seconds(everyone), time.monotonic()
    for process in (process for group in groups for process in group):
        print(seconds, file=process.stdin, flush=True)
    rates, times = [], []
    for group in groups:
        reports = [json.loads(answer(process)) for process in group]
        # rapidocr's worker only counts.
        times.append([it for report in reports if isinstance(report, list) for it in report])
        rates.append((len(times[-1]) or sum(reports)) / (time.monotonic() - started))
    return Turn(rates, times, cpu_seconds(everyone) - cpu)


def race(folder: Path, seconds: float, groups: Callable[[int], list[Group]]) -> list[list[Turn]]:
    """The turns of sessions with each of `OWN_THREADS`, and last pillion's."""
    with contextlib.ExitStack() as stack:
        contenders = []
        for place, threads in [*((None, it) for it in OWN_THREADS), (folder, 0)]:
            start, everyone = stack.enter_context(way(place))
            started = [start(*group) for group in groups(threads)]
            for process in (process for group in started for process in group):
                answer(process)
            contenders.append((started, everyone))
        # The first round warms up.
        rounds = [[take_turn(*it, seconds) for it in contenders] for _ in range(1 + ROUNDS)]
    return [list(turns) for turns in zip(*rounds[1:], strict=True)]


def medians(turns: list[list[Turn]], figure: Callable[[Turn], float]) -> list[float]:
    """For each contender."""
    return [statistics.median(map(figure, own)) for own in turns]


def show(title: str, own: float, shared: float, least: float = 0, most: float = 0) -> None:
    """One row, with its target."""
    ratio = shared / own
    is_met, target = (ratio <= most, f"at most {most}") if most else (ratio >= least, str(least))
    verdict = f"  {target}x: {'met' if is_met else 'MISSED'}" if least or most else ""
    print(f"  {title:56}{own:10.4g}{shared:10.4g}{ratio:7.2f}x{verdict}", flush=True)


def voice(folder: Path) -> None:
    """Short calls beside long ones, and by themselves."""
    piper = hf_hub_download(*PIPER)

    def streams(threads: int) -> Group:
        return [PROGRAMS, "vad", VAD, threads], STREAMS

    turns = race(folder, 4, lambda it: [streams(it), ([PROGRAMS, "piper", piper, it], 1)])
    p99 = medians(turns, lambda turn: 1e3 * float(np.percentile(turn.times[0], 99)))
    best = p99.index(min(p99[:-1]))
    on_time = medians(turns, lambda turn: sum(it < CHUNK_SECONDS for it in turn.times[0]) / 4)
    spoken = medians(turns, lambda turn: 1 / statistics.mean(turn.times[1]))
    show("16 VAD streams beside Piper: chunks on time a second", on_time[best], on_time[-1], 0.995)
    show("  their p99, ms", p99[best], p99[-1], most=2)
    show("  Piper's sentences a second", spoken[best], spoken[-1], 0.9)
    turns = race(folder, 3, lambda threads: [streams(threads)])
    cpu = medians(turns, lambda turn: 1e6 * turn.cpu / len(turn.times[0]))
    show("CPU for a VAD chunk, µs", min(cpu[:-1]), cpu[-1], most=1.1)


def throughput(turns: list[list[Turn]], title: str, least: float) -> None:
    """Of one group."""
    rates = medians(turns, lambda turn: turn.rates[0])
    show(title, max(rates[:-1]), rates[-1], least)


def ocr(folder: Path) -> None:
    """Three models, whose runs are long."""
    picture = draw(folder / "picture.png")
    turns = race(folder, 8, lambda threads: [([WORKER, picture, threads or -1], 8)])
    throughput(turns, "8 rapidocr workers: pictures a second", 1)


def text(folder: Path) -> None:
    """Requests that can share batches."""
    turns = race(folder, 3, lambda threads: [([PROGRAMS, "sentences", MINILM, threads], 4)])
    throughput(turns, "4 web workers: sentences of 5 to 40 tokens a second", 1)
    turns = race(folder, 3, lambda threads: [([PROGRAMS, "eight_tokens", MINILM, threads], 8)])
    throughput(turns, "8 processes of MiniLM: calls a second", 2.5)


def rows(folder: Path) -> None:
    """One large request."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> classify (float[N,16] x) => (float[N,2] y)'
        " { scores = MatMul(x, w)  y = Softmax(scores) }"
    )
    weights = np.eye(16, 2, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path := folder / "classify.onnx")

    def compare(program: str, title: str, most: float) -> None:
        turns = race(folder, 1, lambda threads: [([PROGRAMS, program, path, threads], 1)])
        times = medians(turns, lambda turn: 1e3 * statistics.median(turn.times[0]))
        show(title, min(times[:-1]), times[-1], most=most)

    compare("shared_rows", "200,000 rows in shared memory, ms", 1.1)
    compare("rows", "  in ordinary memory, which takes a copy, ms", 0)


def loads(folder: Path) -> None:
    """From a session's constructor to its first answer."""
    large = [PROGRAMS, "kokoro", hf_hub_download(*KOKORO), 0]
    small = [PROGRAMS, "vad", VAD, 0]

    def first_answers(place: Path | None, *programs: Sequence[object]) -> list[float]:
        with way(place) as (start, _):
            return [float(answer(it[0])) for it in [start(program, 1) for program in programs]]

    def figures() -> list[float]:
        seen, new, empty = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
        alone = [first_answers(place, large)[0] for place in (None, seen, seen)]
        return [*alone, first_answers(empty, small)[0], first_answers(new, large, small)[1]]

    rounds = [figures() for _ in range(ROUNDS)]
    own, new, seen, small_alone, small_beside = map(statistics.median, zip(*rounds, strict=True))
    show("first answer of Kokoro-82M, s", own, new, most=2.2)
    show("  from a daemon that has seen it before, s", own, seen, most=1.5)
    show("  of the VAD beside it, against pillion without it, s", small_alone, small_beside, 0, 1.5)


def main() -> None:
    """The arguments name some of the workloads."""
    print(f"\n{'Against sessions of their own':58}{'own':>10}{'pillion':>10}{'ratio':>8}")
    for workload in (voice, ocr, text, rows, loads):
        if workload.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                workload(Path(folder))


if __name__ == "__main__":
    main()
