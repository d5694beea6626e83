"""Programs that use onnxruntime, and but for one know nothing of pillion.

Usage: programs.py PROGRAM MODEL THREADS, where 0 threads is onnxruntime's default.

It prints the seconds to its first answer. Then for each line of input, which is a time in seconds,
it works for that long and prints the seconds that each call took.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

CHUNK_SECONDS = 0.032
ROWS = (200_000, 16)

Call = Callable[[], object]
random = np.random.default_rng(os.getpid())


def vad(session: Any) -> Call:
    """Silero's, whose state goes from each chunk to the next."""
    sound = random.normal(0, 0.1, (1, 576)).astype(np.float32)
    feed = {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}
    return lambda: feed.update(state=session.run(None, feed)[1])


def piper(session: Any) -> Call:
    """A sentence of 120 phonemes."""
    phonemes = np.random.default_rng(1).integers(14, 60, (1, 120))
    scales = np.array([0.667, 1, 0], np.float32)
    feed = {"input": phonemes, "input_lengths": np.array([120]), "scales": scales}
    return lambda: session.run(None, feed)


def kokoro(session: Any) -> Call:
    """A word."""
    feed = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": np.zeros((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
    return lambda: session.run(None, feed)


def sentences(session: Any, shortest: int = 5, longest: int = 40) -> Call:
    """For MiniLM."""

    def embed() -> object:
        ids = random.integers(1000, 30000, (1, random.integers(shortest, longest + 1)))
        feed = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, {"input_ids": ids, **feed})

    return embed


def rows(session: Any, empty: Callable[..., Any] = np.empty) -> Call:
    """A table to classify."""
    table = empty(ROWS, np.float32)
    table[...] = random.random(ROWS)
    return lambda: session.run(None, {"x": table})


def shared_rows(session: Any) -> Call:
    """The same in shared memory, if there is a daemon."""
    if not type(session).__module__.startswith("pillion"):
        return rows(session)
    from pillion._ort.connection import current_client

    return rows(session, current_client(None).empty)


PROGRAMS: dict[str, Callable[[Any], Call]] = {
    "vad": vad,
    "piper": piper,
    "kokoro": kokoro,
    "sentences": sentences,
    "eight_tokens": lambda session: sentences(session, 8, 8),
    "rows": rows,
    "shared_rows": shared_rows,
}


def work(call: Call, seconds: float, period: float) -> list[float]:
    """With a period, a call is timed from when it was due."""
    due = time.monotonic() + random.random() * period
    end, times = due + seconds, []
    while (now := time.monotonic()) < end:
        if not period:
            due = now
        elif due > now:
            time.sleep(due - now)
        call()
        times.append(time.monotonic() - due)
        due += period
    return times


def main(program: str, model: str, threads: str) -> None:
    """Obeys its input until that ends."""
    options, started = onnxruntime.SessionOptions(), time.monotonic()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    call = PROGRAMS[program](onnxruntime.InferenceSession(model, options))
    call()
    print(time.monotonic() - started, flush=True)
    for line in sys.stdin:
        times = work(call, float(line), CHUNK_SECONDS if program == "vad" else 0)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
