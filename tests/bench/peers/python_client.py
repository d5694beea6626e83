"""Times Triton with tritonclient, one request at a time."""

import contextlib
import os
import queue
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter

import tritonclient.grpc
import tritonclient.http
from processes import cpu_seconds
from server import INPUT, NO_OUTPUT, Server

INPUT_BYTES = 16
WARM_UP_SECONDS = 0.1

Call = Callable[[], object]


@contextlib.contextmanager
def connected(server: Server, protocol: str) -> Iterator[Call]:
    """A call that reuses one connection and one input."""
    library = tritonclient.http if protocol == "http" else tritonclient.grpc
    client = library.InferenceServerClient(server.address(protocol))
    # Each time anew, because perf_analyzer unregisters everyone's regions.
    Path("/dev/shm", INPUT).write_bytes(bytes(INPUT_BYTES))
    client.register_system_shared_memory(INPUT, f"/{INPUT}", INPUT_BYTES)
    inputs = [library.InferInput(INPUT, [1, 4], "FP32").set_shared_memory(INPUT, INPUT_BYTES)]
    errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def call_on_stream() -> None:
        client.async_stream_infer(NO_OUTPUT, inputs)
        if error := errors.get():
            raise error

    if protocol == "http":
        yield lambda: client.infer(NO_OUTPUT, inputs)
    else:
        client.start_stream(lambda result, error: errors.put(error))
        try:
            yield call_on_stream
        finally:
            # Without cancelling, this would wait for ever on a server that is stuck.
            client.stop_stream(cancel_requests=True)
    client.unregister_system_shared_memory(INPUT)
    client.close()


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
    pids = os.getpid(), server.process.pid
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
