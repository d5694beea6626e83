"""The Python contender of the `clients` case. tests/bench/src/clients.rs gives the protocol."""

import sys
from time import perf_counter_ns

import pillion

client = pillion.connect()
model, x = client.model("noop"), client.empty((1, 4), "float32")
prepared = model.prepare(x) if sys.argv[1:] else None
for line in sys.stdin:
    times = []
    for _ in range(int(line)):
        started = perf_counter_ns()
        prepared.run() if prepared else model.infer({"input": x})
        times.append(perf_counter_ns() - started)
    print(*times, flush=True)
