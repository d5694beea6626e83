"""A program that uses onnxruntime with default settings, timed alone and under `pillion run`.

Usage: program.py MODEL_FOLDER PROVIDER

It is a member of a fleet, and takes the orders that tests/bench/src/fleet.rs gives.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

CALLS_FOR_EACH_ROW = 100


class Program:
    def __init__(self, folder: Path, provider: str) -> None:
        samples = json.loads((folder / "samples.json").read_text())
        self.tolerance = samples["tolerance"]
        self.inputs = {}
        for tensor in samples["tensors"]:
            rows = np.fromfile(folder / f"{tensor['name']}.bin", tensor["dtype"])
            self.inputs[tensor["name"]] = rows.reshape(-1, 1, *tensor["row"])
        _, self.expected = self.inputs.popitem()
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=[provider])
        if provider not in self.session.get_providers():
            sys.exit(f"asked for {provider}, and got {self.session.get_providers()}")
        self.row = 0

    def call_for(self, seconds: float) -> list[float]:
        """Each call's microseconds. The last answer for each row is checked."""
        until, times = time.perf_counter() + seconds, []
        while True:
            self.row = (self.row + 1) % len(self.expected)
            feed = {name: rows[self.row] for name, rows in self.inputs.items()}
            expected = self.expected[self.row]
            for _ in range(CALLS_FOR_EACH_ROW):
                called = time.perf_counter()
                (answer,) = self.session.run(None, feed)
                answered = time.perf_counter()
                times.append((answered - called) * 1e6)
                if answered >= until:
                    break
            np.testing.assert_allclose(answer, expected, 0, self.tolerance * abs(expected).max())
            if answered >= until:
                return times


def main(folder: Path, provider: str) -> None:
    program, times = Program(folder, provider), list[float]()
    for line in sys.stdin:
        match line.split():
            case ["times"]:
                print(*(f"{time:.2f}" for time in times), flush=True)
            case [seconds, _]:
                times = program.call_for(float(seconds))
                print(flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
