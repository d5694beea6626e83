"""The Triton contender: no-op models, with their tensors in system shared memory.

Usage: triton.py noop|ensemble

It prints `ready`, then answers each line of stdin with one line of JSON:

    cpp|python http|grpc IN_FLIGHT SECONDS
    {"p50_us": ..., "p99_us": ..., "per_second": ..., "cpu_us": ...}

`cpu_us` is the CPU time of the client and the server for each request.
"""

import contextlib
import json
import re
import signal
import sys
from collections.abc import Iterator

import cpp_client
import python_client
from models import CASES
from server import Server, serving

COMMAND = re.compile(r"(cpp|python) +(http|grpc) +([1-9]\d*) +(\d+(?:\.\d+)?)")
SPARE_SECONDS = 15


@contextlib.contextmanager
def deadline(what: str, seconds: float) -> Iterator[None]:
    """Exits if the block takes longer."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"{what} took over {seconds:g} s"))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure(server: Server, command: str) -> dict[str, float]:
    """Runs one command."""
    words = COMMAND.fullmatch(command)
    if not words or float(words[4]) == 0:
        sys.exit(f"expected `cpp|python http|grpc IN_FLIGHT SECONDS`, not `{command}`")
    client, protocol, in_flight, seconds = words[1], words[2], int(words[3]), float(words[4])
    if client == "python" and in_flight != 1:
        sys.exit(f"the python client keeps 1 request in flight, not {in_flight}")
    if server.process.poll() is not None:
        sys.exit(f"Triton has ended, with status {server.process.returncode}")
    with deadline(f"`{command}`", seconds + SPARE_SECONDS):
        if client == "cpp":
            return cpp_client.measure(server, protocol, in_flight, seconds)
        try:
            return python_client.measure(server, protocol, seconds)
        except Exception as error:  # The libraries under tritonclient raise their own kinds.
            sys.exit(f"`{command}` failed: {error}")


def main() -> None:
    """Serves until stdin ends."""
    # Unwinding is what cleans up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with contextlib.ExitStack() as stack:
        with deadline("starting Triton", SPARE_SECONDS):
            server = stack.enter_context(serving(CASES[sys.argv[1]]()))
            if server.models.gives_input_back:
                python_client.check(server)
        print("ready", flush=True)
        for line in sys.stdin:
            figures = measure(server, line.strip())
            answer = {name: round(figure, 1) for name, figure in figures.items()}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
