"""Races pillion's gateway against Triton, with the same perf_analyzer command for both.

Both serve one repository with `backend: "identity"`. Triton's is identity_backend.c, with one
instance, no dynamic batcher and no metrics. Latency is at concurrency 1 and throughput at 8, with
blocking calls. The client shares the cores, so it limits what any server can gain.
"""

import argparse
import contextlib
import sys
from statistics import median

import numpy as np
import servers
import tritonclient.http
from cpp_client import analyze
from figures import IS_QUICK, record
from models import INPUT, ONE_INSTANCE, OUTPUT, Models
from server import FLAGS, repository

SHAPES = {"small": [1, 4], "image": [3, 224, 224]}
# The model, and the kind of shared memory.
TENSORS = {"small": ("small", "none"), "image": ("image", "none"), "shared": ("small", "system")}
# The concurrency at which each figure is taken.
MEASURES = {"p50_us": 1, "per_second": 8}


def config(shape: list[int]) -> str:
    tensors = (
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {shape} }}\n'
        for side, name in (("input", INPUT), ("output", OUTPUT))
    )
    return f'backend: "identity"\n{ONE_INSTANCE}{"".join(tensors)}'


def check(server: servers.Server) -> None:
    """perf_analyzer does not look at answers."""
    with tritonclient.http.InferenceServerClient(server.http) as client:
        for model, shape in SHAPES.items():
            values = np.random.default_rng(0).random(shape, np.float32)
            tensor = tritonclient.http.InferInput(INPUT, shape, "FP32").set_data_from_numpy(values)
            if not np.array_equal(client.infer(model, [tensor]).as_numpy(OUTPUT), values):
                sys.exit(f"{server.name} did not give back the input of {model}")


def race(
    pair: list[servers.Server],
    protocol: str,
    tensor: str,
    measure: str,
    rounds: int,
    seconds: float,
) -> str:
    """One row of the table."""
    model, memory = TENSORS[tensor]
    arguments = ["-m", model, "-i", protocol, "--sync", f"--shared-memory={memory}"]
    arguments.append(f"--concurrency-range={MEASURES[measure]}")
    runs: list[list[dict[str, float]]] = [[], []]
    for turn in range(rounds):
        for side in turn % 2, 1 - turn % 2:
            address = ["-u", pair[side].address(protocol)]
            runs[side].append(analyze(pair[side], [*address, *arguments], seconds))
    ratio = median(ours[measure] / theirs[measure] for theirs, ours in zip(*runs, strict=True))

    def figure(side: int, key: str) -> float:
        return median(run[key] for run in runs[side])

    record(f"gateway.{protocol}.{tensor}.{measure}", figure(1, measure), figure(0, measure), ratio)
    cpu = (
        f"{figure(0, 'server_us'):.0f}, {figure(1, 'server_us'):.0f}, {figure(1, 'client_us'):.0f}"
    )
    title = f"{protocol}, {tensor}, {measure}"
    return f"  {title:48}{figure(0, measure):10.0f}{figure(1, measure):10.0f}{ratio:7.2f}x  {cpu}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1 if IS_QUICK else 3)
    parser.add_argument("--tensors", nargs="+", choices=TENSORS, default=["small", "image"])
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    parser.add_argument("--noise", action="store_true", help="race Triton against itself")
    options = parser.parse_args()
    models = Models({name: config(shape) for name, shape in SHAPES.items()}, "small", "small")
    with repository(models) as folder, contextlib.ExitStack() as stack:
        rival = (
            servers.triton(folder, *FLAGS)
            if options.noise
            else servers.pillion(folder, "--allow-client-shm")
        )
        pair = [stack.enter_context(server) for server in (servers.triton(folder, *FLAGS), rival)]
        for server in pair:
            check(server)
        names = [server.name for server in pair]
        cpu = f"CPU µs: {', '.join(names)}, client"
        print(f"\n{'The gateway':50}{names[0]:>10}{names[1]:>10}{'ratio':>8}  {cpu}")
        for protocol in "http", "grpc":
            for tensor in options.tensors:
                # perf_analyzer keeps every reply, so 8 threads of images exhaust its memory.
                for measure in list(MEASURES)[: 1 if TENSORS[tensor][0] == "image" else None]:
                    row = race(pair, protocol, tensor, measure, options.rounds, options.seconds)
                    print(row, flush=True)


if __name__ == "__main__":
    main()
