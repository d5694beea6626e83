"""Times Triton with perf_analyzer, its C++ client."""

import re
import subprocess
import sys

import servers
from cpu import cpu_seconds
from server import Server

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
    arguments = [
        *FASTEST[protocol],
        # On a stream it does not count a response that has no tensor.
        *("-m", server.models.fastest if protocol == "http" else server.models.with_output),
        *("-i", protocol, "-u", server.address(protocol)),
        # Otherwise it looks for the version in statistics that the backend does not report.
        *("-x", "1"),
        "--shared-memory=system",
        f"--concurrency-range={in_flight}",
    ]
    figures = analyze(server, arguments, seconds)
    figures["cpu_us"] = figures.pop("client_us") + figures.pop("server_us")
    return figures


def analyze(server: servers.Server, arguments: list[str], seconds: float) -> dict[str, float]:
    """Counts CPU time from the line that opens the first window to the one that ends the last."""
    # With -v it prints a line after each window.
    command = [servers.installed("perf_analyzer"), "-v", *arguments, *window_options(seconds)]
    report, cpu = "", []
    with servers.running(command, subprocess.PIPE) as client:
        assert client.stdout
        for line in client.stdout:
            if line.lstrip().startswith(("Request concurrency:", "Pass [")):
                cpu.append((cpu_seconds(client.pid), cpu_seconds(*server.pids())))
            report += line
        if client.wait() != 0:
            sys.exit(f"{report}perf_analyzer ended with status {client.returncode}")

    requests = figure(report, "Request count")
    # If it needed more than three windows, it reports on the last three.
    first, last = cpu[-4], cpu[-1]
    return {
        "p50_us": figure(report, "p50 latency"),
        "p99_us": figure(report, "p99 latency"),
        "per_second": figure(report, "Throughput"),
        "client_us": (last[0] - first[0]) * 1e6 / requests,
        "server_us": (last[1] - first[1]) * 1e6 / requests,
    }
