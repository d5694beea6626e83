"""One process of the case `streams`, which finds speech in its streams with Silero VAD.

Usage: voices.py WAY MODEL RECORDINGS

RECORDINGS is a .npy file of shape [streams, chunks, 1, samples]. Each line of input orders a turn,
in which every stream starts afresh. The process answers once when it is ready, and at the next line
plays the turn and answers with when it ended. After one more line, it gives what it heard and how
late. So neither setting up nor reporting is timed.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime

RATE = np.array(16_000, np.int64)

Array = Any
# Takes the next chunk of some streams, by their numbers, and gives each one's chance of speech.
Step = Callable[[dict[int, Array]], Iterator[tuple[int, float]]]
# Starts that many streams, which end with the stack.
Begin = Callable[[int, contextlib.ExitStack], Step]


def open_session(path: str) -> Any:
    """With the settings of Silero's own wrapper."""
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def one_by_one(path: str) -> Begin:
    """A call for each chunk of each stream."""
    session = open_session(path)

    def begin(count: int, _: contextlib.ExitStack) -> Step:
        states = [np.zeros((2, 1, 128), np.float32) for _ in range(count)]

        def step(chunks: dict[int, Array]) -> Iterator[tuple[int, float]]:
            for at, chunk in chunks.items():
                feed = {"input": chunk, "state": states[at], "sr": RATE}
                speech, states[at] = session.run(None, feed)
                yield at, speech.item()

        return step

    return begin


def by_hand(path: str) -> Begin:
    """One call for all the chunks that are due in this process."""
    session = open_session(path)

    def begin(count: int, _: contextlib.ExitStack) -> Step:
        states = np.zeros((2, count, 128), np.float32)

        def step(chunks: dict[int, Array]) -> Iterator[tuple[int, float]]:
            rows = slice(None) if len(chunks) == count else list(chunks)
            feed = {"input": np.concatenate([*chunks.values()]), "state": states[:, rows]}
            speech, states[:, rows] = session.run(None, {**feed, "sr": RATE})
            return zip(chunks, speech[:, 0].tolist(), strict=True)

        return step

    return begin


def load(path: str) -> tuple[Any, Any]:
    """A client, and the model, whose state the daemon keeps."""
    import pillion

    client = pillion.connect()
    return client, client.load(path, state={"state": "stateN"})


def sequences(path: str) -> Begin:
    """Submits the chunks that are due, from ordinary memory, and then waits for them."""
    _, vad = load(path)

    def begin(count: int, stack: contextlib.ExitStack) -> Step:
        voices = [stack.enter_context(vad.sequence()) for _ in range(count)]

        def step(chunks: dict[int, Array]) -> Iterator[tuple[int, float]]:
            sent = [voices[at].submit({"input": it, "sr": RATE}) for at, it in chunks.items()]
            for at, pending in zip(chunks, sent, strict=True):
                yield at, pending.result()["output"].item()

        return step

    return begin


def prepared(path: str) -> Begin:
    """The same with prepared calls. Copying each chunk into shared memory is timed too."""
    client, vad = load(path)
    rate = client.empty((), "int64")
    rate[...] = RATE

    def begin(count: int, stack: contextlib.ExitStack) -> Step:
        sounds, places = ([client.empty((1, size)) for _ in range(count)] for size in (576, 1))
        voices = [stack.enter_context(vad.sequence()) for _ in range(count)]
        calls = [
            voice.prepare({"input": sound, "sr": rate}, out={"output": place})
            for voice, sound, place in zip(voices, sounds, places, strict=True)
        ]

        def step(chunks: dict[int, Array]) -> Iterator[tuple[int, float]]:
            sent = []
            for at, chunk in chunks.items():
                sounds[at][...] = chunk
                sent.append(calls[at].submit())
            for at, pending in zip(chunks, sent, strict=True):
                pending.result()
                yield at, places[at].item()

        return step

    return begin


WAYS = {
    "own": one_by_one,
    "by-hand": by_hand,
    "threads": one_by_one,
    "sequences": sequences,
    "prepared": prepared,
}


class Turn:
    """Each stream's chunks fall due `period` apart, from its phase on. With none, all are due."""

    def __init__(self, recordings: Array, chunks: int, period: float, phases: list[float]) -> None:
        self.chunks = [list(recording[:chunks]) for recording in recordings]
        self.period, self.phases = period, phases
        self.heard: list[list[float]] = [[] for _ in recordings]
        self.delays: list[float] = []

    def play(self, step: Step, streams: Sequence[int], start: float) -> None:
        """To the end of those streams."""
        if self.period:
            return self._keep_pace(step, {at: start + self.phases[at] for at in streams})
        for chunks in zip(*(self.chunks[at] for at in streams), strict=True):
            for at, speech in step(dict(zip(streams, chunks, strict=True))):
                self.heard[at].append(speech)

    def _keep_pace(self, step: Step, due: dict[int, float]) -> None:
        """A chunk is timed from when it was due, so one that is held up is not flattered."""
        while due:
            if (early := min(due.values()) - time.monotonic()) > 0:
                time.sleep(early)
            now = time.monotonic()
            chunks = {at: self.chunks[at][len(self.heard[at])] for at in due if due[at] <= now}
            for at, speech in step(chunks):
                self.delays.append(time.monotonic() - due[at])
                self.heard[at].append(speech)
                due[at] += self.period
                if len(self.heard[at]) == len(self.chunks[at]):
                    del due[at]


def exchange(said: object) -> Any:
    """Answers, and gives the next order."""
    print(json.dumps(said), flush=True)
    return json.loads(sys.stdin.readline() or sys.exit())


def main(way: str, model: str, path: str) -> None:
    """Obeys its input until that ends."""
    begin, recordings = WAYS[way](model), np.load(path)
    streams = range(len(recordings))
    groups = [[at] for at in streams] if way == "threads" else [list(streams)]
    order = exchange("loaded")
    with ThreadPoolExecutor(len(groups)) as threads:
        while True:
            with contextlib.ExitStack() as stack:
                turn, step = Turn(recordings, **order), begin(len(streams), stack)
                start = exchange("ready")
                for playing in [threads.submit(turn.play, step, it, start) for it in groups]:
                    playing.result()
                exchange(time.monotonic())
            order = exchange([turn.heard, turn.delays])


if __name__ == "__main__":
    main(*sys.argv[1:])
