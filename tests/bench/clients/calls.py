"""The contenders of the `python` case. tests/bench/src/clients.rs gives the protocol."""

import sys
from time import perf_counter_ns

import numpy as np
import onnxruntime
import pillion

way, path = sys.argv[1:]
values = np.arange(4, dtype="float32").reshape(1, 4)
if way in ("onnxruntime", "pillion"):
    session = (onnxruntime if way == "onnxruntime" else pillion).InferenceSession(path)

    def call():
        return session.run(None, {"x": values})[0]
else:
    client = pillion.connect()
    model, x = client.load(path), client.empty((1, 4))
    x[...] = values
    y = {"none": None, "shared": client.empty((1, 4)), "private": np.empty_like(x)}[way]

    def call():
        return model.infer({"x": x}, out=None if y is None else {"y": y})["y"]


for line in sys.stdin:
    times = []
    for _ in range(int(line)):
        started = perf_counter_ns()
        call()
        times.append(perf_counter_ns() - started)
    np.testing.assert_array_equal(call(), 2 * values)
    print(*times, flush=True)
