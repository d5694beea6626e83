"""64 streams of Silero VAD from 8 processes: through sequences, and with sessions of their own.

In a turn, every stream plays its own recording from the start. Flat out, the turn lasts until the
last process ends. At real-time pace each stream has a random phase, as independent callers have,
and a process handles together whatever is due. Every answer of every turn is compared with what
ONNX Runtime gives that stream alone.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import voices
from figures import IS_QUICK, record
from processes import UNDER_PILLION, VAD, Process, Side, answer, side, tell
from voices import Array

PROCESSES, STREAMS_EACH = 8, 8
RATE, NEW_SAMPLES, CONTEXT = 16_000, 512, 64
CHUNK_SECONDS = NEW_SAMPLES / RATE
# A batch rounds otherwise than one row does, and the state carries that on.
TOLERANCE = 2e-3
# The first is what the others are measured against.
WAYS = {
    "own": "own sessions, a call for each chunk",
    "by-hand": "own sessions, batched by hand",
    "threads": "pillion run, a thread for each stream",
    "sequences": "sequences",
    "prepared": "sequences, prepared",
}
WITH_DAEMON = ("threads", "sequences", "prepared")


@dataclass
class Turn:
    """Chunks a second, CPU time for each chunk, and at real-time pace each one's delay."""

    rate: float
    cpu_us: float
    delays_ms: Array


def recording(seed: int, chunks: int) -> Array:
    """Vowels and pauses, on which the answer rises and falls. Each chunk has its context."""
    random = np.random.default_rng(seed)
    seconds = np.arange(chunks * NEW_SAMPLES + CONTEXT) / RATE

    def wave(slowest: float, fastest: float) -> Array:
        return np.sin(2 * np.pi * (random.uniform(slowest, fastest) * seconds + random.random()))

    pitch = random.uniform(100, 220) * (1 + 0.15 * wave(1, 3))
    angle = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = 550 + 200 * wave(2, 4), 1500 + 500 * wave(2, 4)
    sound = sum(
        np.sin(harmonic * angle)
        * sum(1 / (1 + ((harmonic * pitch - it) / 100) ** 2) for it in formants)
        for harmonic in range(1, 16)
    )
    sound = 0.1 * sound * np.clip(0.5 + wave(0.5, 2), 0, 1) + random.normal(0, 0.003, len(seconds))
    windows = np.lib.stride_tricks.sliding_window_view(sound, NEW_SAMPLES + CONTEXT)
    return windows[::NEW_SAMPLES, None].astype(np.float32)


def heard_alone(recordings: Array) -> Array:
    """For each process, stream and chunk."""
    begin, heard = voices.one_by_one(str(VAD)), []
    for chunks in recordings.reshape(-1, *recordings.shape[2:]):
        step = begin(1, contextlib.ExitStack())
        heard.append([speech for chunk in chunks for _, speech in step({0: chunk})])
    return np.reshape(heard, recordings.shape[:3])


@dataclass
class Contender:
    """One way's processes."""

    way: str
    side: Side
    processes: list[Process]
    expected: Array
    largest_error: float = 0

    def ask(self, orders: list[object]) -> list[Array]:
        """One order for each process."""
        for process, order in zip(self.processes, orders, strict=True):
            tell(process, order)
        return [answer(process) for process in self.processes]

    def take_turn(self, chunks: int, period: float = 0, seed: int = 0) -> Turn:
        """Exits if an answer is wrong."""
        phases = np.random.default_rng(seed).uniform(0, period, (PROCESSES, STREAMS_EACH))
        self.ask([{"chunks": chunks, "period": period, "phases": it} for it in phases.tolist()])
        cpu, start = self.side.cpu_seconds(), time.monotonic()
        seconds = max(self.ask([start + period] * PROCESSES)) - start
        cpu = self.side.cpu_seconds() - cpu
        heard, delays = zip(*self.ask(["report"] * PROCESSES), strict=True)
        error = np.abs(np.array(heard) - self.expected[..., :chunks])
        if not error.max() <= TOLERANCE:
            sys.exit(f"{WAYS[self.way]}: an answer is {error.max():.3g} from ONNX Runtime's")
        self.largest_error = max(self.largest_error, error.max())
        return Turn(error.size / seconds, 1e6 * cpu / error.size, 1e3 * np.ravel(delays))


def start(stack: contextlib.ExitStack, way: str, files: list[Path], expected: Array) -> Contender:
    """Each way through pillion has a daemon to itself."""
    its = stack.enter_context(side(files[0].parent if way in WITH_DAEMON else None))
    command = [*(UNDER_PILLION if way == "threads" else ()), sys.executable, voices.__file__]
    processes = [its.start([*command, way, VAD, file]) for file in files]
    for process in processes:
        answer(process)
    return Contender(way, its, processes, expected)


def report(
    contender: Contender, flat_out: list[Turn], first: list[Turn], paced: list[Turn]
) -> None:
    """One row. `first` is the first way's turns flat out."""
    rate, peer = (median(turn.rate for turn in turns) for turns in (flat_out, first))
    ratio = median(own.rate / other.rate for own, other in zip(flat_out, first, strict=True))
    row = f"  {WAYS[contender.way]:40}{rate:10.0f}{ratio:7.2f}x"
    row += f"{median(turn.cpu_us for turn in flat_out):9.1f}"
    record(f"streams.{contender.way}.rate", rate, peer, ratio)
    if paced:
        for percent in 50, 99:
            delay = float(np.percentile([turn.delays_ms for turn in paced], percent))
            record(f"streams.{contender.way}.p{percent}", delay)
            row += f"{delay:9.2f}"
        row += f"{median(turn.cpu_us for turn in paced):9.1f}"
    print(row, flush=True)


def race(contenders: list[Contender], options: argparse.Namespace) -> None:
    """Flat out, and then at real-time pace."""

    def take_turns(rounds: int, chunks: int, period: float) -> list[list[Turn]]:
        turns: list[list[Turn]] = [[] for _ in contenders]
        for number in range(rounds):
            for at in np.roll(range(len(contenders)), -number):
                turns[at].append(contenders[at].take_turn(chunks, period, seed=number))
        return turns

    # The first round warms up.
    take_turns(1, options.chunks, 0)
    flat_out = take_turns(options.rounds, options.chunks, 0)
    batches = {}
    for it in (it for it in contenders if it.way in WITH_DAEMON):
        if not it.side.served("requests"):
            sys.exit(f"{WAYS[it.way]}: the daemon served nothing")
        batches[it.way] = round(it.side.served("rows") / it.side.served("batches"), 1)
    paced = take_turns(options.paced_rounds, min(options.chunks, 64), CHUNK_SECONDS)

    print(f"\n{'':42}{'flat out':>27}{'at real-time pace':>27}")
    print(f"{'64 streams of Silero VAD':42}  chunks/s   ratio   CPU µs   p50 ms   p99 ms   CPU µs")
    for contender, own, own_paced in zip(contenders, flat_out, paced, strict=True):
        report(contender, own, flat_out[0], own_paced)
    print(f"  the daemon's mean batch, flat out: {batches}")
    error = max(it.largest_error for it in contenders)
    print(f"  every answer is within {error:.1e} of what ONNX Runtime gives its stream alone")


def main() -> None:
    """$PILLION names the daemon's program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--chunks", type=int, default=16 if IS_QUICK else 400, help="of a turn")
    parser.add_argument("--rounds", type=int, default=1 if IS_QUICK else 5, help="flat out")
    parser.add_argument("--paced-rounds", type=int, default=1 if IS_QUICK else 3)
    options = parser.parse_args()
    if min(options.chunks, options.rounds, options.paced_rounds + 1) < 1:
        parser.error("it takes at least one chunk and one round")

    streams = [recording(seed, options.chunks) for seed in range(PROCESSES * STREAMS_EACH)]
    recordings = np.array(np.split(np.array(streams), PROCESSES))
    expected = heard_alone(recordings)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        files = [Path(folder, f"{at}.npy") for at in range(PROCESSES)]
        for file, own in zip(files, recordings, strict=True):
            np.save(file, own)
        race([start(stack, way, files, expected) for way in options.ways], options)


if __name__ == "__main__":
    main()
