"""Unchanged programs under `pillion run`, beside the best sessions of their own.

Usage: alone.py voice|ocr|text|rows|loads

The daemon has no settings. The programs by themselves get the better of one thread and
onnxruntime's default. The sides take turns, and a figure is the median of the rounds.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from figures import IS_QUICK, record
from picture import LINES, draw
from processes import ROOT, UNDER_PILLION, VAD, Process, Side, answer, side, tell

PROGRAMS = Path(__file__).with_name("programs.py")
OCR_WORKER = ROOT / "tests/bench/rapidocr/worker.py"
MINILM = ROOT / ".cache/models/minilm.onnx"
PIPER, KOKORO = (ROOT / f".cache/speech/{name}.onnx" for name in ("piper", "kokoro"))
STREAMS = 16
ROUNDS = 1 if IS_QUICK else 3
# One thread, and onnxruntime's default.
OWN_THREADS = (1, 0)

# A Python program with its arguments, and how many processes run it.
Group = tuple[Sequence[object], int]


@dataclass
class Turn:
    """For each group of programs, its calls a second and their seconds; and what they all use."""

    rates: list[float]
    times: list[list[float]]
    cpu: float
    mebibytes: float


def start(its: Side, is_shared: bool, program: Sequence[object]) -> Process:
    """With or without `pillion run`."""
    return its.start([*(UNDER_PILLION if is_shared else ()), sys.executable, *program])


def take_turn(groups: list[list[Process]], its: Side, seconds: float) -> Turn:
    """All groups work at once. Memory is read afterwards, as reading it slows them."""
    cpu, started = its.cpu_seconds(), time.monotonic()
    for process in (process for group in groups for process in group):
        tell(process, seconds)
    rates, times = [], []
    for group in groups:
        reports = [answer(process) for process in group]
        # rapidocr's worker only counts.
        times.append([it for report in reports if isinstance(report, list) for it in report])
        rates.append((len(times[-1]) or sum(reports)) / (time.monotonic() - started))
    return Turn(rates, times, its.cpu_seconds() - cpu, its.mebibytes())


def race(
    folder: Path, seconds: float, groups: Callable[[int], list[Group]], first_line: object = None
) -> list[list[Turn]]:
    """The turns of sessions with each of `OWN_THREADS`, and last pillion's."""
    seconds = 0.5 if IS_QUICK else seconds
    with contextlib.ExitStack() as stack:
        contenders = []
        for cache, threads in [*((None, it) for it in OWN_THREADS), (folder, 0)]:
            its = stack.enter_context(side(cache))
            started = [
                [start(its, bool(cache), program) for _ in range(count)]
                for program, count in groups(threads)
            ]
            lines = [answer(process) for group in started for process in group]
            if first_line and any(line != first_line for line in lines):
                sys.exit(f"expected {first_line} from each, got {lines}")
            contenders.append((started, its))
        # The first round warms up.
        rounds = [[take_turn(*it, seconds) for it in contenders] for _ in range(1 + ROUNDS)]
        if not its.served("requests"):
            sys.exit("the daemon served nothing")
    return [list(turns) for turns in zip(*rounds[1:], strict=True)]


def medians(turns: list[list[Turn]], figure: Callable[[Turn], float]) -> list[float]:
    """For each contender."""
    return [statistics.median(map(figure, own)) for own in turns]


def show(name: str, title: str, own: float, shared: float) -> None:
    """One row."""
    print(f"  {title:56}{own:10.4g}{shared:10.4g}{shared / own:7.2f}x", flush=True)
    record(name, shared, own)


def voice(folder: Path) -> None:
    """Short calls at real-time pace, beside long ones and by themselves."""

    def streams(threads: int) -> Group:
        return [PROGRAMS, "vad", VAD, threads], STREAMS

    turns = race(folder, 3, lambda it: [streams(it), ([PROGRAMS, "piper", PIPER, it], 1)])
    p99 = medians(turns, lambda turn: 1e3 * float(np.percentile(turn.times[0], 99)))
    best = p99.index(min(p99[:-1]))
    spoken = medians(turns, lambda turn: 1 / statistics.mean(turn.times[1]))
    show("voice.p99", "16 VAD streams beside Piper: p99, ms", p99[best], p99[-1])
    show("voice.piper", "  Piper's sentences a second", spoken[best], spoken[-1])
    turns = race(folder, 2, lambda threads: [streams(threads)])
    cpu = medians(turns, lambda turn: 1e6 * turn.cpu / len(turn.times[0]))
    show("voice.cpu", "CPU for a VAD chunk, µs", min(cpu[:-1]), cpu[-1])


def throughput(turns: list[list[Turn]], name: str, title: str) -> None:
    """Of one group."""
    rates = medians(turns, lambda turn: turn.rates[0])
    show(name, title, max(rates[:-1]), rates[-1])


def ocr(folder: Path) -> None:
    """Three models, whose runs are long. Every worker must read the picture's text."""
    picture = draw(folder / "picture.png")
    workers = 2 if IS_QUICK else 8
    turns = race(folder, 5, lambda it: [([OCR_WORKER, picture, it or -1], workers)], LINES)
    throughput(turns, "ocr.rate", f"{workers} rapidocr workers: pictures a second")
    memory = medians(turns, lambda turn: turn.mebibytes)
    show("ocr.memory", "  their memory, MiB", min(memory[:-1]), memory[-1])


def text(folder: Path) -> None:
    """Requests that can share batches."""
    turns = race(folder, 2, lambda threads: [([PROGRAMS, "sentences", MINILM, threads], 4)])
    throughput(turns, "text.mixed", "4 web workers: sentences of 5 to 40 tokens a second")
    turns = race(folder, 2, lambda threads: [([PROGRAMS, "eight_tokens", MINILM, threads], 8)])
    throughput(turns, "text.short", "8 processes of MiniLM: calls a second")


def rows(folder: Path) -> None:
    """One large request."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> classify (float[N,16] x) => (float[N,2] y)'
        " { scores = MatMul(x, w)  y = Softmax(scores) }"
    )
    weights = np.eye(16, 2, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path := folder / "classify.onnx")

    def compare(program: str, name: str, title: str) -> None:
        turns = race(folder, 0.7, lambda threads: [([PROGRAMS, program, path, threads], 1)])
        times = medians(turns, lambda turn: 1e3 * statistics.median(turn.times[0]))
        show(name, title, min(times[:-1]), times[-1])

    compare("shared_rows", "rows.shared", "200,000 rows in shared memory, ms")
    compare("rows", "rows.private", "  in ordinary memory, which takes a copy, ms")


def loads(folder: Path) -> None:
    """From a session's constructor to its first answer."""
    large = [PROGRAMS, "kokoro", KOKORO, 0]
    small = [PROGRAMS, "vad", VAD, 0]

    def first_answers(cache: Path | None, *programs: Sequence[object]) -> list[float]:
        with side(cache) as its:
            return [answer(it) for it in [start(its, bool(cache), it) for it in programs]]

    def figures() -> list[float]:
        seen, new, empty = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
        alone = [first_answers(cache, large)[0] for cache in (None, seen, seen)]
        return [*alone, first_answers(empty, small)[0], first_answers(new, large, small)[1]]

    rounds = [figures() for _ in range(ROUNDS)]
    own, new, seen, small_alone, beside = map(statistics.median, zip(*rounds, strict=True))
    show("loads.new", "first answer of Kokoro-82M, s", own, new)
    show("loads.seen", "  from a daemon that has seen it before, s", own, seen)
    show("loads.beside", "  of the VAD beside it, against pillion without it", small_alone, beside)


def main(workload: str) -> None:
    """Prints its rows."""
    print(f"\n{'Against sessions of their own':58}{'own':>10}{'pillion':>10}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        {it.__name__: it for it in (voice, ocr, text, rows, loads)}[workload](Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
