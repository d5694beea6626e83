"""Times Triton with perf_analyzer, its C++ client."""

import re
import subprocess
import sys

from cpu import cpu_seconds
from server import Server
from servers import installed, running

# It measures three windows at least, and makes each a fifth longer than it is told to.
INTERVALS_IN_A_RUN = 3 * 1.2
FASTEST = {"http": ["--sync"], "grpc": ["--async", "--streaming", "--max-threads=1"]}


def window_options(seconds: float) -> list[str]:
    return [
        f"--measurement-interval={max(1, round(seconds * 1000 / INTERVALS_IN_A_RUN))}",
        # Any three windows will do, so that the run takes a known time.
        "--stability-percentage=99999",
    ]


def figure(report: str, label: str) -> float:
    """The client's figures come before the server's."""
    found = re.search(rf"^ +{label}: (\S+)", report, re.MULTILINE)
    return float(found[1]) if found else sys.exit(f"{report}perf_analyzer gave no {label}")


def measure(server: Server, protocol: str, in_flight: int, seconds: float) -> dict[str, float]:
    """Counts CPU time from the line that opens the first window to the one that ends the last."""
    arguments = [
        *FASTEST[protocol],
        # On a stream it does not count a response that has no tensor.
        *("-m", server.models.fastest if protocol == "http" else server.models.with_output),
        *("-i", protocol, "-u", server.address(protocol)),
        # Otherwise it looks for the version in statistics that the backend does not report.
        *("-x", "1"),
        # Prints a line after each window.
        "-v",
        "--shared-memory=system",
        f"--concurrency-range={in_flight}",
        *window_options(seconds),
    ]
    report, cpu = "", []
    with running([installed("perf_analyzer"), *arguments], subprocess.PIPE) as client:
        assert client.stdout
        for line in client.stdout:
            if line.lstrip().startswith(("Request concurrency:", "Pass [")):
                cpu.append(cpu_seconds(client.pid, *server.pids()))
            report += line
        if client.wait() != 0:
            sys.exit(f"{report}perf_analyzer ended with status {client.returncode}")

    requests = figure(report, "Request count")
    return {
        "p50_us": figure(report, "p50 latency"),
        "p99_us": figure(report, "p99 latency"),
        "per_second": figure(report, "Throughput"),
        # If it needed more than three windows, it reports on the last three.
        "cpu_us": (cpu[-1] - cpu[-4]) * 1e6 / requests,
    }
