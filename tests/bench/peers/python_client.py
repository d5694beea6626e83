"""Times Triton with tritonclient, one request at a time."""

import contextlib
import os
import queue
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from cpu import cpu_seconds
from models import INPUT, OUTPUT
from server import Server

VALUES = np.array([[1, 2, 3, 4]], np.float32)
WARM_UP_SECONDS = 0.1

Call = Callable[[], Any]


@contextlib.contextmanager
def connected(server: Server, protocol: str) -> Iterator[Call]:
    """A call that reuses one connection and one input."""
    library = tritonclient.http if protocol == "http" else tritonclient.grpc
    client = library.InferenceServerClient(server.address(protocol))
    # Each time anew, because perf_analyzer unregisters everyone's regions.
    Path("/dev/shm", INPUT).write_bytes(VALUES.tobytes())
    client.register_system_shared_memory(INPUT, f"/{INPUT}", VALUES.nbytes)
    inputs = [library.InferInput(INPUT, [1, 4], "FP32").set_shared_memory(INPUT, VALUES.nbytes)]
    model = server.models.fastest
    errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def call_on_stream() -> None:
        client.async_stream_infer(model, inputs)
        if error := errors.get():
            raise error

    if protocol == "http":
        yield lambda: client.infer(model, inputs)
    else:
        client.start_stream(lambda result, error: errors.put(error))
        try:
            yield call_on_stream
        finally:
            # Without cancelling, this would wait for ever on a server that is stuck.
            client.stop_stream(cancel_requests=True)
    client.unregister_system_shared_memory(INPUT)
    client.close()


def check(server: Server) -> None:
    """Exits unless the input comes back."""
    with connected(server, "http") as call:
        answer = call().as_numpy(OUTPUT)
    if not np.array_equal(answer, VALUES):
        sys.exit(f"{VALUES} came back as {answer}")


def repeat(call: Call, seconds: float) -> list[float]:
    """How long each call took."""
    times: list[float] = []
    last = perf_counter()
    end = last + seconds
    while last < end or not times:
        call()
        now = perf_counter()
        times.append(now - last)
        last = now
    return times


def measure(server: Server, protocol: str, seconds: float) -> dict[str, float]:
    """Counts CPU time around the timed calls only."""
    pids = os.getpid(), *server.pids()
    with connected(server, protocol) as call:
        repeat(call, WARM_UP_SECONDS)
        cpu_before = cpu_seconds(*pids)
        times = repeat(call, seconds)
        cpu = cpu_seconds(*pids) - cpu_before
    times.sort()
    return {
        "p50_us": times[len(times) // 2] * 1e6,
        "p99_us": times[len(times) * 99 // 100] * 1e6,
        "per_second": len(times) / sum(times),
        "cpu_us": cpu * 1e6 / len(times),
    }
