"""Races a call between two containers against the same call between two processes of the host."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import containers
from containers import CONFINED, FIXTURES, PILLION, docker, eventually, run, started

ROUNDS = 15
# Each side is started this often, since where memory lands moves its speed.
STARTS = 3
# The model, its input's shape, and whether it is called by ring.
CASES = {
    "no-op by ring": ("noop", "1,4", True),
    "no-op by socket": ("noop", "1,4", False),
    "all-MiniLM-L6-v2, 8 tokens": ("minilm", "1,8", True),
}


@contextlib.contextmanager
def on_the_host(folder, serve):
    socket = f"--socket={folder}/socket"
    with subprocess.Popen([PILLION, *serve, socket], stderr=subprocess.DEVNULL) as daemon:
        try:
            eventually(
                lambda: not run(PILLION, "status", "--ready", socket, check=False).returncode
            )
            yield lambda *arguments: run(PILLION, *arguments, socket)
        finally:
            daemon.terminate()


@contextlib.contextmanager
def in_containers(folder, serve, image):
    with started(
        *CONFINED, "--no-healthcheck", f"--volume={folder}:{folder}:ro", image, *serve
    ) as daemon:
        containers.wait_until_ready(daemon)
        apart = (
            "--no-healthcheck",
            f"--volumes-from={daemon}:ro",
            "--user=1001",
            "--entrypoint=sleep",
        )
        with started(*CONFINED, *apart, image, "infinity") as client:
            yield lambda *arguments: docker("exec", client, "pillion", *arguments)


def race(folder, image, model, shape, by_ring):
    settings = f'socket_mode = "666"\nfast_lane = {json.dumps(by_ring)}'
    (folder / "pillion.toml").write_text(settings)
    path = "builtin:noop" if model == "noop" else folder / "minilm.onnx"
    serve = "serve", path, f"--config={folder}/pillion.toml"
    bench = "bench", model, f"--shape={shape}", "--duration=0.4s", "--json"
    times = [], []
    for _ in range(STARTS):
        with on_the_host(folder, serve) as host, in_containers(folder, serve, image) as apart:
            for turn in range(ROUNDS // STARTS):
                for side in turn % 2, 1 - turn % 2:
                    report = json.loads((host, apart)[side](*bench).stdout)
                    times[side].append(report["latency_us"]["p50"])
    ratio = median(theirs / ours for ours, theirs in zip(*times, strict=True))
    return f"{median(times[0]):,.1f} | {median(times[1]):,.1f} | {ratio:.2f}x"


def main():
    if missing := containers.what_is_missing():
        sys.exit(f"this needs {missing}")
    image = containers.build("cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(FIXTURES / "minilm.onnx", folder)
        print("| call | on the host, p50 µs | between containers, p50 µs | ratio |")
        print("| --- " * 4 + "|")
        for case, how in CASES.items():
            print(f"| {case} | {race(folder, image, *how)} |", flush=True)


if __name__ == "__main__":
    main()
