"""The Python contender of the `clients` case. tests/bench/src/clients.rs gives the protocol."""

import sys
from time import perf_counter_ns

import pillion

client = pillion.connect()
model, x = client.model("noop"), client.empty((1, 4), "float32")
for line in sys.stdin:
    times = []
    for _ in range(int(line)):
        started = perf_counter_ns()
        model.infer({"input": x})
        times.append(perf_counter_ns() - started)
    print(*times, flush=True)
