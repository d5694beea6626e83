"""What the pack's `run` does, once it has unpacked the checkout that holds this file.

Usage: runner.py DEADLINE MODE LOGS [ARGUMENT...]
"""

import importlib.util
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import weights
from jobs import Command, Jobs

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / ".venv/bin"
SITE_PACKAGES = ROOT / ".venv/lib/python3/site-packages"
MINILM = ROOT / ".cache/fixtures/minilm.onnx"
BENCH_MODELS = ROOT / ".cache/gpu-models"
BENCH = ROOT / "target/debug/pillion-bench"
CONFORMANCE = {
    "cuda": ("pillion-engine-ort-conformance", "gpu_cuda"),
    "hip": ("pillion-engine-migraphx-conformance", "gpu_migraphx"),
}
VERSIONS = "import onnxruntime as o, sys; print(sys.version, o, o.get_available_providers())"
# A test gives up after a minute, and says why, so this is for those that hang.
TEST_SECONDS = 150
BENCH_SECONDS = 150


def find_gpu() -> str | None:
    devices = {"hip": "/dev/kfd", "cuda": "/dev/nvidiactl"}
    present = (api for api, device in devices.items() if Path(device).exists())
    gpu = os.environ.get("GPU") or next(present, None)
    if gpu and gpu not in devices:
        sys.exit(f"GPU must be hip or cuda, not {gpu!r}")
    return gpu


def set_up() -> None:
    """Makes .venv stand for this Python with the pack's packages in front, and seeds MiniLM."""
    # A link to the interpreter would lose its own packages.
    path = f"{shlex.quote(str(SITE_PACKAGES))}${{PYTHONPATH:+:$PYTHONPATH}}"
    for name, arguments in {"python": "", "python3": "", "pytest": "-m pytest"}.items():
        python = f"{shlex.quote(sys.executable)} {arguments}"
        (BIN / name).write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {python} "$@"\n')
        (BIN / name).chmod(0o755)
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia and nvidia.submodule_search_locations and not (SITE_PACKAGES / "nvidia").exists():
        (SITE_PACKAGES / "nvidia").symlink_to(next(iter(nvidia.submodule_search_locations)))
    if not MINILM.exists():
        weights.seed(ROOT / ".cache/minilm-stripped.onnx", MINILM)


def variables(gpu: str | None) -> dict[str, str]:
    # The peers in Rust and Python do not look for the `nvidia-*` wheels as the daemon does.
    libraries = [str(folder) for folder in sorted(SITE_PACKAGES.glob("nvidia/*/lib"))]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        **{name: value for name, value in os.environ.items() if name != "PILLION_TEST_GPU"},
        **({"PILLION_TEST_GPU": gpu} if gpu else {}),
        "LD_LIBRARY_PATH": ":".join(libraries),
        "ORT_DISABLE_TELEMETRY": "1",
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PILLION": str(BIN / "pillion"),
        "PILLION_REPOSITORY": str(ROOT),
        "TORCH_PYTHON": sys.executable,
        "VIRTUAL_ENV": str(ROOT / ".venv"),
    }


def describe_machine(jobs: Jobs, gpu: str | None) -> None:
    jobs.run("Python", [BIN / "python", "-c", VERSIONS], 30, shows=True)
    if gpu == "cuda":
        query = "--query-gpu=name,driver_version,compute_cap,memory.total"
        jobs.run("the GPU", ["nvidia-smi", query, "--format=csv,noheader"], 30, shows=True)


def listed(jobs: Jobs, command: Command) -> list[str]:
    done = subprocess.run(command, env=jobs.environment, stdout=subprocess.PIPE, text=True)
    if done.returncode or not done.stdout:
        jobs.failed.append(f"FAILED: {shlex.join(map(str, command))} listed nothing")
    return done.stdout.splitlines()


def test(jobs: Jobs, gpu: str | None, words: list[str]) -> None:
    """Each test has a process, since a fault on a GPU spoils all that follows it there."""
    tests: dict[str, Command] = {}
    suites = [("pillion-suite-gpu", "any_gpu")]
    if gpu:
        # With the machine's own library path, as a user would start it.
        path = f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}"
        tests["doctor"] = ["env", path, BIN / "pillion", "doctor", "--self-test"]
        suites.insert(0, CONFORMANCE[gpu])
    else:
        suites += [*CONFORMANCE.values(), ("pillion-bench-gpu", "")]
    for name, word in suites:
        program = ROOT / "target/debug/deps" / name
        for line in listed(jobs, [program, "--list", "--format=terse", word]):
            case = line.removesuffix(": test")
            tests[case] = [program, "--exact", "--nocapture", case]
    if gpu or importlib.util.find_spec("torch"):
        tests["torch_example"] = [BIN / "pytest", "-q", "tests/python/test_torch_example.py"]

    chosen = [name for name in tests if not words or any(word in name for word in words)]
    if not chosen:
        jobs.failed.append(f"FAILED: no test has any of {words} in its name")
    seconds = TEST_SECONDS if gpu else float("inf")
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4)) as pool:
        list(pool.map(lambda name: jobs.run(name, tests[name], seconds), chosen))


def bench(jobs: Jobs, names: list[str]) -> None:
    if not (BENCH_MODELS / "resnet/samples.json").exists():
        writer = ROOT / "tests/bench/gpu/write_models.py"
        jobs.run("the models", [BIN / "python", writer, BENCH_MODELS, MINILM], 120)
    for pair in listed(jobs, [BENCH, "gpu", BENCH_MODELS, "--list", *names]):
        jobs.run(pair, [BENCH, "gpu", BENCH_MODELS, *pair.split()], BENCH_SECONDS, shows=True)


def main(deadline: float, mode: str, logs: Path, arguments: list[str]) -> bool:
    gpu = None if mode == "rehearse" else find_gpu()
    if not gpu and mode in ("test", "bench"):
        sys.exit("there is no /dev/kfd or /dev/nvidiactl; GPU=hip or GPU=cuda overrides")
    set_up()
    logs.mkdir(parents=True, exist_ok=True)
    with (logs / f"{mode}.log").open("a") as log:
        os.chdir(ROOT)
        jobs = Jobs(log, deadline, variables(gpu))
        if mode == "exec":
            jobs.run(shlex.join(arguments), arguments, float("inf"), shows=True)
            return jobs.summarise()
        describe_machine(jobs, gpu)
        if mode == "bench":
            bench(jobs, arguments)
        else:
            test(jobs, gpu, arguments)
        return jobs.summarise()


if __name__ == "__main__":
    sys.exit(not main(float(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4:]))
